"""A Python function as a tool's definition."""

import inspect
from typing import Any

from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema

from mlxrt.errors import InvalidArgument


class _WithoutTitles(GenerateJsonSchema):
    """They only repeat the parameters' names, in every prompt."""

    def field_title_should_be_set(self, schema: object) -> bool:
        return False


def definition(function: Any) -> dict[str, Any]:
    """Its name, its docstring, and the JSON Schema of its arguments."""
    try:
        parameters = TypeAdapter(function).json_schema(schema_generator=_WithoutTitles)
        described = {"name": function.__name__, "description": inspect.getdoc(function) or ""}
    except Exception as error:  # pydantic raises all sorts
        raise InvalidArgument(f"{function!r:.80} cannot be a tool: {error}") from error
    return {"type": "function", "function": {**described, "parameters": parameters}}
