"""llama-server's own routes: /completion, /infill for the middle of a file, and /props."""

from typing import Annotated, ClassVar

from fastapi import APIRouter
from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response

from mlxrt.api.backend import AnyPrompt
from mlxrt.api.reply import Chunk
from mlxrt.api.types import Gap
from mlxrt.server import limits
from mlxrt.server.dialects import common
from mlxrt.server.dialects.timings import timings
from mlxrt.server.generating import respond
from mlxrt.server.job import EventWriter, Generation
from mlxrt.server.parsing import Body, Limit, Many, Schema, Stops, Unsupported, post
from mlxrt.server.refusal import Json, Refusal, json_response
from mlxrt.server.service import service_of

router = APIRouter()


class RawRequest(common.Settings):
    model: str = ""
    max_tokens: Limit | None = None
    n: Annotated[int, Field(ge=1, le=limits.CHOICES)] = 1
    stop: Stops = Field(default_factory=list)
    stream: bool = False
    json_schema: Schema | None = None
    response_fields: Stops = Field(default_factory=list)
    n_indent: int = 0
    n_keep: int = 0
    samplers: Many[str] | str = ""
    t_max_predict_ms: float = 0

    unsupported: ClassVar[Unsupported] = {
        **common.Settings.unsupported,
        "dynatemp_range": (0,),
        "lora": ([],),
        "n_probs": (0,),
        "top_n_sigma": (-1, 0),
    }

    @classmethod
    def relevant(cls, given: Json) -> Json:
        """Its clients send an empty grammar for none."""
        return super().relevant(given | {"grammar": given.get("grammar") or None})

    def job_for(self, prompt: AnyPrompt) -> Generation:
        options = self.settings() | {
            "raw": True,
            "max_tokens": self.max_tokens,
            "stop": [stop for stop in self.stop if stop],
            "schema": self.json_schema,
        }
        ignored = common.sent(
            n_indent=self.n_indent > 0,
            n_keep=self.n_keep,
            samplers=self.samplers,
            t_max_predict_ms=self.t_max_predict_ms > 0,
        )
        return Generation(self.model, [prompt], options, self.stream, self.n, ignored=ignored)


class CompletionRequest(RawRequest):
    prompt: str | Many[int]


class File(Body):
    filename: str = "file"
    text: str


class InfillRequest(RawRequest):
    input_prefix: str
    input_suffix: str
    input_extra: Many[File] = Field(default_factory=list)
    prompt: str = ""  # the cursor's line, which goes on from the prefix

    def gap(self) -> Gap:
        files = [(file.filename, file.text) for file in self.input_extra]
        return Gap(self.input_prefix + self.prompt, self.input_suffix, files)


class RawWriter(EventWriter):
    def __init__(self, request: RawRequest, prompt: AnyPrompt) -> None:
        super().__init__(request.job_for(prompt))
        self._fields = request.response_fields

    def feed(self, index: int, chunk: Chunk) -> list[Json]:
        events = [_piece(index, chunk.text)] if chunk.text else []
        if chunk.reply:
            events.append(self._ending(index, ""))
        return events

    def heartbeat(self) -> list[Json]:
        return [_piece(0, "")]

    def finish(self) -> list[Json]:
        return []

    def fail(self, refusal: Refusal) -> list[Json]:
        return [refusal.openai()]

    def result(self) -> Json | list[Json]:
        choices = [self._ending(index, self.replies[index].text) for index in range(self.job.n)]
        return choices if len(choices) > 1 else choices[0]

    def _ending(self, index: int, content: str) -> Json:
        reply = self.replies[index]
        usage = reply.usage
        stop = "word" if reply.stop_sequence else "eos"
        whole: Json = _piece(index, content) | {
            "model": self.model,
            "stop": True,
            "stop_type": "limit" if reply.finish_reason == "length" else stop,
            "stopping_word": reply.stop_sequence or "",
            "tokens_evaluated": usage.prompt_tokens,
            "tokens_predicted": usage.completion_tokens,
            "tokens_cached": usage.cached_tokens,
            "truncated": False,
            "timings": timings(reply),
        }
        by_path = whole | {f"timings/{name}": value for name, value in whole["timings"].items()}
        return {path: by_path[path] for path in self._fields if path in by_path} or whole


def _piece(index: int, content: str) -> Json:
    return {"index": index, "content": content, "stop": False}


@post(router, "/completion", CompletionRequest)
async def completion(request: Request, body: CompletionRequest) -> Response:
    return await respond(request, lambda: RawWriter(body, body.prompt))


@post(router, "/infill", InfillRequest)
async def infill(request: Request, body: InfillRequest) -> Response:
    return await respond(request, lambda: RawWriter(body, body.gap()))


@router.get("/props")
async def props(request: Request, model: str = "") -> Response:
    service = service_of(request)
    served = service.pool.find(model)
    variant = service.pool.variant_for(model)
    await service.pool.fit_contexts([served])
    sampling = service.sampling_of(served, variant, {})
    settings = {"n_ctx": served.context.length, "params": common.shown_sampling(sampling)}
    return json_response(
        {
            "model_alias": variant or served.name,
            "model_path": served.name,
            "default_generation_settings": settings,
            "modalities": {"vision": served.vision, "audio": False},
            "is_sleeping": served.backend is None,
        }
    )
