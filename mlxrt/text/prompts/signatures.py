"""Tool schemas as a template is given them: in one order, and so that all of them is shown.

Many templates print a schema as JSON. Others turn it into a signature, and drop or choke on what
they do not know. For those it is flattened, and what would be dropped joins a description.
"""

from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import Any

from mlxrt.text.formats.schemas import Schema, from_json, own_types, target_of, to_json
from mlxrt.text.prompts.messages import Tool
from mlxrt.text.prompts.renderer import ASKED, TOOL, Renderer

Path = tuple[str, ...]  # the steps, "properties" or "items", from the parameters to a schema

_FIRST = ("type", "description", "enum", "items", "properties", "required")
_DEFINITIONS = ("$defs", "definitions")
_NAME_MAPS = ("properties", "patternProperties", "dependentSchemas", *_DEFINITIONS)
_DATA = ("const", "default", "enum", "examples")
_UNSAID = ("title", "$schema", "$id", "$comment", "discriminator")
# Templates mistake an argument of such a name for a keyword.
_KEYWORDS = (*_FIRST, "nullable", "default")
_MAX_DEPTH = 5
_MAX_INLINED = 200
# Long, as some templates give up on a type whose signature is.
_WORD = "qXq" * 20
_SAMPLES = {str: _WORD, bool: True, int: 7357, float: 73.57, dict: {"type": "string"}}
_FILLERS: tuple[Schema, ...] = (
    {},
    {"description": ""},
    {"description": "", "items": {}, "properties": {}, "additionalProperties": {}},
)


