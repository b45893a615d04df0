"""The ASGI application: routes, error handling and the guard around them."""

from importlib.metadata import version

from fastapi import FastAPI
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp

from mlxrt.errors import MlxrtError
from mlxrt.server import page, status
from mlxrt.server.anthropic import routes as anthropic
from mlxrt.server.dialects import catalogue, llama_server, native, retrieval, tokenizer
from mlxrt.server.exchange import REFUSAL
from mlxrt.server.guard import Access, Guard
from mlxrt.server.ollama import catalogue as ollama_catalogue
from mlxrt.server.ollama import management as ollama_management
from mlxrt.server.ollama import routes as ollama
from mlxrt.server.openai import chat_completions, completions, responses_state
from mlxrt.server.refusal import Refusal
from mlxrt.server.remarks import Remarks, header_name
from mlxrt.server.service import Service, service_of


def create_app(service: Service, access: Access) -> ASGIApp:
    # FastAPI's documentation pages load scripts from other hosts; /openapi.json stays.
    api = FastAPI(title="mlxrt", version=version("mlxrt"), docs_url=None, redoc_url=None)
    api.state.service = service
    dialects = (
        chat_completions,
        completions,
        responses_state,
        anthropic,
        ollama,
        ollama_catalogue,
        ollama_management,
        llama_server,
        tokenizer,
        native,
        retrieval,
    )
    for routes in (*dialects, catalogue, status, page):
        api.include_router(routes.router)
    for kind in (MlxrtError, HTTPException, ClientDisconnect, Exception):
        api.add_exception_handler(kind, _refuse)
    app: ASGIApp = Guard(api, access, service.metrics)
    if access.origins:  # outermost, because a browser's preflight carries no key
        app = CORSMiddleware(
            app,
            allow_origin_regex=access.origin_pattern,
            allow_methods=["*"],
            allow_headers=["*"],
            allow_private_network=True,
            expose_headers=[header_name(name) for name in Remarks._fields],
        )
    return app


async def _refuse(request: Request, error: Exception) -> Response:
    path = request.scope["path"]
    headers = None
    if isinstance(error, ClientDisconnect):
        refusal = Refusal("the body was cut short")
    elif isinstance(error, HTTPException):
        message = f"{error.detail}: {request.method} {path[:200]}"
        refusal = Refusal(message, status=error.status_code)
        headers = error.headers
    else:
        refusal = service_of(request).refusal_for(error)
    request.scope[REFUSAL] = refusal
    response = refusal.response(path)
    response.headers.update(headers or {})
    return response
