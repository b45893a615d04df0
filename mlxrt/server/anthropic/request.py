"""Anthropic's Messages requests, as jobs."""

import re
from typing import ClassVar, Literal, Self

from pydantic import Field, model_validator

from mlxrt.server import history
from mlxrt.server.dialects import common
from mlxrt.server.dialects.reasoning import Thinking
from mlxrt.server.job import Generation
from mlxrt.server.parsing import Body, Limit, Many, Messages, Schema, Stops, Tools, Unsupported
from mlxrt.server.refusal import Json, Refusal

# Claude Code opens its system prompt with this line. It changes with each request, so with it
# in the prompt no prefix would ever be found in the cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
_NEEDS = {
    "text": "text",
    "image": "source",
    "document": "content",
    "search_result": "content",
    "thinking": "thinking",
    "tool_use": "name",
    "tool_result": "tool_use_id",
}


class ImageSource(Body):
    data: common.Image

    @classmethod
    def relevant(cls, given: Json) -> Json:
        if given.get("type", "base64") != "base64":
            raise ValueError("should be inline base64 data; the server fetches no URL or file")
        return given


class Part(Body):
    type: str
    text: str | None = None
    thinking: str | None = None
    source: ImageSource | None = None
    id: str | None = None
    name: str | None = None
    input: Json = Field(default_factory=dict)
    tool_use_id: str | None = None
    content: "str | Many[Part] | None" = None
    is_error: bool = False

    @classmethod
    def relevant(cls, given: Json) -> Json:
        kind = given.get("type")
        source = given.get("source")
        if kind == "document":
            if not isinstance(source, dict) or source.get("type") not in ("text", "content"):
                raise ValueError("only plain-text documents are supported")
            return {"type": kind, "content": source.get("data", source.get("content"))}
        if kind == "search_result":
            return given | {"source": None}
        if isinstance(kind, str) and kind not in _NEEDS:  # clients are newer than any server
            text = given.get("text")
            return {"type": kind, "text": text if isinstance(text, str) else None}
        return given

    @model_validator(mode="after")
    def _has_its_field(self) -> Self:
        if self.type in _NEEDS and getattr(self, _NEEDS[self.type]) is None:
            raise ValueError(f"a block of this type needs `{_NEEDS[self.type]}`")
        return self


Content = str | Many[Part]


def _parts(content: Content | None) -> list[Json]:
    if isinstance(content, str):
        return [common.text_part(content)]
    parts = []
    for block in content or ():
        if block.type == "image" and block.source:
            parts.append(common.image_part(block.source.data))
        elif block.type in ("document", "search_result"):
            parts += _parts(block.content)
        elif block.text:
            parts.append(common.text_part(block.text))
    return parts


class Message(Body):
    role: Literal["user", "assistant", "system"]
    content: Content

    def messages(self) -> list[Json]:
        """Tool results become messages of their own, ahead of the rest of the turn."""
        blocks = [] if isinstance(self.content, str) else self.content
        results = [_tool_result(block) for block in blocks if block.type == "tool_result"]
        message: Json = {"role": self.role, "content": _parts(self.content)}
        thinking = "".join(block.thinking or "" for block in blocks)
        if thinking:
            message["reasoning_content"] = thinking
        calls = [block for block in blocks if block.type == "tool_use"]
        if calls:
            message["tool_calls"] = [common.tool_call(c.id, c.name or "", c.input) for c in calls]
        return results if results and not message["content"] else [*results, message]


def _tool_result(block: Part) -> Json:
    parts = _parts(block.content)
    if block.is_error:  # templates have no flag for it
        parts.insert(0, common.text_part("Error:"))
    return {"role": "tool", "tool_call_id": block.tool_use_id, "content": parts}


class Tool(Body):
    type: str = "custom"  # any other is run or defined by Anthropic, and is skipped
    name: str = ""
    description: str | None = None
    input_schema: Schema | None = None
    strict: bool = False


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False


class OutputFormat(Body):
    type: Literal["json_schema"]
    json_schema: Schema = Field(alias="schema")


class OutputConfig(Body):
    effort: str | None = None
    format: OutputFormat | None = None


class MessagesRequest(common.Settings):
    model: str = ""
    messages: Messages[Message]
    system: Content = ""
    max_tokens: Limit | None = None
    stop_sequences: Stops | None = None
    stream: bool = False
    tools: Tools[Tool] | None = None
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: Thinking = Thinking(type="disabled")
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # the older spelling
    context_management: Json | None = None

    unsupported: ClassVar[Unsupported] = {
        **common.Settings.unsupported,
        "container": (),
        "mcp_servers": ([],),
    }

    @classmethod
    def relevant(cls, given: Json) -> Json:
        return history.with_readable_history(super().relevant(given), "messages", Part)

    def job(self) -> Generation:
        messages = [message for each in self.messages for message in each.messages()]
        if not messages:
            raise Refusal("should hold at least one message", field="messages")
        prefilled = messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
        system = self._system()
        if system:
            messages.insert(0, {"role": "system", "content": system})
        output = self.output_config.format or self.output_format
        options = self.settings() | {
            "max_tokens": self.max_tokens,
            "stop": self.stop_sequences or None,
            "schema": output and output.json_schema,
            "reasoning": self._reasoning(),
            "reasoning_budget": common.agreed(
                thinking=self.thinking.budget_tokens, reasoning_budget=self.reasoning_budget
            ),
            "continue_final_message": prefilled or None,
        }
        options |= self._tool_options()
        ignored = common.sent(
            context_management=self.context_management,
            hosted_tools=any(tool.type != "custom" for tool in self.tools or ()),
        )
        return Generation(self.model, [messages], options, self.stream, ignored=ignored)

    def _reasoning(self) -> bool | str | None:
        if self.thinking.type == "disabled":
            return False
        if self.thinking.type != "enabled" or self.output_config.effort:
            return self.output_config.effort
        budget = self.thinking.budget_tokens or 0
        return "low" if budget < 4096 else "medium" if budget < 16384 else "high"

    def _system(self) -> str:
        parts = _parts(self.system)
        if any(part["type"] != "text" for part in parts):
            raise Refusal("should hold only text", field="system")
        return "\n\n".join(filter(None, (_BILLING_LINE.sub("", part["text"]) for part in parts)))

    def _tool_options(self) -> Json:
        tools = [
            common.function_tool(tool.name, tool.description, tool.input_schema, tool.strict)
            for tool in self.tools or ()
            if tool.type == "custom"
        ]
        choice = self.tool_choice
        mode = "required" if choice.type in ("any", "tool") else choice.type
        only = [choice.name] if choice.type == "tool" else None
        return common.tool_options(tools, mode, not choice.disable_parallel_tool_use, only)
