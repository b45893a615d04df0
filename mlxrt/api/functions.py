"""A Python function as a tool: its definition, and a call from the model."""

import asyncio
import inspect
from typing import Any

from pydantic import TypeAdapter, ValidationError
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import to_json

from mlxrt.api.types import ToolCall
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


class Toolbox:
    def __init__(self, functions: object) -> None:
        if not isinstance(functions, list | tuple) or not all(map(callable, functions)):
            raise InvalidArgument("run calls Python functions: give tools=[function, ...]")
        self._functions = {definition(each)["function"]["name"]: each for each in functions}
        if len(self._functions) < len(functions):
            raise InvalidArgument("two of the tools have the same name")

    @property
    def has_coroutines(self) -> bool:
        return any(map(inspect.iscoroutinefunction, self._functions.values()))

    def answer(self, call: ToolCall) -> dict[str, Any]:
        """The message for the model. A bad call, or an exception, is its result."""
        try:
            return _message(call, self._invoke(call))
        except Exception as error:
            return _message(call, _described(error))

    async def answer_async(self, call: ToolCall) -> dict[str, Any]:
        try:
            result = await asyncio.to_thread(self._invoke, call)
            return _message(call, await result if inspect.isawaitable(result) else result)
        except Exception as error:
            return _message(call, _described(error))

    def _invoke(self, call: ToolCall) -> Any:
        if call.name not in self._functions:
            raise LookupError(f"there is no tool {call.name!r}, only {', '.join(self._functions)}")
        # For a function, validating checks the arguments against its types, and then calls it.
        return TypeAdapter(self._functions[call.name]).validate_python(call.arguments)


def _described(error: Exception) -> str:
    if isinstance(error, ValidationError):
        faults = (f"{'.'.join(map(str, x['loc']))}: {x['msg']}" for x in error.errors())
        return f"Error: {'; '.join(faults)}"
    return f"Error: {type(error).__name__}: {error}"


def _message(call: ToolCall, result: object) -> dict[str, Any]:
    text = result if isinstance(result, str) else to_json(result, fallback=str).decode()
    return {"role": "tool", "tool_call_id": call.id, "name": call.name, "content": text}
