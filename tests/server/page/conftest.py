"""The page's tests share one tab of headless Chromium, since each new one is slow to open."""

import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.server.conftest import KEY
from tests.server.page.stand_in import LAN_HOST, StandIn
from tests.server.page.user import wait_for_the_server

BROWSERS = (
    "chromium-headless-shell",
    "chromium",
    "chromium-browser",
    "google-chrome",
    "chrome",
    "/Applications/Google Chrome.app/Contents/MacOS/Google Chrome",
)
QUIET = ("quic", "gpu", "background-networking", "component-update", "sync")
WIDE = {"width": 1280, "height": 720}


def find_program(*names):
    """The first that is installed. With none, the test fails under `.ci/run` and else skips."""
    for name in names:
        if path := shutil.which(name):
            return path
    give_up = pytest.fail if os.environ.get("REQUIRE_BROWSERS") else pytest.skip
    return give_up(f"the page's tests need one of: {', '.join(names)}")


@pytest.fixture(scope="package")
def tab():
    path = find_program(*BROWSERS)
    with sync_playwright() as playwright:
        # Playwright turns the sandbox off, which root needs.
        flags = ["--no-first-run", *(f"--disable-{feature}" for feature in QUIET)]
        flags += ["--no-proxy-server", f"--host-resolver-rules=MAP {LAN_HOST} 127.0.0.1"]
        browser = playwright.chromium.launch(executable_path=path, args=flags)
        expect.set_options(timeout=60_000)
        # With no GPU, an animation costs most of a core.
        context = browser.new_context(
            permissions=["clipboard-read", "clipboard-write"], reduced_motion="reduce"
        )
        yield context.new_page()
        browser.close()


@pytest.fixture
def visit(tab):
    """Opens the page with nothing stored.

    The test fails on a script error, a policy violation or an outside request, in any tab.
    """
    faults, origins = [], []
    listeners = {
        "weberror": lambda event: faults.append(event.error),
        "console": lambda log: "Policy" in log.text and faults.append(log.text),
        "request": lambda sent: sent.url.startswith(origins[-1] + "/") or faults.append(sent.url),
    }

    def go(origin, key=None, script=None, chat=None):
        origins.append(origin)
        tab.goto(origin + "/static/icon.svg")
        tab.evaluate("sessionStorage.clear()")
        tab.evaluate("key => sessionStorage.setItem('mlxrt.v1.key', key ?? '')", key)
        tab.evaluate("new Promise(done => indexedDB.deleteDatabase('mlxrt').onsuccess = done)")
        if script:
            tab.evaluate(*script)
        for event, listener in listeners.items():
            tab.context.on(event, listener)
        tab.set_viewport_size(WIDE)
        tab.goto(f"{origin}/#{chat}" if chat else origin)
        return tab

    yield go
    for event, listener in listeners.items():
        tab.context.remove_listener(event, listener)
    for other in tab.context.pages:
        if other is not tab:
            other.close()
    assert not faults


@pytest.fixture
def page(visit, several):
    """The page of a real server."""
    page = visit(several.url, KEY)
    wait_for_the_server(page)
    page.get_by_label("Model").select_option(index=0)
    page.locator("#message").focus()
    return page


@pytest.fixture
def stand_in(several):
    with StandIn(several) as server:
        yield server


@pytest.fixture
def staged(visit, stand_in):
    """The page of a server that does what the test says."""
    page = visit(stand_in.url)
    expect(page.locator("#state")).to_have_text("idle")
    assert not page.evaluate("isSecureContext")
    return page
