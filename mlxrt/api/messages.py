"""What a chat and its backend both do with OpenAI-style messages."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from mlxrt.api.backend import Message


def has_system(messages: Sequence[Message]) -> bool:
    return bool(messages) and messages[0].get("role") in ("system", "developer")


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
