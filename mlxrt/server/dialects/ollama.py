"""Ollama's chat and generate."""

import time
from datetime import UTC, datetime
from typing import Annotated, ClassVar, Literal

from fastapi import APIRouter
from pydantic import AfterValidator, ConfigDict, Field
from starlette.requests import Request
from starlette.responses import Response

from mlxrt.api.backend import PromptLike
from mlxrt.api.reply import Chunk
from mlxrt.sampling.host import Mirostat
from mlxrt.server import durations
from mlxrt.server.dialects import common
from mlxrt.server.exchange import respond, service_of
from mlxrt.server.job import EventWriter, Generation
from mlxrt.server.parsing import (
    Body,
    Many,
    Messages,
    Schema,
    Stops,
    Tools,
    TopCount,
    Unsupported,
    post,
)
from mlxrt.server.refusal import Json, Refusal, json_response, to_json

router = APIRouter()


class OllamaOptions(common.Settings):
    model_config = ConfigDict(extra="allow")

    num_predict: int = -1
    stop: Stops | None = None
    repeat_penalty: float | None = None
    repeat_last_n: int = -1
    mirostat: Literal[0, 2] = 0
    mirostat_tau: float = 5.0
    mirostat_eta: float = 0.1

    unsupported: ClassVar[Unsupported] = {"tfs_z": (1,)}

    @classmethod
    def relevant(cls, given: Json) -> Json:
        """Ollama reads every number as a float, so its clients may write 40.0 for 40."""
        floats = {name: value for name, value in given.items() if isinstance(value, float)}
        return given | {name: int(value) for name, value in floats.items() if value.is_integer()}

    def settings(self) -> Json:
        options = super().settings() | {
            "max_tokens": self.num_predict if self.num_predict > 0 else None,
            "stop": [stop for stop in self.stop or () if stop] or None,
        }
        if self.seed == -1:
            options["seed"] = None
        if self.repeat_last_n == 0:
            options["repetition_penalty"] = 1.0
        elif self.repeat_penalty is not None:
            if self.repeat_last_n > 0 and self.repeat_penalty != 1:
                message = "is not supported: the penalty has no window here; use -1"
                raise Refusal(message, field="options.repeat_last_n")
            options["repetition_penalty"] = self.repeat_penalty
        if self.mirostat:
            options["sampler"] = Mirostat(self.mirostat_tau, self.mirostat_eta)
        return options


# Ollama itself passes over a setting in the wrong place, and its clients rely on that.
_SETTINGS = frozenset(
    (
        *OllamaOptions.model_fields,
        *common.Settings.unsupported,
        "num_ctx",
        "num_keep",
        "penalize_newline",
    )
) | {"shift", "truncate"}


class OllamaRequest(Body):
    model_config = ConfigDict(extra="allow")

    model: str = ""
    stream: bool = True
    options: OllamaOptions = OllamaOptions()
    format: Literal["", "json"] | Schema = ""
    think: bool | str | None = None
    logprobs: bool = False
    top_logprobs: TopCount | None = None
    keep_alive: Annotated[float | str, AfterValidator(durations.seconds)] | None = None

    @property
    def keep_seconds(self) -> float | None:
        return None if self.keep_alive is None else float(self.keep_alive)

    def job_for(self, prompt: PromptLike, extra: Json) -> Generation:
        options = self.options.settings() | {
            "schema": common.ANY_OBJECT if self.format == "json" else self.format or None,
            "reasoning": self.think,
            "logprobs": common.logprob_option(self.logprobs, self.top_logprobs),
        }
        unread = {*(self.model_extra or ()), *(self.options.model_extra or ())}
        return Generation(
            self.model,
            [prompt],
            options | extra,
            self.stream,
            keep_alive=self.keep_seconds,
            ignored=tuple(sorted(unread & _SETTINGS)),
        )


class Message(Body):
    role: str
    content: str = ""
    thinking: str | None = None
    images: Many[common.Image] | None = None
    tool_calls: Many[common.Call] | None = None
    tool_name: str | None = None
    tool_call_id: str | None = None

    def message(self) -> Json:
        optional = {
            "name": self.tool_name,
            "reasoning_content": self.thinking,
            "tool_call_id": self.tool_call_id,
            "tool_calls": [call.call() for call in self.tool_calls or ()],
        }
        message = {"role": self.role.lower(), "content": _content(self.content, self.images)}
        return message | {key: value for key, value in optional.items() if value}


def _content(text: str, images: list[str] | None) -> str | list[Json]:
    return [*map(common.image_part, images), common.text_part(text)] if images else text


class OllamaChatRequest(OllamaRequest):
    messages: Messages[Message] = Field(default_factory=list)
    tools: Tools[common.FunctionTool] | None = None

    def job(self) -> Generation:
        messages = [each.message() for each in self.messages]
        extra = common.tool_options([tool.function.tool() for tool in self.tools or ()], None, None)
        if messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]:
            extra["continue_final_message"] = True
        return self.job_for(messages, extra)


class GenerateRequest(OllamaRequest):
    prompt: str = ""
    system: str = ""
    images: Many[common.Image] | None = None
    raw: bool = False

    unsupported: ClassVar[Unsupported] = {
        "context": ([],),
        "suffix": ("",),
        "template": ("",),
    }

    def job(self) -> Generation:
        if self.raw and (self.system or self.images):
            raise Refusal("skips the template, so it cannot take system or images", field="raw")
        if not self.system and not self.images:  # a model without a template can take this too
            return self.job_for(self.prompt, {"raw": self.raw})
        system: list[Json] = [{"role": "system", "content": self.system}] if self.system else []
        user = {"role": "user", "content": _content(self.prompt, self.images)}
        return self.job_for([*system, user], {})


class OllamaWriter(EventWriter):
    media_type = "application/x-ndjson"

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

    def frame(self, event: Json) -> str:
        return to_json(event) + "\n"

    def _with_calls(self, line: Json) -> Json:
        if calls := self.replies[0].tool_calls:
            line["message"]["tool_calls"] = [
                {"id": c.id, "function": {"index": i, "name": c.name, "arguments": c.arguments}}
                for i, c in enumerate(calls)
            ]
        return line

    def _ending(self) -> Json:
        reply, total = self.replies[0], time.monotonic() - self._began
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


async def _load_or_unload(request: Request, body: OllamaRequest, *, chat: bool) -> Response:
    pool = service_of(request).pool
    served = pool.find(body.model)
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
    if not body.prompt and not body.images:
        return await _load_or_unload(request, body, chat=False)
    return await respond(request, lambda: OllamaWriter(body.job(), chat=False))
