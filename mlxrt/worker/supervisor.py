"""A `Loader` in a worker process, which is watched, and replaced when it crashes or hangs."""

import logging
import math
import multiprocessing
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import wait
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from mlxrt.api.backend import Backend, BackendLost
from mlxrt.api.loader import STALL_SECONDS, FittedContext, Listing, Loader, LoaderStatus, Traits
from mlxrt.errors import ModelClosed
from mlxrt.worker import host
from mlxrt.worker.channel import LOADER
from mlxrt.worker.proxy import Client, WorkerBackend

SILENCE_SECONDS = 30.0  # a swapping Mac can hold the interpreter lock for many seconds
POLL_SECONDS = 0.5
IDLE_POLL_SECONDS = 2.0
FREE_RESTARTS = 3  # of workers in a row that die young; then each wait doubles
YOUNG_SECONDS = 60.0
LONGEST_WAIT_SECONDS = 60.0

log = logging.getLogger("mlxrt.server")


class _Worker:
    """One process's life. `on_loss` hears of its end before any caller does."""

    def __init__(self, make_loader: Callable[[], Loader], on_loss: Callable[[str], None]) -> None:
        ours, theirs = socket.socketpair()
        # Metal and MLX's threads do not survive a fork.
        context = multiprocessing.get_context("spawn")
        self._process = context.Process(target=host.main, args=(theirs, make_loader))
        _leave_deleted_folder()
        with theirs:
            self._process.start()
        self.client = Client(ours, lambda failure: self.kill(f"failed: {failure}"))
        self._ping = self.client.ask(LOADER, "ping")
        self.started = time.monotonic()
        self._on_loss = on_loss
        self._killed_for: str | None = None
        self._status = LoaderStatus()
        self._missed = 0  # polls are counted, not timed: the server's own sleep is not silence
        self._listener = threading.Thread(target=self._listen, name="mlxrt-listen", daemon=True)
        self._listener.start()
        threading.Thread(target=self._watch, name="mlxrt-watch", daemon=True).start()

    @property
    def has_started(self) -> bool:
        """Whether it got as far as to have a loader."""
        return self._ping.done() and self._ping.exception() is None

    def status(self) -> LoaderStatus:
        """The worker's own answer, or its last one if it is slow to give another."""
        if not self._missed:
            with suppress(Exception):  # `_watch` deals with it
                self._status = self.client.ask(LOADER, "status").result(POLL_SECONDS)
        return self._status

    def kill(self, reason: str) -> None:
        self._killed_for = self._killed_for or reason
        self._process.kill()
        self.client.channel.close()  # a process that waits for the GPU may be slow to die

    def join(self) -> None:
        self._listener.join()

    def _watch(self) -> None:
        with suppress(BackendLost):
            while True:
                answer = self.client.ask(LOADER, "status")
                while not wait([answer], POLL_SECONDS).done:
                    self._missed += 1
                    if self._missed * POLL_SECONDS > SILENCE_SECONDS:
                        self.kill(f"did not answer for {SILENCE_SECONDS:.0f} s")
                self._missed = 0
                if answer.exception() is None:
                    self._status = status = answer.result()
                    if status.failure:
                        self.kill(f"failed: {status.failure}")
                    elif status.seconds_since_progress > STALL_SECONDS:
                        self.kill(f"made no progress for {STALL_SECONDS:.0f} s")
                is_busy = any(each.running for each in self._status.models.values())
                time.sleep(POLL_SECONDS if is_busy else IDLE_POLL_SECONDS)

    def _listen(self) -> None:
        try:
            self.client.listen()
        finally:
            self._process.join(2)  # for its exit code
            self._process.kill()
            self._process.join(10)  # for its memory, which the next worker needs
            reason = f"the worker process {self._killed_for or _fate(self._process.exitcode)}"
            self._on_loss(reason)
            self.client.fail(BackendLost(reason, self._process.pid or 0))


