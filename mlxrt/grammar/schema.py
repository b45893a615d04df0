"""Checks a JSON Schema and rewrites it into the form that llguidance enforces exactly."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from mlxrt.errors import GrammarError

Node = dict[str, Any]

MAX_DEPTH = 120  # of JSON objects and arrays; llguidance's parser stops at 128
MAX_OPTIONAL_PROPERTIES = 2000  # in one object; compiling them takes more than quadratic time

_LAYOUT = {
    "whitespace_flexible": False,
    "item_separator": ", ?",
    "key_separator": ": ?",
}
# Without \u, a key has one spelling, and cannot come back as an "additional" property.
_ESCAPES = 'nrtbf"\\'
# The characters that only \u can spell; then as a regex may write them, outside wide classes.
_CONTROL = re.compile(r"[\x00-\x07\x0b\x0e-\x1f\x7f]")
_ESCAPED_CONTROL = re.compile(
    r"\\(?:[av]|(?:x|u00|U0{6})(?i:[01][\da-f]|7f)|[xuU]\{0*(?i:1?[\da-f]|7f)\})"
)
_WIDE_CLASS = re.compile(r"\[(?:\^|[^\[\]-]+-)[^\[\]]+\]")
_FINEST_STEP = 1e-9  # the smallest multipleOf that llguidance takes
_LONGEST = {"date-time": 35, "time": 24}  # with nanoseconds and an offset

_ONE_SCHEMA = {"items", "additionalItems", "additionalProperties"}
_SCHEMA_LIST = {"items", "prefixItems", "allOf", "anyOf", "oneOf"}
_SCHEMA_MAP = {"properties", "patternProperties", "$defs", "definitions"}
_COUNTS = {"minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"}
_PLAIN = {
    "type", "enum", "const", "required", "$ref", "pattern", "format", "multipleOf",
    "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum",
    *_COUNTS,
}  # fmt: skip
_ENFORCED = _ONE_SCHEMA | _SCHEMA_LIST | _SCHEMA_MAP | _PLAIN
_UNENFORCED = {
    "not", "if", "then", "else", "contains", "minContains", "maxContains", "uniqueItems",
    "propertyNames", "dependencies", "dependentRequired", "dependentSchemas",
    "unevaluatedItems", "unevaluatedProperties", "$dynamicRef", "$recursiveRef",
    "divisibleBy", "disallow", "extends", "min", "max", "regex", "x-guidance",
}  # fmt: skip
KEYWORDS = _ENFORCED | _UNENFORCED
# Generators write these although they rule nothing out.
_VACUOUS = (("uniqueItems", False), ("propertyNames", {"type": "string"}))


def _folded(keyword: str) -> str:
    return keyword.lower().replace("_", "").replace("-", "")


_LOOKALIKES = {_folded(keyword): keyword for keyword in KEYWORDS}


def enforceable(schema: Node) -> Node:
    """A checked copy of `schema`, narrowed so that no part of a reply runs on needlessly."""
    root = checked_copy(schema)
    has_controls = any(map(_has_control_characters, _objects(root)))
    nodes = list(walk(root, "#", check_keyword))
    used = {keyword for node in nodes for keyword in node}
    # Narrowing one of several schemas for the same value could contradict or blur the others.
    overlapping = any(map(_overlaps, nodes))
    for node in nodes:
        _make_counts_whole(node)
        _bound_time(node)
        if not (overlapping and "multipleOf" in used):
            _bound_digits(node)
        _step_inside_bounds(node)
        if not (overlapping or "oneOf" in used):
            _close_object(node)
    if has_controls and any(map(_has_named_and_free_keys, nodes)):
        raise GrammarError(
            "a constant or pattern with a control character cannot be enforced beside an object "
            'that has both named and free keys: give that "additionalProperties": false'
        )
    escapes = _ESCAPES + "u" * has_controls
    return {**root, "x-guidance": {**_LAYOUT, "json_allowed_escapes": escapes}}


def checked_copy(schema: Node) -> Node:
    if not isinstance(schema, dict):
        raise GrammarError("a schema must be a JSON object")
    list(_objects(schema))  # which refuses one that is too deep to copy
    try:
        root: Node = json.loads(json.dumps(schema, allow_nan=False))
    except (TypeError, ValueError) as error:
        raise GrammarError(f"invalid schema: {error}") from error
    return root


def _objects(value: object, depth: int = 1) -> Iterator[Node]:
    """Every JSON object, since a $ref may point anywhere."""
    if depth > MAX_DEPTH:
        raise GrammarError(f"the schema is too deeply nested: the limit is {MAX_DEPTH} levels")
    if isinstance(value, dict):
        yield value
        value = list(value.values())
    for child in value if isinstance(value, list | tuple) else ():
        if isinstance(child, dict | list | tuple):
            yield from _objects(child, depth + 1)


def _has_control_characters(node: Node) -> bool:
    """Unless \\u is allowed, llguidance leaves these out of the text that it asks for."""
    constants = [node.get("const"), node.get("enum")]
    patterns = [node.get("pattern")]
    if isinstance(keys := node.get("patternProperties"), dict):
        patterns += keys
    literals = [_WIDE_CLASS.sub("", each) for each in patterns if isinstance(each, str)]
    return any(map(_CONTROL.search, _strings([constants, literals]))) or any(
        map(_ESCAPED_CONTROL.search, literals)
    )


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for child in value.items() if isinstance(value, dict) else value:
            yield from _strings(child)


def _has_named_and_free_keys(node: Node) -> bool:
    if node.get("patternProperties"):
        return bool(node.get("properties")) or node.get("additionalProperties") is not False
    return bool(node.get("properties")) and node.get("additionalProperties") is not False


def walk(node: object, path: str, check: Callable[[str, Node, str], None]) -> Iterator[Node]:
    """Check and yield each subschema. Property names and constants are data, not keywords."""
    if isinstance(node, bool):
        return
    if not isinstance(node, dict):
        raise GrammarError(f"the schema at {path} must be an object, not {node!r:.40}")
    for keyword, value in list(node.items()):
        if (keyword, value) in _VACUOUS:
            del node[keyword]
            continue
        check(keyword, node, path)
        if keyword not in node:  # `check` removed it
            continue
        if keyword in _SCHEMA_MAP and isinstance(value, dict):
            for name, child in value.items():
                yield from walk(child, f"{path}/{keyword}/{name}", check)
        elif keyword in _SCHEMA_LIST and isinstance(value, list):
            for index, child in enumerate(value):
                yield from walk(child, f"{path}/{keyword}/{index}", check)
        elif keyword in _ONE_SCHEMA:
            yield from walk(value, f"{path}/{keyword}", check)
    yield node


def check_keyword(keyword: str, node: Node, path: str) -> None:
    value = node[keyword]
    if keyword == "$ref" and not (isinstance(value, str) and value.startswith("#")):
        raise GrammarError(f"$ref {value!r:.80} at {path} is never fetched; put it under $defs")
    if keyword in _UNENFORCED or (keyword == "minProperties" and _may_repeat_keys(node)):
        raise GrammarError(f"the schema keyword {keyword!r} at {path} cannot be enforced")
    if keyword == "properties" and _count_optional(node) > MAX_OPTIONAL_PROPERTIES:
        raise GrammarError(
            f"the object at {path} has too many optional properties: "
            f"the limit is {MAX_OPTIONAL_PROPERTIES:,}"
        )
    if keyword not in _ENFORCED and (meant := _LOOKALIKES.get(_folded(keyword))):
        raise GrammarError(f"unknown schema keyword {keyword!r} at {path}; is it {meant!r}?")


def _count_optional(node: Node) -> int:
    listed = node["properties"]
    required = node.get("required")
    if not isinstance(listed, dict):
        return 0
    return len(listed.keys() - map(str, required if isinstance(required, list) else ()))


def _may_repeat_keys(node: Node) -> bool:
    """Whether writing one free key twice could pass for reaching minProperties."""
    closed = node.get("additionalProperties") is False and "patternProperties" not in node
    return not closed and node["minProperties"] > len(node.get("required", ())) + 1


def _overlaps(node: Node) -> bool:
    rules = node.keys() & _ENFORCED - {"$defs", "definitions"}
    if rules & {"$ref", "anyOf", "oneOf"} and len(rules) > 1:
        return True
    return bool(rules & {"allOf", "patternProperties"})


def _make_counts_whole(node: Node) -> None:
    """To JSON Schema 12.0 is an integer, but not to llguidance."""
    for keyword in node.keys() & _COUNTS:
        if isinstance(count := node[keyword], float) and count.is_integer():
            node[keyword] = int(count)


def _bound_time(node: Node) -> None:
    longest = _LONGEST.get(str(node.get("format")))
    if longest:
        node.setdefault("maxLength", longest)


def _bound_digits(node: Node) -> None:
    """A number in a finite range still has endless decimals: allow nine."""
    low = node.get("minimum", node.get("exclusiveMinimum"))
    high = node.get("maximum", node.get("exclusiveMaximum"))
    if node.get("type") == "integer" or node.keys() & {"enum", "const", "multipleOf"}:
        return
    if isinstance(low, int | float) and isinstance(high, int | float):
        if high - low > 10 * _FINEST_STEP:
            node["multipleOf"] = _FINEST_STEP
        elif high == low:
            node["const"] = low


def _step_inside_bounds(node: Node) -> None:
    """llguidance lets a whole exclusive bound through, as 0 in (0, 0.5): add an inclusive one."""
    for exclusive, inclusive, sign in (
        ("exclusiveMinimum", "minimum", 1),
        ("exclusiveMaximum", "maximum", -1),
    ):
        bound = node.get(exclusive)
        if isinstance(bound, bool):  # draft 4
            bound = node.get(inclusive) if bound else None
        if isinstance(bound, int | float) and bound % 1 == 0 and node.get("type") != "integer":
            inside = bound + sign * max(_FINEST_STEP, abs(bound) * 1e-14)
            node[inclusive] = sign * max(sign * inside, sign * node.get(inclusive, inside))


def _close_object(node: Node) -> None:
    """An object that lists its properties gets no invented ones, unless it asks for them."""
    listed = node.get("properties")
    required = node.get("required", [])
    if not (listed and isinstance(listed, dict) and isinstance(required, list)):
        return
    fixed = node.keys() & {"minProperties", "maxProperties", "enum", "const"}
    if not fixed and all(str(name) in listed for name in required):
        node.setdefault("additionalProperties", False)
