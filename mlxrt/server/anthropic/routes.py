"""Anthropic's Messages: routes and replies."""

from fastapi import APIRouter
from starlette.requests import Request
from starlette.responses import Response

from mlxrt.api.backend import Backend
from mlxrt.server.anthropic.request import MessagesRequest
from mlxrt.server.dialects.blocks import Block, BlockWriter
from mlxrt.server.generating import respond
from mlxrt.server.history import with_readable_images
from mlxrt.server.job import Generation, check_countable, new_id
from mlxrt.server.parsing import post
from mlxrt.server.refusal import Json, Refusal, json_response
from mlxrt.server.service import service_of

router = APIRouter()
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_SIGNATURE = "unsigned"  # some clients drop a thinking block whose signature is empty


class MessageWriter(BlockWriter):
    def __init__(self, job: Generation) -> None:
        super().__init__(job)
        self._id = new_id("msg_")

    def start(self) -> list[Json]:
        usage = {"input_tokens": self.prompt_tokens, "output_tokens": 0}
        return [{"type": "message_start", "message": self._message([], usage)}]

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

    def _ending(self) -> Json:
        reply = self.replies[0]
        if reply.finish_reason == "stop" and reply.stop_sequence is not None:
            return {"stop_reason": "stop_sequence", "stop_sequence": reply.stop_sequence}
        return {"stop_reason": _STOP_REASONS[reply.finish_reason], "stop_sequence": None}

    def _usage(self) -> Json:
        usage = self.usage()
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,  # clients add the three
            "cache_read_input_tokens": usage.cached_tokens,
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
    service = service_of(request)
    served = service.pool.find(body.model)

    def count(backend: Backend) -> int:
        job = body.job()
        check_countable([job.prompts, job.options.get("tools")], backend)
        defaults = service.defaults_for(body.model)
        options = job.options_for(backend, defaults)
        return with_readable_images(
            job.with_system(job.prompts[0], backend, defaults),
            backend,
            lambda prompt: len(backend.tokenize(prompt, options)),
        )

    tokens = await service.pool.use(served, count)
    return json_response({"input_tokens": tokens})
