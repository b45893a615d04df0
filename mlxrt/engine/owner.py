"""The one thread that touches MLX, whose streams and lazy arrays belong to a thread."""

import atexit
import logging
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import cache
from typing import Protocol, TypeVar

from mlxrt.errors import ModelClosed

T = TypeVar("T")
log = logging.getLogger("mlxrt")


class Worker(Protocol):
    @property
    def busy(self) -> bool: ...

    def advance(self) -> None: ...

    def pause(self) -> None: ...

    def close(self) -> None: ...


class Owner:
    """Runs calls from other threads between the steps of its workers."""

    def __init__(self) -> None:
        self.workers: list[Worker] = []
        # SimpleQueue.put is re-entrant, so finalisers may post.
        self._calls: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._last: Worker | None = None
        self._running = True
        self._thread = threading.Thread(target=self._serve, name="mlxrt", daemon=True)
        self._thread.start()
        atexit.register(self._shut_down)

    @property
    def is_current(self) -> bool:
        return threading.current_thread() is self._thread

    def post(self, function: Callable[[], object]) -> None:
        self._calls.put(function)

    def call(self, function: Callable[[], T]) -> T:
        if self.is_current:
            return function()
        if not self._running:
            raise ModelClosed("the interpreter is exiting")
        future: Future[T] = Future()

        def run() -> None:
            try:
                future.set_result(function())
            except BaseException as error:
                future.set_exception(error)

        self.post(run)
        return future.result()

    def turn_to(self, worker: Worker | None) -> None:
        """Let the last worker finish its pass before another begins.

        MLX raises a pass's error once, to whoever waits next, and that must be its own worker.
        """
        last, self._last = self._last, worker
        if last is not None and last is not worker:
            last.pause()

    def call_unless_exiting(self, function: Callable[[], object]) -> None:
        """For closing things, which exiting has done already."""
        if self._running:
            self.call(function)

    def _serve(self) -> None:
        while True:
            idle = not any(worker.busy for worker in self.workers)
            # Only the calls already here: a stream of new ones must not hold up the step.
            for _ in range(max(self._calls.qsize(), idle)):
                _survive(self._calls.get())
            self._advance()

    def _advance(self) -> None:
        for worker in list(self.workers):
            if worker.busy:
                self.turn_to(worker)
                _survive(worker.advance)

    def _shut_down(self) -> None:
        """Close the workers, then leave the thread asleep.

        The process aborts if the interpreter exits during a pass, or while this thread ends and
        runs MLX's thread-local destructors.
        """
        stopped = threading.Event()

        def stop() -> None:
            for worker in list(self.workers):
                _survive(worker.close)
            self._running = False
            stopped.set()
            threading.Event().wait()

        self.post(stop)
        stopped.wait()


def _survive(function: Callable[[], object]) -> None:
    try:
        function()
    except Exception:
        log.exception("unexpected error on the engine thread")


_creating = threading.Lock()
_create = cache(Owner)


def owner() -> Owner:
    with _creating:
        return _create()
