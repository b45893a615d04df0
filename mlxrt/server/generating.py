"""The exchange for a reply: its chunks become a dialect's events, with heartbeats between."""

import asyncio
from collections.abc import Callable

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from mlxrt.api.backend import Backend
from mlxrt.api.reply import Begun
from mlxrt.api.stream import Stream
from mlxrt.server import limits
from mlxrt.server.exchange import Exchange
from mlxrt.server.job import EventWriter, Started
from mlxrt.server.refusal import Json, Refusal, json_response
from mlxrt.server.remarks import Remarks
from mlxrt.server.service import service_of


async def respond(request: Request, make_writer: Callable[[], EventWriter]) -> Response:
    """Translates a request on a worker thread, since its history may be long, and runs it."""
    return Generating(request, await asyncio.to_thread(make_writer))


class Generating(Exchange):
    def __init__(self, request: Request, writer: EventWriter) -> None:
        pool = service_of(request).pool
        self._writer = writer
        self._job = writer.job
        self._served = pool.find(self._job.model)
        writer.model = pool.variant_for(self._job.model) or self._served.name
        super().__init__(request, writer.model, self._job.choices)
        self._started = Started([], Remarks(ignored=self._job.ignored))
        self._begun = [Begun() for _ in range(self._job.choices)]
        self._opened = [asyncio.Event() for _ in self._job.prompts]
        self._outbox: list[str] = []
        self._is_streaming = False  # once true, the status is 200 and errors travel as events
        self._is_quiet = True

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        heartbeats = asyncio.create_task(self._beat())
        try:
            await super().__call__(scope, receive, send)
        finally:
            heartbeats.cancel()

    async def _attempt(self) -> None:
        job = self._job
        lease = self._service.pool.lease(self._served, self._submit, job.keep_alive, job.priority)
        try:
            async with lease:
                self._start_streaming()
                await self._relay_all()
        finally:
            while self._started.streams:
                self._started.streams.pop().close()

    def _submit(self, backend: Backend) -> None:
        """On a worker thread: templates, tokenises and hands the prompts to the engine."""
        self._check_same_weights(backend, any(each.tokens for each in self._begun))
        defaults = self._service.defaults_for(self._job.model)
        self._started = self._job.submit(backend, defaults, self._begun)
        self._writer.prompt_tokens = self._started.streams[0].prompt_tokens
        self._writer.prepare(backend)
        self._was_accepted = True

    async def _relay_all(self) -> None:
        try:
            async with asyncio.TaskGroup() as group:
                for index, stream in enumerate(self._started.streams):
                    if index in self._writer.replies:  # it ended before an interruption
                        stream.close()
                    else:
                        group.create_task(self._relay(index, stream))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    async def _relay(self, index: int, stream: Stream) -> None:
        prompt, choice = divmod(index, self._job.n)
        if choice:  # the first choice brings the prompt's progress and its logprobs
            await self._opened[prompt].wait()
        async for chunk in stream:
            if chunk.progress:
                if not choice:
                    self._post(self._writer.progress(index, chunk.progress))
                continue
            await self._end_probation()
            if chunk.reply:
                if chunk.reply.finish_reason == "cancelled":
                    raise Refusal("the model was closed before the reply ended", status=503)
                self._writer.replies[index] = chunk.reply
                self._service.metrics.observe_reply(self._served.name, chunk.reply)
            self._begun[index].add(chunk)
            self._post(self._writer.feed(index, chunk))
            self._opened[prompt].set()

    def _start_streaming(self) -> None:
        if self._job.stream and not self._is_streaming:
            self._is_streaming = True
            self._post(self._writer.start())
            self._news.set()

    def _post(self, events: list[Json]) -> None:
        if events and self._is_streaming and not self._is_over:
            self._outbox += map(self._writer.frame, events)
            self._is_quiet = False
            self._news.set()

    def _end(self) -> None:
        if self._refusal is None:
            self._post(self._writer.finish())
        else:
            if self._writer.refuses_in_stream(self._refusal):
                self._start_streaming()
            self._post(self._writer.fail(self._refusal))
        self._outbox.append(self._writer.trailer)
        super()._end()

    async def _beat(self) -> None:
        while True:
            await asyncio.sleep(limits.HEARTBEAT_SECONDS)
            if self._is_quiet and not self._is_over:
                self._start_streaming()  # even if the model is still loading
                self._post(self._writer.heartbeat())
            self._is_quiet = True

    async def _deliver(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._news.wait()
        if self._is_streaming:
            await self._deliver_events(send)
        else:
            await super()._deliver(scope, receive, send)

    async def _deliver_result(self, scope: Scope, receive: Receive, send: Send) -> None:
        response = await asyncio.to_thread(lambda: json_response(self._writer.result()))
        response.raw_headers += self._all_remarks().headers()
        await response(scope, receive, send)

    async def _deliver_events(self, send: Send) -> None:
        headers = [
            (b"content-type", self._writer.media_type.encode()),
            (b"cache-control", b"no-cache"),
            (b"x-accel-buffering", b"no"),  # or nginx holds the events back
            *self._started.remarks.headers(),
        ]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        has_more = True
        while has_more:
            await self._news.wait()
            self._news.clear()
            body = "".join(self._outbox).encode()
            self._outbox.clear()
            has_more = not self._is_over
            await send({"type": "http.response.body", "body": body, "more_body": has_more})

    def _summary(self) -> str:
        usage = self._writer.usage()
        reasons = ",".join(sorted({reply.finish_reason for reply in self._writer.replies.values()}))
        return (
            f"prompt={usage.prompt_tokens} cached={usage.cached_tokens} "
            f"completion={usage.completion_tokens} finish={reasons}"
        )

    def _remarks(self) -> str:
        return self._all_remarks().note()

    def _all_remarks(self) -> Remarks:
        repeated = sum(reply.repeated for reply in self._writer.replies.values())
        return self._started.remarks._replace(repeated_replies=repeated)