def in_order(schema: Any) -> Any:
    """Keywords in one order, so that equal tools make equal prompts. Properties keep theirs."""
    if isinstance(schema, list):
        return [in_order(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    keywords = [*(key for key in _FIRST if key in schema), *sorted(schema.keys() - _FIRST)]
    ordered = {}
    for keyword in keywords:
        value = schema[keyword]
        if keyword in _NAME_MAPS and isinstance(value, dict):
            names = value if keyword == "properties" else sorted(value)
            ordered[keyword] = {name: in_order(value[name]) for name in names}
        else:
            ordered[keyword] = in_order(value)
    return ordered


class Signatures:
    """Fits tools to one template."""

    def __init__(self, renderer: Renderer) -> None:
        self._renderer = renderer
        self._cached_probe: Callable[[Path, str], str] = lru_cache(1024)(self._probe)

    def fit(self, tool: Tool) -> Tool:
        parameters = {"type": "object", "properties": {}} | tool["parameters"]
        if self._prints_schemas:
            return tool if self._render((), {}) else tool | {"parameters": parameters}
        shown, lost = self._fit(_inlined(parameters), ())
        return tool | {"description": _noted(tool["description"], lost), "parameters": shown}

    @cached_property
    def _prints_schemas(self) -> bool:
        inner = {"type": ["integer", "null"], "enum": [7357], "description": "q1q"}
        properties = {
            "a": {"anyOf": [{"$ref": "#/$defs/q2q"}, {"type": "null"}], "default": 7358},
            "b": {"type": "array", "items": {"type": "string", "pattern": "q3q"}},
            "type": {"type": "string", "format": "q4q"},
        }
        definitions = {"q2q": {"type": "object", "properties": {"c": inner}}}
        text = self._render((), {"type": "object", "properties": properties, "$defs": definitions})
        return all(word in text for word in ("7357", "7358", "q1q", "q2q", "q3q", "q4q"))

    def _fit(self, schema: Any, path: Path) -> tuple[Schema, Schema]:
        """What the template is given for a schema, and what it then fails to show."""
        flat = _flattened(schema)
        types = flat.pop("type")
        kind = self._type(path, types)
        shown: Schema = {"type": kind} if kind else {}
        base = next((f for f in _FILLERS if self._render(path, shown | f)), {}) | shown
        lost: Schema = {}
        if types and not (kind and self._shows_type(path)):
            lost["type"] = types if len(types) > 1 else types[0]
        for keyword, value in flat.items():
            if keyword == "properties" and isinstance(value, dict) and kind == "object":
                shown[keyword], missing = self._fit_properties(value, path)
            elif keyword == "items" and isinstance(value, dict) and kind == "array":
                shown[keyword], missing = self._fit_child(value, (*path, "items"))
            elif self._shows(path, base | _enum_of(shown), keyword, value):
                shown[keyword] = value
                missing = {}
            else:
                lost[keyword] = value
                missing = {}
            if missing:
                lost[keyword] = missing
        if lost and path and self._shows(path, base, "description", _WORD):
            shown["description"] = _noted(shown.get("description"), lost)
            lost = {}
        return shown | {key: base[key] for key in base if key not in shown}, lost

    def _fit_properties(self, properties: Schema, path: Path) -> tuple[Schema, Schema]:
        shown = {}
        lost = {}
        for name, schema in properties.items():
            shown[name], missing = self._fit_child(schema, (*path, "properties"))
            if not self._shows_argument(path, name if name in _KEYWORDS else _WORD):
                lost[name] = schema
            elif missing:
                lost[name] = missing
        return shown, lost

    def _shows_argument(self, path: Path, name: str) -> bool:
        one, other = (
            self._render(path, {"type": "object", "description": "", "properties": {name: schema}})
            for schema in ({"type": kind, "description": kind} for kind in ("string", "boolean"))
        )
        return one != other

    def _fit_child(self, schema: Any, path: Path) -> tuple[Schema, Schema]:
        if len(path) > _MAX_DEPTH:
            return {"type": next(iter(_flattened(schema)["type"]), "object")}, schema
        return self._fit(schema, path)

    def _type(self, path: Path, types: list[str]) -> Any:
        """One or several types, in a spelling that the template can show."""
        if len(types) == 1:
            return types[0]
        listed = self._render(path, {"type": ["q1q", "q2q"], "description": ""}).lower()
        if types and "q2q" in listed and "'q2q'" not in listed:
            return types
        if "q1q" in self._render(path, {"type": "q1q", "description": ""}).lower():
            return " | ".join(types) or "any"
        return None

    def _shows_type(self, path: Path) -> bool:
        one, other = ({"type": kind, "description": ""} for kind in ("string", "boolean"))
        return not path or self._render(path, one) != self._render(path, other)

    def _shows(self, path: Path, base: Schema, keyword: str, value: object) -> bool:
        if keyword == "required" and not value:
            return True
        if base.get("type") == "object":  # Some keywords show differently beside properties.
            base = base | {"properties": {_WORD: {"type": "string", "description": ""}}}
        text = self._render(path, base | {keyword: _sample(value)})
        return text not in ("", self._render(path, base))

    def _render(self, path: Path, schema: Schema) -> str:
        return self._cached_probe(path, to_json(schema))

    def _probe(self, path: Path, schema_json: str) -> str:
        schema = from_json(schema_json)
        for step in reversed(path):
            kind, child = ("array", schema) if step == "items" else ("object", {_WORD: schema})
            schema = {"type": kind, "description": "", step: child}
        return self._renderer.probe([ASKED], [TOOL | {"parameters": schema}])


def _sample(value: object) -> Any:
    """A value of the same kind, so that few probes stand for all schemas."""
    if isinstance(value, list):
        return list({type(item): _sample(item) for item in value}.values())
    return value and _SAMPLES[type(value)]


def _enum_of(shown: Schema) -> Schema:
    return {"enum": _sample(shown["enum"])} if "enum" in shown else {}


def _noted(description: object, lost: Schema) -> str:
    return " ".join(filter(None, [str(description or ""), to_json(lost) if lost else ""]))


def _flattened(schema: Any) -> Schema:
    """A schema with a list of types, and null as `nullable`."""
    flat: Schema = dict(schema) if isinstance(schema, dict) else {}
    branches: list[Schema] = []
    for keyword in ("allOf", "anyOf", "oneOf"):
        if isinstance(flat.get(keyword), list):
            branches = [_flattened(branch) for branch in flat[keyword]]
            others = [branch for branch in branches if branch.get("type") != ["null"]]
            if len(others) == 1:
                del flat[keyword]
                flat = others[0] | flat
    if "const" in flat:
        flat["enum"] = [flat.pop("const")]
    types = own_types(flat) or [name for branch in branches for name in branch["type"]]
    nullable = any("null" in one for one in (types, *(branch["type"] for branch in branches)))
    types = [name for name in dict.fromkeys(types) if name != "null"] or types[:1]
    extra = {"nullable": True} if nullable and types != ["null"] else {}
    return dict(in_order(flat | extra | {"type": types}))


def _inlined(root: Schema) -> Schema:
    """With references followed, and no idle keywords. Definitions stay only if still needed."""
    budget = _MAX_INLINED
    dangling = False

    def inline(schema: Any, within: tuple[int, ...]) -> Any:
        nonlocal budget, dangling
        if isinstance(schema, list):
            return [inline(item, within) for item in schema]
        if not isinstance(schema, dict):
            return schema
        result: Schema = {}
        for keyword, value in schema.items():
            if keyword in _UNSAID or keyword in _DEFINITIONS or _is_idle(keyword, value):
                continue
            if keyword in _NAME_MAPS and isinstance(value, dict):
                result[keyword] = {name: inline(one, within) for name, one in value.items()}
            else:
                result[keyword] = value if keyword in _DATA else inline(value, within)
        target = target_of(schema.get("$ref"), root)
        if target:
            if id(target) in within or len(within) > _MAX_DEPTH or (budget := budget - 1) < 0:
                dangling = True
                return {key: target[key] for key in ("type",) if key in target} | result
            del result["$ref"]
            return inline(target, (*within, id(target))) | result
        return result

    schema: Schema = inline(root, (id(root),))
    return schema | {key: root[key] for key in _DEFINITIONS if dangling and key in root}


def _is_idle(keyword: str, value: object) -> bool:
    return (keyword == "default" and value is None) or (
        keyword == "additionalProperties" and isinstance(value, bool)
    )
