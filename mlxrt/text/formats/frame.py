"""The llguidance grammar of a whole reply: its reasoning, then calls or the answer."""

import re
from typing import Any

from mlxrt.errors import GrammarError
from mlxrt.text.formats.families import CallFormat, Layout, Pairs, Tags
from mlxrt.text.formats.schemas import Schema, alternatives, listed_values, to_json
from mlxrt.text.vocabulary import Vocabulary

_ANYTHING = "/(?s:.*)/"
_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties"}
_STRING_KEYWORDS = {"type", "minLength", "maxLength", "pattern"}
# Keywords that narrow a value. Any other is an annotation.
_ASSERTIONS = re.compile(
    r"type|enum|const|pattern.*|(min|max|exclusive|unevaluated|dependen|additional)\w+|multipleOf"
    r"|(all|any|one)Of|not|if|\$(dynamicR|r)ef|required|properties|propertyNames"
    r"|(i|prefixI|uniqueI)tems|contains"
)
_MAX_NATIVE_DEPTH = 4


def build_frame(layout: Layout, vocabulary: Vocabulary, constrained: bool) -> str | None:
    """Lark in which `@answer` is the user's grammar; None if that, or no grammar, is enough."""
    framed = layout.calls or layout.thought != "closed" or layout.header
    if layout.must_call or layout.strict or (constrained and framed):
        return _Frame(layout, vocabulary, free=not (layout.must_call or constrained)).lark()
    return None


