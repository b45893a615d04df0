"""OpenAI's Responses: replies, whole and as events."""

import time
from collections import defaultdict
from itertools import count

from mlxrt.api.reply import Chunk
from mlxrt.api.sampling import Sampling
from mlxrt.server.dialects import common
from mlxrt.server.dialects.blocks import Block, BlockWriter
from mlxrt.server.job import new_id
from mlxrt.server.openai.choices import ResponseFormat
from mlxrt.server.openai.content_logprobs import ContentLogprobs
from mlxrt.server.openai.responses_request import ResponsesRequest, ToolChoice
from mlxrt.server.openai.sealed_reasoning import seal
from mlxrt.server.refusal import Json, Refusal, to_json

_ID_PREFIXES = {"reasoning": "rs_", "text": "msg_", "call": "fc_"}
_ECHOED = {
    *("instructions", "max_output_tokens", "max_tool_calls", "metadata", "parallel_tool_calls"),
    *("previous_response_id", "prompt_cache_key", "safety_identifier", "store"),
}


class ResponseWriter(BlockWriter):
    def __init__(self, request: ResponsesRequest, sampling: Sampling) -> None:
        super().__init__(request.job())
        self._tools = request.callables()
        self._sequence = count()
        self._done: list[Json] = []
        self._reasoning_tokens = 0
        self._ended_at: int | None = None
        self._content = ContentLogprobs()
        self._chunk_logprobs: list[Json] = []  # of the text in the chunk that is being fed
        self._logprobs: dict[int, list[Json]] = defaultdict(list)
        self._fixed = _fixed_fields(request, sampling)
        # Without `store`, the AI SDK drops reasoning that is not sealed, but may not ask for it.
        self._seals = "reasoning.encrypted_content" in request.include or not request.store

    def start(self) -> list[Json]:
        return [self._event("created", response=self._response("in_progress")), *self.heartbeat()]

    def feed(self, index: int, chunk: Chunk) -> list[Json]:
        if chunk.reasoning:
            self._reasoning_tokens += len(chunk.tokens)
        if chunk.reply:
            self._ended_at = int(time.time())
        self._chunk_logprobs = common.logprob_entries(self._content.feed(chunk))
        return super().feed(index, chunk)

    def opened(self, block: Block) -> list[Json]:
        item = self._item(block, "in_progress")
        if block.kind == "call":
            return [self._event("output_item.added", output_index=block.index, item=item)]
        parts = "summary" if block.kind == "reasoning" else "content"
        kind = "reasoning_summary_part" if block.kind == "reasoning" else "content_part"
        empty: Json = item | {"content": [], parts: []}
        return [
            self._event("output_item.added", output_index=block.index, item=empty),
            self._block_event(f"{kind}.added", block, part=item[parts][0]),
        ]

    def grew(self, block: Block, piece: str) -> list[Json]:
        if block.kind == "text":
            logprobs = self._chunk_logprobs
            self._logprobs[block.index] += logprobs
            return [self._block_event("output_text.delta", block, delta=piece, logprobs=logprobs)]
        if block.kind == "reasoning":
            return [self._block_event("reasoning_summary_text.delta", block, delta=piece)]
        if self._is_custom(block):  # its input is a string inside the JSON, sent when whole
            return []
        return [self._block_event("function_call_arguments.delta", block, delta=piece)]

    def closed(self, block: Block) -> list[Json]:
        broken = block.kind == "call" and block.arguments is None
        cut = self._was_cut() and block is self.blocks[-1]
        if broken and cut:  # Codex would run any call that it saw done
            return []
        item = self._item(block, "incomplete" if broken or cut else "completed")
        self._done.append(item)
        events = self._last_words(block, item)
        return [*events, self._event("output_item.done", output_index=block.index, item=item)]

    def heartbeat(self) -> list[Json]:
        return [self._event("in_progress", response=self._response("in_progress"))]

    def finish(self) -> list[Json]:
        result = self.result()
        return [self._event(result["status"], response=result)]

    def fail(self, refusal: Refusal) -> list[Json]:
        code = refusal.code or ("server_error" if refusal.status >= 500 else "invalid_prompt")
        error = {"code": code, "message": str(refusal)}
        return [self._event("failed", response=self._response("failed") | {"error": error})]

    def refuses_in_stream(self, refusal: Refusal) -> bool:
        return refusal.code == "context_length_exceeded"  # which is how Codex learns to compact

    def result(self) -> Json:
        usage = self.usage()
        cut = self._was_cut()
        return self._response("incomplete" if cut else "completed") | {
            "completed_at": None if cut else self._ended_at,
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": usage.cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            },
        }

    def _was_cut(self) -> bool:
        return bool(self.replies) and self.replies[0].finish_reason == "length"

    def _is_custom(self, block: Block) -> bool:
        return block.name in self._tools and self._tools[block.name].type == "custom"

    def _response(self, status: str) -> Json:
        return self._fixed | {"model": self.model, "status": status, "output": self._done}

    def _item(self, block: Block, status: str) -> Json:
        item: Json = {"id": _item_id(block), "status": status}
        if block.kind == "reasoning":
            return item | self._reasoning(block.text)
        if block.kind == "text":
            part: Json = {"type": "output_text", "text": block.text, "annotations": []}
            part["logprobs"] = list(self._logprobs[block.index])
            return item | {"type": "message", "role": "assistant", "content": [part]}
        tool = self._tools.get(block.name)
        item |= {"call_id": block.call_id, "name": tool.name if tool else block.name}
        if tool and tool.namespace:
            item["namespace"] = tool.namespace
        if not self._is_custom(block):
            return item | {"type": "function_call", "arguments": block.text}
        text = (block.arguments or {}).get("input", block.text)
        text = text if isinstance(text, str) else to_json(text)
        return item | {"type": "custom_tool_call", "input": text}

    def _reasoning(self, thoughts: str) -> Json:
        """Most clients show only the summary, so that is the thoughts whole."""
        fields = {
            "type": "reasoning",
            "summary": [{"type": "summary_text", "text": thoughts}],
            "content": [{"type": "reasoning_text", "text": thoughts}],
        }
        return fields | {"encrypted_content": seal(thoughts)} if self._seals else fields

    def _last_words(self, block: Block, item: Json) -> list[Json]:
        if self._is_custom(block):
            return [
                self._block_event("custom_tool_call_input.delta", block, delta=item["input"]),
                self._block_event("custom_tool_call_input.done", block, input=item["input"]),
            ]
        if block.kind == "call":
            return [self._block_event("function_call_arguments.done", block, arguments=block.text)]
        if block.kind == "reasoning":
            return [
                self._block_event("reasoning_summary_text.done", block, text=block.text),
                self._block_event("reasoning_summary_part.done", block, part=item["summary"][0]),
            ]
        part = item["content"][0]
        return [
            self._block_event(
                "output_text.done", block, text=block.text, logprobs=part["logprobs"]
            ),
            self._block_event("content_part.done", block, part=part),
        ]

    def _block_event(self, kind: str, block: Block, **fields: object) -> Json:
        if block.kind == "reasoning":
            fields["summary_index"] = 0
        elif block.kind == "text":
            fields["content_index"] = 0
        return self._event(kind, item_id=_item_id(block), output_index=block.index, **fields)

    def _event(self, kind: str, **fields: object) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._sequence), **fields}


