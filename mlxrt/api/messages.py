"""What a chat and its backend both do with OpenAI-style messages."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from mlxrt.api.backend import Message
from mlxrt.errors import InvalidArgument

REPLY_ROOM = 2048  # of the context, kept for a reply of unknown length; at most a quarter


def reply_room(context: int, max_tokens: int | None) -> int:
    return min(max_tokens or REPLY_ROOM, context // 4)


def is_system(message: object) -> bool:
    return isinstance(message, Mapping) and message.get("role") in ("system", "developer")


def has_system(messages: Sequence[Message]) -> bool:
    return bool(messages) and is_system(messages[0])


def with_instruction(messages: Sequence[Any], text: str) -> list[Any]:
    """The messages with `text` at the end of their system prompt."""
    if not has_system(messages):
        return [{"role": "system", "content": text}, *messages]
    content = messages[0].get("content") or []
    parts = [*(content if isinstance(content, list | tuple) else [content]), f"\n{text}"]
    return [{**messages[0], "content": parts}, *messages[1:]]


def turn_starts(messages: Sequence[Any]) -> list[int]:
    """Where the user's messages are."""
    return [i for i, m in enumerate(messages) if isinstance(m, Mapping) and m.get("role") == "user"]


def with_images(content: object, images: Sequence[object]) -> list[object]:
    parts = content if isinstance(content, list) else [{"type": "text", "text": content or ""}]
    return [*({"type": "image", "image": image} for image in images), *parts]


def map_images(messages: Sequence[Any], change: Callable[[Any], object]) -> list[Message]:
    def convert(part: Any) -> Any:
        if not isinstance(part, Mapping) or part.get("type") not in ("image", "image_url"):
            return part
        image = part.get(part["type"])
        image = image.get("url") if isinstance(image, Mapping) else image
        return {"type": "image", "image": change(image)}

    return [
        {**message, "content": [convert(part) for part in message["content"]]}
        if isinstance(message.get("content"), list | tuple)
        else dict(message)
        for message in messages
    ]


def with_system(prompt: Any, system: object, *, raw: object = False) -> Any:
    """The prompt under a system message, unless it has its own."""
    if system is None:
        return prompt
    if not isinstance(system, str):
        raise InvalidArgument("system must be a string")
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    is_chat = isinstance(messages, list | tuple) and messages and isinstance(messages[0], Mapping)
    if raw or not is_chat:
        raise InvalidArgument("a system prompt needs text or messages, and no raw=True (--raw)")
    return messages if has_system(messages) else [{"role": "system", "content": system}, *messages]
