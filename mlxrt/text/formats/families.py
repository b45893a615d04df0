"""How model families write reasoning and tool calls: data for the parser and the grammar."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

import regex

from mlxrt.api.types import ToolCall
from mlxrt.text.formats.markup import MARKER, Pattern, loosely
from mlxrt.text.formats.schemas import to_json


@dataclass(frozen=True)
class Thinking:
    """The markers around reasoning. Models with channels also write one of `headers` to answer."""

    open: str
    close: str
    headers: tuple[str, ...] = ()
    gap: str = ""  # the whitespace that the template leaves before the answer

    @cached_property
    def switches(self) -> dict[str, Pattern]:
        """For a model with channels, each marker with a pattern that allows for stray words."""
        markers = (self.open, self.close, *self.headers) if self.headers else ()
        return {
            marker: regex.compile(loosely(re.sub(r"(?<=>)\w+(?=<)", r"…\g<0>…", marker)))
            for marker in markers
        }


THINKING = (
    Thinking(
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant",
        ("<|channel|>final<|message|>", "<|channel|>commentary<|message|>"),
    ),
    Thinking(
        " to=self<|message|>",
        "<|eom|><|start|>assistant",
        (" to=user<|message|>", " to=commentary<|message|>"),
    ),
    Thinking("<|content_thinking|>", "<|end_message|><|message_model|>", ("<|content_text|>",)),
    Thinking("<|channel>thought\n", "<channel|>"),
    Thinking("<|inner_prefix|>", "<|inner_suffix|>"),
    Thinking("[THINK]", "[/THINK]"),
    Thinking("<think>", "</think>"),
)


@dataclass(frozen=True)
class Tags:
    """Arguments as a run of tagged values. STRING in `open` is whether the value is a string."""

    open: str
    close: str
    padding: str = ""  # written on both sides of a value, and not part of it

    @cached_property
    def pattern(self) -> Pattern:
        return regex.compile(r"\s*+" + loosely(self.open))

    def write(self, arguments: Mapping[str, Any]) -> str:
        text = ""
        for key, value in arguments.items():
            is_string = isinstance(value, str)
            tag = self.open.replace("STRING", to_json(is_string)).replace("KEY", key)
            text += self.padding.join([tag, value if is_string else to_json(value), self.close])
        return text


@dataclass(frozen=True)
class Pairs:
    """Arguments with bare keys. Strings are raw between two of `quote`, or else as in JSON."""

    open: str
    equals: str
    comma: str
    close: str
    quote: str = ""

    def write(self, arguments: Mapping[str, Any]) -> str:
        def spelt(value: object) -> str:
            is_raw = self.quote and isinstance(value, str)
            return f"{self.quote}{value}{self.quote}" if is_raw else to_json(value)

        pairs = (key + self.equals + spelt(value) for key, value in arguments.items())
        return self.open + self.comma.join(pairs) + self.close


@dataclass(frozen=True)
class CallFormat:
    """A call is an opening, arguments and a closing; a reply's calls sit inside `section`.

    The first opening is the one that grammars force. The parser takes any, `loosely`, and looks
    for a call wherever it sees one of `starts`.
    """

    starts: tuple[str, ...]
    openings: tuple[str, ...]
    closing: str = ""
    arguments: Literal["json"] | Pairs | Tags = "json"
    separator: str | None = ""  # None: a grammar allows only one call
    section: tuple[str, str] = ("", "")
    end_tokens: tuple[str, ...] = ()
    # For a format without openings: reads the text between the start and the closing, whole.
    read_block: Callable[[str, Any], Any] | None = None

    @cached_property
    def patterns(self) -> list[Pattern]:
        """Each matches up to the arguments of a first or a later call."""
        leads = [loosely(lead) for lead in (self.section[0], self.separator or "") if lead.strip()]
        lead = rf"(?:(?:{'|'.join([*leads, '[,;]'])})\s*+)?"
        pairs = self.arguments if isinstance(self.arguments, Pairs) else None
        bracket = rf"(?=\s*+[{re.escape(pairs.open)}{{])" if pairs else ""
        return [regex.compile(lead + loosely(opening) + bracket) for opening in self.openings]

    @cached_property
    def siblings(self) -> list["CallFormat"]:
        """Formats that share a marker with this one. A model may slip into an older version's."""
        own = self.section[0] + "".join(self.openings[:1])
        return [
            other
            for other in CALL_FORMATS.values()
            if other != self and any(start[0] in "<[" and start in own for start in other.starts)
        ]

    def starts_for(self, names: Iterable[str]) -> list[str]:
        """`starts`, where one that holds NAME stands for a start for each tool."""
        named = (start.replace("NAME", name) for name in names for start in self.starts)
        return list(dict.fromkeys(named))

    def opening(self, name: str) -> str:
        return self.openings[0].replace("№", "0").replace("NAME", name)

    def write(self, calls: Iterable[ToolCall]) -> str:
        written = []
        for call in calls:
            spelling = self.arguments
            body = call.arguments_json if spelling == "json" else spelling.write(call.arguments)
            written.append(self.opening(call.name) + body + self.closing)
        separator = "\n" if self.separator is None else self.separator
        return separator.join(written).join(self.section)


