"""The server's own routes: health, statistics, metrics and the tokenizer."""

from dataclasses import asdict
from typing import ClassVar

from fastapi import APIRouter
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.requests import Request
from starlette.responses import Response

from mlxrt.api.backend import Backend
from mlxrt.api.loader import STALL_SECONDS
from mlxrt.api.options import Options
from mlxrt.api.stats import Stats
from mlxrt.server.job import check_countable
from mlxrt.server.parsing import Body, Count, Many, Unsupported, post
from mlxrt.server.refusal import Json, json_response
from mlxrt.server.served import ServedModel
from mlxrt.server.service import Service, service_of

_SHOWN = ("temperature", "top_k", "top_p", "min_p")

router = APIRouter()


class TokenizeRequest(Body):
    model: str = ""
    prompt: str

    unsupported: ClassVar[Unsupported] = {"add_special_tokens": (True,), "messages": ()}


class DetokenizeRequest(Body):
    model: str = ""
    tokens: Many[Count]


@router.get("/health")
async def health(request: Request) -> Response:
    service = service_of(request)
    now = await service.pool.refresh()
    silence = now.seconds_since_progress
    failure = now.failure or service.why_no_model_loads()
    status = "ok"
    if failure:
        status = "failed"
    elif silence > STALL_SECONDS:
        status = "stalled"
    body = {
        "status": status,
        "failure": failure,
        "running": sum(stats.running for stats in now.models.values()),
        "waiting": service.waiting(),
        "seconds_since_progress": silence,
    }
    return json_response(body, 200 if status == "ok" else 503)


@router.get("/stats")
async def stats(request: Request) -> Response:
    service = service_of(request)
    await service.pool.fit_contexts(service.pool.models)
    loaded = (await service.pool.refresh()).models
    models = [_describe(service, m, loaded.get(m.name)) for m in service.pool.models]
    return json_response({"models": models})


@router.get("/metrics")
async def metrics(request: Request) -> Response:
    service = service_of(request)
    await service.pool.refresh()
    text = generate_latest(service.metrics.registry)
    return Response(text, media_type=CONTENT_TYPE_LATEST)


@post(router, "/tokenize", TokenizeRequest)
async def tokenize(request: Request, body: TokenizeRequest) -> Response:
    def encode(backend: Backend) -> Response:
        check_countable(body.prompt, backend)
        tokens = backend.encode(body.prompt)
        return json_response({"tokens": tokens, "count": len(tokens)})

    pool = service_of(request).pool
    return await pool.use(pool.find(body.model), encode)


@post(router, "/detokenize", DetokenizeRequest)
async def detokenize(request: Request, body: DetokenizeRequest) -> Response:
    pool = service_of(request).pool
    text = await pool.use(pool.find(body.model), lambda backend: backend.detokenize(body.tokens))
    return json_response({"prompt": text})


def _describe(service: Service, served: ServedModel, stats: Stats | None) -> Json:
    def chat_sampling(variant: str | None) -> Json:
        defaults = service.defaults_of(served, variant)
        defaults.pop("system", None)
        options = Options.of(defaults)
        sampling = asdict(options.sampling.completed(served.listing.sampling))
        return {name: sampling[name] for name in _SHOWN if sampling[name] is not None}

    default = service.pool.variant_for("")
    personas = [
        {"name": name, "chat_sampling": chat_sampling(name), "default": name == default}
        for name in served.personas
    ]
    described: Json = {
        "name": served.name,
        "loaded": stats is not None,
        "loading": stats is None and served.is_awaited,
        "task": served.listing.task,
        "vision": served.vision,
        "adapters": served.adapters,
        "context_length": served.context.length,
        "context_note": served.context.note,
        "chat_sampling": chat_sampling(None),
        "personas": personas,
    }
    if stats is not None:
        described["stats"] = asdict(stats)
    return described
