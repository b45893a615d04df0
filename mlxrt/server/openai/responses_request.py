"""OpenAI's Responses requests, as jobs."""

import re
from collections.abc import Iterator
from typing import ClassVar, Literal, Self

from pydantic import Field, model_validator

from mlxrt.server import history, limits
from mlxrt.server.dialects import common
from mlxrt.server.dialects.reasoning import OpenAISettings
from mlxrt.server.job import Generation
from mlxrt.server.openai.choices import ResponseFormat
from mlxrt.server.openai.sealed_reasoning import unseal
from mlxrt.server.parsing import (
    Body,
    Grammar,
    Limit,
    Many,
    Messages,
    Schema,
    Tools,
    TopCount,
    Unsupported,
)
from mlxrt.server.refusal import Json, Refusal

_ANCHORS = re.compile(r"\A\^|(?<!\\)\$\Z")
_LOCAL_TOOLS = ("function", "custom", "namespace")  # any other is hosted
_NEEDS = {
    "message": "role",
    "reasoning": "type",
    "function_call": "name",
    "custom_tool_call": "name",
    "function_call_output": "output",
    "custom_tool_call_output": "output",
    "additional_tools": "tools",
    "item_reference": "id",
}


def _flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


class InputFormat(Body):
    syntax: str = "lark"
    definition: Grammar | None = None


class Tool(Body):
    type: str
    name: str = ""
    description: str = ""
    parameters: Schema | None = None
    strict: bool = False
    format: InputFormat = InputFormat()
    tools: "Tools[Tool] | None" = None
    namespace: str | None = None

    @classmethod
    def relevant(cls, given: Json) -> Json:
        kind = given.get("type")
        if kind in _LOCAL_TOOLS and not given.get("name"):
            raise ValueError("a tool of this type needs `name`")
        return given if kind in _LOCAL_TOOLS else {"type": kind}

    def callables(self, namespace: str | None = None) -> Iterator["Tool"]:
        """Hosted tools run on OpenAI's side, and are left out."""
        if self.type == "namespace":
            for tool in self.tools or ():
                yield from tool.callables(self.name)
        elif self.type in ("function", "custom"):
            yield self.model_copy(update={"namespace": namespace})

    def function(self, name: str) -> Json:
        """Templates know only functions, so a custom tool is a function of one string."""
        if self.type == "function":
            return common.function_tool(name, self.description, self.parameters, self.strict)
        description = self.description
        text = {"type": "string"}
        grammar = self.format.definition
        if grammar:
            description += f"\n\nThe input must match this {self.format.syntax} grammar:\n{grammar}"
            if self.format.syntax == "regex":
                text["pattern"] = f"^(?:{_ANCHORS.sub('', grammar)})$"
        parameters = {
            "type": "object",
            "properties": {"input": text},
            "required": ["input"],
            "additionalProperties": False,
        }
        return common.function_tool(name, description, parameters, "pattern" in text)


class Part(Body):
    type: Literal[
        "input_text", "output_text", "text", "summary_text", "reasoning_text", "refusal",
        "input_image",
    ]  # fmt: skip
    text: str | None = None
    refusal: str | None = None
    image_url: common.Image | None = None
    detail: str = "auto"

    @model_validator(mode="after")
    def _has_its_field(self) -> Self:
        needed = {"input_image": "image_url", "refusal": "refusal"}.get(self.type, "text")
        if getattr(self, needed) is None:
            raise ValueError(f"a part of this type needs `{needed}`")
        return self

    def part(self) -> Json:
        if self.type == "input_image":
            return common.image_part(self.image_url)
        return common.text_part(self.text or self.refusal or "")


def _parts(content: str | list[Part] | None) -> list[Json]:
    if isinstance(content, str):
        return [common.text_part(content)]
    return [part.part() for part in content or ()]


class Item(Body):
    type: str = "message"
    id: str = ""
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | Many[Part] | None = None
    summary: Many[Part] | None = None
    encrypted_content: str = ""
    call_id: str | None = None
    name: str = ""
    namespace: str | None = None
    arguments: str = ""
    input: str = ""
    output: str | Many[Part] | None = None
    tools: Tools[Tool] | None = None

    @classmethod
    def relevant(cls, given: Json) -> Json:
        kind = given.get("type", "item_reference" if given.keys() == {"id"} else "message")
        if kind == "compaction":  # earlier turns, in a form that only OpenAI can read
            return {"role": "user", "content": history.PLACEHOLDER}
        if not isinstance(kind, str) or kind not in _NEEDS:  # a hosted tool's call, or newer
            return {"type": kind}
        if _NEEDS[kind] not in given:
            raise ValueError(f"an item of this type needs `{_NEEDS[kind]}`")
        return given | {"type": kind}

    def thoughts(self) -> str:
        """Clients send back any of a reasoning item's three forms."""
        shown = "".join(part.get("text", "") for part in _parts(self.content or self.summary))
        return unseal(self.encrypted_content) or shown

    def add_to(self, messages: list[Json]) -> None:
        if self.type == "message" and self.role == "assistant":
            _assistant_turn(messages)["content"] += _parts(self.content)
        elif self.type == "message":
            messages.append({"role": self.role, "content": _parts(self.content)})
        elif self.type == "reasoning":
            thoughts = self.thoughts()
            if thoughts:
                _assistant_turn(messages).setdefault("reasoning_content", []).append(thoughts)
        elif self.type in ("function_call", "custom_tool_call"):
            arguments = self.arguments if self.type == "function_call" else {"input": self.input}
            call = common.tool_call(self.call_id, _flat_name(self.namespace, self.name), arguments)
            _assistant_turn(messages).setdefault("tool_calls", []).append(call)
        elif self.output is not None:
            result = {"role": "tool", "content": _parts(self.output)}
            messages.append(result | ({"tool_call_id": self.call_id} if self.call_id else {}))


