"""Markup as a template writes it, and patterns for the ways in which models miswrite it."""

import re
from itertools import takewhile

import regex

Pattern = regex.Pattern[str]

TOOL_NAME = r"[\w.:/-]{1,128}+"
MARKER = re.compile(r"<[^<>\s]+>|\[/?[A-Z][A-Z_ ]+\]")

_SPACE = r"\s*+"
_QUOTE = "[\"']"
# A member of a call's JSON object that says nothing about the call.
_ASIDE = r"""["']\w*(?:id|type|index)["']\s*+:\s*+(?:["'][^"']*+["']|\w++)"""
_ASIDES = rf"(?:{_ASIDE}\s*+,\s*+)*"
_NAME = rf"{_QUOTE}?(?P<name>{TOOL_NAME})(?=(?s:.)){_QUOTE}?"
_KEY = rf"""{_QUOTE}?(?P<key>[^<>\n]+?){_QUOTE}?"""
_HOLES = {
    **dict.fromkeys(("NAME", '"NAME"', "functions.NAME", "NAME:№", "functions.NAME:№"), _NAME),
    **dict.fromkeys(("KEY", '"KEY"'), _KEY),
    "=NAME": rf"(?:name\s*+)?={_SPACE}{_NAME}",
    "=KEY": rf"(?:name\s*+)?={_SPACE}{_KEY}",
    "STRING": "(?P<string>true|false)",
    "№": r"[\w-]++",
    "…": r"(?:[^{<\n]|<\|(?:constrain|channel)\|>){0,64}?",
    '"name"': rf"""{_ASIDES}(?:["']function["']\s*+:\s*+\{{\s*+)?["']name["']""",
    **dict.fromkeys(
        ('"arguments"', '"parameters"', '"args"'),
        rf"{_ASIDES}{_QUOTE}(?:arguments|parameters|args){_QUOTE}",
    ),
}
_HOLE_OR_WORD = re.compile(
    "|".join([*map(re.escape, sorted(_HOLES, key=len, reverse=True)), r"[a-zA-Z_]+|\S"])
)
LATE_ASIDE = regex.compile(rf"\s*+,\s*+{_ASIDE}(?=(?s:.))")


def loosely(markup: str) -> str:
    """A pattern for `markup` with any whitespace, and with its holes open.

    NAME is a tool's name, KEY an argument's, STRING whether its value is a string, № a call's id
    and `…` a few stray words.
    """
    return _SPACE.join(_HOLES.get(one, re.escape(one)) for one in _HOLE_OR_WORD.findall(markup))


def pieces(markup: str) -> list[str]:
    """`markup` as whole tags and markers, words and single characters."""
    return re.findall(rf"<[^<>\n]+>|{MARKER.pattern}|\w+|(?s:.)", markup)


def shared_start(one: str, other: str) -> str:
    return "".join(_shared(pieces(one), pieces(other)))


def shared_end(one: str, other: str) -> str:
    return "".join(_shared(pieces(one)[::-1], pieces(other)[::-1])[::-1])


def _shared(one: list[str], other: list[str]) -> list[str]:
    return [a for a, _ in takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))]


def closers(closing: str) -> list[str]:
    """The parts of a closing, each of which a model may leave out."""
    return re.findall(r"<[^>]*>|[\]})]|[^<\s\]})]+", closing)