def _item_id(block: Block) -> str:
    return _ID_PREFIXES[block.kind] + block.id


def _fixed_fields(request: ResponsesRequest, sampling: Sampling) -> Json:
    """Open Responses requires every field, even one that is null."""
    summary = request.reasoning.summary
    return request.model_dump(include=_ECHOED) | {
        "id": new_id("resp_"),
        "object": "response",
        "created_at": int(time.time()),
        "completed_at": None,
        "error": None,
        "incomplete_details": None,
        "usage": None,
        "background": False,
        "service_tier": "default",
        "truncation": "disabled",
        "temperature": sampling.temperature,
        "top_p": 1.0 if sampling.top_p is None else sampling.top_p,
        "presence_penalty": sampling.presence_penalty or 0.0,
        "frequency_penalty": sampling.frequency_penalty or 0.0,
        "top_logprobs": request.top_logprobs or 0,
        "reasoning": {
            "effort": request.reasoning.effort,
            "summary": None if summary == "none" else summary,
        },
        "text": {"format": _echoed_format(request.text.format)},
        "tool_choice": _echoed_choice(request.tool_choice),
        "tools": [],  # every heartbeat would repeat an agent's many kilobytes of them
    }


def _echoed_format(given: ResponseFormat) -> Json:
    if given.type != "json_schema":
        return {"type": given.type}
    named = given.model_dump(include={"type", "name", "description", "strict"})
    return named | {"schema": given.options("text.format")["schema"]}


def _echoed_choice(choice: str | ToolChoice) -> str | Json:
    if isinstance(choice, str):
        return choice
    given = choice.model_dump(exclude_unset=True)
    return given | {"mode": choice.mode} if choice.type == "allowed_tools" else given
