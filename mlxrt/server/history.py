"""Clients send their whole history with every turn, so a refusal of any of it would never end.

What cannot be read is therefore refused only in the message that is being asked. In earlier turns
and in tool results, a placeholder takes its place.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from mlxrt.api.backend import AnyPrompt, Backend
from mlxrt.api.options import Options
from mlxrt.errors import ImageError
from mlxrt.server.refusal import Json
from mlxrt.vision.images import MAX_IMAGES

T = TypeVar("T")

PLACEHOLDER = "[An attachment was left out here, because it cannot be read.]"
_DROPPED = object()
_SURROGATE = re.compile("[\ud800-\udfff]")
# Parts that every model can read: if one is malformed, the client is at fault.
_READABLE = ("text", "input_text", "output_text", "tool_use", "tool_result")


def asking(messages: Sequence[object]) -> int | None:
    """Where the user's new message is, in any dialect. One that follows a tool's goes with it."""
    roles = [*map(_role, messages)]
    last = max((at for at, role in enumerate(roles) if role in ("user", "tool")), default=None)
    return None if last is None or "tool" in roles[max(last - 1, 0) : last + 1] else last


def map_earlier(messages: object, change: Callable[[Json], object]) -> object:
    """Changes each message but the one that is being asked. They have not been validated yet."""
    if not isinstance(messages, list):
        return messages
    asked = asking(messages)
    return [
        change(message) if at != asked and isinstance(message, dict) else message
        for at, message in enumerate(messages)
    ]


def with_readable_history(request: Json, key: str, part_type: type[BaseModel]) -> Json:
    if key not in request:
        return request
    return request | {key: map_earlier(request[key], lambda each: _readable(each, part_type))}


def _readable(message: Json, part_type: type[BaseModel]) -> Json:
    def readable(part: object) -> object:
        if not (isinstance(part, dict) and isinstance(part.get("type"), str)):
            return part
        if part["type"] == "tool_result":
            return _readable(part, part_type)
        try:
            return part if part["type"] in _READABLE else part_type.model_validate(part)
        except ValidationError:
            own = message.get("role") == "assistant"  # the model would learn to write this
            return _DROPPED if own else {"type": "text", "text": PLACEHOLDER}

    lists = [key for key in ("content", "output") if isinstance(message.get(key), list)]
    return message | {
        key: [part for part in map(readable, message[key]) if part is not _DROPPED] for key in lists
    }


def mended(value: Any) -> Any:
    """JSON data with U+FFFD for each half of a character, as a client leaves when it cuts text."""
    if isinstance(value, dict):
        return {mended(key): mended(item) for key, item in value.items()}
    if isinstance(value, list):
        return [*map(mended, value)]
    return _SURROGATE.sub("\ufffd", value) if isinstance(value, str) else value


def has_placeholder(prompt: AnyPrompt) -> bool:
    return any(part.get("text") == PLACEHOLDER for _, part in _parts(prompt))


def with_readable_images(
    prompt: AnyPrompt, backend: Backend, attempt: Callable[[AnyPrompt], T]
) -> T:
    """Makes the attempt with as many of the earlier images as the model takes."""
    images = [(at, part) for at, part in _parts(prompt) if part["type"] == "image"]
    if not (images and isinstance(prompt, list)):
        return attempt(prompt)
    asked = asking(prompt)
    earlier = [part for at, part in images if at != asked]
    if earlier and backend.info.vision:
        too_many = earlier[: max(len(images) - MAX_IMAGES, 0)]
        try:
            return attempt(_without(prompt, too_many))
        except ImageError:
            broken = [part for part in earlier[len(too_many) :] if not _is_sound(part, backend)]
        with suppress(ImageError):  # its template may have no place for them
            return attempt(_without(prompt, too_many + broken))
    return attempt(_without(prompt, earlier))


def _role(message: object) -> object:
    if not isinstance(message, dict):
        return None
    content = message.get("content")
    parts = content if isinstance(content, list) else ()
    if any(isinstance(part, dict) and part.get("type") == "tool_result" for part in parts):
        return "tool"
    return "tool" if "output" in message else message.get("role")


def _parts(prompt: AnyPrompt) -> Iterator[tuple[int, Json]]:
    for at, message in enumerate(prompt if isinstance(prompt, list) else ()):
        if isinstance(message, dict) and isinstance(message["content"], list):
            yield from ((at, part) for part in message["content"])


def _without(messages: list[Any], parts: list[Json]) -> list[Json]:
    gone = set(map(id, parts))
    placeholder = {"type": "text", "text": PLACEHOLDER}
    return [
        each | {"content": [placeholder if id(part) in gone else part for part in each["content"]]}
        if isinstance(each["content"], list)
        else each
        for each in messages
    ]


def _is_sound(image: Json, backend: Backend) -> bool:
    try:
        backend.tokenize([{"role": "user", "content": [image]}], Options.of({}))
    except ImageError:
        return False
    return True
