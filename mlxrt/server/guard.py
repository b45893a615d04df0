"""API-key, Origin and Host checks, and one log line for each request."""

import hmac
import ipaddress
import logging
import re
import time
from dataclasses import dataclass
from urllib.parse import quote

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mlxrt.server.exchange import NOTE, REFUSAL
from mlxrt.server.metrics import Metrics
from mlxrt.server.refusal import Refusal, log

_POLLED = ("/health", "/metrics", "/stats")
_CLIENT_LEFT = 499  # nginx's status for a request that was never answered
# A base URL may lack /v1, or have it although the client adds its own.
_VERSIONED = re.compile(
    r"\A(?:/v1)*(?=/(?:chat/|completions|responses|messages|models|embed|rerank))"
)


@dataclass(frozen=True)
class Access:
    api_key: str | None
    loopback: bool
    origins: frozenset[str] = frozenset()
    hosts: frozenset[str] = frozenset()

    @property
    def origin_pattern(self) -> str:
        """An editor's web views each have a host of their own, so that may be a star."""
        return "|".join(re.escape(origin).replace(r"\*", ".*") for origin in self.origins)

    def check(self, path: str, headers: Headers) -> Refusal | None:
        host = headers.get("host", "localhost").lower()
        origin = headers.get("origin")
        # A web page can point its own name at 127.0.0.1, and would then count as the same origin.
        if self.loopback and not self._knows_host(host):
            return Refusal(f"the host {host!r} is not allowed; see --allow-host", status=403)
        if origin is not None and not self._knows_origin(origin.lower(), host):
            return Refusal(f"the origin {origin!r} is not allowed; see --allow-origin", status=403)
        public = path in ("/", "/health") or path.startswith("/static/")
        if not public and not self._knows_key(headers):
            message = "the API key is missing or wrong; send it as a Bearer token or as x-api-key"
            return Refusal(message, status=401, code="invalid_api_key")
        return None

    def _knows_host(self, host: str) -> bool:
        name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
        return is_loopback(name) or not self.hosts.isdisjoint((name, host, "*"))

    def _knows_origin(self, origin: str, host: str) -> bool:
        same = origin in (f"http://{host}", f"https://{host}")
        return same or bool(self.origins and re.fullmatch(self.origin_pattern, origin))

    def _knows_key(self, headers: Headers) -> bool:
        if self.api_key is None:
            return True
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offered = (
            token.strip() if scheme.lower() == "bearer" else "",
            headers.get("x-api-key", ""),
        )
        expected = self.api_key.encode()
        return any(hmac.compare_digest(key.encode("latin-1"), expected) for key in offered)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class Guard:
    """Plain ASGI middleware, which adds one call to each streamed event and no more."""

    def __init__(self, app: ASGIApp, access: Access, metrics: Metrics) -> None:
        self._app = app
        self._access = access
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began = time.monotonic()
        status = _CLIENT_LEFT

        async def send_and_note(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        asked = scope  # uvicorn reads the method here, and sends no body for HEAD
        method = "GET" if scope["method"] == "HEAD" else scope["method"]
        scope = {**scope, "method": method, "path": _VERSIONED.sub("/v1", scope["path"])}
        refusal = scope[REFUSAL] = self._access.check(scope["path"], Headers(scope=scope))
        answer = self._app if refusal is None else refusal.response(scope["path"])
        try:
            await answer(scope, receive, send_and_note)
        finally:
            self._record({**scope, "method": asked["method"]}, status, time.monotonic() - began)

    def _record(self, scope: Scope, status: int, seconds: float) -> None:
        self._metrics.observe_request(getattr(scope.get("route"), "path", "other"), status)
        level = logging.DEBUG if status == 200 and scope["path"] in _POLLED else logging.INFO
        path = quote(scope["path"][:200], errors="replace")  # a path must not forge log lines
        line = f"{scope['method']} {path} {status} {seconds:.2f}s {scope.get(NOTE, '')}"
        refusal = scope[REFUSAL]
        log.log(level, "%s%s", line.rstrip(), f" reason={str(refusal)[:300]!a}" if refusal else "")
