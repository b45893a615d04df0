"""Just enough of a WebDriver client for WebKitGTK, which Playwright cannot drive."""

import os
import signal
import socket
import subprocess
from contextlib import contextmanager

import httpx

from tests.polling import until

ENTER = "\ue007"


class Browser:
    def __init__(self, http):
        self._http = http
        self._session = ""
        started = self.post(
            "session", capabilities={"alwaysMatch": {"timeouts": {"implicit": 60_000}}}
        )
        self._session = f"session/{started['sessionId']}/"

    def post(self, command, **body):
        response = self._http.post(self._session + command, json=body)
        assert response.is_success, response.text
        return response.json()["value"]

    def open_tab(self, url):
        tab = self.post("window/new")["handle"]
        self.switch_to(tab)
        self.post("url", url=url)
        return tab

    def switch_to(self, tab):
        self.post("window", handle=tab)

    def close_tab(self):
        self._http.delete(self._session + "window").raise_for_status()

    def call(self, function, argument=None):
        return self.post(
            "execute/sync", script=f"return ({function})(...arguments)", args=[argument]
        )

    def type(self, selector, text):
        self.post(f"element/{self._find(selector)}/value", text=text)

    def click(self, selector):
        self.post(f"element/{self._find(selector)}/click")

    def expect(self, selector, *texts):
        """Waits until what the selector finds has these texts, or values."""
        read = "all => [...document.querySelectorAll(all)].map(e => e.value || e.textContent)"
        until(lambda: self.call(read, selector) == list(texts), seconds=60)

    def _find(self, selector):
        [element] = self.post("element", using="css selector", value=selector).values()
        return element


@contextmanager
def launch(xvfb_run, driver, home):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [xvfb_run, "--auto-servernum", driver, f"--port={port}"]
    # Nothing else of the user's: no proxy, and no settings.
    env = {"PATH": os.environ["PATH"], "HOME": str(home), "TMPDIR": str(home)}
    env["WEBKIT_DISABLE_COMPOSITING_MODE"] = "1"  # there is no GPU
    with subprocess.Popen(command, env=env, start_new_session=True) as process:
        try:
            until(lambda: _is_listening(port))
            address = f"http://127.0.0.1:{port}"
            with httpx.Client(base_url=address, timeout=120, trust_env=False) as http:
                yield Browser(http)
        finally:
            os.killpg(process.pid, signal.SIGTERM)


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
