"""The conversations that the page keeps, and changing them."""

import json
from pathlib import Path

from playwright.sync_api import expect

from tests.server.page.user import ask, button, contents, exactly, request_of, wait_for_the_end

FIXTURES = Path(__file__).parents[2] / "fixtures"
WRITE_V1 = """({ chats, messages, state }) => new Promise((done) => {
    const opening = indexedDB.open("mlxrt", 1);
    opening.onupgradeneeded = () => {
        const make = (name, keyPath) => opening.result.createObjectStore(name, { keyPath });
        const stores = [make("chats", "id"), make("messages", ["chat", "index"]), make("state")];
        for (const chat of chats) stores[0].put(chat);
        for (const message of messages) stores[1].put(message);
        for (const name in state) stores[2].put(state[name], name);
    };
    opening.onsuccess = () => done(opening.result.close());
})"""
WRITE_NEWER = """() => new Promise((done) => {
    indexedDB.open("mlxrt", 999).onsuccess = ({ target }) => done(target.result.close());
})"""


def test_chats_the_draft_and_the_model_stay(page):
    titles, model = page.locator("#chats span"), page.get_by_label("Model")
    ask(page, "First <b>", regex="One")
    model.select_option(index=2)
    chosen = model.input_value()
    page.locator("#message").fill("Half a thought")
    page.reload()
    expect(page.locator("article p:visible")).to_have_text(["First <b>", "One"])
    expect(model).to_have_value(chosen)
    button(page, "New chat").click()
    expect(page.locator("article")).to_have_count(0)
    model.select_option(index=0)
    assert contents(ask(page, "", regex="Two")) == ["Half a thought"]
    expect(titles).to_have_text(["Half a thought", "First <b>"])
    titles.last.click()
    expect(page.locator(".answer")).to_have_text("One")
    assert contents(ask(page, "More", regex="Three")) == ["First <b>", "One", "More"]
    expect(titles).to_have_text(["First <b>", "Half a thought"])

    address = page.url
    page.once("dialog", lambda question: question.dismiss())
    button(page, "Delete Half a thought").click()
    page.once("dialog", lambda question: question.accept())
    button(page, "Delete First <b>").click()
    expect(page.locator("article")).to_have_count(0)
    expect(titles).to_have_text(["Half a thought"])
    page.goto(address)
    expect(page.get_by_role("alert")).to_contain_text("no chat at that address")


def test_regenerate_edit_and_copy(page):
    shown = page.locator("article p:visible")
    ask(page, "A", regex="One")
    ask(page, "B", regex="Two")
    again = request_of(page, button(page, "Regenerate").click, regex="Other")
    wait_for_the_end(page)
    assert contents(again) == ["A", "One", "B"]

    def edit(text, **extras):
        button(page, "Edit").first.click()
        page.get_by_label("Edited message").fill(text)
        body = request_of(page, lambda: page.keyboard.press("Enter"), **extras)
        wait_for_the_end(page)
        return contents(body)

    edit("Refused", temperature=-1)
    expect(shown).to_have_text(["A", "One", "B", "Other"])
    expect(page.locator("#message")).to_have_value("Refused")
    reply = "**Run**\n```sh\nls *\n```"
    assert edit("C", regex=exactly(reply)) == ["C"]
    page.reload()
    expect(shown).to_have_text(["C", "Run"])
    for name, text in (("Copy", reply), ("Copy code", "ls *")):
        button(page.locator(".assistant"), name).click()
        assert page.evaluate("navigator.clipboard.readText()") == text


def test_a_reply_goes_on_out_of_sight_and_other_tabs_follow(staged, stand_in):
    staged.keyboard.type("Long\n")
    stand_in.say(content="Begun")
    expect(staged.locator(".answer")).to_have_text("Begun")
    other = staged.context.new_page()
    try:
        other.goto(staged.url)
        expect(other.locator("footer")).to_have_text("Cut off before the end")  # as on a reload
        button(staged, "New chat").click()
        expect(staged.locator("#chats small")).to_have_text("answering")
        stand_in.say(content=" and ended")
        stand_in.finish()
        expect(other.locator(".answer")).to_have_text("Begun and ended")
        expect(other.locator("footer")).to_be_empty()
        staged.go_back()
        expect(staged.locator(".answer")).to_have_text("Begun and ended")
        other.once("dialog", lambda question: question.accept())
        button(other, "Delete Long").click()
        expect(staged.locator("article, #chats li")).to_have_count(0)
    finally:
        other.close()


def test_version_1_opens_whole(visit, stand_in):
    stored = json.loads((FIXTURES / "page-v1.json").read_text())
    page = visit(stand_in.url, script=(WRITE_V1, stored))
    expect(page.locator("#message")).to_have_value("And now")
    expect(page.get_by_label("Model")).to_have_value("other/twin")
    page.get_by_role("link", name="What is this?").click()
    expect(page.locator(".bubble, .answer")).to_have_text(
        ["What is this?", "A dot.", "Sure?", "Qui"]
    )
    expect(page.locator("footer")).to_have_text(
        ["9 tokens · 41.5 tok/s · 4 of 30 prompt tokens cached", "Cut off before the end"]
    )
    expect(page.locator(".notice").last).to_contain_text("oldest turn was left out")
    question, reply, *_ = request_of(page, button(page, "Send").click)["messages"]
    assert question["content"][0]["image_url"]["url"] == stored["messages"][0]["images"][0]
    assert reply["reasoning_content"] == "It is small."


def test_chatting_goes_on_when_the_store_cannot_be_opened(visit, stand_in):
    page = visit(stand_in.url, script=(WRITE_NEWER,))
    expect(page.locator("#state")).to_have_text("idle")
    page.keyboard.type("Hello\n")
    stand_in.say(content="Hi")
    expect(page.locator(".answer")).to_have_text("Hi")
    expect(page.get_by_role("alert")).to_contain_text("not keeping the chats")
