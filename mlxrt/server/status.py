"""The server's own routes: health, statistics, metrics and the tokenizer."""

from dataclasses import asdict
from typing import ClassVar

from fastapi import APIRouter
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.requests import Request
from starlette.responses import Response

from mlxrt.model import Model
from mlxrt.server import limits
from mlxrt.server.exchange import service_of
from mlxrt.server.job import check_countable
from mlxrt.server.parsing import Body, Count, Many, Unsupported, post
from mlxrt.server.pool import Entry
from mlxrt.server.refusal import Json, json_response

router = APIRouter()


class TokenizeRequest(Body):
    model: str = ""
    prompt: str

    unsupported: ClassVar[Unsupported] = {"add_special_tokens": (True,), "messages": ()}


class DetokenizeRequest(Body):
    model: str = ""
    tokens: Many[Count]


@router.head("/health", include_in_schema=False)
@router.get("/health")
async def health(request: Request) -> Response:
    service = service_of(request)
    models = service.pool.stats().values()
    silence = max((stats.seconds_since_progress for stats in models), default=0.0)
    failure = next((stats.failure for stats in models if stats.failure), None)
    status = "failed" if failure else "stalled" if silence > limits.STALL_SECONDS else "ok"
    body = {
        "status": status,
        "failure": failure,
        "running": sum(stats.running for stats in models),
        "waiting": service.waiting(),
        "seconds_since_progress": silence,
    }
    return json_response(body, 200 if status == "ok" else 503)


@router.get("/stats")
async def stats(request: Request) -> Response:
    return json_response({"models": [_describe(each) for each in service_of(request).pool.entries]})


@router.get("/metrics")
async def metrics(request: Request) -> Response:
    text = generate_latest(service_of(request).metrics.registry)
    return Response(text, media_type=CONTENT_TYPE_LATEST)


@post(router, "/tokenize", TokenizeRequest)
async def tokenize(request: Request, body: TokenizeRequest) -> Response:
    def encode(model: Model) -> Response:
        check_countable(body.prompt, model)
        tokens = model.encode(body.prompt)
        return json_response({"tokens": tokens, "count": len(tokens)})

    pool = service_of(request).pool
    return await pool.use(pool.find(body.model), encode)


@post(router, "/detokenize", DetokenizeRequest)
async def detokenize(request: Request, body: DetokenizeRequest) -> Response:
    pool = service_of(request).pool
    text = await pool.use(pool.find(body.model), lambda model: model.detokenize(body.tokens))
    return json_response({"prompt": text})


def _describe(entry: Entry) -> Json:
    model = entry.model
    described: Json = {
        "name": entry.name,
        "loaded": model is not None,
        "vision": entry.vision,
        "context_length": entry.context_length,
    }
    if model is not None:
        described["stats"] = asdict(model.stats())
    return described