def _assistant_turn(messages: list[Json]) -> Json:
    """Reasoning, text and calls are separate items here, and one message to a template."""
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": []})
    return messages[-1]


class ToolChoice(Body):
    type: Literal["function", "custom", "allowed_tools"]
    name: str = ""
    namespace: str | None = None
    mode: Literal["auto", "required"] = "required"
    tools: Tools[Tool] | None = None

    def names(self) -> list[str]:
        if self.type != "allowed_tools":
            return [_flat_name(self.namespace, self.name)]
        return [_flat_name(tool.namespace, tool.name) for tool in self.tools or () if tool.name]


class TextConfig(Body):
    format: ResponseFormat = ResponseFormat(type="text")
    verbosity: str = "medium"


class ResponsesRequest(OpenAISettings):
    model: str = ""
    input: str | Messages[Item]
    instructions: str | None = None
    max_output_tokens: Limit | None = None
    stream: bool = False
    text: TextConfig = TextConfig()
    store: bool = True
    previous_response_id: str | None = None
    tools: Tools[Tool] | None = None
    tool_choice: Literal["none", "auto", "required"] | ToolChoice = "auto"
    parallel_tool_calls: bool = True
    include: Many[str] = Field(default_factory=list)
    top_logprobs: TopCount | None = None
    truncation: str = "disabled"
    # These are only echoed.
    metadata: Schema = Field(default_factory=dict)
    max_tool_calls: int | None = None  # of hosted tools
    prompt_cache_key: str | None = None
    safety_identifier: str | None = None

    unsupported: ClassVar[Unsupported] = {
        **common.Settings.unsupported,
        "background": (False,),
        "context_management": ([],),
        "conversation": (),
        "prompt": (),
    }

    @classmethod
    def relevant(cls, given: Json) -> Json:
        return history.with_readable_history(super().relevant(given), "input", Part)

    @property
    def items(self) -> list[Item]:
        return (
            [Item(role="user", content=self.input)] if isinstance(self.input, str) else self.input
        )

    def callables(self) -> dict[str, Tool]:
        """The tools by the names that the model sees."""
        given = [*(self.tools or ()), *(tool for item in self.items for tool in item.tools or ())]
        tools = [tool for each in given for tool in each.callables()]
        if len(tools) > limits.TOOLS:
            raise Refusal(f"should hold at most {limits.TOOLS} tools in all", field="tools")
        return {_flat_name(tool.namespace, tool.name): tool for tool in tools}

    def job(self) -> Generation:
        messages: list[Json] = []
        if self.instructions:
            messages.append({"role": "system", "content": self.instructions})
        for item in self.items:
            item.add_to(messages)
        for message in messages:
            if "reasoning_content" in message:
                message["reasoning_content"] = "".join(message["reasoning_content"])
        wants_logprobs = "message.output_text.logprobs" in self.include
        options = self.settings() | {
            "max_tokens": self.max_output_tokens,
            **self.text.format.options("text.format"),
            "logprobs": common.logprob_option(wants_logprobs, self.top_logprobs),
        }
        lists = [item.content for item in self.items if isinstance(item.content, list)]
        details = {part.detail for parts in lists for part in parts if part.image_url}
        if details == {"low"}:
            options["image_splitting"] = False
        options |= self._tool_options()
        return Generation(self.model, [messages], options, self.stream, ignored=self._ignored())

    def _ignored(self) -> tuple[str, ...]:
        formats = [tool.format for tool in self.callables().values()]
        return common.sent(
            exclude=self.reasoning.exclude,
            hosted_tools=any(tool.type not in _LOCAL_TOOLS for tool in self.tools or ()),
            tool_grammar=any(each.definition and each.syntax != "regex" for each in formats),
            truncation=self.truncation != "disabled",
            verbosity=self.text.verbosity != "medium",
        )

    def _tool_options(self) -> Json:
        tools = [tool.function(name) for name, tool in self.callables().items()]
        choice = self.tool_choice
        parallel = self.parallel_tool_calls
        if isinstance(choice, str):
            return common.tool_options(tools, choice, parallel)
        return common.tool_options(tools, choice.mode, parallel, choice.names())
