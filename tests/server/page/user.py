"""What a user does on the page."""

import re

from playwright.sync_api import expect

from tests.vision import seeing

# Not Playwright's `route`: a request made just after that is switched on can slip past it unseen.
STEER_NEXT_REQUEST = """(extras) => {
  const real = window.fetch;
  window.steered = null;
  window.fetch = (path, options) => {
    if (!path.endsWith("chat/completions")) return real(path, options);
    window.fetch = real;
    window.steered = JSON.parse(options.body);
    return real(path, { ...options, body: JSON.stringify({ ...window.steered, ...extras }) });
  };
}"""


def request_of(page, act, **extras):
    """The body that `act` makes the page send. The server also gets `extras`, to steer it."""
    page.evaluate(STEER_NEXT_REQUEST, {"temperature": 0} | extras)
    act()
    return page.wait_for_function("() => window.steered").json_value()


def send(page, text, **extras):
    expect(page.locator("#message")).to_be_focused()
    page.keyboard.insert_text(text)
    return request_of(page, lambda: page.keyboard.press("Enter"), **extras)


def ask(page, text, **extras):
    body = send(page, text, **extras)
    wait_for_the_end(page)
    return body


def wait_for_the_end(page):
    page.wait_for_function("() => !document.getElementById('send').hidden")


def converse(page, stand_in, *turns):
    """Sends each question, and has the stand-in give the answer that is paired with it."""
    for question, answer in turns:
        page.locator("#message").fill(question)
        page.keyboard.press("Enter")
        reply(page, stand_in, answer)


def reply(page, stand_in, answer):
    stand_in.say(content=answer)
    stand_in.finish()
    expect(page.locator(".answer").last).to_have_text(answer)
    wait_for_the_end(page)


def edit(page, index, text):
    page.locator(".user").nth(index).get_by_role("button", name="Edit").click()
    editor(page).fill(text)


def attach(page):
    image = {"name": "a.png", "mimeType": "image/png", "buffer": seeing.picture(1)}
    page.locator("#files").set_input_files(image)


def open_chat(page, title):
    page.locator("#chats").get_by_title(title, exact=True).click()
    expect(page).to_have_title(f"{title} · mlxrt")


def open_tab(beside, address=None):
    page = beside.context.new_page()
    page.goto(address or beside.url)
    wait_for_the_server(page)
    return page


def reload(page):
    page.reload()
    wait_for_the_server(page)


def wait_for_the_server(page):
    expect(page.locator("#state")).to_have_text(re.compile("idle|running|not loaded"))


def expect_thread(page, *texts):
    expect(page.locator(".bubble, .answer")).to_have_text(list(texts))


def editor(page):
    return page.get_by_label("Edited message")


def paste(page):
    """What the clipboard holds, by way of the empty message box."""
    page.locator("#message").press("ControlOrMeta+v")
    return page.locator("#message").input_value()


def exactly(text):
    return "".join(f"\\x{ord(character):02x}" for character in text)


def contents(body):
    return [message["content"] for message in body["messages"]]


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)
