"""A chat template, and what it can do, found out by rendering small conversations."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from mlxrt.errors import ImageError, InvalidArgument
from mlxrt.text import history
from mlxrt.text.formats import CALL_FORMATS, GENERIC, CallFormat, Layout
from mlxrt.text.messages import Message, Tool
from mlxrt.text.reader import ReplyReader
from mlxrt.text.types import ToolCall

# Words that no template holds, so finding one in a rendering shows where a message went.
SYSTEM, QUESTION, THOUGHT, ANSWER, RESULT = "qSq", "qUq", "qTq", "qAq", "qRq"
ASKED = Message("user", (QUESTION,))
ANSWERED = Message("assistant", (ANSWER,))
_SYSTEM = Message("system", (SYSTEM,))
_CALL = ToolCall("call_0", "qFq", {"qKq": "qVq"})
_CALLED = Message("assistant", calls=(_CALL,))
_RESULT = Message("tool", (RESULT,), call_id=_CALL.id, name=_CALL.name)
_PARAMETERS = {"type": "object", "properties": {"qKq": {"type": "string", "description": "qPq"}}}
_TOOL = {"name": _CALL.name, "description": "qDq", "parameters": _PARAMETERS}


class Template:
    """Renders any conversation through an mlx-lm tokenizer's template."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        # mlx-lm's wrapper overrides the template's default for thinking, so it is used only for
        # the templates that mlx-lm itself implements in Python.
        self._renderer = tokenizer if tokenizer._chat_template else tokenizer._tokenizer
        self.source = str(tokenizer.chat_template or "")
        self._lists_only = self._arguments_as_text = self._short_ids = False
        self._lists_only = QUESTION not in self.probe([ASKED])
        self._native_calls = self._find_call_format()

    def probe(self, turns: Sequence[Message], tools: Sequence[Tool] = (), /, **options: Any) -> str:
        """The rendering, or nothing if the template refuses."""
        try:
            return self._apply(turns, tools, options)
        except Exception:
            return ""

    def call_format(self, *, forced: bool) -> CallFormat:
        """The model's own format, unless it has none or a grammar is needed and cannot be had."""
        native = self._native_calls
        return native if native and (native.openings or not forced) else GENERIC

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool],
        calls: CallFormat,
        options: Mapping[str, Any],
    ) -> str:
        if any(len(message.texts) > 1 for message in messages) and not self._shows_images:
            raise ImageError("this model's chat template has no place for images")
        messages = list(history.link_results(messages))
        native = calls is self._native_calls
        if tools and not (native and self._shows_tools):
            messages, tools = history.describe_tools(messages, tools, calls), ()
        if not native:
            messages = list(history.calls_as_text(messages))
        elif any(message.calls for message in messages):
            messages = self._fit_calls(messages)
        if any(message.role == "system" for message in messages):
            first, later = self._shows_system
            messages = history.place_system(messages, first=first, later=later)
        if text := self.probe(messages, tools, **options):
            return text
        try:
            return self._apply(history.alternating(messages), tools, options)
        except Exception as error:  # A template is a program: it may raise anything.
            reason = str(error).partition("\n")[0]
            raise InvalidArgument(f"the model's chat template failed: {reason}") from error

    def _fit_calls(self, messages: Sequence[Message]) -> list[Message]:
        parallel, beside_text = self._shows_calls
        if not parallel:
            messages = list(history.one_call_a_turn(messages))
        return list(messages if beside_text else history.content_before_calls(messages))

    def _apply(
        self, messages: Sequence[Message], tools: Sequence[Tool], options: Mapping[str, Any]
    ) -> str:
        definitions = [{"type": "function", "function": tool} for tool in tools] or None
        dicts = [self._as_dict(message) for message in messages]
        return str(
            self._renderer.apply_chat_template(dicts, tools=definitions, tokenize=False, **options)
        )

    def _as_dict(self, message: Message) -> dict[str, Any]:
        result: dict[str, Any] = {"role": message.role, "content": message.texts[0]}
        if self._lists_only or len(message.texts) > 1:
            parts: list[dict[str, str]] = []
            for text in message.texts:
                parts += [{"type": "text", "text": text}] if text or message.texts == ("",) else []
                parts.append({"type": "image"})
            result["content"] = parts[:-1]
        if message.reasoning:
            result["reasoning_content"] = message.reasoning
        if message.name:
            result["name"] = message.name
        if message.role == "tool":
            result["tool_call_id"] = self._id(message.call_id)
        if message.calls:
            result["tool_calls"] = [self._call_as_dict(call) for call in message.calls]
        return result

    def _call_as_dict(self, call: ToolCall) -> dict[str, Any]:
        arguments = call.arguments_json if self._arguments_as_text else call.arguments
        function = {"name": call.name, "arguments": arguments}
        return {"id": self._id(call.id), "type": "function", "function": function}

    def _id(self, call_id: str) -> str:
        # Older Mistral templates insist on nine letters or digits.
        return hashlib.sha256(call_id.encode()).hexdigest()[:9] if self._short_ids else call_id

    def _find_call_format(self) -> CallFormat | None:
        """The format that reads back a call which the template wrote."""
        for quirks in ((False, False), (True, False), (False, True)):
            self._arguments_as_text, self._short_ids = quirks
            text = self.probe([ASKED, _CALLED, _RESULT], [_TOOL]).partition(QUESTION)[2]
            if "qVq" in text and RESULT in text:
                break
        else:
            return None
        known = [calls for calls in CALL_FORMATS.values() if _reads_back(calls, text)]
        # Formats that differ only in whitespace all read it. Prefer the one that wrote it.
        exact = [calls for calls in known if calls.openings[0].replace("NAME", "qFq") in text]
        if known:
            return (exact or known)[0]
        tokenizer = self._tokenizer
        if not (tokenizer.has_tool_calling and self._shows_tools):
            return None
        start, end = tokenizer.tool_call_start, tokenizer.tool_call_end
        return CallFormat((start,), (), read_block=tokenizer.tool_parser, block_end=end)

    @cached_property
    def _shows_tools(self) -> bool:
        return "qDq" in self.probe([ASKED], [_TOOL])

    @cached_property
    def _shows_images(self) -> bool:
        text = self.probe([Message("user", ("", QUESTION))])
        return QUESTION in text and "'type'" not in text and text != self.probe([ASKED])

    @cached_property
    def _shows_system(self) -> tuple[bool, bool]:
        """Whether a system message is shown at the start, and in its place later on."""
        later = self.probe([ASKED, ANSWERED, _SYSTEM, ASKED]).partition(ANSWER)[2]
        return SYSTEM in self.probe([_SYSTEM, ASKED]), SYSTEM in later

    @cached_property
    def _shows_calls(self) -> tuple[bool, bool]:
        """Whether a turn can have two calls, and text beside a call."""
        two = replace(_CALLED, calls=(_CALL, ToolCall("call_1", "qGq", {})))
        with_text = replace(_CALLED, texts=(ANSWER,), reasoning=THOUGHT)
        return "qGq" in self.probe([ASKED, two]), ANSWER in self.probe([ASKED, with_text, _RESULT])


def _reads_back(calls: CallFormat, text: str) -> bool:
    reader = ReplyReader(lambda _: text.encode(), Layout(calls=calls, tools={"qFq": _PARAMETERS}))
    reader.feed(0)
    reader.finish(cut=False)
    found = [(call.name, call.arguments) for call in reader.tool_calls]
    return calls.section[0].strip() in text and found == [(_CALL.name, _CALL.arguments)]
