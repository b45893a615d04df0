"""The server's port, from before the first model is found until the app takes it over."""

import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Self

from mlxrt.client.http import STARTING
from mlxrt.errors import InvalidArgument
from mlxrt.server import limits
from mlxrt.server.refusal import Refusal

_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"}
_CONNECT_SECONDS = 0.2


class Port:
    """Listens at once, and answers 503 meanwhile: on macOS a port that is only bound hangs."""

    def __init__(self, host: str, port: int) -> None:
        self._listener = _listen(host, port)
        self.host, self.number = self._listener.getsockname()[:2]
        self._interim = ThreadingHTTPServer(("", 0), _Starting, bind_and_activate=False)
        self._interim.socket.close()
        self._interim.socket = self._listener
        threading.Thread(target=self._interim.serve_forever, args=(0.02,), daemon=True).start()

    @property
    def url(self) -> str:
        """By which this machine reaches it."""
        host = _LOOPBACK.get(self.host, self.host)
        return f"http://[{host}]:{self.number}" if ":" in host else f"http://{host}:{self.number}"

    def hand_over(self) -> socket.socket:
        self._interim.shutdown()
        return self._listener

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.hand_over().close()


class _Starting(BaseHTTPRequestHandler):
    timeout = 10

    def _refuse(self) -> None:
        length = self.headers.get("content-length", "")
        if length.isdecimal():  # closing on an unread body would reset the connection
            self.rfile.read(min(int(length), limits.BODY_BYTES))
        response = Refusal(STARTING, status=503, code="starting").response(self.path)
        self.send_response_only(response.status_code)
        for name, value in response.headers.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(response.body)

    do_GET = do_HEAD = do_POST = do_DELETE = do_OPTIONS = _refuse

    def log_message(self, *_: object) -> None:
        pass


def _listen(host: str, port: int) -> socket.socket:
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, _, _, _, address = min(found, key=lambda each: each[0])  # IPv4 first
        if port and _answers(family, str(address[0]), port):
            raise OSError("Address already in use")
        listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
        listener.listen(limits.WAITING)
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        message = f"cannot listen on {host}:{port}: {reason}; choose another --host or --port"
        raise InvalidArgument(message) from None
    return listener


def _answers(family: int, host: str, port: int) -> bool:
    """macOS lets one program bind all addresses and another just one of them, on the same port."""
    with socket.socket(family, socket.SOCK_STREAM) as caller:
        caller.settimeout(_CONNECT_SECONDS)
        return caller.connect_ex((_LOOPBACK.get(host, host), port)) == 0
