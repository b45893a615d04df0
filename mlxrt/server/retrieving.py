"""The exchange for embeddings or a reranking."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from typing import cast

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from mlxrt.api.backend import Backend
from mlxrt.api.retrieval import Embedding, Outputs, PartlyDone, Reranking, Retriever
from mlxrt.errors import MlxrtError
from mlxrt.server import limits
from mlxrt.server.exchange import Exchange
from mlxrt.server.remarks import Remarks
from mlxrt.server.served import ServedModel
from mlxrt.server.threads import in_thread

# Long jobs wait on threads of their own, so that chats never queue behind them for one.
_waiters = ThreadPoolExecutor(limits.WAITING, "mlxrt-retrieval")


class Retrieving(Exchange):
    """`word` puts the outputs in a dialect's words."""

    _outputs: Outputs  # once the work is done

    def __init__(
        self,
        request: Request,
        served: ServedModel,
        work: Embedding | Reranking,
        word: Callable[[Outputs], Response],
        keep_alive: float | None = None,
        ignored: tuple[str, ...] = (),
    ) -> None:
        super().__init__(request, served.name, choices=1)
        self._served = served
        self._inputs = work
        self._word = word
        self._keep_alive = keep_alive
        self._ignored = ignored
        self._begun: PartlyDone | None = None

    async def _attempt(self) -> None:
        tickets = ExitStack()

        def start(backend: Backend) -> tuple[Retriever, int]:
            retriever = cast(Retriever, backend)  # what a loader gives for such a listing
            self._check_same_weights(backend, self._begun is not None)
            ticket = retriever.start(self._inputs, self._begun)
            tickets.callback(retriever.release, ticket)
            return retriever, ticket

        try:
            lease = self._service.pool.lease(self._served, start, self._keep_alive)
            async with lease as (retriever, ticket):
                await self._end_probation()
                self._outputs = await asyncio.wrap_future(_waiters.submit(retriever.wait, ticket))
        except PartlyDone as begun:
            self._begun = begun
            raise
        finally:
            with suppress(MlxrtError):  # the work has gone with its model
                await in_thread(tickets.close)

    async def _deliver_result(self, scope: Scope, receive: Receive, send: Send) -> None:
        response = self._word(self._outputs)
        response.raw_headers += self._all_remarks().headers()
        await response(scope, _never, send)

    def _summary(self) -> str:
        outputs = self._outputs
        return f"inputs={len(outputs.values)} prompt={outputs.tokens}{self._all_remarks().note()}"

    def _all_remarks(self) -> Remarks:
        return Remarks(truncated_inputs=self._outputs.cut, ignored=self._ignored)


async def _never() -> Message:
    """For a streamed response, which would listen for a disconnection as the exchange does."""
    return await asyncio.Future[Message]()
