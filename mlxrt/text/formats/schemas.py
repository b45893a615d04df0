"""The little that must be known of JSON and JSON Schema to read and write untyped arguments."""

import ast
import json
import re
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

_TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
_MAX_BRANCHES = 256


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


def from_json(text: str) -> Any:
    """Parse JSON that any client could parse and send back, or raise ValueError."""
    try:
        value = json.loads(text)
        to_json(value).encode()
    except RecursionError:
        raise ValueError("nested too deeply") from None
    return value


def alternatives(schema: object, root: Schema) -> list[Schema]:
    """A schema as branches of at most one type each, with local references followed."""
    whole: Schema = schema if isinstance(schema, dict) else {}
    leaves = []
    waiting = [whole]
    budget = _MAX_BRANCHES
    while waiting:
        rest = dict(waiting.pop())
        branches = _pop_branches(rest, root)
        if branches is None:
            leaves.append(rest)
            continue
        budget = budget - len(branches)
        if budget < 0:  # References can go round in a circle.
            return [whole]
        waiting += [rest | one if isinstance(one, dict) else rest for one in reversed(branches)]
    return leaves


def _pop_branches(schema: Schema, root: Schema) -> list[Any] | None:
    target = target_of(schema.get("$ref"), root)
    if target is not None:
        del schema["$ref"]
        return [target]
    if isinstance(schema.get("anyOf"), list):
        return list(schema.pop("anyOf"))
    if isinstance(schema.get("type"), list):
        return [{"type": name} for name in schema.pop("type")]
    return None


def argument_types(parameters: Schema) -> dict[str, set[str]]:
    """The JSON types that each argument may have; none if the schema does not say."""
    types: dict[str, set[str]] = {}
    for part in _parts(parameters, parameters):
        properties = part.get("properties")
        for key, schema in properties.items() if isinstance(properties, dict) else ():
            types.setdefault(key, set()).update(*map(own_types, _parts(schema, parameters)))
    return types


def own_types(schema: Schema) -> list[str]:
    """The types that a schema names, or else those of the values that it lists."""
    named = schema.get("type")
    names = named if isinstance(named, list) else [named]
    listed = (_TYPE_NAMES[type(value)] for value in listed_values(schema) or ())
    return [name for name in names if isinstance(name, str)] or list(dict.fromkeys(listed))


def _parts(schema: object, root: Schema) -> list[Schema]:
    """A schema and all that it combines or refers to, each once."""
    parts: dict[int, Schema] = {}
    waiting = [schema]
    while waiting:
        if isinstance(part := waiting.pop(), dict) and id(part) not in parts:
            parts[id(part)] = part
            waiting.append(target_of(part.get("$ref"), root))
            for keyword in ("anyOf", "oneOf", "allOf"):
                waiting += part[keyword] if isinstance(part.get(keyword), list) else []
    return list(parts.values())


def listed_values(schema: Schema) -> list[Any] | None:
    if "const" in schema:
        return [schema["const"]]
    return schema["enum"] if isinstance(schema.get("enum"), list) else None


def typed(text: str, types: set[str]) -> Any:
    """The value that unquoted `text` stands for. Some templates teach Python's spelling."""
    for parse in (json.loads, _python_literal):
        try:
            value = from_json(to_json(parse(text.strip())))
        except (ValueError, SyntaxError, TypeError, OverflowError, RecursionError, MemoryError):
            continue
        if "string" not in types:
            return value
        kind = _TYPE_NAMES[type(value)]
        if kind in ("integer", "number"):  # As a number, 1.10 would lose a digit.
            return value if types & {kind, "number"} and to_json(value) == text.strip() else text
        if kind != "string" and kind in types:
            return value
    return text


def _python_literal(text: str) -> Any:
    # Python warns on stderr of much that it then refuses, so only what may be a literal is tried.
    if not re.match(r"""\s*([\[{("']|(True|False|None|[-+.\d_e]+)$)""", text):
        raise ValueError("not a literal")
    return ast.literal_eval(text)


def target_of(reference: object, root: Schema) -> Schema | None:
    """The schema that a local reference points to."""
    if not isinstance(reference, str) or not re.match("#(/|$)", reference):
        return None
    target: Any = root
    for step in unquote(reference).split("/")[1:]:
        if isinstance(target, list):
            target = {str(index): item for index, item in enumerate(target)}
        key = step.replace("~1", "/").replace("~0", "~")
        target = target.get(key) if isinstance(target, dict) else None
    return target if isinstance(target, dict) else None
