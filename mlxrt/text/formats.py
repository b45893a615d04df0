"""How model families write reasoning and tool calls: data for the parser and the grammar."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

TOOL_NAME = r"[\w.:/-]{1,128}+"
GEMMA_QUOTE = '<|"|>'


@dataclass(frozen=True)
class Thinking:
    """The markers around reasoning. Models with channels also write one of `headers` to answer."""

    open: str
    close: str
    headers: tuple[str, ...] = ()
    gap: str = ""  # the whitespace that the template leaves before the answer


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
    def pattern(self) -> re.Pattern[str]:
        return re.compile(_loosely(self.open))


@dataclass(frozen=True)
class CallFormat:
    """A call is an opening, arguments and a closing; a reply's calls sit inside `section`.

    The first opening is the one that grammars force. The parser takes any, with any whitespace,
    and `…` in one stands for anything. It looks for a call wherever it sees one of `starts`.
    """

    starts: tuple[str, ...]
    openings: tuple[str, ...]
    closing: str = ""
    arguments: Literal["json", "gemma"] | Tags = "json"
    separator: str | None = ""  # None: a grammar allows only one call
    section: tuple[str, str] = ("", "")
    end_tokens: tuple[str, ...] = ()
    # Reads the text between the start and `block_end` whole, where no opening fits.
    read_block: Callable[[str, Any], Any] | None = None
    block_end: str = ""

    @cached_property
    def pattern(self) -> re.Pattern[str]:
        """Matches up to the arguments; the last group that matched is the tool's name."""
        openings = "|".join(map(_loosely, self.openings)) or "(?!)"
        return re.compile(rf"(?:{_loosely(self.section[0])}\s*)?(?:{openings})")

    def write(self, name: str, arguments_json: str) -> str:
        """One call, for the formats whose arguments are JSON."""
        return self.openings[0].replace("NAME", name) + arguments_json + self.closing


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


def _loosely(markup: str) -> str:
    holes = {
        "NAME": f"({TOOL_NAME})(?=(?s:.))",
        "KEY": r"(?P<key>[^<>\n]+?)",
        "STRING": "(?P<string>true|false)",
        "…": "[^{]*?",
    }
    pieces = re.findall(r"NAME|KEY|STRING|[a-zA-Z_]+|\S", markup)
    return r"\s*".join(holes.get(piece, re.escape(piece)) for piece in pieces)


def _read_json(block: str, _tools: object) -> Any:
    return json.loads(block, strict=False)


def _glm(space: str) -> CallFormat:
    tags = Tags(f"<arg_key>KEY</arg_key>{space}<arg_value>", f"</arg_value>{space}")
    return CallFormat(("<tool_call>",), (f"<tool_call>NAME{space}",), "</tool_call>", tags, space)


def _deepseek(opening: str, closing: str, separator: str) -> CallFormat:
    start, section = "<｜tool▁call▁begin｜>", ("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>")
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


HERMES = CallFormat(
    ("<tool_call>",),
    ('<tool_call>\n{"name": "NAME", "arguments": ',),
    "}\n</tool_call>",
    separator="\n",
    read_block=_read_json,
    block_end="</tool_call>",
)

# Taught to models whose template has no tools. Offered a second forced call, they never stop.
GENERIC = replace(HERMES, separator=None)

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
        ("[TOOL_CALLS]",), ("[TOOL_CALLS]NAME[ARGS]", "[TOOL_CALLS]NAME[CALL_ID]…[ARGS]")
    ),
    "gemma-4": CallFormat(
        ("<|tool_call>",),
        ("<|tool_call>call:NAME",),
        "<tool_call|>",
        "gemma",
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
        (
            '{"name": "NAME", "parameters": ',
            '<|python_tag|>{"name": "NAME", "parameters": ',
            '{"type": "function", "name": "NAME", "parameters": ',
            '<|python_tag|>{"type": "function", "name": "NAME", "parameters": ',
        ),
        "}",
        separator=None,
        end_tokens=("<|eom_id|>",),
    ),
}

# Every marker above. An added token found here is a control token even if it is not special.
MARKUP = repr((THINKING, CALL_FORMATS))
