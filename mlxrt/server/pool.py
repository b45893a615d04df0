"""The served models by name, loaded on demand and kept for as long as was asked.

Who gets memory, who waits and who makes room is for the loader's arbiter to decide.
"""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, TypeVar

from mlxrt.api.backend import Backend, BackendLost, Unloaded
from mlxrt.api.loader import FittedContext, Loader, LoaderStatus, Traits
from mlxrt.api.options import DEFAULT_PRIORITY
from mlxrt.errors import InvalidArgument, LoadError, MlxrtError, OutOfMemory, wrong_task
from mlxrt.server.refusal import Refusal, log
from mlxrt.server.served import RERANK_TAG, ServedModel, plain_name
from mlxrt.server.shared_load import SharedLoad
from mlxrt.server.threads import in_thread

T = TypeVar("T")


class ModelPool:
    """Used from the event loop only."""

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
        self._fitting = asyncio.Lock()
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

    def variant_for(self, name: str) -> str | None:
        """The adapter or the persona that a request for this model name gets."""
        name = name if self._named(name) else self._default_name
        return served.variant_named(name) if (served := self._named(name)) else None

    def _named(self, name: str) -> ServedModel | None:
        wanted = plain_name(name)
        for matches in (
            [served for served in self.models if served.name == name],
            [served for served in self.models if served.variant_named(name)],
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
        for served in self.models:
            if served.last_load and served.last_load.ticket in self.status.unloaded:
                self._forget(served, served.backend)
            self._forget_if_lost(served)
        return self.status

    async def fit_contexts(self, models: Sequence[ServedModel]) -> None:
        """Find out what context each would get, so that no client is promised more."""
        for served in models:
            if served.fitted is None and served.listing.task == "generate":
                async with self._fitting:
                    await self._fit_context(served)

    async def _fit_context(self, served: ServedModel) -> None:
        if served.fitted is not None:
            return
        try:
            fitted = await in_thread(
                partial(self.loader.context, served.listing, served.load_options)
            )
        except (LoadError, InvalidArgument):  # its load will say why
            fitted = served.context
        except MlxrtError:  # there is no worker just now
            return
        served.fitted = served.fitted or fitted

    async def traits_of(self, served: ServedModel) -> Traits:
        if served.traits is None:
            try:
                served.traits = await in_thread(partial(self.loader.traits, served.listing))
            except MlxrtError:  # its load will say why, and the other models must still be listed
                return Traits()
        return served.traits

    @asynccontextmanager
    async def lease(
        self,
        served: ServedModel,
        start: Callable[[Backend], T],
        keep_alive: float | None = None,
        priority: int = DEFAULT_PRIORITY,
    ) -> AsyncIterator[T]:
        """Loads the model, and yields what `start` made of it on a worker thread.

        It does not expire meanwhile. If it must make room, the work raises `Unloaded`.
        """
        served.keep_alive = self._granted(keep_alive)
        served.leases += 1
        backend = None
        try:
            async with self._loaded(served, priority) as backend:
                started = await in_thread(partial(start, backend))
            yield started
        except Unloaded:
            self._forget(served, backend)
            raise
        finally:
            served.leases -= 1
            self._start_idling(served)

    async def use(
        self, served: ServedModel, work: Callable[[Backend], T], keep_alive: float | None = None
    ) -> T:
        """For brief work, which is done once more if the worker crashes."""
        has_crashed = False
        while True:
            try:
                async with self.lease(served, work, keep_alive) as result:
                    return result
            except Unloaded:
                continue
            except BackendLost:
                if has_crashed:
                    raise
                has_crashed = True

    async def unload(self, served: ServedModel) -> None:
        """Unloads now if the model is idle, or else when its last request ends."""
        served.keep_alive = self._granted(0)
        await self._expire(served)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        for served in self.models:
            await self._close(served)

    def _granted(self, keep_alive: float | None) -> float:
        if self._pinned and keep_alive == 0:
            raise Refusal("a model that is split over ranks cannot unload: leave out keep_alive")
        return self._idle_unload if keep_alive is None or self._pinned else keep_alive

    @asynccontextmanager
    async def _loaded(self, served: ServedModel, priority: int) -> AsyncIterator[Backend]:
        self._forget_if_lost(served)
        if served.backend is not None:
            yield served.backend
            return
        if served.last_load is None or served.last_load.backend.done():
            served.last_load = self._start_load(served)
        async with served.last_load.joined(priority) as backend:
            yield backend

    def _start_load(self, served: ServedModel) -> SharedLoad:
        def keep(backend: Backend | None, error: Exception | None) -> None:
            served.backend = backend
            served.has_failed = isinstance(error, LoadError | OutOfMemory)
            if backend is not None:
                served.fitted = FittedContext(backend.context_length, backend.info.context_note)
            self._start_idling(served)  # in case everyone who wanted it has left

        load = SharedLoad(served.name, self.loader, partial(served.load, self.loader), keep)
        self._spawn(load.run())
        return load

    def _forget_if_lost(self, served: ServedModel) -> None:
        if served.backend and self.loader.has_lost(served.backend):
            served.backend = None

    def _forget(self, served: ServedModel, backend: Backend | None) -> None:
        """Let go of a backend that the arbiter has unloaded."""
        if backend is not None and backend is served.backend:
            served.backend = None
            log.info("Unloaded %s to make room", served.name)
            self._spawn(in_thread(backend.close))

    def _start_idling(self, served: ServedModel) -> None:
        if served.leases:
            return
        served.last_used = time.monotonic()
        if served.timer is not None:
            served.timer.cancel()
        if served.keep_alive < math.inf:
            # A little late, as timers may fire a clock tick early.
            served.timer = asyncio.get_running_loop().call_later(
                served.keep_alive + 0.01, lambda: self._spawn(self._expire(served))
            )

    async def _expire(self, served: ServedModel) -> None:
        if served.leases == 0 and served.seconds_left <= 0:
            await self._close(served)

    async def _close(self, served: ServedModel) -> None:
        backend = served.backend
        served.backend = None
        if backend is not None:
            await in_thread(backend.close)
            log.info("Unloaded %s", served.name)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)


def _check_adapter_names(models: Sequence[ServedModel]) -> None:
    taken = [plain_name(name) for m in models for name in m.names]
    for name in (name for served in models for name in served.adapters):
        if taken.count(plain_name(name)) > 1:
            raise InvalidArgument(f"the adapter {name} has another model's name: give it its own")