class _Frame:
    """Each method returns a Lark expression, and adds the rules that it needs.

    A `free` frame is there only for strict tools: it allows any text until a call opens.
    """

    def __init__(self, layout: Layout, vocabulary: Vocabulary, *, free: bool) -> None:
        self._layout = layout
        self._free = free
        self._vocabulary = vocabulary
        self._rules: list[str] = []
        self._value_rules: dict[object, str] = {}  # or recursive schemas multiply

    def lark(self) -> str:
        layout = self._layout
        thinking = self._layout.thinking
        header = layout.header
        prose = self._prose(layout.calls, header) if self._free and layout.calls else None
        bodies = [self._calls(layout.calls, None if header else prose)] if layout.calls else []
        if not layout.must_call:
            bodies.append(f"{self._literal(header)} {prose or '@answer'}")
        thought = ""
        if thinking and layout.thought != "closed":
            thought = self._text_then(thinking.close + thinking.gap)
            if layout.thought == "possible":
                thought = f"({self._literal(thinking.open)} {thought})?"
        return "\n".join([f"start: {thought} {_either(bodies)}", *self._rules, ""])

    def _rule(self, body: str, name: str = "rule") -> str:
        name = f"{name}_{len(self._rules)}"
        self._rules.append(f"{name}: {body}")
        return name

    def _literal(self, text: str) -> str:
        controls = self._vocabulary.controls
        # The lexer never backtracks, so a separator must not be the start of a longer lexeme.
        pieces = [p for run in self._vocabulary.split(text) for p in re.split("(^\n|№)", run) if p]
        special = {"№": "/[0-9]{1,9}/"} | {p: f"<[{controls[p]}]>" for p in pieces if p in controls}
        return " ".join(special.get(piece) or to_json(piece) for piece in pieces)

    def _text_then(self, end: str, shape: str = _ANYTHING, padding: str = "") -> str:
        """Text of some shape, then `end`. The parser goes by spelling, so the text excludes it."""
        pieces = self._vocabulary.split(end)
        # Plain text after it joins its lexeme, or a greedy lexer would run past the end.
        plain = "" if pieces[0] in self._vocabulary.controls else pieces.pop(0)
        text = self._rule(f"{shape} & ~({_ANYTHING} {to_json(end.strip())} {_ANYTHING})", "TEXT")
        if padding:  # A model that leaves it out must still be able to close the value.
            padding = to_json(padding)
            text = f"({text} {padding} | {text} & ~({_ANYTHING} {padding}))"
        lexeme = self._rule(f"{text} {to_json(plain)}", "TEXT")
        return f"{lexeme} {self._literal(''.join(pieces))}"

    def _prose(self, calls: CallFormat, header: str) -> str:
        """Any text that starts no call. A start that also opens an answer is too common to ban."""
        named = calls.starts_for(self._layout.tools)
        starts = _either([to_json(start) for start in named if start not in header])
        banned = f" & ~({_ANYTHING} {starts} {_ANYTHING})" if starts != "()" else ""
        return self._rule(_ANYTHING + banned, "TEXT")

    def _calls(self, calls: CallFormat, prose: str | None) -> str:
        """One or more calls, after some `prose` if that is given."""
        if not calls.openings:
            raise GrammarError(
                "this model's tool calls cannot share a reply with a schema or grammar: "
                'set tool_choice to "none" or "required"'
            )
        # Bare JSON could be taken for the answer.
        unambiguous = self._layout.must_call or self._free
        opening = next(o for o in calls.openings if unambiguous or o[0] != "{")
        lead, _, tail = opening.partition("NAME")
        options = [
            f"{self._literal(name + tail.replace('NAME', name))} {self._arguments(calls, name)}"
            for name in self._layout.tools
        ]
        rest = self._rule(f"{_either(options)} {self._literal(calls.closing)}")
        first, number, more = (calls.section[0] + lead).partition("№")
        run = self._text_then(first, prose) if prose and first else self._literal(first)
        run += f" {self._literal(number + more)} {rest}"
        if self._layout.parallel and calls.separator is not None:
            run += f" ({self._literal(calls.separator + lead)} {rest})*"
        return f"{run} {self._literal(calls.section[1])}"

    def _any_arguments(self, calls: CallFormat) -> str:
        if calls.arguments == "json":
            return self._json({"type": "object"}, {})
        if isinstance(pairs := calls.arguments, Pairs):
            if pairs.quote:
                return f"(/[^<]+/ | {self._literal(pairs.quote)} {self._text_then(pairs.quote)})+"
            pair = rf"/[\w.$-]+/ {to_json(pairs.equals)} {self._json({}, {})}"
            return _bracketed(pairs, f"({pair} ({to_json(pairs.comma)} {pair})*)?")
        before, _, after = calls.arguments.open.partition("KEY")
        ends = sorted({after.replace("STRING", flag) for flag in ("true", "false")})
        key = _either([self._text_then(end, r'/[^<>"\n]+/') for end in ends])
        return f"({self._literal(before)} {key} {self._text_then(calls.arguments.close)})*"

    def _arguments(self, calls: CallFormat, name: str) -> str:
        if self._free and name not in self._layout.strict:
            return self._any_arguments(calls)
        parameters = self._layout.tools[name]
        schema = {"type": "object"} | parameters
        if _assertions(schema) <= _OBJECT_KEYWORDS and "properties" in schema:
            schema = {"additionalProperties": False} | schema  # No invented arguments.
            schema["properties"] = {key: value for key, value, _ in _members(schema)}
        if calls.arguments == "json":
            return self._json(schema, parameters)
        spelling = calls.arguments
        if isinstance(spelling, Pairs) and spelling.quote:
            return self._value(spelling, schema, parameters, 0)
        branches = alternatives(schema, parameters)
        for branch in branches:
            _require_only(_OBJECT_KEYWORDS, branch)
        if isinstance(spelling, Pairs):
            return _either([self._pairs(spelling, branch, parameters, 0) for branch in branches])
        return _either([self._tags(spelling, branch, parameters) for branch in branches])

    def _json(self, schema: Schema, root: Schema) -> str:
        definitions = {key: root[key] for key in ("$defs", "definitions") if key in root}
        return self._rule(f"%json {to_json(definitions | schema)}")

    def _tags(self, tags: Tags, schema: Schema, root: Schema) -> str:
        members = []
        for key, value, required in _members(schema):
            options = [self._tag(tags, key, branch, root) for branch in alternatives(value, root)]
            members.append(_either(options) + ("" if required else "?"))
        return " ".join(members) or r'"\n"?'

    def _tag(self, tags: Tags, key: str, schema: Schema, root: Schema) -> str:
        def opening(string: bool) -> str:
            tag = tags.open.replace("STRING", to_json(string)).replace("KEY", key)
            return self._literal(tag + tags.padding)

        closing = self._literal(tags.padding + tags.close)
        values = listed_values(schema)
        if values is not None:
            spelt = [(isinstance(v, str), v if isinstance(v, str) else to_json(v)) for v in values]
            return _either([f"{opening(s)} {to_json(text)} {closing}" for s, text in spelt])
        if schema.get("type") != "string" and _assertions(schema):
            return f"{opening(False)} {self._json(schema, root)} {closing}"
        _require_only(_STRING_KEYWORDS, schema)
        return f"{opening(True)} {self._text_then(tags.close, _shape(schema), tags.padding)}"

    def _value(self, pairs: Pairs, schema: Any, root: Schema, depth: int) -> str:
        key = (to_json(schema), id(root), depth)
        if key not in self._value_rules:
            values = [self._branch(pairs, one, root, depth) for one in alternatives(schema, root)]
            self._value_rules[key] = self._rule(" | ".join(values))
        return self._value_rules[key]

    def _branch(self, pairs: Pairs, schema: Schema, root: Schema, depth: int) -> str:
        """Gemma's own spelling for plain schemas. The parser also reads JSON, for the others."""
        if not pairs.quote:
            return self._json(schema, root)
        kind = schema.get("type")
        keywords = _assertions(schema)
        quote = self._literal(pairs.quote)
        values = listed_values(schema)
        if values and all(isinstance(value, str) for value in values):
            return f"{quote} {_either([to_json(value) for value in values])} {quote}"
        if kind == "string" and keywords <= _STRING_KEYWORDS:
            return f"{quote} {self._text_then(pairs.quote, _shape(schema))}"
        if depth < _MAX_NATIVE_DEPTH and kind == "array" and keywords <= {"type", "items"}:
            item = self._value(pairs, schema.get("items"), root, depth + 1)
            return f'"[" ({item} ("," {item})*)? "]"'
        native = kind == "object" and keywords <= _OBJECT_KEYWORDS and "properties" in schema
        if depth < _MAX_NATIVE_DEPTH and native:
            return self._pairs(pairs, schema, root, depth)
        return self._json(schema, root)

    def _pairs(self, pairs: Pairs, schema: Schema, root: Schema, depth: int) -> str:
        members = _members(schema)
        if pairs.quote:  # Gemma sorts keys.
            members.sort(key=lambda member: member[0].lower())
        # From the last back: what may follow the bracket, and what may follow a member.
        first = rest = '""'
        comma = to_json(pairs.comma)
        for key, value, required in reversed(members):
            spelt = (key if re.fullmatch(r"[\w.$-]+", key) else to_json(key)) + pairs.equals
            member = f"{to_json(spelt)} {self._value(pairs, value, root, depth + 1)} {rest}"
            first = self._rule(member if required else f"{member} | {first}")
            rest = self._rule(f"{comma} {member}" if required else f"{comma} {member} | {rest}")
        return _bracketed(pairs, first)


