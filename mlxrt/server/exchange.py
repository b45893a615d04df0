"""The life of a request that needs a model: admission, crashes, disconnection and its log line."""

import asyncio
from abc import ABC, abstractmethod
from contextlib import AsyncExitStack

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from mlxrt.api.backend import Backend, BackendLost, Unloaded
from mlxrt.server.refusal import Refusal
from mlxrt.server.service import service_of

# The keys in an ASGI scope for what its log line should add.
NOTE = "mlxrt.note"
REFUSAL = "mlxrt.refusal"
_HEAD_START_SECONDS = 0.1


class Exchange(Response, ABC):
    """Work and delivery are separate tasks, so a stuck client holds no model."""

    def __init__(self, request: Request, model: str, choices: int) -> None:
        self.background = None
        self._service = service_of(request)
        self._digest: bytes = request.state.digest
        self._model = model
        self._choices = choices
        self._news = asyncio.Event()  # there is something to deliver
        self._probation = AsyncExitStack()
        self._was_accepted = False  # by the model
        self._content_id: str | None = None  # of the weights that began the work
        self._is_over = False
        self._refusal: Refusal | None = None

    @abstractmethod
    async def _attempt(self) -> None:
        """Lease the model and do the work. After a crash or an unload, go on with it."""

    @abstractmethod
    async def _deliver_result(self, scope: Scope, receive: Receive, send: Send) -> None: ...

    @abstractmethod
    def _summary(self) -> str:
        """For the log, once the work is done."""

    def _remarks(self) -> str:
        """For the log, however it ends."""
        return ""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._service.admit(self._choices)
        self._service.exchanges.add(self)
        self._work = asyncio.create_task(self._persist())
        self._work.add_done_callback(self._leave)
        delivery = asyncio.create_task(self._deliver(scope, receive, send))
        departure = asyncio.create_task(_disconnection(receive))
        try:
            await asyncio.wait([delivery, departure], return_when=asyncio.FIRST_COMPLETED)
            if delivery.done():
                delivery.result()
        finally:
            scope[NOTE] = f"model={self._model} {self._outcome()}{self._remarks()}"
            scope[REFUSAL] = self._refusal
            for unfinished in (self._work, delivery, departure):
                unfinished.cancel()

    def fail(self, refusal: Refusal) -> None:
        if not self._is_over:
            self._refusal = refusal
            self._work.cancel()
            self._end()

    def _end(self) -> None:
        self._is_over = True
        self._news.set()

    def _check_same_weights(self, backend: Backend, has_begun: bool) -> None:
        if has_begun and backend.info.content_id != self._content_id:
            raise Refusal("the model's files were replaced during this request", status=503)
        self._content_id = backend.info.content_id

    async def _end_probation(self) -> None:
        """It has got past whatever crashed the last worker."""
        await self._probation.aclose()

    async def _persist(self) -> None:
        """Go on after an unload or a crash, until the request is refused as the likely cause."""
        crashes = self._service.crashes
        while True:
            try:
                await self._attempt_in_turn()
                crashes.clear(self._digest)
                self._end()
                return
            except Unloaded:
                continue
            except BackendLost as loss:
                crashes.note(self._digest, loss)
            except Exception as error:
                self.fail(self._service.refusal_for(error))
                return
            if self._was_accepted:
                # One that was still being prepared is the likelier cause, and goes first.
                await asyncio.sleep(_HEAD_START_SECONDS)

    async def _attempt_in_turn(self) -> None:
        crashes = self._service.crashes
        try:
            if crashes.suspects(self._digest):
                await self._probation.enter_async_context(crashes.probation)
                crashes.suspects(self._digest)  # its twin may have crashed meanwhile
            await self._attempt()
        finally:
            await self._probation.aclose()

    async def _deliver(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._news.wait()
        if self._refusal is not None:
            await self._refusal.response(scope["path"])(scope, receive, send)
        else:
            await self._deliver_result(scope, receive, send)

    def _leave(self, _: object) -> None:
        self._service.choices -= self._choices
        self._service.exchanges.discard(self)

    def _outcome(self) -> str:
        if self._refusal is not None:
            return f"finish={self._refusal.code or self._refusal.type}"
        return self._summary() if self._is_over else "finish=client_left"


async def _disconnection(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
