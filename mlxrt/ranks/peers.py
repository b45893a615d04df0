"""Watches the backend's own sockets, and never reads or writes their data.

The ring backend spins while it waits, and after it has reported a lost peer once, every later
collective waits for ever. So ranks sleep on these sockets, and learn of a death from them.
"""

import os
import select
import socket
import sys

import psutil

_KEEP_IDLE = getattr(socket, "TCP_KEEPALIVE" if sys.platform == "darwin" else "TCP_KEEPIDLE")
_KEEP_ALIVE = {_KEEP_IDLE: 10, socket.TCP_KEEPINTVL: 5, socket.TCP_KEEPCNT: 4}


class Peers:
    def __init__(self, ports: frozenset[int]) -> None:
        self._sockets = [
            socket.socket(fileno=os.dup(each.fd))
            for each in psutil.Process().net_connections("tcp")
            if each.laddr and each.raddr and ports & {each.laddr.port, each.raddr.port}
        ]
        for each in self._sockets:  # a machine that loses its power or its cable closes nothing
            each.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for option, value in _KEEP_ALIVE.items():
                each.setsockopt(socket.IPPROTO_TCP, option, value)

    def sleep(self, seconds: float) -> None:
        """Return early if a neighbour sends something."""
        select.select(self._sockets, [], [], seconds)

    def any_gone(self) -> bool:
        return any(map(_is_closed, self._sockets))


def _is_closed(connection: socket.socket) -> bool:
    try:
        return not connection.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
    except BlockingIOError:
        return False
    except OSError:
        return True
