"""What a user does on the page."""

from playwright.sync_api import expect


def request_of(page, act, **extras):
    """The body that `act` makes the page send. `extras` are added, to steer the random model."""

    def amend(route):
        route.continue_(post_data=route.request.post_data_json | {"temperature": 0} | extras)

    page.route("**/chat/completions", amend, times=1)
    with page.expect_request("**/chat/completions") as sent:
        act()
    return sent.value.post_data_json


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
