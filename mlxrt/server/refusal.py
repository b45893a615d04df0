"""Errors as HTTP statuses, in the shape that each dialect's clients parse."""

import json
import logging
from typing import Any

from starlette.responses import Response

from mlxrt.errors import ContextOverflow, InvalidArgument, MlxrtError, ModelClosed, OutOfMemory

Json = dict[str, Any]

log = logging.getLogger("mlxrt.server")
# ASCII only: some clients split lines at U+2028, and any string can be encoded.
to_json = json.JSONEncoder(separators=(",", ":")).encode

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


class Refusal(MlxrtError):
    """What a client is told in place of a reply. A `field` opens the message."""

    def __init__(
        self, message: str, *, status: int = 400, field: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(f"{field}: {message}" if field else message)
        self.status = status
        self.field = field
        self.code = code
        self.type = _TYPES.get(status, "invalid_request_error")

    def openai(self) -> Json:
        error = {"message": str(self), "type": self.type, "param": self.field, "code": self.code}
        return {"error": error}

    def anthropic(self) -> Json:
        return {"type": "error", "error": {"type": self.type, "message": str(self)}}

    def ollama(self) -> Json:
        return {"error": str(self)}

    def response(self, path: str) -> Response:
        if path.startswith("/api/"):
            body = self.ollama()
        else:
            body = self.anthropic() if path.startswith("/v1/messages") else self.openai()
        response = json_response(body, self.status)
        if self.status in (429, 503):
            response.headers["retry-after"] = "1"
        elif self.status == 401:
            response.headers["www-authenticate"] = "Bearer"
        return response


def refusal_for(error: BaseException) -> Refusal:
    """Our own errors are worded for users. Any other is a fault, told only to the log."""
    if isinstance(error, Refusal):
        return error
    if isinstance(error, ContextOverflow):
        return Refusal(str(error), code="context_length_exceeded")
    if isinstance(error, OutOfMemory):
        return Refusal(str(error), code="insufficient_memory")  # not 5xx: a retry cannot help
    if isinstance(error, InvalidArgument):
        return Refusal(str(error))
    if isinstance(error, MlxrtError):
        return Refusal(str(error), status=503 if isinstance(error, ModelClosed) else 500)
    log.error("A request met a fault in the server", exc_info=error)
    return Refusal("the server met an internal fault; its log has the details", status=500)


def json_response(body: Json | list[Json], status: int = 200) -> Response:
    return Response(to_json(body), status, media_type="application/json")
