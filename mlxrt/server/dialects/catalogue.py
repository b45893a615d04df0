"""Lists and descriptions of the served models, for every dialect. None of them loads one."""

import asyncio
import hashlib
from datetime import UTC, datetime
from time import time

from fastapi import APIRouter
from starlette.requests import Request
from starlette.responses import Response

from mlxrt.loading.source import Source
from mlxrt.loading.tokenizer import load_tokenizer
from mlxrt.server.exchange import service_of
from mlxrt.server.parsing import Body, post
from mlxrt.server.pool import Entry
from mlxrt.server.refusal import Json, json_response
from mlxrt.text.codec import Codec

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
    cards = [_card(entry) for entry in service_of(request).pool.entries]
    page = {"has_more": False, "first_id": cards[0]["id"], "last_id": cards[-1]["id"]}
    return json_response({"object": "list", "data": cards} | page)


@router.get("/v1/models/{name:path}")
async def retrieve_model(request: Request, name: str) -> Response:
    return json_response(_card(service_of(request).pool.find(name)))


@router.get("/api/version")
async def ollama_version() -> Response:
    return json_response({"version": _OLLAMA_VERSION})


@router.get("/api/tags")
async def ollama_tags(request: Request) -> Response:
    return json_response({"models": [_tag(entry) for entry in service_of(request).pool.entries]})


@router.get("/api/ps")
async def ollama_ps(request: Request) -> Response:
    loaded = [
        _tag(entry)
        | dict.fromkeys(("size", "size_vram"), entry.model.info.weight_bytes)
        | {"expires_at": _date(time() + min(entry.seconds_left, _CENTURY))}
        | {"context_length": entry.context_length}
        for entry in service_of(request).pool.entries
        if entry.model
    ]
    return json_response({"models": loaded})


@post(router, "/api/show", ShowRequest)
async def ollama_show(request: Request, body: ShowRequest) -> Response:
    entry = service_of(request).pool.find(body.model or body.name)
    source, architecture = entry.source, entry.source.architecture
    if entry.model:
        chats, reasons = entry.model.info.has_template, entry.model.info.reasoning
    else:
        chats, reasons = await asyncio.to_thread(_read_abilities, source)
    abilities = {"completion": True, "tools": chats, "thinking": reasons, "vision": entry.vision}
    return json_response(
        {
            "modified_at": _date(source.modified),
            "modelfile": "",
            "parameters": "",
            "template": "",
            "details": _details(entry),
            "model_info": {
                "general.architecture": architecture,
                "general.basename": entry.name,
                f"{architecture}.context_length": entry.context_length,
            },
            "capabilities": [name for name, able in abilities.items() if able],
        }
    )


def _read_abilities(source: Source) -> tuple[bool, bool]:
    tokenizer = load_tokenizer(source, trust_remote_code=False)
    codec = Codec(tokenizer, source.config, source.generation_config)
    return codec.has_template, codec.can_reason


def _card(entry: Entry) -> Json:
    """OpenAI's and Anthropic's clients use the same route, so a card has the fields of both."""
    return {
        "id": entry.name,
        "object": "model",
        "created": int(entry.source.modified),
        "owned_by": "mlxrt",
        "type": "model",
        "display_name": entry.name,
        "created_at": _date(entry.source.modified),
        "lifecycle": "active",
        "max_input_tokens": entry.context_length,
    }


def _tag(entry: Entry) -> Json:
    source = entry.source
    identity = ascii((entry.name, source.disk_bytes, source.modified))
    return {
        "name": entry.name,
        "model": entry.name,
        "modified_at": _date(source.modified),
        "size": source.disk_bytes,
        "digest": hashlib.sha256(identity.encode()).hexdigest(),
        "details": _details(entry),
    }


def _details(entry: Entry) -> Json:
    source, size = entry.source, ""
    if entry.model:
        count = entry.model.info.parameters
        size = f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.1f}M"
    return {
        "parent_model": "",
        "format": "safetensors",
        "family": source.architecture,
        "families": [source.architecture],
        "parameter_size": size,
        "quantization_level": source.quantization or source.stored_dtype,
    }


def _date(timestamp: float) -> str:
    return datetime.fromtimestamp(timestamp, UTC).isoformat()
