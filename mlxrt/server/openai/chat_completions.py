"""OpenAI's Chat Completions."""

from collections.abc import Sequence
from typing import ClassVar, Literal, Self

from fastapi import APIRouter
from pydantic import model_validator
from starlette.requests import Request
from starlette.responses import Response

from mlxrt.api.reply import Chunk, Reply, TokenLogprob
from mlxrt.api.types import ToolCallDelta
from mlxrt.server import history
from mlxrt.server.dialects import common
from mlxrt.server.generating import respond
from mlxrt.server.job import Generation
from mlxrt.server.openai.choices import ChoicesRequest, ChoicesWriter
from mlxrt.server.openai.content_logprobs import ContentLogprobs
from mlxrt.server.parsing import Body, Limit, Many, Messages, Tools, TopCount, Unsupported, post
from mlxrt.server.refusal import Json, Refusal

router = APIRouter()


class ImageUrl(Body):
    url: common.Image
    detail: str = "auto"


class Part(Body):
    type: Literal["text", "refusal", "image_url", "thinking"]
    thinking: str | None = None
    text: str | None = None
    refusal: str | None = None
    image_url: ImageUrl | None = None

    @classmethod
    def relevant(cls, given: Json) -> Json:
        if given.get("type") in ("thinking", "reasoning"):
            thought = given.get(given["type"], given.get("text", ""))
            if isinstance(thought, list):  # Mistral's has parts of its own
                thought = "".join(str(p.get("text", "")) for p in thought if isinstance(p, dict))
            return {"type": "thinking", "thinking": thought}
        url = given.get("image_url")
        return given | {"image_url": {"url": url}} if isinstance(url, str) else given

    @model_validator(mode="after")
    def _has_its_field(self) -> Self:
        if getattr(self, self.type) is None:
            raise ValueError(f"a part of this type needs `{self.type}`")
        return self

    def part(self) -> Json:
        if self.type == "image_url" and self.image_url:
            return common.image_part(self.image_url.url)
        return common.text_part(getattr(self, self.type))


