"""Schemas as people give them: inside an API's wrapper, as Python types, or not quite schemas."""

import json
from typing import Any

from mlxrt.errors import GrammarError
from mlxrt.grammar.schema import KEYWORDS, Node

_WRAPPERS = {
    *("response_format", "format", "json_schema", "schema"),
    *("function", "parameters", "input_schema", "inputSchema"),
}
_SHAPES = {"$ref", "enum", "const", "anyOf", "oneOf", "allOf", "properties"}
_NOTES = {"title", "description", "id"}
_ANNOTATIONS = {"default", "examples", "deprecated", "nullable", "readOnly", "writeOnly"}
_JSON_TYPES = {str: "string", int: "integer", bool: "boolean", type(None): "null"}
_EXAMPLE = '{"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}'


def json_schema(schema: Any) -> Node:
    """The JSON Schema for a dict, or for any type that pydantic knows."""
    if isinstance(schema, dict):
        return unwrapped(schema)
    if isinstance(schema, str | bytes | list | tuple | int | float):
        raise GrammarError(f"schema must be a dict or a type, not {schema!r:.40}")
    try:
        own = isinstance(schema, type) and getattr(schema, "model_json_schema", None)
        return dict(own() if own else _adapter(schema).json_schema())
    except Exception as error:  # pydantic raises all sorts
        raise GrammarError(f"invalid schema: {error}") from error


def parsed(schema: Any, text: str) -> object:
    """A reply as a JSON value, or as an instance if `schema` is a type."""
    if isinstance(schema, dict):
        return json.loads(text)
    return (getattr(schema, "model_validate_json", None) or _adapter(schema).validate_json)(text)


def unwrapped(schema: Node) -> Node:
    """The schema inside a response format or a function's definition, if it is one."""
    while schema.get("type") in (None, "json_schema", "function", "custom"):
        inner = [key for key, value in schema.items() if isinstance(value, dict)]
        if len(inner) != 1 or inner[0] not in _WRAPPERS or schema.keys() & _SHAPES:
            break
        schema = schema[inner[0]]
    return {"type": "object"} if schema == {"type": "json_object"} else schema


def has_description(node: object) -> bool:
    """A property that is named "description" has a schema for its value, and not text."""
    if isinstance(node, list):
        return any(map(has_description, node))
    if not isinstance(node, dict):
        return False
    text = node.get("description")
    if isinstance(text, str) and text.strip():
        return True
    return any(map(has_description, node.values()))


def listed_answers(schema: Node) -> list[object]:
    """Every value that the schema allows, if it is nothing but such a list."""
    if schema.keys() - {"type", "enum", *_NOTES, *_ANNOTATIONS}:
        return []
    if "enum" not in schema:
        return [True, False] if schema.get("type") == "boolean" else []
    values = list(schema["enum"])
    kinds = {_JSON_TYPES.get(type(value)) for value in values}
    if None in kinds or ("type" in schema and [schema["type"]] != list(kinds)):
        return []
    return values


def refuse_mistaken(schema: Node) -> None:
    """JSON Schema ignores unknown keys, so bare properties or an example would allow any JSON."""
    if schema.keys() & _SHAPES:
        return
    for key, value in schema.items():
        is_note = key in _NOTES and isinstance(value, str)
        if key in KEYWORDS | _ANNOTATIONS or is_note or key.startswith(("$", "x-")):
            continue
        is_property = isinstance(value, dict) and bool(value.keys() & {"type", *_SHAPES})
        if is_property or not isinstance(schema.get("type"), str | list):
            seems = 'a list of properties, with no "properties"' if is_property else "an example"
            raise GrammarError(
                f"{key!r} is no schema keyword, so nothing would be enforced: this looks like "
                f"{seems}. A schema is written like {_EXAMPLE}"
            )


def _adapter(kind: Any) -> Any:
    from pydantic import TypeAdapter

    return TypeAdapter(kind)
