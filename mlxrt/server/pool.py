"""The served models: loaded on demand under one budget, and never unloaded under a request."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeVar

from mlxrt.api.backend import Backend, BackendLost
from mlxrt.api.loader import Loader, LoaderStatus
from mlxrt.errors import InvalidArgument, OutOfMemory, wrong_task
from mlxrt.server.refusal import Refusal, log
from mlxrt.server.served import RERANK_TAG, ServedModel, plain_name
from mlxrt.server.threads import in_thread

T = TypeVar("T")


class ModelPool:
    """Used from the event loop only. Loads and unloads take turns, first come first served."""

    def __init__(
        self,
        loader: Loader,
        models: Sequence[ServedModel],
        *,
        default: str | None = None,
        idle_unload: float = math.inf,
        pinned: bool = False,
    ) -> None:
        self.loader = loader
        self.models = [each for served in models for each in served.by_task()]
        self.status = LoaderStatus()  # as of the last `refresh`
        _check_adapter_names(self.models)
        # With adapters there is a choice, and a mistyped name must not get the base's reply.
        is_alone = len(self.models) == 1 and not self.models[0].adapters
        self.default = self.models[0] if is_alone else None
        self._default_name = default or ""
        if default is not None:
            self.default = self.find(default, task=None, exactly=True)
        # A thread of its own, so that /health never queues behind prompts being tokenised.
        self._watcher = ThreadPoolExecutor(1, "mlxrt-status")
        self._idle_unload = idle_unload
        self._pinned = pinned  # its ranks exit when the model closes
        self._preemptions = 0
        self._turn = asyncio.Lock()
        self._tasks: set[asyncio.Task[None]] = set()

    def find(
        self, name: str, *, task: str | None = "generate", exactly: bool = False
    ) -> ServedModel:
        """A name is only ever compared with the served ones: it opens and fetches nothing.

        An unknown one reaches the default, or the only model for the `task`. None is any task.
        """
        able = [served for served in self.models if served.listing.task == (task or "generate")]
        found = self._named(name)
        if not found and not exactly and (task != "embed" or self._stands_in(name, able)):
            if self.default and (self.default in able or not task):
                found = self.default
            elif (len(able) == 1 and not able[0].adapters) or (task and not able):
                found = (able or self.models)[0]  # with none, the refusal below says why
        if not found:
            names = ", ".join(
                n for m in (task and able) or self.models for n in (m.name, *m.adapters)
            )
            message = f"model {name[:200]!r} is not served here; choose one of: {names}"
            raise Refusal(message, status=404, code="model_not_found")
        if task == "rerank":
            found = self._named(found.name + RERANK_TAG) or found
        if task and found.listing.task != task:
            cure = f"such as {able[0].name}" if able else "which this server lacks: add a --model"
            raise Refusal(f"{wrong_task(found.name, found.listing.task, task)}, {cure}")
        return found

    def _stands_in(self, name: str, embedders: Sequence[ServedModel]) -> bool:
        """Another model's vectors would spoil an index, so one must have been chosen for that."""
        is_chosen = bool(self._default_name) and self.default in embedders
        return is_chosen or not name or not embedders

    def adapter_for(self, name: str) -> str | None:
        """The adapter that a request for this model name gets."""
        name = name if self._named(name) else self._default_name
        return served.adapter_named(name) if (served := self._named(name)) else None

    def _named(self, name: str) -> ServedModel | None:
        wanted = plain_name(name)
        for matches in (
            [served for served in self.models if served.name == name],
            [served for served in self.models if served.adapter_named(name)],
            [served for served in self.models if {wanted, name.lower()} & set(served.aliases)],
            [served for served in self.models if served.name.lower() == wanted],
            [served for served in self.models if served.name.lower().endswith("/" + wanted)],
        ):
            if len(matches) == 1:
                return matches[0]
        return None

    async def refresh(self) -> LoaderStatus:
        loop = asyncio.get_running_loop()
        self.status = await loop.run_in_executor(self._watcher, self.loader.status)
        self._forget_lost()
        return self.status

    @asynccontextmanager
    async def lease(
        self, served: ServedModel, start: Callable[[Backend], T], keep_alive: float | None = None
    ) -> AsyncIterator[T]:
        """Keeps the model loaded, and yields what `start` made of it on a worker thread."""

        async def attempt() -> T:
            backend = served.backend
            if backend is None:
                raise BackendLost(f"{served.name} was lost with its worker process", 0)
            return await in_thread(lambda: start(backend))

        keep_alive = self._granted(keep_alive)
        await self._acquire(served)
        served.keep_alive = keep_alive
        try:
            try:
                started = await attempt()
            except OutOfMemory as error:
                if not await self._others_hold(served, error):
                    raise
                # Whoever has the turn may be waiting for this very lease to end.
                self._release(served)
                try:
                    async with self._turn:
                        await self._load(served)
                        started = await self._with_room(served, attempt)
                finally:
                    served.leases += 1
            yield started
        finally:
            self._release(served)

    async def use(
        self, served: ServedModel, work: Callable[[Backend], T], keep_alive: float | None = None
    ) -> T:
        with suppress(BackendLost):  # then once more, in the next worker
            async with self.lease(served, work, keep_alive) as result:
                return result
        async with self.lease(served, work, keep_alive) as result:
            return result

    async def unload(self, served: ServedModel) -> None:
        """Unloads now if the model is idle, or else when its last request ends."""
        served.keep_alive = self._granted(0)
        await self._expire(served)

    def unload_idle_if_short(self) -> None:
        """Unloads an idle model once a reply is paused, or KV fills half of what weights leave.

        Replies would otherwise wait or be cut short for the sake of a model that nobody uses.
        """
        stats = self.status.models.values()
        before = self._preemptions
        self._preemptions = sum(s.preemptions for s in stats)
        idle = [served for served in self.models if served.backend and not served.leases]
        if 0 < len(idle) < len(stats) and not self._turn.locked():
            room = max(s.memory_limit for s in stats) - sum(s.weight_bytes for s in stats)
            if self._preemptions > before or sum(s.kv_bytes for s in stats) > room / 2:
                self._spawn(self.unload(min(idle, key=lambda served: served.last_used)))

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        async with self._turn:
            for served in self.models:
                await self._close(served)

    def _granted(self, keep_alive: float | None) -> float:
        if self._pinned and keep_alive == 0:
            raise Refusal("a model that is split over ranks cannot unload: leave out keep_alive")
        return self._idle_unload if keep_alive is None or self._pinned else keep_alive

    def _forget_lost(self) -> None:
        for served in self.models:
            if served.backend and self.loader.has_lost(served.backend):
                served.backend = None

    async def _acquire(self, served: ServedModel) -> None:
        self._forget_lost()
        if served.backend is not None and not served.leaving:
            served.leases += 1
            return
        grant = asyncio.get_running_loop().create_future()
        served.waiters.append(grant)
        if len(served.waiters) == 1:
            self._spawn(self._admit(served))
        try:
            await grant
        except asyncio.CancelledError:
            if not grant.cancelled() and grant.exception() is None:
                self._release(served)
            raise

    async def _admit(self, served: ServedModel) -> None:
        """Loads once for all who wait, so that a swap serves a batch and not one request."""
        async with self._turn:
            failure = None
            try:
                if not all(grant.cancelled() for grant in served.waiters):
                    await self._load(served)
            except Exception as error:
                failure = error
            waiters = served.waiters
            served.waiters = []
            for grant in (grant for grant in waiters if not grant.cancelled()):
                if failure is None:
                    served.leases += 1
                    grant.set_result(None)
                else:
                    grant.set_exception(failure)

    def _release(self, served: ServedModel) -> None:
        served.leases -= 1
        if served.leases == 0:
            served.idle.set()
            self._start_idling(served)

    def _start_idling(self, served: ServedModel) -> None:
        served.last_used = time.monotonic()
        if served.timer is not None:
            served.timer.cancel()
        if served.keep_alive < math.inf:
            # A little late, as timers may fire a clock tick early.
            served.timer = asyncio.get_running_loop().call_later(
                served.keep_alive + 0.01, lambda: self._spawn(self._expire(served))
            )

    async def _expire(self, served: ServedModel) -> None:
        if served.leases == 0:
            async with self._turn:
                if served.leases == 0 and served.seconds_left <= 0:
                    await self._close(served)

    async def _load(self, served: ServedModel) -> None:
        def load() -> None:
            began = time.monotonic()
            served.backend = served.load(self.loader)
            log.info("Loaded %s in %.1f s", served.name, time.monotonic() - began)

        self._forget_lost()
        if served.backend is None:
            served.keep_alive = self._idle_unload
            await self._with_room(served, lambda: in_thread(load))
            self._start_idling(served)  # in case everyone who wanted it has left

    async def _with_room(
        self, served: ServedModel, attempt: Callable[[], Coroutine[Any, Any, T]]
    ) -> T:
        """Repeats `attempt`, unloading one other model each time that it is short of memory."""
        while True:
            try:
                return await attempt()
            except OutOfMemory as error:
                if not await self._others_hold(served, error):
                    raise
            await self._close(min(self._others(served), key=lambda e: (e.leases > 0, e.last_used)))

    def _others(self, served: ServedModel) -> list[ServedModel]:
        return [other for other in self.models if other is not served and other.backend is not None]

    async def _others_hold(self, served: ServedModel, error: OutOfMemory) -> bool:
        """Whether the other models' memory would make up the shortfall."""
        loaded = (await self.refresh()).models
        stats = [loaded[other.name] for other in self._others(served) if other.name in loaded]
        held = sum(each.weight_bytes + each.kv_bytes + each.prefix_bytes for each in stats)
        return bool(stats) and error.needed <= error.available + held

    async def _close(self, served: ServedModel) -> None:
        served.leaving = True
        try:
            if served.leases:
                log.info("Waiting for the requests to %s, to unload it", served.name)
            while served.leases:
                served.idle.clear()
                await served.idle.wait()
            backend = served.backend
            served.backend = None
            if backend is not None:
                await in_thread(backend.close)
                log.info("Unloaded %s", served.name)
        finally:
            served.leaving = False

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)


def _check_adapter_names(models: Sequence[ServedModel]) -> None:
    taken = [plain_name(name) for m in models for name in (m.name, *m.aliases, *m.adapters)]
    for name in (name for served in models for name in served.adapters):
        if taken.count(plain_name(name)) > 1:
            raise InvalidArgument(f"the adapter {name} has another model's name: give it its own")
