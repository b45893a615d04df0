"""A `Loader` in a worker process, which is watched, and replaced when it crashes or hangs."""

import logging
import math
import multiprocessing
import signal
import socket
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import wait
from contextlib import suppress
from dataclasses import replace
from typing import Any, cast

from mlxrt.api.backend import Backend, BackendLost
from mlxrt.api.loader import STALL_SECONDS, Abilities, Listing, Loader, LoaderStatus
from mlxrt.errors import ModelClosed
from mlxrt.worker import host
from mlxrt.worker.channel import LOADER
from mlxrt.worker.proxy import Client, WorkerBackend

SILENCE_SECONDS = 30.0  # a swapping Mac can hold the interpreter lock for many seconds
POLL_SECONDS = 0.5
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
        with theirs:
            self._process.start()
        self.client = Client(ours)
        self.started = time.monotonic()
        self._on_loss = on_loss
        self._killed_for: str | None = None
        self._status = LoaderStatus()
        self._missed = 0  # polls are counted, not timed: the server's own sleep is not silence
        self._listener = threading.Thread(target=self._listen, name="mlxrt-listen", daemon=True)
        self._listener.start()
        threading.Thread(target=self._watch, name="mlxrt-watch", daemon=True).start()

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
                time.sleep(POLL_SECONDS)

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
    """Starts a worker when one is needed. `make_loader` is pickled, and called there."""

    recovers = True

    def __init__(self, make_loader: Callable[[], Loader]) -> None:
        self._make_loader = make_loader
        self._lock = threading.Lock()
        self._worker: _Worker | None = None
        self._closed = False
        self._young_deaths = 0
        self._last_reason = ""
        self._not_before = 0.0

    def locate(self, name: str) -> Listing:
        return cast(Listing, self._client().ask(LOADER, "locate", name).result())

    def on_disk(self) -> list[Listing]:
        return cast(list[Listing], self._client().ask(LOADER, "on_disk").result())

    def abilities(self, listing: Listing) -> Abilities:
        return cast(Abilities, self._client().ask(LOADER, "abilities", listing).result())

    def load(self, listing: Listing, options: Mapping[str, Any]) -> WorkerBackend:
        client = self._client()
        return WorkerBackend(client, *client.ask(LOADER, "load", listing, options).result())

    def has_lost(self, backend: Backend) -> bool:
        return isinstance(backend, WorkerBackend) and backend.client.loss is not None

    def status(self) -> LoaderStatus:
        running = self._worker
        status = running.status() if running else LoaderStatus()
        return replace(status, failure=status.failure or self._backing_off())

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
            reason = self._backing_off()
            if reason:
                raise ModelClosed(reason)
            self._worker = self._worker or _Worker(self._make_loader, self._note_loss)
            return self._worker.client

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
            young = time.monotonic() - lost.started < YOUNG_SECONDS
            self._young_deaths = self._young_deaths + 1 if young else 1
            self._last_reason = reason
            excess = self._young_deaths - FREE_RESTARTS
            if excess > 0:
                seconds = min(2 ** min(excess, 10), LONGEST_WAIT_SECONDS)
                self._not_before = time.monotonic() + seconds
        log.error("Crash: %s", self._backing_off() or f"{reason}; models load again on demand")


def _fate(exit_code: int | None) -> str:
    if exit_code is None or exit_code >= 0:
        return f"exited with code {exit_code}"
    name = signal.strsignal(-exit_code)
    hint = ", as when the system runs out of memory" if -exit_code == signal.SIGKILL else ""
    return f"was ended by signal {-exit_code} ({name}){hint}"
