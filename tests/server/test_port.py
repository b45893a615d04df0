"""The port, before the models are ready."""

import socket
from http.client import HTTPConnection

import httpx
import pytest

from mlxrt.client.http import Unreachable, ask
from mlxrt.client.running import Server
from mlxrt.errors import InvalidArgument
from mlxrt.server import port
from tests.server import wire


def test_a_starting_server_answers_503_in_each_apis_shape():
    with port.Port("127.0.0.1", 0) as starting:
        for path in wire.PATHS:
            response = httpx.post(starting.url + path, content=b" " * 2**22, trust_env=False)
            assert (response.status_code, response.headers["retry-after"]) == (503, "1")
            assert "starting" in wire.error_of(path, response.json())
        with pytest.raises(Unreachable):
            ask(Server(starting.url, None, {}), "/api/version")
    with pytest.raises(ConnectionRefusedError):
        HTTPConnection("127.0.0.1", starting.number).connect()


def test_a_port_that_answers_is_not_taken_even_where_it_could_be_bound(monkeypatch):
    monkeypatch.setattr(socket, "SO_REUSEADDR", socket.SO_REUSEPORT)  # as lenient as macOS
    other = socket.create_server(("127.0.0.1", 0), reuse_port=True)
    with other, pytest.raises(InvalidArgument, match="in use"):
        port.Port(*other.getsockname())
