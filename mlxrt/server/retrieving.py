"""An embedding or reranking request's life over HTTP: admission, crashes and disconnection."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext, suppress
from typing import cast

from starlette.requests import Request

from mlxrt.api.backend import Backend, BackendLost
from mlxrt.api.retrieval import Embedding, Outputs, Reranking, Retriever
from mlxrt.errors import MlxrtError
from mlxrt.server import limits
from mlxrt.server.exchange import NOTE, Service, disconnection, service_of
from mlxrt.server.refusal import Refusal
from mlxrt.server.remarks import Remarks
from mlxrt.server.served import ServedModel
from mlxrt.server.threads import in_thread

# Long jobs wait on threads of their own, so that chats never queue behind them for one.
_waiters = ThreadPoolExecutor(limits.WAITING, "mlxrt-retrieval")


async def retrieve(
    request: Request,
    served: ServedModel,
    work: Embedding | Reranking,
    keep_alive: float | None = None,
) -> Outputs:
    """Does the work, and stops it if the client leaves."""
    service = service_of(request)
    service.admit(1)
    request.scope[NOTE] = f"model={served.name}"
    working = asyncio.create_task(_persist(service, request.state.digest, served, work, keep_alive))
    departure = asyncio.create_task(disconnection(request.receive))
    try:
        await asyncio.wait([working, departure], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise Refusal("the client left before the work was done", status=499)
        outputs = working.result()
    finally:
        service.choices -= 1
        working.cancel()
        departure.cancel()
    request.scope[NOTE] += f" inputs={len(outputs.values)} prompt={outputs.tokens}"
    request.scope[NOTE] += Remarks(truncated_inputs=outputs.cut).note()
    return outputs


async def _persist(
    service: Service,
    digest: bytes,
    served: ServedModel,
    work: Embedding | Reranking,
    keep_alive: float | None,
) -> Outputs:
    """Tries again after a crash, until the request is refused as its likely cause."""
    crashes = service.crashes
    while True:
        try:
            async with crashes.probation if crashes.suspects(digest) else nullcontext():
                outputs = await _attempt(service, served, work, keep_alive)
        except BackendLost as loss:
            crashes.note(digest, loss)
        else:
            crashes.clear(digest)
            return outputs


async def _attempt(
    service: Service, served: ServedModel, work: Embedding | Reranking, keep_alive: float | None
) -> Outputs:
    tickets = ExitStack()

    def start(backend: Backend) -> tuple[Retriever, int]:
        retriever = cast(Retriever, backend)  # what a loader gives for such a listing
        ticket = retriever.start(work)
        tickets.callback(retriever.release, ticket)
        return retriever, ticket

    try:
        async with service.pool.lease(served, start, keep_alive) as (retriever, ticket):
            return await asyncio.wrap_future(_waiters.submit(retriever.wait, ticket))
    finally:
        with suppress(MlxrtError):  # the work has gone with its model
            await in_thread(tickets.close)
