"""The list of models for OpenAI's and Anthropic's clients. It loads none of them."""

from datetime import UTC, datetime

from fastapi import APIRouter
from starlette.requests import Request
from starlette.responses import Response

from mlxrt.server.refusal import Json, json_response
from mlxrt.server.served import ServedModel
from mlxrt.server.service import service_of

router = APIRouter()


@router.get("/v1/models/", include_in_schema=False)  # or it would name the model ""
@router.get("/v1/models")
async def list_models(request: Request) -> Response:
    pool = service_of(request).pool
    await pool.fit_contexts(pool.models)
    cards = [_card(served, name) for served in pool.models for name in served.names]
    page = {"has_more": False, "first_id": cards[0]["id"], "last_id": cards[-1]["id"]}
    return json_response({"object": "list", "data": cards} | page)


@router.get("/v1/models/{name:path}")
async def retrieve_model(request: Request, name: str) -> Response:
    pool = service_of(request).pool
    served = pool.find(name, task=None)
    await pool.fit_contexts([served])
    return json_response(_card(served, served.variant_named(name) or served.name))


def _card(served: ServedModel, name: str) -> Json:
    """OpenAI's and Anthropic's clients use the same route, so a card has the fields of both."""
    return {
        "id": name,
        "object": "model",
        "created": int(served.listing.modified),
        "owned_by": "mlxrt",
        "type": "model",
        "display_name": name,
        "created_at": datetime.fromtimestamp(served.listing.modified, UTC).isoformat(),
        "lifecycle": "active",
        "max_input_tokens": served.context.length,
    }
