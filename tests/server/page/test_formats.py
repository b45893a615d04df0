"""What any release of the page has stored opens whole."""

import json
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.server.page.user import (
    button,
    editor,
    expect_thread,
    open_chat,
    open_tab,
    reload,
    request_of,
)

FIXTURES = Path(__file__).parents[2] / "fixtures"
KEYS = {
    1: {"chats": "id", "messages": ["chat", "index"]},
    2: {"chats": "id", "messages": ["chat", "id"], "drafts": ["chat", "name"]},
}
WRITE = """([version, keys, stored]) => new Promise((done) => {
    const opening = indexedDB.open("mlxrt", version);
    opening.onupgradeneeded = () => {
        for (const [name, keyPath] of Object.entries(keys)) {
            const store = opening.result.createObjectStore(name, { keyPath });
            for (const record of stored[name]) store.put(record);
        }
        const state = opening.result.createObjectStore("state");
        for (const name in stored.state) state.put(stored.state[name], name);
    };
    opening.onsuccess = () => done(opening.result.close());
})"""


def fixture(version):
    return json.loads((FIXTURES / f"page-v{version}.json").read_text())


def writing(version, stored):
    return WRITE, [version, KEYS.get(version, {}), stored]


def expect_the_first_chat(page):
    expect_thread(page, "What is this?", "A dot.", "Sure?", "Qui")
    expect(page.locator("footer")).to_have_text(
        ["9 tokens · 41.5 tok/s · 4 of 30 prompt tokens cached", "Cut off before the end"]
    )
    expect(page.locator(".notice").last).to_contain_text("oldest turn was left out")


def test_version_1_opens_whole(visit, stand_in):
    stored = fixture(1)
    page = visit(stand_in.url, script=writing(1, stored))
    expect(page.locator("#message")).to_have_value("And now")
    expect(page.get_by_label("Model")).to_have_value("other/twin")
    open_chat(page, "What is this?")
    expect_the_first_chat(page)
    page.locator("#message").fill("Go on")
    question, reply, *_ = request_of(page, button(page, "Send").click)["messages"]
    assert question["content"][0]["image_url"]["url"] == stored["messages"][0]["images"][0]
    assert reply["reasoning_content"] == "It is small."
    reload(page)
    open_chat(page, "And now")
    expect(page.locator("#message")).to_have_value("And now")


@pytest.mark.parametrize("text", ["And now", ""])
def test_the_draft_of_version_1_goes_to_the_chat_that_was_open(visit, stand_in, text):
    stored = fixture(1)
    [image] = stored["messages"][0]["images"]
    stored["state"] |= {"draft": text, "images": [image]}
    page = visit(stand_in.url, script=writing(1, stored), chat="k3")
    expect_the_first_chat(page)
    expect(page.locator("#message")).to_have_value(text)
    expect(page.locator("#attachments img")).to_have_attribute("src", image)
    expect(page.get_by_label("Model")).to_have_value("other/twin")


def test_a_chat_of_version_1_survives_a_regenerate_that_never_begins(visit, stand_in):
    page = visit(stand_in.url, script=writing(1, fixture(1)), chat="k3")
    tab = open_tab(page)
    button(tab, "Regenerate").click()
    stand_in.request()
    tab.close()
    reload(page)
    expect_the_first_chat(page)


def test_a_long_chat_of_version_1_keeps_its_order(visit, stand_in):
    stored = fixture(1)
    turn = stored["messages"][2:]
    stored["messages"] = [turn[i % 2] | {"index": i, "content": str(i)} for i in range(12)]
    page = visit(stand_in.url, script=writing(1, stored), chat="k3")
    expect_thread(page, *map(str, range(12)))


def test_version_2_opens_whole(visit, stand_in):
    stored = fixture(2)
    page = visit(stand_in.url, script=writing(2, stored))
    model, box = page.get_by_label("Model"), page.locator("#message")
    expect(model).to_have_value("other/twin")
    expect(page.locator("#chats span")).to_have_text(["Not sent", "What is this?"])
    open_chat(page, "What is this?")
    expect(model).to_have_value("one/twin")
    expect(box).to_have_value("And now")
    expect(editor(page)).to_have_value("Quite sure?")
    button(page, "Cancel").click()
    expect_the_first_chat(page)
    button(page, "Later version").click()
    expect_thread(page, "What is this?", "A dot.", "Sure?", "Yes.")
    open_chat(page, "Not sent")
    expect(box).to_have_value("Not sent")
    [image] = stored["messages"][0]["images"]
    expect(page.locator("#attachments img")).to_have_attribute("src", image)


def test_chatting_goes_on_when_the_store_cannot_be_opened(visit, stand_in):
    page = visit(stand_in.url, script=writing(999, {}))
    expect(page.locator("#state")).to_have_text("idle")
    page.keyboard.type("Hello\n")
    stand_in.say(content="Hi")
    expect(page.locator(".answer")).to_have_text("Hi")
    expect(page.get_by_role("alert")).to_contain_text("not keeping the chats")
