"""The worker's side: answers the server's calls with a loader and its backends."""

import faulthandler
import os
import signal
import socket
import threading
import traceback
import warnings
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from itertools import count

from mlxrt.api.backend import Backend
from mlxrt.api.loader import Loader, LoaderStatus
from mlxrt.api.reply import Chunk
from mlxrt.api.stream import Stream
from mlxrt.errors import EngineFailure, MlxrtError, ModelClosed
from mlxrt.worker.channel import LOADER, Answer, Call, Cancel, Channel, Delivery

_FROZEN_SECONDS = 60


class Host:
    """Serves one channel. It answers `status` even before `loader` is set."""

    def __init__(self, connection: socket.socket) -> None:
        self.loader: Future[Loader] = Future()
        self._channel = Channel(connection)
        self._backends: dict[int, Backend] = {}
        self._streams: dict[int, Stream] = {}
        self._stream_numbers = count()

    def serve(self) -> None:
        for message in self._channel.receive():
            match message:
                case Cancel(number) if stream := self._streams.get(number):
                    stream.close()
                case Call(method="status"):
                    self._answer(message)
                case Call():  # as many threads as the server has waiting for an answer
                    threading.Thread(target=self._answer, args=(message,), daemon=True).start()

    def _answer(self, call: Call) -> None:
        started: dict[int, Stream] = {}

        def refer(value: object) -> object:
            if type(value) is not Stream:
                return None
            number = next(self._stream_numbers)
            started[number] = self._streams[number] = value
            return number, value.prompt_tokens, value.unenforced

        try:
            self._channel.send(Answer(call.number, self._run(call)), refer)
        except (MlxrtError, OSError) as error:
            self._channel.send(Answer(call.number, error=error))
        except BaseException:  # it may not pickle; a Rust library's panic is no Exception
            self._channel.send(Answer(call.number, error=RuntimeError(traceback.format_exc())))
        for number, stream in started.items():
            stream._mailbox.forward(partial(self._deliver, number))

    def _run(self, call: Call) -> object:
        if call.method == "status" and not (self.loader.done() and not self.loader.exception()):
            return LoaderStatus()
        target = self.loader.result() if call.target == LOADER else self._backends.get(call.target)
        if target is None:
            raise ModelClosed("the model is closed")
        if call.method == "ping":
            return None
        result = getattr(target, call.method)(*call.arguments)
        if call.method == "close":
            self._backends.pop(call.target, None)
        elif call.method == "load":
            self._backends[call.number] = result
            return call.number, result.name, result.info, result.context_length, result.defaults
        return result

    def _deliver(self, number: int, item: Chunk | MlxrtError) -> None:
        self._channel.post(Delivery(number, item))
        if not isinstance(item, Chunk) or item.reply:
            del self._streams[number]


def main(connection: socket.socket, make_loader: Callable[[], Loader]) -> None:
    """The worker process. It ends when the server closes the channel, or dies."""
    # In a group of its own, a stopped worker is hung up on by the kernel once the server is gone.
    os.setpgid(0, 0)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGTTOU):
        signal.signal(number, signal.SIG_IGN)  # the server first lets replies finish
    faulthandler.enable()
    warnings.formatwarning = lambda message, *_, **__: f"mlxrt: warning: {message}\n"
    host = Host(connection)

    def serve() -> None:
        try:
            host.serve()
        finally:
            os._exit(0)  # without waiting for a pass, which may never end

    serving = threading.Thread(target=serve, name="mlxrt-calls", daemon=True)
    serving.start()
    try:
        host.loader.set_result(make_loader())
    except MlxrtError as error:
        host.loader.set_exception(error)
    except Exception as error:
        host.loader.set_exception(EngineFailure(f"it cannot start: {error!r}"))
    while True:
        # Ends the process if native code keeps the interpreter lock, even with the server gone.
        signal.alarm(_FROZEN_SECONDS)
        serving.join(_FROZEN_SECONDS / 4)
