"""Ollama's chat and generate: routes and replies."""

import time
from datetime import UTC, datetime

from fastapi import APIRouter
from starlette.requests import Request
from starlette.responses import Response

from mlxrt.api.backend import Backend
from mlxrt.api.reply import Chunk
from mlxrt.server.dialects import common
from mlxrt.server.generating import respond
from mlxrt.server.job import Generation, LineWriter
from mlxrt.server.ollama.request import GenerateRequest, OllamaChatRequest, OllamaRequest
from mlxrt.server.parsing import post
from mlxrt.server.refusal import Json, Refusal, json_response
from mlxrt.server.service import service_of

router = APIRouter()


class OllamaWriter(LineWriter):
    def __init__(self, job: Generation, *, chat: bool) -> None:
        super().__init__(job)
        self._chat = chat
        self._began = time.monotonic()

    def feed(self, index: int, chunk: Chunk) -> list[Json]:
        lines = []
        if chunk.text or chunk.reasoning or chunk.logprobs:
            lines.append(_line(self.model, self._chat, chunk.text, chunk.reasoning))
            if chunk.logprobs:
                lines[0]["logprobs"] = common.logprob_entries(chunk.logprobs)
        if chunk.reply and chunk.reply.tool_calls:  # arguments are objects, so calls come whole
            lines.append(self._with_calls(_line(self.model, self._chat)))
        return lines

    def heartbeat(self) -> list[Json]:
        return [_line(self.model, self._chat)]

    def finish(self) -> list[Json]:
        return [_line(self.model, self._chat) | self._ending()]

    def fail(self, refusal: Refusal) -> list[Json]:
        return [refusal.ollama()]

    def result(self) -> Json:
        reply = self.replies[0]
        line = self._with_calls(_line(self.model, self._chat, reply.text, reply.reasoning))
        if reply.logprobs:
            line["logprobs"] = common.logprob_entries(reply.logprobs)
        return line | self._ending()

    def _with_calls(self, line: Json) -> Json:
        calls = self.replies[0].tool_calls
        if calls:
            line["message"]["tool_calls"] = [
                {"id": c.id, "function": {"index": i, "name": c.name, "arguments": c.arguments}}
                for i, c in enumerate(calls)
            ]
        return line

    def _ending(self) -> Json:
        reply = self.replies[0]
        total = time.monotonic() - self._began
        timing = reply.timing
        return {
            "done": True,
            "done_reason": "length" if reply.finish_reason == "length" else "stop",
            "total_duration": _nanoseconds(total),
            "load_duration": _nanoseconds(total - timing.total),
            "prompt_eval_count": reply.usage.prompt_tokens,
            "prompt_eval_duration": _nanoseconds(timing.first_token),
            "eval_count": reply.usage.completion_tokens,
            "eval_duration": _nanoseconds(timing.total - timing.first_token),
        }


def _nanoseconds(seconds: float) -> int:
    return max(1, round(seconds * 1e9))  # clients divide by these


def _line(model: str, chat: bool, text: str = "", thinking: str = "") -> Json:
    line = {"model": model, "created_at": datetime.now(UTC).isoformat(), "done": False}
    thought = {"thinking": thinking} if thinking else {}
    if chat:
        return line | {"message": {"role": "assistant", "content": text, **thought}}
    return line | {"response": text, **thought}


class GenerateWriter(OllamaWriter):
    """Its last line has the `context` with which a client may go on."""

    def __init__(self, request: GenerateRequest, defaults: Json) -> None:
        super().__init__(request.job(), chat=False)
        self._request = request
        self._defaults = defaults
        self._context: list[int] | None = None

    def prepare(self, backend: Backend) -> None:
        if not (self._request.raw or self._request.suffix):
            options = self.job.options_for(backend, self._defaults)
            turn = self.job.with_system(self._request.turn(images=None), backend, self._defaults)
            self._context = backend.tokenize(turn, options)

    def _ending(self) -> Json:
        if self._context is None:
            return super()._ending()
        return super()._ending() | {"context": self._context + self.replies[0].tokens}


async def _load_or_unload(request: Request, body: OllamaRequest, *, chat: bool) -> Response:
    pool = service_of(request).pool
    served = pool.find(body.model, task=None)
    if body.keep_seconds == 0:
        await pool.unload(served)
    else:
        await pool.use(served, lambda _: None, body.keep_seconds)
    reason = "unload" if body.keep_seconds == 0 else "load"
    return json_response(_line(served.name, chat) | {"done": True, "done_reason": reason})


@post(router, "/api/chat", OllamaChatRequest)
async def ollama_chat(request: Request, body: OllamaChatRequest) -> Response:
    if not body.messages:
        return await _load_or_unload(request, body, chat=True)
    return await respond(request, lambda: OllamaWriter(body.job(), chat=True))


@post(router, "/api/generate", GenerateRequest)
async def ollama_generate(request: Request, body: GenerateRequest) -> Response:
    if not (body.prompt or body.images or body.suffix):
        return await _load_or_unload(request, body, chat=False)
    service = service_of(request)
    defaults = service.defaults_for(body.model)
    return await respond(request, lambda: GenerateWriter(body, defaults))
