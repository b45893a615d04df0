"""One job's life over HTTP: admission, generation, delivery, heartbeats and disconnection."""

import asyncio
from collections.abc import Callable
from contextlib import AsyncExitStack
from typing import cast

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from mlxrt.api.backend import Backend, BackendLost
from mlxrt.api.defaults import with_defaults
from mlxrt.api.stream import Stream
from mlxrt.server import limits
from mlxrt.server.crashes import Crashes
from mlxrt.server.job import EventWriter, Started
from mlxrt.server.metrics import Metrics
from mlxrt.server.pool import ModelPool
from mlxrt.server.refusal import Json, Refusal, json_response, refusal_for
from mlxrt.server.remarks import Remarks
from mlxrt.server.served import ServedModel
from mlxrt.server.stored import ResponseStore

# The keys in an ASGI scope for what its log line should add.
NOTE, REFUSAL = "mlxrt.note", "mlxrt.refusal"


class Service:
    """What all requests share. `defaults` are the options for requests that leave them unset."""

    def __init__(self, pool: ModelPool, defaults: Json) -> None:
        self.pool = pool
        self.defaults = defaults
        self.exchanges: set[Exchange] = set()
        self.metrics = Metrics(lambda: pool.status, self.waiting)
        self.crashes = Crashes()
        self.responses = ResponseStore()
        self.choices = 0  # in flight

    def defaults_for(self, served: ServedModel) -> Json:
        return with_defaults(self.defaults, served.defaults)

    def admit(self, choices: int) -> None:
        """Counts them as in flight, unless the queue is full."""
        room = limits.WAITING - choices
        if self.choices > room and self.waiting() > room:
            message = f"the queue is full ({limits.WAITING:,} waiting requests); try again shortly"
            raise Refusal(message, status=429, code="rate_limit_exceeded")
        self.choices += choices

    def waiting(self) -> int:
        """Choices that wait for anything: their model, a worker thread or the scheduler."""
        return max(0, self.choices - sum(each.running for each in self.pool.status.models.values()))

    def refusal_for(self, error: BaseException) -> Refusal:
        """Models are loaded by their paths, which are no business of clients."""
        refusal = refusal_for(error)
        for served in self.pool.models:
            if (path := str(served.listing.path)) not in served.name:
                refusal.args = (str(refusal).replace(path, served.name),)
        return refusal

    def abort(self, refusal: Refusal) -> None:
        for exchange in list(self.exchanges):
            exchange.fail(refusal)


def service_of(request: Request) -> Service:
    return cast(Service, request.app.state.service)


async def respond(request: Request, make_writer: Callable[[], EventWriter]) -> Response:
    """Translates a request on a worker thread, since its history may be long, and runs it."""
    return Exchange(service_of(request), await asyncio.to_thread(make_writer), request.state.digest)


