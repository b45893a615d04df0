"""The messages in a chat's file. They can be written and read without a model."""

from typing import Any

import numpy as np

from mlxrt.api.backend import Message
from mlxrt.api.messages import map_images
from mlxrt.kv.disk.file_format import Contents, StoredFile

KIND = "chat"


def contents_of(messages: list[Message], adapter: str | None) -> Contents:
    contents = Contents({} if adapter is None else {"adapter": adapter})

    def store(image: bytes) -> str:
        name = f"image.{len(contents.tensors)}"
        contents.tensors[name] = np.frombuffer(image, np.uint8)
        return name

    contents.record["messages"] = map_images(messages, store)
    return contents


def messages_in(file: StoredFile) -> list[Message]:
    return map_images(entries_in(file), lambda name: file.tensor(name).tobytes())


def adapter_in(file: StoredFile) -> str | None:
    return file.entry("adapter", str) if "adapter" in file.record else None


def entries_in(file: StoredFile) -> list[Message]:
    """The messages, with the names of tensors in place of images."""
    entries: list[Message] = file.entry("messages", list[dict[str, Any]])
    return entries
