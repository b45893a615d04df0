"""The page in WebKitGTK. It shares Safari's engine, but is not Safari."""

import sys

import pytest

from tests.server.page import webkit
from tests.server.page.conftest import find_program
from tests.server.page.test_formats import fixture, writing

THREAD = ".bubble, .answer"


@pytest.mark.skipif(sys.platform != "linux", reason="WebKitGTK's driver is for Linux")
def test_it_upgrades_chats_and_keeps_two_tabs_in_step(stand_in, tmp_path):
    programs = find_program("xvfb-run"), find_program("WebKitWebDriver")
    # This spelling of loopback is no secure context.
    origin = f"http://[::ffff:127.0.0.1]:{stand_in.server_port}"
    earlier = ["What is this?", "A dot.", "Sure?", "Qui"]
    with webkit.launch(*programs, tmp_path) as browser:
        first = browser.open_tab(origin + "/static/icon.svg")
        assert browser.call("() => isSecureContext") is False
        browser.call(*writing(1, fixture(1)))
        browser.post("url", url=origin + "/#k3")
        browser.expect("#state, #message", "And now", "idle")
        browser.type("#message", "?" + webkit.ENTER)
        stand_in.say(content="Begun")
        browser.expect(THREAD, *earlier, "And now?", "Begun")

        browser.open_tab(origin + "/#k3")
        browser.expect("#stop:not([hidden]), #chats small", "answering", "Stop")
        stand_in.say(content=" and more")
        browser.expect(THREAD, *earlier, "And now?", "Begun and more")
        browser.click("#stop")
        browser.expect("article:last-child footer", "Stopped")
        browser.click(".user [aria-label=Edit]")
        browser.type(".user textarea", " Half an edit")
        # WebKit drops the writes that a closing tab has not begun, and no hand is that quick.
        browser.call("async () => (await import('/static/store.js')).listChats()")
        browser.close_tab()

        browser.switch_to(first)
        browser.expect(".user textarea", "What is this? Half an edit")
        browser.post("refresh")
        browser.expect(".user textarea", "What is this? Half an edit")
        browser.expect(THREAD, *earlier[1:], "And now?", "Begun and more")
        browser.expect("#problem", "")
