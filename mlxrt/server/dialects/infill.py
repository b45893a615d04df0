"""llama-server's /infill, which editors call to fill in the middle of a file."""

from fastapi import APIRouter
from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response

from mlxrt.api.reply import Chunk
from mlxrt.api.types import Gap
from mlxrt.server.dialects import common
from mlxrt.server.generating import respond
from mlxrt.server.job import EventWriter, Generation
from mlxrt.server.parsing import Body, Limit, Many, Stops, post
from mlxrt.server.refusal import Json, Refusal

router = APIRouter()


class File(Body):
    filename: str = "file"
    text: str


class InfillRequest(common.Settings):
    model: str = ""
    input_prefix: str
    input_suffix: str
    input_extra: Many[File] = Field(default_factory=list)
    prompt: str = ""  # the cursor's line, which goes on from the prefix
    max_tokens: Limit | None = None
    stop: Stops = Field(default_factory=list)
    stream: bool = False
    response_fields: Stops = Field(default_factory=list)
    n_indent: int = 0
    samplers: Many[str] | str = ""
    t_max_predict_ms: float = 0

    def job(self) -> Generation:
        files = [(file.filename, file.text) for file in self.input_extra]
        gap = Gap(self.input_prefix + self.prompt, self.input_suffix, files)
        stops = [stop for stop in self.stop if stop]
        options = self.settings() | {"raw": True, "max_tokens": self.max_tokens, "stop": stops}
        ignored = common.sent(
            n_indent=self.n_indent > 0,
            samplers=self.samplers,
            t_max_predict_ms=self.t_max_predict_ms > 0,
        )
        return Generation(self.model, [gap], options, self.stream, ignored=ignored)


class InfillWriter(EventWriter):
    def __init__(self, request: InfillRequest) -> None:
        super().__init__(request.job())
        self._fields = request.response_fields

    def feed(self, index: int, chunk: Chunk) -> list[Json]:
        return [_piece(chunk.text)] if chunk.text else []

    def heartbeat(self) -> list[Json]:
        return [_piece("")]

    def finish(self) -> list[Json]:
        return [self._ending("")]

    def fail(self, refusal: Refusal) -> list[Json]:
        return [refusal.openai()]

    def result(self) -> Json:
        return self._ending(self.replies[0].text)

    def _ending(self, content: str) -> Json:
        reply = self.replies[0]
        usage = reply.usage
        timing = reply.timing
        stop = "word" if reply.stop_sequence else "eos"
        timings = {
            "cache_n": usage.cached_tokens,
            **_speed("prompt", usage.prompt_tokens - usage.cached_tokens, timing.first_token),
            **_speed("predicted", usage.completion_tokens, timing.total - timing.first_token),
        }
        whole = _piece(content) | {
            "model": self.model,
            "stop": True,
            "stop_type": "limit" if reply.finish_reason == "length" else stop,
            "stopping_word": reply.stop_sequence or "",
            "tokens_evaluated": usage.prompt_tokens,
            "tokens_predicted": usage.completion_tokens,
            "tokens_cached": usage.cached_tokens,
            "truncated": False,
            "timings": timings,
        }
        by_path = whole | {f"timings/{name}": value for name, value in timings.items()}
        return {path: by_path[path] for path in self._fields if path in by_path} or whole


def _piece(content: str) -> Json:
    return {"index": 0, "content": content, "stop": False}


def _speed(stage: str, tokens: int, seconds: float) -> Json:
    milliseconds = max(seconds * 1000, 1e-3)
    return {
        f"{stage}_n": tokens,
        f"{stage}_ms": milliseconds,
        f"{stage}_per_token_ms": milliseconds / max(tokens, 1),
        f"{stage}_per_second": 1000 * tokens / milliseconds,
    }


@post(router, "/infill", InfillRequest)
async def infill(request: Request, body: InfillRequest) -> Response:
    return await respond(request, lambda: InfillWriter(body))
