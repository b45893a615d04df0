"""Ollama's lists and descriptions of models. None of them loads one."""

import hashlib
import sys
from datetime import UTC, datetime
from time import time

from fastapi import APIRouter
from starlette.requests import Request
from starlette.responses import Response

from mlxrt.api.loader import Traits
from mlxrt.server.dialects.common import shown_sampling
from mlxrt.server.ollama.request import NamedModel
from mlxrt.server.parsing import post
from mlxrt.server.refusal import Json, json_response
from mlxrt.server.served import ServedModel
from mlxrt.server.service import service_of

router = APIRouter()
# Clients compare this with the release of Ollama that brought a feature; it is not our version.
_OLLAMA_VERSION = "0.13.0"
_CENTURY = 100 * 365 * 86400


@router.get("/api/version")
async def ollama_version() -> Response:
    return json_response({"version": _OLLAMA_VERSION})


@router.get("/api/tags")
async def ollama_tags(request: Request) -> Response:
    pool = service_of(request).pool
    await pool.fit_contexts(pool.models)
    tags = []
    for served in pool.models:
        traits = await pool.traits_of(served)
        tags += [_tag(served, name, traits) for name in served.names]
    return json_response({"models": tags})


@router.get("/api/ps")
async def ollama_ps(request: Request) -> Response:
    pool = service_of(request).pool
    await pool.refresh()
    loaded = []
    for served in pool.models:
        if served.backend is None:
            continue
        weight_bytes = served.backend.info.weight_bytes
        state = {
            "size": weight_bytes,
            "size_vram": weight_bytes if sys.platform == "darwin" else 0,
            "expires_at": _date(time() + min(served.seconds_left, _CENTURY)),
            "context_length": served.context.length,
        }
        loaded.append(_tag(served, served.name, await pool.traits_of(served)) | state)
    return json_response({"models": loaded})


@post(router, "/api/show", NamedModel)
async def ollama_show(request: Request, body: NamedModel) -> Response:
    service = service_of(request)
    pool = service.pool
    served = pool.find(body.wanted, task=None)
    variant = pool.variant_for(body.wanted)
    await pool.fit_contexts([served])
    traits = await pool.traits_of(served)
    architecture = served.listing.architecture
    parameters = {"num_ctx": served.context.length}
    if served.listing.task == "generate":
        parameters |= shown_sampling(service.sampling_of(served, variant, {}))
    return json_response(
        {
            "modified_at": _date(served.listing.modified),
            "modelfile": f"# Aliases in mlxrt's settings do a Modelfile's job.\nFROM {served.name}",
            "parameters": "\n".join(f"{name} {value}" for name, value in parameters.items()),
            "system": service.defaults_of(served, variant).get("system") or "",
            "template": _template(traits),
            "details": _details(served, traits),
            "model_info": {
                "general.architecture": architecture,
                "general.basename": served.name,
                "general.parameter_count": traits.parameters,
                f"{architecture}.context_length": served.context.length,
            },
            "capabilities": _capabilities(served, traits),
        }
    )


def _template(traits: Traits) -> str:
    """Not the model's own. Clients such as Continue search it for the variables that work."""
    variables = {"Tools": traits.has_template, "Prompt": True, "Suffix": traits.infills}
    return "".join("{{ ." + name + " }}" for name, works in variables.items() if works)


def _capabilities(served: ServedModel, traits: Traits) -> list[str]:
    capabilities = {
        "completion": served.listing.task == "generate",
        "embedding": served.listing.task == "embed",
        "tools": traits.has_template,
        "thinking": traits.reasoning,
        "insert": traits.infills,
        "vision": served.vision,
    }
    return [name for name, able in capabilities.items() if able]


def _tag(served: ServedModel, name: str, traits: Traits) -> Json:
    listing = served.listing
    identity = (served.variant_named(name) or served.name, listing.disk_bytes, listing.modified)
    return {
        "name": name,
        "model": name,
        "modified_at": _date(listing.modified),
        "size": listing.disk_bytes,
        "digest": hashlib.sha256(ascii(identity).encode()).hexdigest(),
        "details": _details(served, traits),
        "capabilities": _capabilities(served, traits),
    }


def _details(served: ServedModel, traits: Traits) -> Json:
    listing = served.listing
    count = traits.parameters
    return {
        "parent_model": "",
        "format": "safetensors",
        "family": listing.architecture,
        "families": [listing.architecture],
        "parameter_size": f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.1f}M",
        "quantization_level": listing.precision,
        "context_length": served.context.length,
    }


def _date(timestamp: float) -> str:
    return datetime.fromtimestamp(timestamp, UTC).isoformat()
