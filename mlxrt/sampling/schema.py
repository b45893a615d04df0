"""Checks a JSON Schema and rewrites it into the form that llguidance enforces exactly."""

from typing import Any

from mlxrt.errors import GrammarError

_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}

_ONE_SCHEMA = {"items", "additionalItems", "additionalProperties"}
_SCHEMA_LIST = {"items", "prefixItems", "allOf", "anyOf", "oneOf"}
_SCHEMA_MAP = {"properties", "patternProperties", "$defs", "definitions"}
_PLAIN = {
    "type", "enum", "const", "required", "$ref", "pattern", "format", "multipleOf",
    "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum",
    "minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties",
}  # fmt: skip
_ENFORCED = _ONE_SCHEMA | _SCHEMA_LIST | _SCHEMA_MAP | _PLAIN
_UNENFORCED = {
    "not", "if", "then", "else", "contains", "minContains", "maxContains", "uniqueItems",
    "propertyNames", "dependencies", "dependentRequired", "dependentSchemas",
    "unevaluatedItems", "unevaluatedProperties", "$dynamicRef", "$recursiveRef",
    "divisibleBy", "disallow", "extends", "min", "max", "regex", "x-guidance",
}  # fmt: skip
# Generators write these although they rule nothing out.
_VACUOUS = (("uniqueItems", False), ("propertyNames", {"type": "string"}))


def _folded(keyword: str) -> str:
    return keyword.lower().replace("_", "").replace("-", "")


_LOOKALIKES = {_folded(keyword): keyword for keyword in _ENFORCED | _UNENFORCED}


def enforceable(schema: object) -> dict[str, Any]:
    """`schema` with bounded whitespace, or a GrammarError naming what cannot be enforced."""
    root = _rewrite(schema, "#")
    return ({"allOf": [root]} if isinstance(root, bool) else root) | {"x-guidance": _LAYOUT}


def _rewrite(node: object, path: str) -> dict[str, Any] | bool:
    if isinstance(node, bool):
        return node
    if not isinstance(node, dict):
        raise GrammarError(f"the schema at {path} must be an object, not {node!r:.40}")
    result: dict[str, Any] = {}
    for keyword, value in node.items():
        if (keyword, value) in _VACUOUS:
            continue
        _check(keyword, value, path)
        here = f"{path}/{keyword}"
        if keyword in _SCHEMA_MAP and isinstance(value, dict):
            value = {name: _rewrite(each, f"{here}/{name}") for name, each in value.items()}
        elif keyword in _SCHEMA_LIST and isinstance(value, list):
            value = [_rewrite(each, f"{here}/{index}") for index, each in enumerate(value)]
        elif keyword in _ONE_SCHEMA:
            value = _rewrite(value, here)
        result[keyword] = value
    return result


def _check(keyword: str, value: object, path: str) -> None:
    if keyword == "$ref" and not (isinstance(value, str) and value.startswith("#")):
        raise GrammarError(f"$ref {value!r:.80} at {path} is never fetched; put it under $defs")
    if keyword in _UNENFORCED:
        raise GrammarError(f"the schema keyword {keyword!r} at {path} cannot be enforced")
    if keyword not in _ENFORCED and (meant := _LOOKALIKES.get(_folded(keyword))):
        raise GrammarError(f"unknown schema keyword {keyword!r} at {path}; is it {meant!r}?")
