"""Lists and descriptions of the served models, for every dialect. None of them loads one."""

import asyncio
import hashlib
from datetime import UTC, datetime
from time import time

from fastapi import APIRouter
from starlette.requests import Request
from starlette.responses import Response

from mlxrt.server.parsing import Body, post
from mlxrt.server.refusal import Json, json_response
from mlxrt.server.served import ServedModel
from mlxrt.server.service import service_of

router = APIRouter()
# Clients compare this with the release of Ollama that brought a feature; it is not our version.
_OLLAMA_VERSION = "0.13.0"
_CENTURY = 100 * 365 * 86400


class ShowRequest(Body):
    model: str = ""
    name: str = ""  # the older spelling


@router.get("/v1/models/", include_in_schema=False)  # or it would name the model ""
@router.get("/v1/models")
async def list_models(request: Request) -> Response:
    pool = service_of(request).pool
    await pool.fit_contexts(pool.models)
    cards = [_card(served, name) for served, name in _names(request)]
    page = {"has_more": False, "first_id": cards[0]["id"], "last_id": cards[-1]["id"]}
    return json_response({"object": "list", "data": cards} | page)


@router.get("/v1/models/{name:path}")
async def retrieve_model(request: Request, name: str) -> Response:
    pool = service_of(request).pool
    served = pool.find(name, task=None)
    await pool.fit_contexts([served])
    return json_response(_card(served, served.variant_named(name) or served.name))


@router.get("/api/version")
async def ollama_version() -> Response:
    return json_response({"version": _OLLAMA_VERSION})


@router.get("/api/tags")
async def ollama_tags(request: Request) -> Response:
    return json_response({"models": [_tag(served, name) for served, name in _names(request)]})


@router.get("/api/ps")
async def ollama_ps(request: Request) -> Response:
    await service_of(request).pool.refresh()
    loaded = [
        _tag(served, served.name)
        | dict.fromkeys(("size", "size_vram"), served.backend.info.weight_bytes)
        | {"expires_at": _date(time() + min(served.seconds_left, _CENTURY))}
        | {"context_length": served.context.length}
        for served in service_of(request).pool.models
        if served.backend
    ]
    return json_response({"models": loaded})


@post(router, "/api/show", ShowRequest)
async def ollama_show(request: Request, body: ShowRequest) -> Response:
    pool = service_of(request).pool
    served = pool.find(body.model or body.name, task=None)
    await pool.fit_contexts([served])
    listing = served.listing
    architecture = served.listing.architecture
    generates = listing.task == "generate"
    if not generates:
        chats = reasons = False
    elif served.backend:
        chats = served.backend.info.has_template
        reasons = served.backend.info.reasoning
    else:
        chats, reasons = await asyncio.to_thread(pool.loader.abilities, listing)
    abilities = {
        "completion": generates,
        "embedding": listing.task == "embed",
        "tools": chats,
        "thinking": reasons,
        "vision": served.vision,
    }
    return json_response(
        {
            "modified_at": _date(listing.modified),
            "modelfile": "",
            "parameters": "",
            "template": "",
            "details": _details(served),
            "model_info": {
                "general.architecture": architecture,
                "general.basename": served.name,
                f"{architecture}.context_length": served.context.length,
            },
            "capabilities": [name for name, able in abilities.items() if able],
        }
    )


def _names(request: Request) -> list[tuple[ServedModel, str]]:
    models = service_of(request).pool.models
    return [
        (served, name)
        for served in models
        for name in (served.name, *served.aliases, *served.adapters)
    ]


def _card(served: ServedModel, name: str) -> Json:
    """OpenAI's and Anthropic's clients use the same route, so a card has the fields of both."""
    return {
        "id": name,
        "object": "model",
        "created": int(served.listing.modified),
        "owned_by": "mlxrt",
        "type": "model",
        "display_name": name,
        "created_at": _date(served.listing.modified),
        "lifecycle": "active",
        "max_input_tokens": served.context.length,
    }


def _tag(served: ServedModel, name: str) -> Json:
    listing = served.listing
    identity = ascii(
        (served.variant_named(name) or served.name, listing.disk_bytes, listing.modified)
    )
    return {
        "name": name,
        "model": name,
        "modified_at": _date(listing.modified),
        "size": listing.disk_bytes,
        "digest": hashlib.sha256(identity.encode()).hexdigest(),
        "details": _details(served),
    }


def _details(served: ServedModel) -> Json:
    listing = served.listing
    size = ""
    if served.backend:
        count = served.backend.info.parameters
        size = f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.1f}M"
    return {
        "parent_model": "",
        "format": "safetensors",
        "family": listing.architecture,
        "families": [listing.architecture],
        "parameter_size": size,
        "quantization_level": listing.precision,
    }


def _date(timestamp: float) -> str:
    return datetime.fromtimestamp(timestamp, UTC).isoformat()
