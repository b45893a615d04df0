"""Request bodies: bytes to checked values, within the limits and off the event loop."""

import asyncio
import hashlib
import json
from collections.abc import Awaitable, Callable, Mapping
from itertools import accumulate
from typing import Annotated, Any, ClassVar, TypeVar

from fastapi import APIRouter
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import from_json
from starlette.requests import Request
from starlette.responses import Response

from mlxrt.errors import format_bytes
from mlxrt.server import history, limits
from mlxrt.server.refusal import Json, Refusal, to_json

_SMALL_BODY = 8 * 2**10  # parsed sooner than a thread could be woken
_PIECE = 2**18
_STEPS = dict(zip(b"[{]},", (1, 1, -1, -1, 0), strict=True))
_FILLER = bytes(set(range(256)) - set(b'"[{]},'))
_TURNS = {"messages", "input"}
# What also comes back with each request, and is not typed by the user who sends it.
_STANDING = {"system", "instructions", "tools", "input_prefix", "input_suffix", "input_extra"}

# Settings that would change the output, each with the values at which it does nothing.
# A subclass supports one by having it as a field.
Unsupported = Mapping[str, tuple[object, ...]]


class Body(BaseModel):
    """Part of a request. Types are strict, `null` means unset and unknown fields are metadata."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)
    unsupported: ClassVar[Unsupported] = {}

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: object) -> object:
        if not isinstance(data, dict):
            raise ValueError("should be an object")
        given = {name: value for name, value in data.items() if value is not None}
        for name, neutral in cls.unsupported.items():
            if name in given and given[name] not in neutral and name not in cls.model_fields:
                raise ValueError(f"`{name}` is not supported on this route; leave it out")
        return cls.relevant(given)

    @classmethod
    def relevant(cls, given: Json) -> Json:
        """The fields to validate. Open-ended types override this to pass over unknown kinds."""
        return given


def _within_schema_limit(schema: Any) -> Any:
    if len(to_json(schema)) > limits.SCHEMA_BYTES:
        raise ValueError(f"is larger than the limit of {format_bytes(limits.SCHEMA_BYTES)}")
    return schema


def _minus_one_as_endless(count: int) -> int:
    return 2**31 - 1 if count == -1 else count


T = TypeVar("T")
B = TypeVar("B", bound=Body)
Many = Annotated[list[T], Field(fail_fast=True)]
Messages = Annotated[list[T], Field(fail_fast=True, max_length=limits.MESSAGES)]
Tools = Annotated[list[T], Field(fail_fast=True, max_length=limits.TOOLS)]
Stops = Annotated[list[str], Field(fail_fast=True, max_length=limits.STOP_STRINGS)]
Schema = Annotated[dict[str, Any], AfterValidator(_within_schema_limit)]
Grammar = Annotated[str, Field(max_length=limits.SCHEMA_BYTES)]
Count = Annotated[int, Field(ge=0)]
Limit = Annotated[int, Field(ge=-1), AfterValidator(_minus_one_as_endless)]
TopCount = Annotated[int, Field(ge=0, le=limits.TOP_LOGPROBS)]
Handler = Callable[[Request, B], Awaitable[Response]]


def post(router: APIRouter, path: str, body_type: type[B]) -> Callable[[Handler[B]], Handler[B]]:
    """Adds a POST route. FastAPI would parse the body on the event loop, so we do it."""
    pointer = f"#/paths/{path.replace('/', '~1')}/post/requestBody/content/application~1json/schema"
    schema = body_type.model_json_schema(ref_template=pointer + "/$defs/{model}")
    extra = {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}

    def add(handler: Handler[B]) -> Handler[B]:
        async def endpoint(request: Request) -> Response:
            return await handler(request, await _read(request, body_type))

        router.post(path, name=handler.__name__, openapi_extra=extra)(endpoint)
        return handler

    return add


async def _read(request: Request, body_type: type[B]) -> B:
    too_large = Refusal(f"the body is over {format_bytes(limits.BODY_BYTES)}", status=413)
    if int(request.headers.get("content-length", 0)) > limits.BODY_BYTES:
        raise too_large
    raw = bytearray()
    async for piece in request.stream():
        raw += piece
        if len(raw) > limits.BODY_BYTES:
            raise too_large

    def read() -> B:
        request.state.digest = hashlib.sha256(raw).digest()
        return parse(raw, body_type)

    return read() if len(raw) <= _SMALL_BODY else await asyncio.to_thread(read)


def parse(raw: bytearray, body_type: type[B]) -> B:
    _check_shape(raw)
    try:
        data = from_json(raw, allow_inf_nan=False)
    except ValueError as error:
        data = _read_leniently(raw, error)
    try:
        return body_type.model_validate(data)
    except ValidationError as error:
        raise _invalid(data, error) from None


def _check_shape(raw: bytearray) -> None:
    """Measures depth and size from the punctuation, in pieces so that other threads get turns."""
    depth = values = quotes = 0
    escape = b""
    for start in range(0, len(raw), _PIECE):
        piece = (escape + raw[start : start + _PIECE]).replace(b"\\\\", b"").replace(b'\\"', b"")
        escape = b"\\" if piece.endswith(b"\\") else b""
        marks = b"".join(piece.translate(None, _FILLER).split(b'"')[quotes % 2 :: 2])
        quotes += piece.count(b'"')
        values += len(marks) - marks.count(b"]") - marks.count(b"}")
        levels = list(accumulate(map(_STEPS.__getitem__, marks), initial=depth))
        depth = levels[-1]
        if min(levels) < 0:
            return  # not JSON, as the parser will say
        if max(levels) > limits.JSON_DEPTH:
            raise Refusal(f"is nested more than {limits.JSON_DEPTH} deep", field="body")
        if values > limits.JSON_VALUES:
            raise Refusal(f"holds more than {limits.JSON_VALUES:,} values", field="body")


def _read_leniently(raw: bytearray, error: ValueError) -> object:
    """A second reading mends the history's broken characters, or finds the field to blame."""
    invalid = Refusal(f"is not valid JSON: {error}", field="body")
    try:
        data = json.loads(raw.decode(errors="surrogateescape"))
    except ValueError:
        raise invalid from None
    mended = data
    if isinstance(data, dict):
        mended = data | {
            **{key: history.mended(data[key]) for key in data.keys() & _STANDING},
            **{key: history.map_earlier(data[key], history.mended) for key in data.keys() & _TURNS},
        }
    found = _find_flaw(mended, ())
    if found:
        raise Refusal(found[1], field=_dotted(found[0]))
    if mended == data:
        raise invalid
    return mended