class Supervisor:
    """Keeps a worker running from the first call on. `make_loader` is pickled, and called there."""

    recovers = True

    def __init__(self, make_loader: Callable[[], Loader]) -> None:
        self._make_loader = make_loader
        self._lock = threading.Lock()
        self._worker: _Worker | None = None
        self._closed = False
        self._young_deaths = 0
        self._last_reason = ""
        self._not_before = 0.0
        self._start_failure: str | None = None  # stands until a worker has started

    def locate(self, name: str) -> Listing:
        return cast(Listing, self._client().ask(LOADER, "locate", name).result())

    def on_disk(self, folders: Sequence[str] = ()) -> list[Listing]:
        return cast(list[Listing], self._client().ask(LOADER, "on_disk", folders).result())

    def traits(self, listing: Listing) -> Traits:
        return cast(Traits, self._client().ask(LOADER, "traits", listing).result())

    def context(self, listing: Listing, options: Mapping[str, Any]) -> FittedContext:
        return cast(FittedContext, self._client().ask(LOADER, "context", listing, options).result())

    def expect(self, ticket: int, priority: int | None) -> None:
        self._client().ask(LOADER, "expect", ticket, priority).result()

    def load(
        self, listing: Listing, options: Mapping[str, Any], ticket: int | None = None
    ) -> WorkerBackend:
        client = self._client()
        return WorkerBackend(client, *client.ask(LOADER, "load", listing, options, ticket).result())

    def has_lost(self, backend: Backend) -> bool:
        return isinstance(backend, WorkerBackend) and backend.client.loss is not None

    def status(self) -> LoaderStatus:
        """Replaces a lost worker, so that one which cannot start shows before it is needed."""
        with self._lock:
            if self._last_reason and not self._closed:
                self._start_worker()
            running = self._worker
            outage = self._outage()
        status = running.status() if running else LoaderStatus()
        return replace(status, failure=status.failure or outage)

    def close(self) -> None:
        """Close the backends first, if what they hold should reach the disk."""
        with self._lock:
            self._closed = True
            running = self._worker
        if running:
            running.kill("was shut down")
            running.join()

    def _client(self) -> Client:
        with self._lock:
            if self._closed:
                raise ModelClosed("the server is shutting down")
            self._start_worker()
            outage = self._outage()
            if outage:
                raise ModelClosed(outage)
            assert self._worker
            return self._worker.client

    def _start_worker(self) -> None:
        if self._worker is None and not self._backing_off():
            try:
                self._worker = _Worker(self._make_loader, self._note_loss)
            except OSError as error:
                self._start_failure = f"the worker process cannot start: {error}"
                self._count_death(self._start_failure, is_young=True)

    def _outage(self) -> str | None:
        """Why no request can be served just now, if so."""
        if self._worker and self._worker.has_started:
            self._start_failure = None
        return self._backing_off() or self._start_failure

    def _backing_off(self) -> str | None:
        seconds = self._not_before - time.monotonic()
        if seconds <= 0:
            return None
        return (
            f"{self._last_reason}, the last of {self._young_deaths} crashes in a row; "
            f"the next start is in {math.ceil(seconds)} s"
        )

    def _note_loss(self, reason: str) -> None:
        with self._lock:
            lost = self._worker
            self._worker = None
            if self._closed or lost is None:
                return
            self._start_failure = None if lost.has_started else reason
            self._count_death(reason, is_young=time.monotonic() - lost.started < YOUNG_SECONDS)

    def _count_death(self, reason: str, *, is_young: bool) -> None:
        self._young_deaths = self._young_deaths + 1 if is_young else 1
        self._last_reason = reason
        excess = self._young_deaths - FREE_RESTARTS
        if excess > 0:
            seconds = min(2 ** min(excess, 10), LONGEST_WAIT_SECONDS)
            self._not_before = time.monotonic() + seconds
        log.error("Crash: %s", self._backing_off() or f"{reason}; models load again on demand")


def _leave_deleted_folder() -> None:
    """A process cannot be spawned from one."""
    try:
        Path.cwd()
    except FileNotFoundError:
        os.chdir("/")


def _fate(exit_code: int | None) -> str:
    if exit_code is None or exit_code >= 0:
        return f"exited with code {exit_code}"
    name = signal.strsignal(-exit_code)
    hint = ", as when the system runs out of memory" if -exit_code == signal.SIGKILL else ""
    return f"was ended by signal {-exit_code} ({name}){hint}"
