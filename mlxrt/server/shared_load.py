"""One load of a model, for all the requests that wait for it."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from itertools import count

from mlxrt.api.backend import Backend
from mlxrt.api.loader import Loader
from mlxrt.errors import MlxrtError
from mlxrt.server.refusal import log
from mlxrt.server.threads import in_thread

_tickets = count()


class SharedLoad:
    """Tells the loader's arbiter how urgent they are, until each is handed over or has left.

    `on_end` gets the backend or the error before any of them does.
    """

    def __init__(
        self,
        name: str,
        loader: Loader,
        load: Callable[[int], Backend],
        on_end: Callable[[Backend | None, Exception | None], None],
    ) -> None:
        self.ticket = next(_tickets)
        self.backend: asyncio.Future[Backend] = asyncio.get_running_loop().create_future()
        self._name = name
        self._loader = loader
        self._load = load
        self._on_end = on_end
        self._priorities: list[int] = []
        self._changed = asyncio.Event()
        self._told: int | None = None

    @property
    def is_awaited(self) -> bool:
        return bool(self._priorities) and not self.backend.done()

    @asynccontextmanager
    async def joined(self, priority: int) -> AsyncIterator[Backend]:
        """Waits for the model, which then stays loaded at least until the block ends."""
        self._priorities.append(priority)
        self._changed.set()
        try:
            yield await asyncio.shield(self.backend)
        finally:
            self._priorities.remove(priority)
            self._changed.set()

    async def run(self) -> None:
        await self._tell_priority()
        loading = asyncio.create_task(self._load_and_answer())
        try:
            while self._told is not None:
                await self._changed.wait()
                self._changed.clear()
                await self._tell_priority()
        finally:
            await self._tell(None)
            await loading

    async def _load_and_answer(self) -> None:
        began = time.monotonic()
        try:
            backend = await in_thread(lambda: self._load(self.ticket))
        except Exception as error:
            self._on_end(None, error)
            self.backend.set_exception(error)
            self.backend.exception()  # read, so that asyncio does not log it if all have left
        else:
            log.info("Loaded %s in %.1f s", self._name, time.monotonic() - began)
            self._on_end(backend, None)
            self.backend.set_result(backend)

    async def _tell_priority(self) -> None:
        await self._tell(min(self._priorities, default=None))

    async def _tell(self, priority: int | None) -> None:
        if priority != self._told:
            self._told = priority
            with suppress(MlxrtError):  # the load meets the same error, and reports it
                await in_thread(lambda: self._loader.expect(self.ticket, priority))