def _bracketed(pairs: Pairs, body: str) -> str:
    return f"{to_json(pairs.open)} {body} {to_json(pairs.close)}"


def _either(options: list[str]) -> str:
    return f"({' | '.join(options)})"


def _assertions(schema: Schema) -> set[str]:
    return set(filter(_ASSERTIONS.fullmatch, schema))


def _require_only(keywords: set[str], schema: Schema) -> None:
    unknown = _assertions(schema) - keywords
    if unknown:
        raise GrammarError(
            f"{min(unknown)!r} in a tool's parameters cannot be enforced in this model's call "
            'format: remove it, or use tool_choice="auto" without strict'
        )


def _members(schema: Schema) -> list[tuple[str, Any, bool]]:
    """An object's keys, each with its schema and whether it is required."""
    properties = schema.get("properties") or {}
    required = schema.get("required") or []
    names = isinstance(required, list) and all(isinstance(key, str) for key in required)
    if not isinstance(properties, dict) or not names:
        raise GrammarError("a tool's 'properties' must be an object, and 'required' a list of keys")
    unlisted = schema.get("additionalProperties") or {}
    members = properties | {key: unlisted for key in required if key not in properties}
    return [(key, value, key in required) for key, value in members.items() if value is not False]


def _shape(schema: Schema) -> str:
    """A Lark terminal for the strings that a schema allows."""
    shortest = schema.get("minLength", 0)
    longest = schema.get("maxLength", "")
    if not re.fullmatch(r"\d+,\d*", bounds := f"{shortest},{longest}"):
        raise GrammarError("'minLength' and 'maxLength' must be whole numbers")
    shape = f"/(?s:.{{{bounds}}})/"
    pattern = str(schema.get("pattern", ""))
    if pattern:
        # A terminal matches whole strings, while a schema's pattern searches.
        body = re.sub(r"^\^|(?<!\\)\$$", "", pattern)
        body = re.sub(r"\\.|[/\n]", lambda m: {"/": r"\/", "\n": r"\n"}.get(m[0], m[0]), body)
        before = "" if pattern.startswith("^") else ".*"
        shape += f" & /{before}(?:{body}){'' if pattern.endswith('$') else '.*'}/"
    return shape
