"""The backend's part of a chat: fitting it into the context, and its file."""

from bisect import bisect_left
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from mlxrt.api.backend import Message, SavedChat
from mlxrt.api.messages import has_system, map_images, turn_starts
from mlxrt.engine.spec import RequestSpec
from mlxrt.errors import ContextOverflow, OutOfMemory
from mlxrt.kv.files import Contents, StoredFile
from mlxrt.local import saving
from mlxrt.local.handle import EngineHandle
from mlxrt.memory.sequence import prefix_keys

REPLY_ROOM = 2048  # of the context, kept for a reply of unknown length; at most a quarter


def fit(
    messages: list[Message],
    prepare: Callable[[list[Message]], RequestSpec],
    *,
    dropped: int,
    context: int,
    max_tokens: int | None,
) -> tuple[RequestSpec, int]:
    """Prepare a turn, dropping more of the oldest ones if the reply would have too little room."""
    starts, system = turn_starts(messages), messages[: has_system(messages)]
    room = min(max_tokens or REPLY_ROOM, context // 4)

    def without(dropped: int, limit: int) -> RequestSpec | None:
        last_resort = dropped >= len(starts) - 1
        with suppress(*(() if last_resort else (ContextOverflow, OutOfMemory))):
            spec = prepare(system + messages[starts[dropped] :] if dropped else messages)
            if last_resort or len(spec.prompt.tokens) <= limit:
                return spec
        return None

    if not (spec := without(dropped, context - room)):
        # Each drop changes the prompt's start and costs a whole prefill, so drop a few at once.
        limit = (context - room) * 3 // 4
        choices = range(len(starts) - 1)
        dropped = bisect_left(choices, True, dropped, key=lambda n: bool(without(n, limit)))
        spec = without(dropped, limit)
    assert spec
    return spec, dropped


def save(handle: EngineHandle, path: Path, chat: SavedChat) -> None:
    contents = Contents()

    def store(image: bytes) -> str:
        name = f"image.{len(contents.tensors)}"
        contents.tensors[name] = np.frombuffer(image, np.uint8)
        return name

    contents.record["messages"] = map_images(chat.messages, store)
    if chat.cache_keys is not None:
        saving.add_prefix(handle, contents, prefix_keys(chat.cache_keys, ()))
    contents.write(path, "chat")


def load(handle: EngineHandle, path: Path) -> SavedChat:
    file = StoredFile(path, "chat")
    stored = file.entry("messages", list[dict[str, Any]])
    messages = map_images(stored, lambda name: file.tensor(name).tobytes())
    keys = saving.load_prefix(handle, file) if file.has_cache(handle.identity) else None
    return SavedChat(messages, None if keys is None else keys.tolist())
