"""Checking what callers send, and bringing it to one shape."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from mlxrt.api.types import ToolCall
from mlxrt.errors import InvalidArgument
from mlxrt.text.formats.families import Thinking
from mlxrt.text.formats.markup import TOOL_NAME
from mlxrt.text.formats.schemas import from_json, to_json
from mlxrt.text.vocabulary import check_unicode

Escape = Callable[[str], str]
Tool = dict[str, Any]  # the "function" object of an OpenAI tool

_MAX_DEPTH = 100
_ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "function": "tool",
}


@dataclass(frozen=True)
class Message:
    """One turn. `texts` are the runs before, between and after its images."""

    role: str
    texts: tuple[str, ...] = ("",)
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()
    call_id: str = ""
    name: str = ""


@dataclass
class MessageReader:
    """Reads OpenAI-style messages, escaping every string and collecting the images."""

    escape: Escape
    thinking: Thinking | None
    images: list[object] = field(default_factory=list)

    def read(self, message: Any, where: str) -> Message:
        if hasattr(message, "model_dump"):  # an SDK's reply, appended to the history as it came
            message = message.model_dump()
        if not isinstance(message, Mapping):
            raise InvalidArgument(f"{where} must be a dict with a role and content")
        role = message.get("role")
        if not isinstance(role, str) or role not in _ROLES:
            raise InvalidArgument(
                f"{where}.role must be system, developer, user, assistant or tool"
            )
        texts = self._content(message.get("content"), f"{where}.content")
        reasoning = ""
        calls = []
        if role == "assistant":
            key = next(filter(message.get, ("reasoning_content", "reasoning", "thinking")), "")
            reasoning = _string(message.get(key), f"{where}.{key}")
            if not reasoning:
                reasoning, texts[0] = self._split_reasoning(texts[0])
            calls = _list(message.get("tool_calls"), f"{where}.tool_calls")
        return Message(
            _ROLES[role],
            tuple(map(self.escape, texts)),
            self.escape(reasoning),
            tuple(self._call(call, f"{where}.tool_calls[{i}]") for i, call in enumerate(calls)),
            self.escape(_string(message.get("tool_call_id"), f"{where}.tool_call_id")),
            self.escape(_string(message.get("name"), f"{where}.name")),
        )

    def _content(self, content: object, where: str) -> list[str]:
        if content is None or isinstance(content, str):
            return [_string(content, where)]
        if not isinstance(content, list | tuple):
            raise InvalidArgument(f"{where} must be a string or a list of parts")
        runs: list[list[str]] = [[]]
        for index, part in enumerate(content):
            if isinstance(part, str):
                part = {"type": "text", "text": part}
            kind = part.get("type") if isinstance(part, Mapping) else None
            if kind in ("text", "refusal") and isinstance(part.get(kind), str):
                runs[-1].append(_string(part[kind], f"{where}[{index}]"))
            elif kind in ("image", "image_url") and (image := _image(part.get(kind))) is not None:
                self.images.append(image)
                runs.append([])
            else:
                raise InvalidArgument(
                    f"{where}[{index}] must be a text part with text or an image part with an image"
                )
        return ["\n".join(run) for run in runs]

    def _split_reasoning(self, text: str) -> tuple[str, str]:
        """Some clients keep reasoning in the content, as the model wrote it."""
        if self.thinking and text.lstrip().startswith(self.thinking.open):
            thought, closed, answer = text.partition(self.thinking.close)
            if closed:
                return thought.lstrip().removeprefix(self.thinking.open).strip(), answer.lstrip()
        return "", text

    def _call(self, call: object, where: str) -> ToolCall:
        if isinstance(call, ToolCall):
            call = call.to_message()
        function = call.get("function", call) if isinstance(call, Mapping) else None
        if not (
            isinstance(call, Mapping) and isinstance(function, Mapping) and function.get("name")
        ):
            raise InvalidArgument(f"{where} must have a function with a name")
        return ToolCall(
            self.escape(_string(call.get("id"), f"{where}.id")),
            self.escape(_string(function["name"], f"{where}.name")),
            escaped(_arguments(function.get("arguments"), f"{where}.arguments"), self.escape),
        )


def read_tools(tools: object) -> list[Tool]:
    """Tool definitions, each with a name, a description and a parameter schema."""
    functions: dict[str, Tool] = {}
    for index, tool in enumerate(plain(_list(tools, "tools"), "tools")):
        where = f"tools[{index}]"
        function = tool.get("function", tool) if isinstance(tool, dict) else None
        if not isinstance(function, dict) or tool.get("type", "function") != "function":
            raise InvalidArgument(f'{where} must be {{"type": "function", "function": {{...}}}}')
        name = function.get("name")
        if not isinstance(name, str) or not re.fullmatch(TOOL_NAME, name):
            raise InvalidArgument(f"{where} needs a name of 1 to 128 letters, digits or _-.:/")
        if name in functions:
            raise InvalidArgument(f"two tools are named {name}")
        parameters = function.get("parameters") or {"type": "object", "properties": {}}
        if not isinstance(parameters, dict) or parameters.get("type", "object") != "object":
            raise InvalidArgument(f"{where}.parameters must be the JSON Schema of an object")
        description = _string(function.get("description"), f"{where}.description")
        if not isinstance(strict := function.get("strict"), bool | None):
            raise InvalidArgument(f"{where}.strict must be true or false")
        functions[name] = {"name": name, "description": description, "parameters": parameters}
        functions[name] |= {"strict": True} if strict else {}
    return list(functions.values())


def read_tool_choice(choice: object, tools: Sequence[Tool]) -> tuple[list[Tool], bool]:
    """The tools that the reply may call, and whether it must."""
    if choice is None or choice in ("auto", "none"):
        return ([] if choice == "none" else list(tools)), False
    if choice == "required":
        if not tools:
            raise InvalidArgument('tool_choice="required" needs tools')
        return list(tools), True
    if isinstance(choice, Mapping) and isinstance(named := choice.get("function", choice), Mapping):
        choice = named.get("name")
    chosen = [tool for tool in tools if tool["name"] == choice]
    if chosen:
        return chosen, True
    raise InvalidArgument(
        f'tool_choice must be "none", "auto", "required" or the name of a tool, not {choice!r}'
    )


def plain(value: object, where: str) -> Any:
    """A copy of `value` made only of JSON types."""
    try:
        text = to_json(value)
        copy = json.loads(text)
        _check_depth(copy, _MAX_DEPTH)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidArgument(f"{where} must be JSON data: {error}") from None
    check_unicode(text, where)
    return copy


def escaped(value: Any, escape: Escape) -> Any:
    if isinstance(value, dict):
        return {escape(key): escaped(item, escape) for key, item in value.items()}
    if isinstance(value, list):
        return [escaped(item, escape) for item in value]
    return escape(value) if isinstance(value, str) else value


def _check_depth(value: object, left: int) -> None:
    if left < 0:
        raise ValueError(f"it is nested over {_MAX_DEPTH} deep")
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            _check_depth(item, left - 1)


def _arguments(arguments: object, where: str) -> dict[str, Any]:
    """Templates want an object. Anything else that a model once wrote is kept inside one."""
    if isinstance(arguments, str):
        try:
            arguments = from_json(arguments.strip() or "{}")
        except ValueError:
            arguments = _string(arguments, where)
    value = {} if arguments is None else plain(arguments, where)
    return value if isinstance(value, dict) else {"arguments": value}


def _image(value: object) -> object:
    return value.get("url") if isinstance(value, Mapping) else value


def _string(value: object, where: str) -> str:
    if value is None:
        return ""
    if not isinstance(value, str):
        raise InvalidArgument(f"{where} must be a string, not {type(value).__name__}")
    check_unicode(value, where)
    return value


def _list(value: object, where: str) -> list[Any]:
    if value is not None and not isinstance(value, list | tuple):
        raise InvalidArgument(f"{where} must be a list, not {type(value).__name__}")
    return list(value or ())
