"""Requests to a running server. They go to it directly, whatever proxy the environment names."""

import json
import socket
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from typing import Any
from urllib.parse import urlsplit

from mlxrt.client.running import Server
from mlxrt.errors import EngineFailure, InvalidArgument, MlxrtError

STARTING = "the server is starting; try again shortly"
_CONNECT_SECONDS = 5
_ANSWER_SECONDS = 20


class Unreachable(EngineFailure):
    """Nothing accepts connections at the server's address, or it is still starting."""


class NoSuchRoute(MlxrtError):
    """The server is another program, or another version of this one."""


def checked_url(url: str) -> str:
    whole = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
    with suppress(ValueError):
        parts = urlsplit(whole)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return whole
    raise InvalidArgument(f"{url!r} is not a server's URL; write it like http://127.0.0.1:8080")


class Response:
    """The answer to one request, on a connection of its own. A `body` makes it a POST."""

    def __init__(self, server: Server, path: str, body: object = None) -> None:
        try:
            method, content = ("GET", None) if body is None else ("POST", json.dumps(body))
        except (TypeError, RecursionError) as error:
            raise InvalidArgument(f"a server takes only plain data: {error}") from None
        self._url = server.url
        parts = urlsplit(server.url)
        kind = HTTPSConnection if parts.scheme == "https" else HTTPConnection
        self._connection = kind(parts.hostname or "", parts.port, timeout=_CONNECT_SECONDS)
        try:
            self._connection.connect()
        except (OSError, UnicodeError) as error:
            raise Unreachable(f"cannot reach the server at {server.url}: {error}") from None
        self._socket = self._connection.sock
        # A GET never waits for a model. A POST may, for minutes.
        self._socket.settimeout(_ANSWER_SECONDS if body is None else None)
        headers = {"content-type": b"application/json"}
        if server.api_key:
            headers["authorization"] = f"Bearer {server.api_key}".encode()
        with self._explained():
            self._connection.request(method, parts.path + path, content, headers)
            self._response = self._connection.getresponse()
            if self._response.status != 200:
                raise self._refusal()

    def lines(self) -> Iterator[bytes]:
        with closing(self._connection), self._explained():
            yield from self._response

    def hang_up(self) -> None:
        """From any thread. The server then cancels the request, and `lines` ends."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._connection.close()
            if isinstance(error, TimeoutError):
                message = f"the server at {self._url} does not answer; is it suspended (Ctrl-Z)?"
                raise EngineFailure(message) from None
            if isinstance(error, OSError | HTTPException):
                raise EngineFailure(f"lost the server at {self._url}: {error}") from None
            raise

    def _refusal(self) -> MlxrtError:
        status = self._response.status
        reason = self._response.reason
        code = None
        with suppress(ValueError, KeyError, TypeError):
            error = json.load(self._response)["error"]
            reason, code = (error, 0) if type(error) is str else (error["message"], error["code"])
        if reason == STARTING:
            return Unreachable(f"the server at {self._url} is still starting")
        if status == 401:
            return InvalidArgument(f"the server at {self._url} needs its key in MLXRT_API_KEY")
        if status in (404, 405) and code is None:
            return NoSuchRoute(f"the server at {self._url} is not this version of mlxrt")
        return (InvalidArgument if status < 500 else EngineFailure)(reason)


def ask(server: Server, path: str, body: object = None) -> Any:
    text = b"".join(Response(server, path, body).lines())
    try:
        return json.loads(text)
    except ValueError:
        raise NoSuchRoute(f"the server at {server.url} is not mlxrt") from None
