"""Messages between the server and its worker: pickles, over a socket that only they hold."""

import io
import pickle
import queue
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from mlxrt.api.reply import Chunk
from mlxrt.errors import GenerationError, MlxrtError

LOADER = 0  # the target of calls to the loader; a backend goes by the call that loaded it
_BUFFER_BYTES = 2**20  # macOS gives 8 KiB, and each refill waits for the interpreter lock


class Call(NamedTuple):
    number: int
    target: int
    method: str
    arguments: tuple[object, ...]


class Answer(NamedTuple):
    number: int
    result: object = None
    error: BaseException | None = None


class Cancel(NamedTuple):
    stream: int


class Delivery(NamedTuple):
    stream: int
    item: Chunk | MlxrtError


class Channel:
    """Sending never blocks and takes no lock, so the engine's thread and finalisers may send."""

    def __init__(self, connection: socket.socket) -> None:
        for buffer in (socket.SO_SNDBUF, socket.SO_RCVBUF):
            with suppress(OSError):
                connection.setsockopt(socket.SOL_SOCKET, buffer, _BUFFER_BYTES)
        self._connection = connection
        self._outbox: queue.SimpleQueue[bytes | Cancel | Delivery | None] = queue.SimpleQueue()
        threading.Thread(target=self._write, name="mlxrt-send", daemon=True).start()

    def send(self, message: Call | Answer, refer: Callable[[Any], object] | None = None) -> None:
        """Pickles now, so that a failure is the caller's. `refer` may stand in for an object."""
        file = io.BytesIO()
        pickler = pickle.Pickler(file, pickle.HIGHEST_PROTOCOL)
        if refer:
            pickler.persistent_id = refer  # type: ignore[method-assign]
        pickler.dump(message)
        self._outbox.put(file.getvalue())

    def post(self, message: Cancel | Delivery) -> None:
        """Leaves even the pickling to the channel's thread."""
        self._outbox.put(message)

    def receive(self, resolve: Callable[[Any], object] | None = None) -> Iterator[object]:
        """The messages, until either end closes. `resolve` undoes the sender's `refer`."""
        try:
            with self._connection.makefile("rb") as file:
                while True:
                    unpickler = pickle.Unpickler(file)
                    if resolve:
                        unpickler.persistent_load = resolve  # type: ignore[method-assign]
                    yield unpickler.load()
        except (EOFError, OSError, pickle.UnpicklingError):
            return
        finally:
            self._outbox.put(None)

    def close(self) -> None:
        with suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)

    def _write(self) -> None:
        with self._connection, suppress(OSError):
            while True:
                # A step's chunks go in one write.
                batch = [self._outbox.get() for _ in range(max(self._outbox.qsize(), 1))]
                self._connection.sendall(b"".join(map(_pickled, filter(None, batch))))
                if None in batch:
                    return


def _pickled(message: bytes | Cancel | Delivery) -> bytes:
    try:
        return message if isinstance(message, bytes) else pickle.dumps(message)
    except RecursionError:  # of a reply's parsed JSON
        assert isinstance(message, Delivery)
        error = GenerationError("the reply is nested too deeply")
        return pickle.dumps(Delivery(message.stream, error))
