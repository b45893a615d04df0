"""The served models: loaded on demand under one budget, and never unloaded under a request."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

from mlxrt.api.stats import Stats
from mlxrt.errors import OutOfMemory
from mlxrt.loading.source import Source
from mlxrt.model import Model
from mlxrt.server.refusal import Refusal, log
from mlxrt.server.threads import in_thread

T = TypeVar("T")


@dataclass(eq=False)
class Entry:
    """One served model, loaded or not."""

    source: Source
    model: Model | None = None
    leases: int = 0
    last_used: float = 0.0
    keep_alive: float = math.inf
    leaving: bool = False  # chosen to make room, so new requests queue behind its successor
    waiters: list[asyncio.Future[None]] = field(default_factory=list)
    idle: asyncio.Event = field(default_factory=asyncio.Event)
    timer: asyncio.TimerHandle | None = None

    @property
    def name(self) -> str:
        return self.source.name.rstrip("/")

    @property
    def context_length(self) -> int:
        return (self.model or self.source).context_length

    @property
    def vision(self) -> bool:
        return self.model.info.vision if self.model else self.source.has_vision

    @property
    def seconds_left(self) -> float:
        return self.keep_alive - (0 if self.leases else time.monotonic() - self.last_used)


class Pool:
    """Used from the event loop only. Loads and unloads take turns, first come first served."""

    def __init__(
        self,
        sources: Sequence[Source],
        load: Callable[[Source], Model],
        *,
        default: str | None = None,
        idle_unload: float = math.inf,
        pinned: bool = False,
    ) -> None:
        self.entries = [Entry(source) for source in sources]
        self.default = self.entries[0] if len(self.entries) == 1 else None
        if default is not None:
            self.default = self.find(default, exactly=True)
        self._load_source = load
        self._idle_unload = idle_unload
        self._pinned = pinned  # its ranks exit when the model closes
        self._preemptions = 0
        self._turn = asyncio.Lock()
        self._tasks: set[asyncio.Task[None]] = set()

    def find(self, name: str, *, exactly: bool = False) -> Entry:
        """A name is only ever compared with the served ones: it opens and fetches nothing."""
        wanted = name.removesuffix(":latest").lower()
        for matches in (
            [entry for entry in self.entries if entry.name == name],
            [entry for entry in self.entries if entry.name.lower() == wanted],
            [entry for entry in self.entries if entry.name.lower().endswith("/" + wanted)],
        ):
            if len(matches) == 1:
                return matches[0]
        if self.default is not None and not exactly:
            return self.default
        served = ", ".join(entry.name for entry in self.entries)
        message = f"model {name[:200]!r} is not served here; choose one of: {served}"
        raise Refusal(message, status=404, code="model_not_found")

    def stats(self) -> dict[str, Stats]:
        return {entry.name: entry.model.stats() for entry in self.entries if entry.model}

    @asynccontextmanager
    async def lease(
        self, entry: Entry, start: Callable[[Model], T], keep_alive: float | None = None
    ) -> AsyncIterator[T]:
        """Keeps the model loaded, and yields what `start` made of it on a worker thread."""

        async def attempt() -> T:
            model = entry.model
            assert model is not None
            return await in_thread(lambda: start(model))

        keep_alive = self._granted(keep_alive)
        await self._acquire(entry)
        entry.keep_alive = keep_alive
        try:
            try:
                started = await attempt()
            except OutOfMemory as error:
                if not self._others_hold(entry, error):
                    raise
                # Whoever has the turn may be waiting for this very lease to end.
                self._release(entry)
                try:
                    async with self._turn:
                        await self._load(entry)
                        started = await self._with_room(entry, attempt)
                finally:
                    entry.leases += 1
            yield started
        finally:
            self._release(entry)

    async def use(
        self, entry: Entry, work: Callable[[Model], T], keep_alive: float | None = None
    ) -> T:
        async with self.lease(entry, work, keep_alive) as result:
            return result

    async def unload(self, entry: Entry) -> None:
        """Unloads now if the model is idle, or else when its last request ends."""
        entry.keep_alive = self._granted(0)
        await self._expire(entry)

    def relieve(self) -> None:
        """Unloads an idle model once a reply is paused, or KV fills half of what weights leave.

        Replies would otherwise wait or be cut short for the sake of a model that nobody uses.
        """
        stats = self.stats().values()
        before, self._preemptions = self._preemptions, sum(s.preemptions for s in stats)
        idle = [entry for entry in self.entries if entry.model and not entry.leases]
        if 0 < len(idle) < len(stats) and not self._turn.locked():
            room = max(s.memory_limit for s in stats) - sum(s.weight_bytes for s in stats)
            if self._preemptions > before or sum(s.kv_bytes for s in stats) > room / 2:
                self._spawn(self.unload(min(idle, key=lambda entry: entry.last_used)))

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        async with self._turn:
            for entry in self.entries:
                await self._close(entry)

    def _granted(self, keep_alive: float | None) -> float:
        if self._pinned and keep_alive == 0:
            raise Refusal("a model that is split over ranks cannot unload: leave out keep_alive")
        return self._idle_unload if keep_alive is None or self._pinned else keep_alive

    async def _acquire(self, entry: Entry) -> None:
        if entry.model is not None and not entry.leaving:
            entry.leases += 1
            return
        grant = asyncio.get_running_loop().create_future()
        entry.waiters.append(grant)
        if len(entry.waiters) == 1:
            self._spawn(self._admit(entry))
        try:
            await grant
        except asyncio.CancelledError:
            if not grant.cancelled() and grant.exception() is None:
                self._release(entry)
            raise

    async def _admit(self, entry: Entry) -> None:
        """Loads once for all who wait, so that a swap serves a batch and not one request."""
        async with self._turn:
            failure = None
            try:
                if not all(grant.cancelled() for grant in entry.waiters):
                    await self._load(entry)
            except Exception as error:
                failure = error
            waiters, entry.waiters = entry.waiters, []
            for grant in (grant for grant in waiters if not grant.cancelled()):
                if failure is None:
                    entry.leases += 1
                    grant.set_result(None)
                else:
                    grant.set_exception(failure)

    def _release(self, entry: Entry) -> None:
        entry.leases -= 1
        if entry.leases == 0:
            entry.idle.set()
            self._start_idling(entry)

    def _start_idling(self, entry: Entry) -> None:
        entry.last_used = time.monotonic()
        if entry.timer is not None:
            entry.timer.cancel()
        if entry.keep_alive < math.inf:
            # A little late, as timers may fire a clock tick early.
            entry.timer = asyncio.get_running_loop().call_later(
                entry.keep_alive + 0.01, lambda: self._spawn(self._expire(entry))
            )

    async def _expire(self, entry: Entry) -> None:
        if entry.leases == 0:
            async with self._turn:
                if entry.leases == 0 and entry.seconds_left <= 0:
                    await self._close(entry)

    async def _load(self, entry: Entry) -> None:
        def load() -> None:
            began = time.monotonic()
            entry.model = self._load_source(entry.source)
            log.info("Loaded %s in %.1f s", entry.name, time.monotonic() - began)

        if entry.model is None:
            entry.keep_alive = self._idle_unload
            await self._with_room(entry, lambda: in_thread(load))
            self._start_idling(entry)  # in case everyone who wanted it has left

    async def _with_room(self, entry: Entry, attempt: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Repeats `attempt`, unloading one other model each time that it is short of memory."""
        while True:
            try:
                return await attempt()
            except OutOfMemory as error:
                if not self._others_hold(entry, error):
                    raise
            await self._close(min(self._others(entry), key=lambda e: (e.leases > 0, e.last_used)))

    def _others(self, entry: Entry) -> list[Entry]:
        return [other for other in self.entries if other is not entry and other.model is not None]

    def _others_hold(self, entry: Entry, error: OutOfMemory) -> bool:
        """Whether the other models' memory would make up the shortfall."""
        stats = [other.model.stats() for other in self._others(entry) if other.model]
        held = sum(each.weight_bytes + each.kv_bytes + each.prefix_bytes for each in stats)
        return bool(stats) and error.needed <= error.available + held

    async def _close(self, entry: Entry) -> None:
        entry.leaving = True
        try:
            if entry.leases:
                log.info("Waiting for the requests to %s, to unload it", entry.name)
            while entry.leases:
                entry.idle.clear()
                await entry.idle.wait()
            model, entry.model = entry.model, None
            if model is not None:
                await in_thread(model.close)
                log.info("Unloaded %s", entry.name)
        finally:
            entry.leaving = False

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
