"""Ollama's routes that change its store. No request changes ours, so each says what to run."""

from collections.abc import Awaitable, Callable

from fastapi import APIRouter
from starlette.requests import Request
from starlette.responses import Response

from mlxrt.server.ollama.request import NamedModel
from mlxrt.server.parsing import post
from mlxrt.server.refusal import Refusal, to_json
from mlxrt.server.service import service_of

router = APIRouter()
_CREATE = (
    "give a model a system prompt, sampling or an adapter with an alias in the settings file that "
    "`mlxrt doctor` names, or quantise it with `mlxrt pull MODEL --bits 4`"
)
# `push` first asks who is signed in.
_ACCOUNT = (
    "it has no accounts. Run `hf auth login` for gated models, and `hf upload` to share the "
    "folder that `mlxrt show MODEL` names"
)
_INSTEAD = {
    "/api/create": _CREATE,
    "/api/blobs/{digest}": _CREATE,  # `create` first uploads its files
    "/api/copy": "add an alias for it to the settings file that `mlxrt doctor` names",
    "/api/delete": "remove a model with `mlxrt rm MODEL`",
    "/api/push": _ACCOUNT,
    "/api/me": _ACCOUNT,
    "/api/signout": _ACCOUNT,
}


@post(router, "/api/pull", NamedModel)
async def ollama_pull(request: Request, body: NamedModel) -> Response:
    """Scripts pull a model before they use it, so that succeeds for one that is here."""
    try:
        service_of(request).pool.find(body.wanted, task=None, exactly=True)
    except Refusal as refusal:
        cure = "To add one, run `mlxrt pull MODEL`, and name it to `mlxrt serve --model`"
        raise Refusal(f"{refusal}. {cure}", status=404) from None
    # One line, which is both a stream and a whole reply.
    return Response(to_json({"status": "success"}) + "\n", media_type="application/json")


def _refusing(instead: str) -> Callable[[], Awaitable[Response]]:
    async def refuse() -> Response:
        raise Refusal(f"this server is mlxrt, not Ollama: {instead}")

    return refuse


for _path, _instead in _INSTEAD.items():
    router.add_api_route(
        _path, _refusing(_instead), methods=["POST", "DELETE"], include_in_schema=False
    )
