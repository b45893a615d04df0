"""OpenAI's Responses: the routes, and the state that a request may build on."""

import asyncio
import json
import pickle
from functools import cache

from fastapi import APIRouter
from starlette.requests import Request
from starlette.responses import Response

from mlxrt.api.sampling import Sampling
from mlxrt.server.counting import count_prompt
from mlxrt.server.generating import respond
from mlxrt.server.openai.input_items import page_of, with_id
from mlxrt.server.openai.responses import ResponseWriter
from mlxrt.server.openai.responses_request import Item, ResponsesRequest
from mlxrt.server.parsing import post
from mlxrt.server.refusal import Json, Refusal, json_response, to_json
from mlxrt.server.service import service_of
from mlxrt.server.stored import ResponseStore, StoredResponse

router = APIRouter()
_WHY = "It was never stored, or has been deleted, evicted or lost in a restart."


class StoringWriter(ResponseWriter):
    """Answers a request as if it had brought its whole history, and stores the new turn."""

    def __init__(
        self,
        request: ResponsesRequest,
        sampling: Sampling,
        store: ResponseStore,
        previous: StoredResponse | None,
    ) -> None:
        own = _resolved(request.items, store)
        super().__init__(_after(previous, request, own), sampling)
        self._store = store
        self._previous = previous
        self._input = pickle.dumps([*map(with_id, own)]) if request.store else None

    def finish(self) -> list[Json]:
        if self._input is not None:
            result = self.result()
            body = to_json(result).encode()
            items = tuple(item["id"] for item in result["output"])
            self._store.add(StoredResponse(result["id"], self._previous, self._input, body, items))
        return super().finish()


def _after(
    previous: StoredResponse | None, request: ResponsesRequest, own: list[Item]
) -> ResponsesRequest:
    return request.model_copy(update={"input": _history(previous) + own})


def _history(last: StoredResponse | None) -> list[Item]:
    turns = last.conversation() if last else []
    return [item for turn in turns for item in (*pickle.loads(turn.input), *_output(turn))]


def _output(turn: StoredResponse) -> list[Item]:
    return [Item.model_validate(item) for item in json.loads(turn.body)["output"]]


def _resolved(items: list[Item], store: ResponseStore) -> list[Item]:
    """The items, with a stored one for each reference."""
    output = cache(_output)

    def resolve(item: Item) -> Item:
        if item.type != "item_reference":
            return item
        turn = store.with_item(item.id)
        if not turn:
            raise Refusal(f"Item with id {item.id!r:.200} not found. {_WHY}", status=404)
        return output(turn)[turn.item_ids.index(item.id)]

    return [*map(resolve, items)]


def _find(request: Request, id: str) -> StoredResponse:
    stored = service_of(request).responses.get(id)
    if not stored:
        raise Refusal(f"Response with id {id!r:.200} not found. {_WHY}", status=404)
    return stored


def _previous(store: ResponseStore, body: ResponsesRequest) -> StoredResponse | None:
    id = body.previous_response_id
    previous = store.get(id or "")
    if id and not previous:
        message = f"Previous response with id {id!r:.200} not found. {_WHY}"
        raise Refusal(message, field="previous_response_id", code="previous_response_not_found")
    return previous


@post(router, "/v1/responses", ResponsesRequest)
async def responses(request: Request, body: ResponsesRequest) -> Response:
    service = service_of(request)
    store = service.responses
    previous = _previous(store, body)
    served = service.pool.find(body.model)
    variant = service.pool.variant_for(body.model)

    def make_writer() -> StoringWriter:
        sampling = service.sampling_of(served, variant, body.settings())
        return StoringWriter(body, sampling, store, previous)

    return await respond(request, make_writer)


@post(router, "/v1/responses/input_tokens", ResponsesRequest)
async def count_input_tokens(request: Request, body: ResponsesRequest) -> Response:
    store = service_of(request).responses
    previous = _previous(store, body)
    count = await count_prompt(
        request, body.model, lambda: _after(previous, body, _resolved(body.items, store)).job()
    )
    return json_response({"object": "response.input_tokens", "input_tokens": count})


@router.get("/v1/responses/{id}/input_items")
async def list_input_items(request: Request, id: str) -> Response:
    stored = _find(request, id)

    def list_items() -> Response:
        items = _history(stored.previous) + pickle.loads(stored.input)
        return json_response(page_of(items, request.query_params))

    return await asyncio.to_thread(list_items)


@router.get("/v1/responses/{id}")
async def retrieve_response(request: Request, id: str) -> Response:
    if request.query_params.get("stream", "").lower() == "true":
        raise Refusal("a stored response is only sent whole", field="stream")
    return Response(_find(request, id).body, media_type="application/json")


@router.delete("/v1/responses/{id}")
async def delete_response(request: Request, id: str) -> Response:
    service_of(request).responses.remove(_find(request, id))
    return json_response({"id": id, "object": "response", "deleted": True})
