"""The little that must be known of JSON and JSON Schema to read and write untyped arguments."""

import ast
import json
from typing import Any

Schema = dict[str, Any]

_TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "number",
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
    leaves, waiting, budget = [], [whole], _MAX_BRANCHES
    while waiting:
        rest = dict(waiting.pop())
        branches = _pop_branches(rest, root)
        if branches is None:
            leaves.append(rest)
            continue
        if (budget := budget - len(branches)) < 0:  # References can go round in a circle.
            return [whole]
        waiting += [rest | one if isinstance(one, dict) else rest for one in reversed(branches)]
    return leaves


def _pop_branches(schema: Schema, root: Schema) -> list[Any] | None:
    if (target := _target(schema.get("$ref"), root)) is not None:
        del schema["$ref"]
        return [target]
    if isinstance(schema.get("anyOf"), list):
        return list(schema.pop("anyOf"))
    if isinstance(schema.get("type"), list):
        return [{"type": name} for name in schema.pop("type")]
    return None


def types_of(key: str, parameters: Schema) -> set[str]:
    """The JSON types that an argument may have; empty if the schema does not say."""
    properties = alternatives(parameters, parameters)[0].get("properties")
    schema = properties.get(key) if isinstance(properties, dict) else None
    types: set[str] = set()
    for branch in alternatives(schema, parameters):
        if (values := listed_values(branch)) is not None:
            types.update(_TYPE_NAMES[type(value)] for value in values)
        elif isinstance(name := branch.get("type"), str):
            types.add("number" if name == "integer" else name)
        else:
            return set()
    return types


def listed_values(schema: Schema) -> list[Any] | None:
    if "const" in schema:
        return [schema["const"]]
    return schema["enum"] if isinstance(schema.get("enum"), list) else None


def typed(text: str, types: set[str]) -> Any:
    """The value that unquoted `text` stands for. Some templates teach Python's spelling."""
    for parse in (json.loads, ast.literal_eval):
        try:
            value = from_json(to_json(parse(text.strip())))
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
        if "string" not in types or _TYPE_NAMES[type(value)] in types - {"string"}:
            return value
    return text


def _target(reference: object, root: Schema) -> Schema | None:
    if not isinstance(reference, str) or not reference.startswith("#/"):
        return None
    target: Any = root
    for step in reference[2:].split("/"):
        target = target.get(step) if isinstance(target, dict) else None
    return target if isinstance(target, dict) else None
