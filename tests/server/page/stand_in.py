"""A server that streams what a test says, and can freeze or die. Its files are the real one's."""

import json
import queue
import threading
from collections import defaultdict
from contextlib import suppress
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.polling import until

NAMES = ["mlx-community/Qwen3-Coder-30B-A3B-Instruct-4bit", "one/twin", "other/twin"]
# The browser maps it to loopback, but takes it for another machine's: no secure context.
LAN_HOST = "lan.test"


class StandIn(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, real):
        super().__init__(("127.0.0.1", 0), Handler)
        self.real = real
        self.url = f"http://{LAN_HOST}:{self.server_port}"
        loaded = next(model for model in real.models() if model["loaded"])
        loaded["stats"] |= {"running": 0, "waiting": 0}
        self.models = [loaded | {"name": name, "vision": True} for name in NAMES]
        self.bodies = []  # of the chat requests so far
        self.streams = defaultdict(queue.SimpleQueue)  # their events, by number
        self.turn = 0  # the request that the test is answering, which may be still to come
        self.dead = False
        self.thawed = threading.Event()
        self.thawed.set()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.thawed.set()
        for stream in list(self.streams.values()):
            stream.put(None)
        self.shutdown()
        self.server_close()

    @property
    def events(self):
        """None drops the connection."""
        return self.streams[self.turn]

    def request(self):
        """The body of the request that is being answered, once it has come."""
        until(lambda: len(self.bodies) > self.turn)
        return self.bodies[self.turn]

    def say(self, **delta):
        self.events.put({"choices": [{"delta": delta}]})

    def finish(self):
        self.events.put({"choices": [{"delta": {}, "finish_reason": "stop"}]})
        self.events.put("[DONE]")
        self.turn += 1

    def refuse(self, message, code=None):
        self.events.put({"error": {"message": message, "code": code}})
        self.hang_up()

    def hang_up(self):
        self.events.put(None)
        self.turn += 1

    def die(self):
        self.dead = True
        self.hang_up()


@cache
def _file(real, path):
    return real.http.get(path)


class Handler(BaseHTTPRequestHandler):
    def handle(self):
        self.server.thawed.wait()
        with suppress(ConnectionError):
            if not self.server.dead:
                super().handle()

    def do_GET(self):
        if self.path == "/stats":
            self.begin({})
            self.wfile.write(json.dumps({"models": self.server.models}).encode())
        else:
            file = _file(self.server.real, self.path)
            self.begin(file.headers)
            self.wfile.write(file.content)

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        events = self.server.streams[len(self.server.bodies)]
        self.server.bodies.append(body)
        self.begin({"content-type": "text/event-stream"})
        while isinstance(event := events.get(), dict):
            self.wfile.write(f"data: {json.dumps(event)}\n\n".encode())
        if event:
            self.wfile.write(f"data: {event}\n\n".encode())

    def begin(self, headers):
        self.send_response_only(200)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
