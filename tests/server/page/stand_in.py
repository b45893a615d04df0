"""A server that streams what a test says, and can freeze or die. Its files are the real one's."""

import json
import queue
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

NAMES = ["mlx-community/Qwen3-Coder-30B-A3B-Instruct-4bit", "one/twin", "other/twin"]


class StandIn(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, real):
        super().__init__(("127.0.0.1", 0), Handler)
        self.real = real
        self.url = f"http://127.0.0.1:{self.server_port}"
        loaded = next(model for model in real.models() if model["loaded"])
        loaded["stats"]["running"] = 0
        self.models = [loaded | {"name": name} for name in NAMES]
        self.events = queue.Queue()  # None drops the connection
        self.dead = False
        self.thawed = threading.Event()
        self.thawed.set()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.thawed.set()
        self.events.put(None)
        self.shutdown()
        self.server_close()

    def say(self, **delta):
        self.events.put({"choices": [{"delta": delta}]})

    def finish(self):
        self.events.put({"choices": [{"delta": {}, "finish_reason": "stop"}]})
        self.events.put("[DONE]")

    def die(self):
        self.dead = True
        self.events.put(None)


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
            file = self.server.real.http.get(self.path)
            self.begin(file.headers)
            self.wfile.write(file.content)

    def do_POST(self):
        self.rfile.read(int(self.headers["content-length"]))
        self.begin({"content-type": "text/event-stream"})
        while isinstance(event := self.server.events.get(), dict):
            self.wfile.write(f"data: {json.dumps(event)}\n\n".encode())
        if event:
            self.wfile.write(f"data: {event}\n\n".encode())

    def begin(self, headers):
        self.send_response_only(200)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
