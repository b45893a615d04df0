"""The conversations that the page keeps, and changing them."""

from playwright.sync_api import expect

from tests.server.page.user import (
    ask,
    attach,
    button,
    contents,
    converse,
    edit,
    editor,
    exactly,
    expect_thread,
    open_chat,
    open_tab,
    reload,
    reply,
    request_of,
    wait_for_the_end,
)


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
    assert contents(ask(page, "Second", regex="Two")) == ["Second"]
    expect(titles).to_have_text(["Second", "First <b>"])
    titles.last.click()
    expect(page.locator(".answer")).to_have_text("One")
    expect(model).to_have_value(chosen)
    assert contents(ask(page, "", regex="Three")) == ["First <b>", "One", "Half a thought"]
    expect(titles).to_have_text(["First <b>", "Second"])

    address = page.url
    page.once("dialog", lambda question: question.dismiss())
    button(page, "Delete Second").click()
    page.once("dialog", lambda question: question.accept())
    button(page, "Delete First <b>").click()
    expect(page.locator("article")).to_have_count(0)
    expect(titles).to_have_text(["Second"])
    page.goto(address)
    expect(page.get_by_role("alert")).to_contain_text("no chat at that address")


def test_regenerate_edit_and_copy(page):
    shown = page.locator("article p:visible")
    ask(page, "A", regex="One")
    ask(page, "B", regex="Two")
    again = request_of(page, button(page, "Regenerate").click, regex="Other")
    wait_for_the_end(page)
    assert contents(again) == ["A", "One", "B"]

    def resend(text, **extras):
        editor(page).fill(text)
        body = request_of(page, lambda: page.keyboard.press("Enter"), **extras)
        wait_for_the_end(page)
        return contents(body)

    button(page, "Edit").first.click()
    resend("Refused", temperature=-1)
    expect(shown).to_have_text(["One", "B", "Other"])
    expect(editor(page)).to_have_value("Refused")
    expect(page.locator("#message")).to_have_value("")
    answer = "**Run**\n```sh\nls *\n```"
    assert resend("C", regex=exactly(answer)) == ["C"]
    page.reload()
    expect(shown).to_have_text(["C", "Run"])
    for name, text in (("Copy", answer), ("Copy code", "ls *")):
        button(page.locator(".assistant"), name).click()
        assert page.evaluate("navigator.clipboard.readText()") == text


def test_earlier_versions_come_back_and_can_be_continued(staged, stand_in):
    converse(staged, stand_in, ("A", "One"), ("B", "Two"))
    button(staged, "Regenerate").click()
    reply(staged, stand_in, "Again")
    edit(staged, 0, "C")
    staged.keyboard.press("Enter")
    reply(staged, stand_in, "Three")
    reload(staged)
    expect_thread(staged, "C", "Three")

    button(staged, "Earlier version").click()
    expect_thread(staged, "A", "One", "B", "Again")
    expect(button(staged, "Later version").first).to_be_focused()
    button(staged, "Earlier version").last.click()
    reload(staged)
    expect_thread(staged, "A", "One", "B", "Two")
    converse(staged, stand_in, ("D", "Four"))
    assert contents(stand_in.bodies[-1]) == ["A", "One", "B", "Two", "D"]
    button(staged, "Later version").first.click()
    expect_thread(staged, "C", "Three")


def test_a_tab_that_closes_before_the_first_token_loses_nothing(staged, stand_in):
    converse(staged, stand_in, ("A", "One"), ("B", "Two"))

    def close_unanswered(tab):
        stand_in.request()
        tab.close()
        stand_in.hang_up()
        reload(staged)

    tab = open_tab(staged)
    button(tab, "Regenerate").click()
    close_unanswered(tab)
    expect_thread(staged, "A", "One", "B", "Two")

    tab = open_tab(staged)
    edit(tab, 0, "Changed")
    tab.keyboard.press("Enter")
    close_unanswered(tab)
    expect(editor(staged)).to_have_value("Changed")
    button(staged, "Cancel").click()
    expect_thread(staged, "A", "One", "B", "Two")


def test_an_edit_stays_in_its_editor(staged, stand_in):
    converse(staged, stand_in, ("A", "One"), ("B", "Two"))
    tab = open_tab(staged)
    edit(tab, 1, "Half an edit")
    tab.close()
    expect(editor(staged)).to_have_value("Half an edit")
    button(staged, "New chat").click()
    expect(editor(staged)).to_have_count(0)
    reload(staged)
    open_chat(staged, "A")
    expect(editor(staged)).to_have_value("Half an edit")

    for end in (stand_in.hang_up, button(staged, "Stop").click):
        editor(staged).press("Enter")
        stand_in.request()
        end()
        wait_for_the_end(staged)
        expect(editor(staged)).to_have_value("Half an edit")
        expect(staged.locator("#message")).to_have_value("")
    editor(staged).press("Escape")
    reload(staged)
    expect_thread(staged, "A", "One", "B", "Two")
    expect(button(staged, "Later version")).to_have_count(0)


def test_a_message_that_fails_out_of_sight_stays_with_its_chat(staged, stand_in):
    box, images = staged.locator("#message"), button(staged, "Remove image")
    attach(staged)
    expect(images).to_have_count(1)
    box.fill("Doomed")
    staged.keyboard.type("\nand later")
    button(staged, "New chat").click()
    box.fill("Other")
    stand_in.refuse("No room.")
    expect(staged.locator("#chats small")).to_contain_text(["failed"])
    expect(box).to_have_value("Other")
    expect(images).to_have_count(0)
    expect(staged.get_by_role("alert")).to_be_hidden()

    open_chat(staged, "Doomed and later")
    expect(staged.get_by_role("alert")).to_have_text("The last reply failed: No room.")
    reload(staged)
    expect(box).to_have_value("Doomed\nand later")
    expect(images).to_have_count(1)


def test_an_image_goes_to_the_chat_that_it_was_attached_in(staged):
    staged.locator("#message").fill("Look")
    staged.evaluate("""() => {
        const read = FileReader.prototype.readAsDataURL;
        FileReader.prototype.readAsDataURL = function (file) {
            window.readNow = () => new Promise((done) => {
                this.onloadend = () => done();
                read.call(this, file);
            });
        };
    }""")
    attach(staged)
    button(staged, "New chat").click()
    staged.evaluate("readNow()")
    expect(button(staged, "Remove image")).to_have_count(0)
    open_chat(staged, "Look")
    expect(button(staged, "Remove image")).to_have_count(1)


def test_what_could_not_be_saved_is_saved_with_the_next_change(staged, stand_in):
    staged.evaluate("""() => {
        const { commit, abort } = IDBTransaction.prototype;
        IDBTransaction.prototype.commit = abort;
        window.makeRoom = () => void (IDBTransaction.prototype.commit = commit);
    }""")
    converse(staged, stand_in, ("A", "One"))
    expect(staged.get_by_role("alert")).to_contain_text("not keeping the chats")
    staged.evaluate("makeRoom()")
    converse(staged, stand_in, ("B", "Two"))
    reload(staged)
    expect_thread(staged, "A", "One", "B", "Two")
