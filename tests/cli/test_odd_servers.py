"""A server of another version, and one that dies in a reply. Both are stand-ins of ours."""

import json
import os
import socket
import threading
from dataclasses import asdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from mlxrt.client import http, running


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("content-length", 0)))
        text = self.server.answers.get(self.path)
        self.send_response(404 if text is None else 200)
        self.end_headers()
        self.wfile.write((text or "").encode())

    do_POST = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def stand_in(checkpoint):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.answers = {"/api/version": '{"version": "1"}'}
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        state = running.Server(server.url, None, {"m": str(checkpoint())}, "m", pid=os.getpid())
        with running.announced(state):
            yield server
        server.shutdown()


def test_another_version_means_a_local_load_unless_it_was_named(run, stand_in):
    result = run("generate", "Hi", "--regex", "yes")
    assert (result.code, result.out) == (0, "yes\n") and "not this version" in result.err
    assert run("generate", "Hi", "--server", stand_in.url).code == 1


@pytest.mark.parametrize("end", ["", '{"chunk": {"te'])
def test_a_reply_that_breaks_off_is_an_error(run, stand_in, model, end):
    description = {"info": asdict(model.info), "context_length": 99, "defaults": {}}
    events = [{}, {"accepted": {"prompt_tokens": 1, "dropped_turns": 0}}, {"chunk": {"text": "So"}}]
    stand_in.answers["/cli/v1/describe"] = json.dumps(description)
    stand_in.answers["/cli/v1/submit"] = "".join(f"{json.dumps(e)}\n" for e in events) + end
    result = run("generate", "Hi")
    assert (result.code, result.out) == (1, "So\n") and "lost the server" in result.err


@pytest.mark.parametrize("command", [["ps"], ["stop"], ["generate", "Hi"]])
def test_a_frozen_server_is_an_error(run, checkpoint, monkeypatch, command):
    monkeypatch.setattr(http, "_ANSWER_SECONDS", 0.01)
    with socket.create_server(("127.0.0.1", 0)) as frozen:
        url = f"http://127.0.0.1:{frozen.getsockname()[1]}"
        state = running.Server(url, None, {"m": str(checkpoint())}, "m", pid=os.getpid())
        with running.announced(state):
            result = run(*command)
    assert result.code == 1 and f"{url} does not answer" in result.err
