"""Anthropic's Messages: routes and replies."""

from dataclasses import replace

from fastapi import APIRouter
from starlette.requests import Request
from starlette.responses import Response

from mlxrt.api.backend import Backend
from mlxrt.api.reply import Chunk, Progress, Reply
from mlxrt.server.anthropic.request import MessagesRequest
from mlxrt.server.counting import count_prompt
from mlxrt.server.dialects.blocks import Block, BlockWriter
from mlxrt.server.generating import respond
from mlxrt.server.job import Generation, new_id
from mlxrt.server.parsing import post
from mlxrt.server.refusal import Json, Refusal, json_response

router = APIRouter()
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_SIGNATURE = "unsigned"  # some clients drop a thinking block whose signature is empty


class MessageWriter(BlockWriter):
    """`message_start` has the final count of cached tokens, so it waits for the first progress."""

    def __init__(self, job: Generation) -> None:
        super().__init__(replace(job, options=job.options | {"return_progress": True}))
        self._shows_progress = bool(job.options.get("return_progress"))
        self._id = new_id("msg_")
        self._context_length = 0
        self._cached_tokens: int | None = None

    def prepare(self, backend: Backend) -> None:
        self._context_length = backend.context_length

    def progress(self, index: int, progress: Progress) -> list[Json]:
        shown = super().progress(index, progress) if self._shows_progress else []
        return self._start_once(progress.cached) + shown

    def feed(self, index: int, chunk: Chunk) -> list[Json]:
        opening = self._start_once(0) if self.job.stream else []
        return opening + super().feed(index, chunk)

    def opened(self, block: Block) -> list[Json]:
        content = _content(block)
        return [{"type": "content_block_start", "index": block.index, "content_block": content}]

    def grew(self, block: Block, piece: str) -> list[Json]:
        kind, key = _DELTAS[block.kind]
        return [_delta(block, {"type": kind, key: piece})]

    def closed(self, block: Block) -> list[Json]:
        stop = {"type": "content_block_stop", "index": block.index}
        if block.kind == "reasoning":
            return [_delta(block, {"type": "signature_delta", "signature": _SIGNATURE}), stop]
        return [stop]

    def heartbeat(self) -> list[Json]:
        block_is_open = self.blocks and not self.replies
        return [{"type": "ping"}, *(self.grew(self.blocks[-1], "") if block_is_open else ())]

    def finish(self) -> list[Json]:
        ending = {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        return [ending, {"type": "message_stop"}]

    def fail(self, refusal: Refusal) -> list[Json]:
        return [refusal.anthropic()]

    def result(self) -> Json:
        whole = [each for each in self.blocks if each.kind != "call" or each.arguments is not None]
        return self._message([_content(block) for block in whole], self._usage()) | self._ending()

    def _message(self, content: list[Json], usage: Json) -> Json:
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": content,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": usage,
        }

    def _start_once(self, cached_tokens: int) -> list[Json]:
        if self._cached_tokens is not None:
            return []
        self._cached_tokens = cached_tokens
        return [{"type": "message_start", "message": self._message([], self._usage())}]

    def _ending(self) -> Json:
        reply = self.replies[0]
        if reply.finish_reason == "stop" and reply.stop_sequence is not None:
            return {"stop_reason": "stop_sequence", "stop_sequence": reply.stop_sequence}
        reason = _STOP_REASONS[reply.finish_reason]
        if reason == "max_tokens" and self._filled_the_context(reply):
            reason = "model_context_window_exceeded"  # or an agent asks to go on, in vain
        return {"stop_reason": reason, "stop_sequence": None}

    def _filled_the_context(self, reply: Reply) -> bool:
        written = reply.usage.completion_tokens
        is_full = reply.usage.prompt_tokens + written >= self._context_length
        return is_full and written != self.job.options["max_tokens"]

    def _usage(self) -> Json:
        usage = self.usage()
        cached = usage.cached_tokens if self._cached_tokens is None else self._cached_tokens
        return {
            "input_tokens": self.prompt_tokens - cached,  # clients add the three
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion_tokens,
        }


def _content(block: Block) -> Json:
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": _SIGNATURE}
    arguments = block.arguments or {}
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}


def _delta(block: Block, delta: Json) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}


@post(router, "/v1/messages", MessagesRequest)
async def messages(request: Request, body: MessagesRequest) -> Response:
    return await respond(request, lambda: MessageWriter(body.job()))


@post(router, "/v1/messages/count_tokens", MessagesRequest)
async def count_tokens(request: Request, body: MessagesRequest) -> Response:
    return json_response({"input_tokens": await count_prompt(request, body.model, body.job)})