class Message(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Many[Part] = ""
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: Many[common.Call] | None = None
    tool_call_id: str | None = None

    unsupported: ClassVar[Unsupported] = {"function_call": (), "audio": ()}

    @property
    def parts(self) -> list[Part]:
        return [] if isinstance(self.content, str) else self.content

    def message(self) -> Json:
        thoughts = [p.thinking or "" for p in self.parts if p.type == "thinking"]
        if thoughts and self.role != "assistant":
            raise Refusal("only the assistant's may have a thinking part", field="messages")
        parts = [part.part() for part in self.parts if part.type != "thinking"]
        content = self.content if isinstance(self.content, str) else parts
        optional = {
            "name": self.name,
            "reasoning_content": self.reasoning_content or self.reasoning or "".join(thoughts),
            "tool_call_id": self.tool_call_id,
            "tool_calls": [call.call() for call in self.tool_calls or ()],
        }
        return {"role": self.role, "content": content} | {k: v for k, v in optional.items() if v}


class AllowedTools(Body):
    mode: Literal["auto", "required"]
    tools: Tools[common.FunctionTool]


class ToolChoice(Body):
    type: Literal["function", "allowed_tools"] = "function"
    function: common.Function | None = None
    allowed_tools: AllowedTools | None = None


class ChatRequest(ChoicesRequest):
    messages: Messages[Message]
    max_completion_tokens: Limit | None = None
    logprobs: bool = False
    top_logprobs: TopCount | None = None
    tools: Tools[common.FunctionTool] | None = None
    tool_choice: Literal["none", "auto", "required"] | ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    verbosity: str = "medium"
    continue_final_message: bool | None = None
    add_generation_prompt: bool = True  # vLLM's clients turn it off to continue a message

    unsupported: ClassVar[Unsupported] = {
        **ChoicesRequest.unsupported,
        "audio": (),
        "function_call": ("none",),
        "functions": ([],),
        "modalities": (["text"],),
        "web_search_options": (),
    }

    @classmethod
    def relevant(cls, given: Json) -> Json:
        return history.with_readable_history(super().relevant(given), "messages", Part)

    def job(self) -> Generation:
        if not self.add_generation_prompt and not self.continue_final_message:
            message = "can be false only with continue_final_message"
            raise Refusal(message, field="add_generation_prompt")
        options = self.settings() | self._tool_options()
        if self.max_completion_tokens is not None:
            options["max_tokens"] = self.max_completion_tokens
        images = [part.image_url for each in self.messages for part in each.parts if part.image_url]
        if images and all(image.detail == "low" for image in images):
            options["image_splitting"] = False
        options["logprobs"] = common.logprob_option(self.logprobs, self.top_logprobs)
        options["continue_final_message"] = self.continue_final_message
        messages = [each.message() for each in self.messages]
        ignored = common.sent(
            exclude=self.reasoning.exclude,
            summary=self.reasoning.summary != "none",
            verbosity=self.verbosity != "medium",
        )
        return Generation(self.model, [messages], options, self.stream, self.n, ignored=ignored)

    def _tool_options(self) -> Json:
        tools = [tool.function.tool() for tool in self.tools or ()]
        choice = self.tool_choice
        parallel = self.parallel_tool_calls
        if not isinstance(choice, ToolChoice):
            return common.tool_options(tools, choice, parallel)
        if choice.function:
            return common.tool_options(tools, "required", parallel, [choice.function.name])
        allowed = choice.allowed_tools
        if allowed:
            names = [tool.function.name for tool in allowed.tools]
            return common.tool_options(tools, allowed.mode, parallel, names)
        raise Refusal(f"a choice of this type needs `{choice.type}`", field="tool_choice")


class ChatWriter(ChoicesWriter):
    id_prefix = "chatcmpl-"
    chunk_object = "chat.completion.chunk"
    whole_object = "chat.completion"

    def __init__(self, job: Generation, request: ChatRequest) -> None:
        super().__init__(job, request)
        self._content = [ContentLogprobs() for _ in range(job.choices)]
        self._logprobs: list[list[TokenLogprob]] = [[] for _ in range(job.choices)]

    def start(self) -> list[Json]:
        opening = {"role": "assistant", "content": ""}
        return [self.event(_choice(index, opening)) for index in range(self.job.choices)]

    def feed(self, index: int, chunk: Chunk) -> list[Json]:
        delta: Json = {}
        if chunk.text:
            delta["content"] = chunk.text
        if chunk.reasoning:
            delta["reasoning_content"] = chunk.reasoning
        if chunk.tool_calls:
            delta["tool_calls"] = [_call_delta(call) for call in chunk.tool_calls]
        events = []
        logprobs = self._content[index].feed(chunk)
        self._logprobs[index] += logprobs
        if delta:
            events.append(self.event(_choice(index, delta, logprobs)))
        if chunk.reply:
            last = _choice(index, {}, (), chunk.reply.finish_reason)
            events.append(self.event(last | _why_ended(chunk.reply)))
        return events

    def empty_choice(self, index: int) -> Json:
        return _choice(index, {"content": ""})

    def whole_choice(self, index: int) -> Json:
        reply = self.replies[index]
        message: Json = {"role": "assistant", "content": reply.text}
        if reply.reasoning:
            message["reasoning_content"] = reply.reasoning
        if reply.tool_calls:
            message["content"] = reply.text or None
            message["tool_calls"] = [call.to_message() for call in reply.tool_calls]
        return {
            "index": index,
            "message": message,
            "logprobs": _logprobs(self._logprobs[index]) if self.job.options["logprobs"] else None,
            "finish_reason": reply.finish_reason,
            **_why_ended(reply),
        }


def _why_ended(reply: Reply) -> Json:
    return {"stop_reason": "repetition"} if reply.repeated else {}


def _choice(
    index: int, delta: Json, logprobs: Sequence[TokenLogprob] = (), finish: str | None = None
) -> Json:
    scores = _logprobs(logprobs) if logprobs else None
    return {"index": index, "delta": delta, "logprobs": scores, "finish_reason": finish}


def _logprobs(logprobs: Sequence[TokenLogprob] | None) -> Json:
    return {"content": common.logprob_entries(logprobs or ())}


def _call_delta(call: ToolCallDelta) -> Json:
    if call.name is None:
        return {"index": call.index, "function": {"arguments": call.arguments}}
    return {"index": call.index} | common.tool_call(call.id, call.name, call.arguments)


@post(router, "/v1/chat/completions", ChatRequest)
async def chat_completions(request: Request, body: ChatRequest) -> Response:
    return await respond(request, lambda: ChatWriter(body.job(), body))
