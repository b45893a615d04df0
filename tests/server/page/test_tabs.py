"""The page in two tabs at once."""

from playwright.sync_api import expect

from tests.server.page.stand_in import NAMES
from tests.server.page.user import (
    attach,
    button,
    converse,
    expect_thread,
    open_chat,
    open_tab,
    reload,
    reply,
)

COUNT_RECORDS = """() => new Promise((done) => {
    indexedDB.open("mlxrt").onsuccess = ({ target: { result: database } }) => {
        const names = ["chats", "messages", "drafts"];
        const reading = database.transaction(names);
        const counts = names.map((name) => reading.objectStore(name).count());
        reading.oncomplete = () => done(counts.map(({ result }) => result));
        database.close();
    };
})"""


def begin_a_reply(page, stand_in):
    page.keyboard.type("Long\n")
    stand_in.say(content="Begun")
    expect_thread(page, "Long", "Begun")


def test_the_draft_its_images_and_the_model_belong_to_their_chat(staged, stand_in):
    def expect_draft(page, text, images, model):
        expect(page.locator("#message")).to_have_value(text)
        expect(button(page, "Remove image")).to_have_count(images)
        expect(page.get_by_label("Model")).to_have_value(model)

    other = open_tab(staged)
    staged.get_by_label("Model").select_option(NAMES[1])
    other.get_by_label("Model").select_option(NAMES[2])
    reload(staged)
    expect_draft(staged, "", 0, NAMES[1])

    staged.locator("#message").fill("Unsent")
    attach(staged)
    expect_draft(staged, "Unsent", 1, NAMES[1])
    converse(other, stand_in, ("Sent", "One"))
    other.locator("#message").fill("Next")
    reload(staged)
    expect_draft(staged, "Unsent", 1, NAMES[1])
    reload(other)
    expect_draft(other, "Next", 0, NAMES[2])

    open_chat(other, "Unsent")
    expect_draft(other, "Unsent", 1, NAMES[1])
    other.locator("#message").fill("Unsent, from either tab")
    expect_draft(staged, "Unsent, from either tab", 1, NAMES[1])
    other.close()
    open_chat(staged, "Sent")
    expect_draft(staged, "Next", 0, NAMES[2])


def test_a_draft_that_is_emptied_leaves_no_chat(staged):
    staged.keyboard.type("A")
    expect(staged.locator("#chats small")).to_have_text("draft")
    staged.keyboard.press("Backspace")
    expect(staged.locator("#chats li")).to_have_count(0)
    assert staged.evaluate(COUNT_RECORDS) == [0, 0, 0]


def test_another_tab_shows_a_reply_in_progress_and_does_not_end_it(staged, stand_in):
    begin_a_reply(staged, stand_in)
    other = open_tab(staged)
    button(staged, "New chat").click()
    expect(button(other, "Stop")).to_be_visible()
    expect(other.locator("footer")).to_be_empty()
    for page in (staged, other):
        expect(page.locator("#chats small")).to_have_text("answering")
    other.keyboard.type("Too soon\n")
    stand_in.say(content=" and")
    expect_thread(other, "Long", "Begun and")
    stand_in.say(content=" ended")
    stand_in.finish()
    expect(button(other, "Send")).to_be_visible()
    expect_thread(other, "Long", "Begun and ended")
    expect(other.locator("footer")).to_be_empty()
    expect(other.locator("#message")).to_have_value("Too soon")
    staged.go_back()
    expect_thread(staged, "Long", "Begun and ended")

    other.keyboard.press("Enter")
    stand_in.say(content="Half")
    expect_thread(staged, "Long", "Begun and ended", "Too soon", "Half")
    button(staged, "Stop").click()
    for page in (staged, other):
        expect(page.locator("footer").last).to_have_text("Stopped")


def test_deleting_in_another_tab_says_that_it_stops_the_reply_and_leaves_nothing(staged, stand_in):
    begin_a_reply(staged, stand_in)
    other = open_tab(staged)
    expect(button(other, "Stop")).to_be_visible()
    questions = []

    def agree(dialog):
        questions.append(dialog.message)
        dialog.accept()

    other.once("dialog", agree)
    with staged.expect_event("requestfailed", lambda request: "completions" in request.url):
        button(other, "Delete Long").click()
    assert questions == ["Stop the reply in progress, and delete “Long”?"]
    for page in (staged, other):
        expect(page.locator("article, #chats li")).to_have_count(0)
    assert staged.evaluate(COUNT_RECORDS) == [0, 0, 0]


def test_a_reply_whose_tab_crashes_is_cut_off(staged, stand_in):
    doomed = open_tab(staged)
    begin_a_reply(doomed, stand_in)
    open_chat(staged, "Long")
    expect(button(staged, "Stop")).to_be_visible()
    doomed.evaluate("window.onpagehide = null")  # as in a crash, it says no goodbye
    doomed.close()
    expect(staged.locator("footer")).to_have_text("Cut off before the end")
    expect_thread(staged, "Long", "Begun")
    expect(button(staged, "Regenerate")).to_be_visible()


def test_tabs_that_do_not_hear_each_other_make_two_versions(staged, stand_in):
    converse(staged, stand_in, ("A", "One"))
    other = open_tab(staged)
    for page in (staged, other):
        page.evaluate("() => { BroadcastChannel.prototype.postMessage = () => {}; }")
    staged.keyboard.type("Here\n")
    reply(staged, stand_in, "Two")
    converse(other, stand_in, ("There", "Three"))
    reload(other)
    expect_thread(other, "A", "One", "There", "Three")
    button(other, "Earlier version").click()
    expect_thread(other, "A", "One", "Here", "Two")