class Exchange(Response):
    """Generation fills an outbox that delivery empties, so a stuck client holds no model."""

    def __init__(self, service: Service, writer: EventWriter, digest: bytes) -> None:
        self.background = None
        self._digest = digest
        self._service = service
        self._writer = writer
        self._job = writer.job
        self._served = service.pool.find(self._job.model)
        self._adapter = service.pool.adapter_for(self._job.model)
        writer.model = self._adapter or self._served.name
        self._started = Started([], Remarks(ignored=self._job.ignored))
        self._outbox: list[str] = []
        self._news = asyncio.Event()
        self._streaming = False  # once true, the status is 200 and errors travel as events
        self._replying = False  # once true, a crash ends the reply instead of restarting it
        self._probation = AsyncExitStack()
        self._quiet = True
        self._over = False
        self._refusal: Refusal | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._service.admit(self._job.choices)
        self._service.exchanges.add(self)
        self._generation = asyncio.create_task(self._generate())
        self._generation.add_done_callback(self._leave)
        self._timer = asyncio.get_running_loop().call_later(limits.HEARTBEAT_SECONDS, self._beat)
        delivery = asyncio.create_task(self._deliver(scope, receive, send))
        departure = asyncio.create_task(disconnection(receive))
        try:
            await asyncio.wait([delivery, departure], return_when=asyncio.FIRST_COMPLETED)
            if delivery.done():
                delivery.result()
        finally:
            scope[NOTE], scope[REFUSAL] = self._note(), self._refusal
            for unfinished in (self._timer, self._generation, delivery, departure):
                unfinished.cancel()

    def fail(self, refusal: Refusal) -> None:
        if self._over:
            return
        self._refusal = refusal
        self._generation.cancel()
        if self._writer.refuses_in_stream(refusal):
            self._start_streaming()
        self._end(self._writer.fail(refusal))

    def _leave(self, _: object) -> None:
        self._service.choices -= self._job.choices
        self._service.exchanges.discard(self)

    async def _generate(self) -> None:
        crashes = self._service.crashes
        while True:
            try:
                await self._attempt()
                crashes.clear(self._digest)
                return self._end(self._writer.finish())
            except Exception as error:
                cause = error.exceptions[0] if isinstance(error, ExceptionGroup) else error
                if isinstance(cause, BackendLost):
                    crashes.note(self._digest, cause)
                if self._replying or not isinstance(cause, BackendLost):
                    return self.fail(self._service.refusal_for(cause))
            if self._writer.prompt_tokens:  # one that was still being prepared is the likelier
                await asyncio.sleep(0.1)  # cause, and goes first

    async def _attempt(self) -> None:
        service = self._service
        try:
            if service.crashes.suspects(self._digest):
                await self._probation.enter_async_context(service.crashes.probation)
                service.crashes.suspects(self._digest)  # its twin may have crashed meanwhile
            async with service.pool.lease(self._served, self._submit, self._job.keep_alive):
                self._start_streaming()
                async with asyncio.TaskGroup() as group:
                    for index, stream in enumerate(self._started.streams):
                        group.create_task(self._relay(index, stream))
        finally:
            self._close_streams()
            await self._probation.aclose()

    def _submit(self, backend: Backend) -> None:
        """On a worker thread: templates, tokenises and hands the prompts to the engine."""
        defaults = self._service.defaults_for(self._served) | {"adapter": self._adapter}
        self._started = self._job.submit(backend, defaults)
        self._writer.prepare(backend)
        self._writer.prompt_tokens = self._started.streams[0].prompt_tokens

    def _close_streams(self) -> None:
        while self._started.streams:
            self._started.streams.pop().close()

    async def _relay(self, index: int, stream: Stream) -> None:
        async for chunk in stream:
            if chunk.progress:
                if index % self._job.n == 0:  # the choices of a prompt share its prefill
                    self._post(self._writer.progress(index, chunk.progress))
                continue
            if not self._replying:
                self._replying = True
                await self._probation.aclose()
            if reply := chunk.reply:
                if reply.finish_reason == "cancelled":
                    raise Refusal("the model was closed before the reply ended", status=503)
                self._writer.replies[index] = reply
                self._service.metrics.observe_reply(self._served.name, reply)
            self._post(self._writer.feed(index, chunk))

    def _start_streaming(self) -> None:
        if self._job.stream and not self._streaming:
            self._streaming = True
            self._post(self._writer.start())
            self._news.set()

    def _post(self, events: list[Json]) -> None:
        if events and self._streaming and not self._over:
            self._outbox += map(self._writer.frame, events)
            self._quiet = False
            self._news.set()

    def _end(self, events: list[Json]) -> None:
        self._post(events)
        self._outbox.append(self._writer.trailer)
        self._over = True
        self._news.set()

    def _beat(self) -> None:
        if self._quiet and not self._over:
            self._start_streaming()  # even if the model is still loading
            self._post(self._writer.heartbeat())
        self._quiet = True
        self._timer = asyncio.get_running_loop().call_later(limits.HEARTBEAT_SECONDS, self._beat)

    async def _deliver(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._news.wait()
        if self._streaming:
            await self._deliver_events(send)
        elif self._refusal is not None:
            await self._refusal.response(scope["path"])(scope, receive, send)
        else:
            response = await asyncio.to_thread(lambda: json_response(self._writer.result()))
            response.raw_headers += self._started.remarks.headers()
            await response(scope, receive, send)

    async def _deliver_events(self, send: Send) -> None:
        headers = [
            (b"content-type", self._writer.media_type.encode()),
            (b"cache-control", b"no-cache"),
            (b"x-accel-buffering", b"no"),  # or nginx holds the events back
            *self._started.remarks.headers(),
        ]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        more = True
        while more:
            await self._news.wait()
            self._news.clear()
            body, more = "".join(self._outbox).encode(), not self._over
            self._outbox.clear()
            await send({"type": "http.response.body", "body": body, "more_body": more})

    def _note(self) -> str:
        return self._outcome() + self._started.remarks.note()

    def _outcome(self) -> str:
        if self._refusal is not None or not self._over:
            outcome = (self._refusal.code or self._refusal.type) if self._refusal else "client_left"
            return f"model={self._writer.model} finish={outcome}"
        usage = self._writer.usage()
        reasons = ",".join(sorted({reply.finish_reason for reply in self._writer.replies.values()}))
        return (
            f"model={self._writer.model} prompt={usage.prompt_tokens} cached={usage.cached_tokens} "
            f"completion={usage.completion_tokens} finish={reasons}"
        )


async def disconnection(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
