"""Handing messages to a chat template in the shape that it wants, which is found by trying."""

import hashlib
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date
from itertools import product
from typing import Any

from mlxrt.api.types import ToolCall
from mlxrt.text.formats.schemas import to_json
from mlxrt.text.prompts.messages import Message, Tool

# Words that no template holds, so finding one in a rendering shows where a message went.
SYSTEM = "qSq"
QUESTION = "qUq"
THOUGHT = "qTq"
ANSWER = "qAq"
RESULT = "qRq"
ASKED = Message("user", (QUESTION,))
ANSWERED = Message("assistant", (ANSWER,))
CALL = ToolCall("qIq000000", "qFq", {"qKq": "qVq", "qLq": "qWq", "qMq": 7357})
OTHER_CALL = replace(CALL, id="qIq000001", name="qGq")
CALLED = Message("assistant", calls=(CALL,))
PARAMETERS = {
    "type": "object",
    "properties": {
        key: {"type": "string" if isinstance(value, str) else "integer", "description": "qPq"}
        for key, value in CALL.arguments.items()
    },
    "required": [*CALL.arguments],
}
TOOL = {"name": CALL.name, "description": "qDq", "parameters": PARAMETERS}

_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning", "tool_plan", "thought")


def answered(message: Message) -> list[Message]:
    """A message, and a result for each of its calls."""
    results = (Message("tool", (RESULT,), call_id=c.id, name=c.name) for c in message.calls)
    return [message, *results]


@dataclass(frozen=True)
class _Shape:
    content_as_parts: bool = False
    tools_as_list: bool = False  # even when there are none
    tools_as_variable: bool = False  # from before transformers had `tools`
    arguments_as_text: bool = False
    # From a call's {id}, its {hash} and {name}, and its number in the {chat} or in its {turn}.
    id_form: str = "{id}"
    reasoning_field: str = _REASONING_FIELDS[0]


class Renderer:
    """`call_tools` are the tools with which the template writes calls; None if it never does."""

    def __init__(self, tokenizer: Any) -> None:
        # mlx-lm's wrapper overrides the template's default for thinking, so it is used only for
        # the templates that mlx-lm itself implements in Python.
        self._tokenizer = tokenizer if tokenizer._chat_template else tokenizer._tokenizer
        self.source = str(tokenizer.chat_template or "")
        self._shape = _Shape()
        for _ in self._trying(
            {}, {"content_as_parts": True}, {"tools_as_list": True}, {"tools_as_variable": True}
        ):
            if QUESTION in self.probe([ASKED]):
                break
        self.call_tools = self._fit_calls()
        thinking = [replace(message, reasoning=THOUGHT) for message in (ANSWERED, CALLED)]
        fields = (name for name in _REASONING_FIELDS if name in self.source)
        for _ in self._trying(*({"reasoning_field": name} for name in fields)):
            if any(THOUGHT in self.probe_calls(answered(message)) for message in thinking):
                break

    def probe(self, turns: Sequence[Message], tools: Sequence[Tool] = (), /, **options: Any) -> str:
        """The rendering, or nothing if the template refuses."""
        try:
            return self.apply(turns, tools, options)
        except Exception:
            return ""

    def probe_calls(self, turns: Sequence[Message], /, **options: Any) -> str:
        """The rendering of `turns` as they follow a question in a chat with tools."""
        return self.probe([ASKED, *turns], self.call_tools or (), **options).partition(QUESTION)[2]

    def apply(
        self, messages: Sequence[Message], tools: Sequence[Tool], options: Mapping[str, Any]
    ) -> str:
        definitions = [{"type": "function", "function": tool} for tool in tools]
        if self._shape.tools_as_variable:
            today = f"{date.today():%b %d %Y}"
            options = {"functions": to_json(tools), "datetime": today, **options}
        ids = self.ids(messages)
        return str(
            self._tokenizer.apply_chat_template(
                [self._as_dict(message, ids) for message in messages],
                tools=definitions if tools or self._shape.tools_as_list else None,
                tokenize=False,
                **options,
            )
        )

    def ids(self, messages: Sequence[Message]) -> dict[str, str]:
        """What the template is given for each call's id."""
        calls = (entry for message in messages for entry in enumerate(message.calls))
        return {
            call.id: self._shape.id_form.format(
                id=call.id,
                hash=hashlib.sha256(call.id.encode()).hexdigest()[:9],
                name=call.name,
                chat=in_chat,
                turn=in_turn,
            )
            for in_chat, (in_turn, call) in enumerate(calls)
        }

    def _trying(self, *changes: dict[str, Any]) -> Iterator[None]:
        """Take on each change in turn. The one at which the caller stops is kept."""
        before = self._shape
        for change in changes:
            self._shape = replace(before, **change)
            yield
        self._shape = before

    def _fit_calls(self) -> list[Tool] | None:
        if "tool_calls" not in self.source and self.source:
            return None
        # An id of another length than the sample's shows whether the template insists on nine.
        loop = [ASKED, *answered(replace(CALLED, calls=(replace(CALL, id="call_0"),)))]
        for tools in ([TOOL], []):
            shapes = product(("{id}", "{hash}"), (False, True))
            for _ in self._trying(*({"id_form": i, "arguments_as_text": a} for i, a in shapes)):
                text = self.probe(loop, tools).partition(QUESTION)[2]
                if "qVq" in text and RESULT in text and "{'qKq'" not in text:
                    self._fit_ids(tools)
                    return tools
        return None

    def _fit_ids(self, tools: list[Tool]) -> None:
        """Some templates make up a call's id, or show it for the name, and a result must match."""
        later = replace(CALLED, calls=(OTHER_CALL,))
        loop = [ASKED, *answered(CALLED), *answered(later)]
        text = self.probe(loop, tools).partition(QUESTION)[2]
        own = re.search(rf"([\w.]*){CALL.name}(\W)0\b", text)
        form = f"{own[1]}{{name}}{own[2]}" if own else "functions.{name}:"
        for _ in self._trying({}, {"id_form": form + "{chat}"}, {"id_form": form + "{turn}"}):
            text = self.probe(loop, tools).partition(QUESTION)[2]
            call, _, result = text.partition(RESULT)[2].partition("qVq")
            call_id = self.ids(loop)[OTHER_CALL.id]
            shown = call.count(call_id) + result.count(call_id)
            if OTHER_CALL.name in call and (shown != 1 or not own):
                break

    def _as_dict(self, message: Message, ids: dict[str, str]) -> dict[str, Any]:
        shape = self._shape
        result: dict[str, Any] = {"role": message.role, "content": message.texts[0]}
        if shape.content_as_parts or len(message.texts) > 1:
            parts: list[dict[str, str]] = []
            for text in message.texts:
                parts += [{"type": "text", "text": text}] if text or message.texts == ("",) else []
                parts.append({"type": "image"})
            result["content"] = parts[:-1]
        if message.reasoning:
            result[shape.reasoning_field] = message.reasoning
        if message.name:
            result["name"] = message.name
        if message.role == "tool":
            result["tool_call_id"] = ids.get(message.call_id, message.call_id)
        if message.calls:
            result["tool_calls"] = [self._call_as_dict(c, ids[c.id]) for c in message.calls]
        return result

    def _call_as_dict(self, call: ToolCall, call_id: str) -> dict[str, Any]:
        arguments = call.arguments_json if self._shape.arguments_as_text else call.arguments
        function = {"name": call.name, "arguments": arguments}
        return {"id": call_id, "type": "function", "function": function}