def _find_flaw(value: object, path: tuple[object, ...]) -> tuple[tuple[object, ...], str] | None:
    if isinstance(value, str) and value.encode(errors="ignore").decode() != value:
        return path, "is not valid UTF-8"
    if isinstance(value, float) and value - value != 0:
        return path, "should be a finite number"
    if isinstance(value, dict | list):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            found = _find_flaw(key, path) or _find_flaw(child, (*path, key))
            if found:
                return found
    return None


def _invalid(data: Any, error: ValidationError) -> Refusal:
    """Each member of a union has a complaint: the one that got furthest is the one meant."""
    complaints: dict[tuple[object, ...], list[str]] = {}
    for detail in error.errors(include_url=False, include_input=False):
        value = data
        path = list[object]()
        for step in detail["loc"]:  # which also holds the names of union members
            if isinstance(value, dict | list) and _holds(value, step):
                value = value[step]  # type: ignore[index]
                path.append(step)
        if detail["type"] == "missing" and path[-1:] != [detail["loc"][-1]]:
            path.append(detail["loc"][-1])
        message = detail["msg"].removeprefix("Value error, ").removeprefix("Input ")
        complaints.setdefault(tuple(path), []).append(message[:1].lower() + message[1:])
    deepest = max(complaints, key=len)
    reasons = dict.fromkeys(complaints[deepest])
    specific = [reason for reason in reasons if not reason.startswith("should be a valid ")]
    return Refusal(", or ".join(specific or reasons), field=_dotted(deepest))


def _holds(container: dict[Any, Any] | list[Any], step: int | str) -> bool:
    return step in container if isinstance(container, dict) else isinstance(step, int)


def _dotted(path: tuple[object, ...]) -> str:
    return ".".join(str(step)[:64] for step in path) or "body"
