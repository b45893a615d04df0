"""The server's own routes: health, statistics and metrics."""

from dataclasses import asdict

from fastapi import APIRouter
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.requests import Request
from starlette.responses import Response

from mlxrt.api.loader import STALL_SECONDS
from mlxrt.api.stats import Stats
from mlxrt.server.dialects.common import shown_sampling
from mlxrt.server.refusal import Json, json_response
from mlxrt.server.served import ServedModel
from mlxrt.server.service import Service, service_of

router = APIRouter()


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


def _describe(service: Service, served: ServedModel, stats: Stats | None) -> Json:
    def chat_sampling(variant: str | None) -> Json:
        return shown_sampling(service.sampling_of(served, variant, {}))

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