@dataclass(frozen=True)
class Layout:
    """What the reply to one prompt may hold."""

    thinking: Thinking | None = None
    thought: Literal["open", "possible", "closed"] = "closed"
    calls: CallFormat | None = None
    tools: Mapping[str, dict[str, Any]] = field(default_factory=dict)  # name to parameter schema
    strict: frozenset[str] = frozenset()  # tools held to their schema even in an unforced call
    must_call: bool = False
    parallel: bool = True
    leading_space: bool = False  # the template, not the answer, owns a first space
    header: str = ""  # what the model writes before an answer
    footer: str = ""  # what it writes after one, if that does not end the turn


def is_marker(start: str) -> bool:
    """Whether a call's start is unlike prose, so that even an unknown name after it is a call."""
    return start[0] == "<" or bool(MARKER.match(start))


def _glm(space: str) -> CallFormat:
    tags = Tags(f"<arg_key>KEY</arg_key>{space}<arg_value>", f"</arg_value>{space}")
    return CallFormat(("<tool_call>",), (f"<tool_call>NAME{space}",), "</tool_call>", tags, space)


def _deepseek(opening: str, closing: str, separator: str) -> CallFormat:
    start = "<｜tool▁call▁begin｜>"
    section = ("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>")
    closing += "<｜tool▁call▁end｜>"
    return CallFormat((section[0], start), (start + opening,), closing, "json", separator, section)


def _dsml(prefix: str, section: str) -> CallFormat:
    return CallFormat(
        (f"<{prefix}{section}>", f"<{prefix}invoke"),
        (f'<{prefix}invoke name="NAME">\n',),
        f"</{prefix}invoke>",
        Tags(f'<{prefix}parameter name="KEY" string="STRING">', f"</{prefix}parameter>\n"),
        "\n",
        (f"<{prefix}{section}>\n", f"\n</{prefix}{section}>"),
    )


def _json_list(start: str) -> CallFormat:
    opening = '{"name": "NAME", "arguments": '
    return CallFormat((start,), (opening,), "}", "json", ", ", (start + "[", "]"))


HERMES = CallFormat(
    ("<tool_call>",),
    ('<tool_call>\n{"name": "NAME", "arguments": ',),
    "}\n</tool_call>",
    separator="\n",
)

# Taught to models whose template has no tools. Offered a second forced call, they never stop.
GENERIC = replace(HERMES, separator=None)

# Most formats are derived from the template. These hold what a rendering does not show: other
# spellings that the model writes, a sibling version's, or calls that the template never renders.
CALL_FORMATS = {
    "hermes": HERMES,
    "qwen-xml": CallFormat(
        ("<tool_call>", "<function="),
        ("<tool_call>\n<function=NAME>\n", "<function=NAME>"),
        "</function>\n</tool_call>",
        Tags("<parameter=KEY>", "</parameter>\n", padding="\n"),
        "\n",
    ),
    "glm-4.5": _glm("\n"),
    "glm": _glm(""),
    "mistral": CallFormat(
        ("[TOOL_CALLS]",),
        ("[TOOL_CALLS]NAME[ARGS]", "[TOOL_CALLS]NAME[CALL_ID]…[ARGS]", "[TOOL_CALLS]NAME"),
    ),
    "mistral-nemo": _json_list("[TOOL_CALLS]"),
    "granite": _json_list("<|tool_call|>"),
    "kimi": CallFormat(
        ("<|tool_calls_section_begin|>", "<|tool_call_begin|>"),
        ("<|tool_call_begin|>functions.NAME:№<|tool_call_argument_begin|>",),
        "<|tool_call_end|>",
        section=("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),
    ),
    "pythonic": CallFormat(
        ("<|tool_call_start|>",),
        ("NAME",),
        "",
        Pairs("(", "=", ", ", ")"),
        ", ",
        ("<|tool_call_start|>[", "]<|tool_call_end|>"),
    ),
    "gemma-4": CallFormat(
        ("<|tool_call>",),
        ("<|tool_call>call:NAME",),
        "<tool_call|>",
        Pairs("{", ":", ",", "}", '<|"|>'),
        end_tokens=("<|tool_response>",),
    ),
    "deepseek-v3": _deepseek("function<｜tool▁sep｜>NAME\n```json\n", "\n```", "\n"),
    "deepseek-v3.1": _deepseek("NAME<｜tool▁sep｜>", "", ""),
    "deepseek-v3.2": _dsml("｜DSML｜", "function_calls"),
    "deepseek-v4": _dsml("｜DSML｜", "tool_calls"),
    "deepseek-v4.1": _dsml("｜DSML｜ ", "calls"),
    "gpt-oss": CallFormat(
        ("<|channel|>commentary to=", "<|channel|>analysis to=", "to=functions."),
        (
            "<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>",
            "<|channel|>…to=functions.NAME…<|message|>",
            "to=functions.NAME…<|message|>",
        ),
        separator=None,
        end_tokens=("<|call|>",),
    ),
    "muse": CallFormat(
        ("to=",),
        (' to=NAME<|message|><atem:function_calls>\n<atem:invoke name="NAME">\n',),
        "</atem:invoke>\n</atem:function_calls>",
        Tags('<atem:parameter name="KEY">', "</atem:parameter>\n"),
        "<|eom|><|start|>assistant",
    ),
    "llama-3": CallFormat(
        ("<|python_tag|>", '{"name"', '{"type"'),
        ('{"name": "NAME", "parameters": ', '<|python_tag|>{"name": "NAME", "parameters": '),
        "}",
        separator=None,
        end_tokens=("<|eom_id|>",),
    ),
}

# Every marker above. An added token found here is a control token even if it is not special.
MARKUP = repr((THINKING, CALL_FORMATS))
