"""The backend's part of a chat: fitting it into the context, and its file."""

from bisect import bisect_left
from collections.abc import Callable
from itertools import accumulate
from pathlib import Path

from mlxrt.api.backend import Message, SavedChat
from mlxrt.api.messages import is_system, map_images, reply_room, turn_starts
from mlxrt.engine.spec import RequestSpec
from mlxrt.errors import ContextOverflow, OutOfMemory
from mlxrt.kv.disk.file_format import StoredFile
from mlxrt.memory.sequence import prefix_keys
from mlxrt.runtime import chat_file, saving
from mlxrt.runtime.handle import EngineHandle


def fit(
    messages: list[Message],
    prepare: Callable[[list[Message]], RequestSpec],
    *,
    dropped: int | None,
    context: int,
    max_tokens: int | None,
) -> tuple[RequestSpec, int]:
    """Prepare a turn, dropping more of the oldest ones if the reply would have too little room."""
    starts = turn_starts(messages)
    room = reply_room(context, max_tokens)

    def without(dropped: int, limit: int) -> RequestSpec | None:
        """The request, if it fits `limit`. With only the last turn left, an error is raised."""
        cut = starts[dropped] if dropped else 0
        kept = [*filter(is_system, messages[:cut]), *messages[cut:]]
        if dropped >= len(starts) - 1:
            return prepare(kept)
        try:
            spec = prepare(kept)
        except (ContextOverflow, OutOfMemory):
            return None
        return spec if len(spec.prompt.tokens) <= limit else None

    if dropped is None:
        cuts = _lasting_cuts(messages, starts, context // 2)
        dropped = cuts[bisect_left(cuts, True, key=lambda n: bool(without(n, context - room)))]
    dropped = min(dropped, max(len(starts) - 1, 0))
    spec = without(dropped, context - room)
    if not spec:
        # Each drop changes the prompt's start and costs a whole prefill, so drop a few at once.
        limit = (context - room) * 3 // 4
        choices = range(len(starts) - 1)
        dropped = bisect_left(choices, True, dropped, key=lambda n: bool(without(n, limit)))
        spec = without(dropped, limit)
    assert spec
    return spec, dropped


def _lasting_cuts(messages: list[Message], starts: list[int], step: int) -> list[int]:
    """Numbers of turns to drop, about `step` characters apart, that stay as the history grows."""
    texts = (str(message) for message in map_images(messages, lambda image: ""))
    before = [0, *accumulate(map(len, texts))]
    steps = [before[start] // max(step, 1) for start in starts]
    cuts = [turn for turn in range(1, len(starts) - 1) if steps[turn] > steps[turn - 1]]
    return [0, *cuts, max(len(starts) - 1, 0)]


def save(handle: EngineHandle, path: Path, chat: SavedChat) -> None:
    contents = chat_file.contents_of(chat.messages, chat.adapter)
    if chat.cache_keys is not None:
        saving.add_prefix(handle, contents, prefix_keys(chat.cache_keys, ()))
    contents.write(path, chat_file.KIND)


def load(handle: EngineHandle, path: Path) -> SavedChat:
    file = StoredFile(path, chat_file.KIND)
    messages = chat_file.messages_in(file)
    keys = saving.load_prefix(handle, file) if file.has_cache(handle.identity) else None
    return SavedChat(messages, None if keys is None else keys.tolist(), chat_file.adapter_in(file))
