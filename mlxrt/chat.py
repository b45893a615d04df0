"""A conversation. Its messages are the truth; the prefix cache spares each turn their prefill."""

import copy
import threading
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from mlxrt.api.options import Options, checked_path
from mlxrt.api.reply import Reply
from mlxrt.api.stream import Mailbox, Stream
from mlxrt.engine.spec import RequestSpec
from mlxrt.errors import ContextOverflow, InvalidArgument, OutOfMemory
from mlxrt.kv.files import Contents, StoredFile
from mlxrt.kv.prefix import Keys
from mlxrt.local import saving
from mlxrt.local.backend import LocalBackend, with_images
from mlxrt.memory.sequence import prefix_keys
from mlxrt.vision.images import to_bytes

Message = dict[str, Any]
Content = str | Mapping[str, Any] | Sequence[Mapping[str, Any]]

REPLY_ROOM = 2048  # of the context, kept for a reply of unknown length; at most a quarter
GRAMMARS = {"schema", "regex", "grammar", "choices"}


@dataclass(frozen=True)
class _Turn:
    sent: list[Message]
    spec: RequestSpec
    mailbox: Mailbox


class Chat:
    """Made by `Model.chat`. `dropped_turns` counts old turns that no longer fit the prompt."""

    def __init__(
        self,
        client: LocalBackend,
        system: str | None,
        messages: Sequence[Mapping[str, Any]],
        options: Mapping[str, Any],
    ) -> None:
        if Options.of(options).images:
            raise InvalidArgument("images belong to one turn: pass them to send or stream")
        self.dropped_turns = 0
        self._client = client
        self._options = dict(options)
        self._messages = _own(messages)
        self._turn: _Turn | None = None
        self._keys: Keys | None = None  # of the last prompt and its reply
        self._lock = threading.RLock()
        if system is not None:
            self.system = system

    @property
    def messages(self) -> list[Message]:
        """A copy of the history. A reply joins it when it ends."""
        with self._lock:
            self._collect()
            return copy.deepcopy(self._messages)

    @property
    def system(self) -> Any:
        return self._messages[0].get("content") if self._has_system else None

    @system.setter
    def system(self, text: str | None) -> None:
        if not isinstance(text, str | None):
            raise InvalidArgument(f"system must be text or None, not {type(text).__name__}")
        with self._between_turns():
            opening = [] if text is None else [{"role": "system", "content": text}]
            self._messages[: self._has_system] = opening
            self._keys = None

    def send(self, content: Content, **options: Any) -> Reply:
        """Take a turn: text, a list of content parts, or whole messages such as tool results."""
        return self.stream(content, **options).result()

    def stream(self, content: Content, **options: Any) -> Stream:
        """A cancelled reply is kept as far as it got. A turn that fails leaves no trace."""
        checked = _over(options, self._options)
        sent = _own(_as_messages(content, checked.images))
        with self._between_turns():
            spec = self._fit([*self._messages, *sent], replace(checked, images=()))
            [stream] = self._client.submit([spec])
            self._turn = _Turn(sent, spec, stream._mailbox)
        return stream

    def undo(self) -> Message | None:
        """Remove the last user message and all that followed it, and return that message."""
        with self._between_turns():
            if not (starts := _turn_starts(self._messages)):
                return None
            removed = self._messages[starts[-1]]
            self._cut(starts[-1])
            return removed

    def clear(self) -> None:
        """Remove everything but the system prompt."""
        with self._between_turns():
            self._cut(self._has_system)

    def fork(self) -> "Chat":
        with self._between_turns():
            other = Chat(self._client, None, self._messages, self._options)
            other.dropped_turns, other._keys = self.dropped_turns, self._keys
            return other

    def save(self, path: str | Path, kv: bool = True) -> None:
        """Write the messages and, unless `kv` is false, the KV that spares their next prefill."""
        contents = Contents()

        def store(image: bytes) -> str:
            name = f"image.{len(contents.tensors)}"
            contents.tensors[name] = np.frombuffer(image, np.uint8)
            return name

        with self._lock:
            contents.record["messages"] = _map_images(self.messages, store)
            keys = self._keys
        if kv and keys is not None:
            saving.add_prefix(self._client, contents, keys)
        contents.write(checked_path(path), "chat")

    @classmethod
    def _load(cls, client: LocalBackend, path: Path, options: Mapping[str, Any]) -> "Chat":
        file = StoredFile(path, "chat")
        messages = _map_images(file.record["messages"], lambda name: file.tensor(name).tobytes())
        chat = cls(client, None, messages, options)
        if file.has_cache(client.identity):
            chat._keys = saving.load_prefix(client, file)
        return chat

    @property
    def _has_system(self) -> bool:
        return bool(self._messages) and self._messages[0].get("role") in ("system", "developer")

    def _cut(self, length: int) -> None:
        del self._messages[length:]
        self.dropped_turns, self._keys = 0, None

    @contextmanager
    def _between_turns(self) -> Iterator[None]:
        """Hold the lock with no turn in flight. Others may read the history during the wait."""
        while True:
            with self._lock:
                self._collect()
                if (turn := self._turn) is None:
                    yield
                    return
            turn.mailbox.ended.wait()

    def _collect(self) -> None:
        """Add the turn in flight to the history, once it has ended."""
        if (turn := self._turn) is None:
            return
        if turn.mailbox.cancelled:
            turn.mailbox.ended.wait()
        if (outcome := turn.mailbox.outcome) is not None:
            self._turn = None
        if isinstance(outcome, Reply):
            self._messages += turn.sent
            message = outcome.message
            if turn.spec.options.continue_final_message:
                message = _continued(self._messages.pop(), message)
            self._messages.append(message)
            self._keys = prefix_keys(turn.spec.prompt.tokens + outcome.tokens, turn.spec.inserts)

    def _fit(self, messages: list[Message], options: Options) -> RequestSpec:
        """Prepare a turn, leaving out the oldest ones if the reply would have too little room."""
        starts, client = _turn_starts(messages), self._client
        context = client.engine.admission.longest_sequence(client.context_length)
        room = min(options.max_tokens or REPLY_ROOM, context // 4)

        def prepare(dropped: int, limit: int) -> RequestSpec | None:
            kept = (
                messages[: self._has_system] + messages[starts[dropped] :] if dropped else messages
            )
            last_resort = dropped >= len(starts) - 1
            with suppress(*(() if last_resort else (ContextOverflow, OutOfMemory))):
                [spec] = client.prepare(kept, options)
                if last_resort or len(spec.prompt.tokens) <= limit:
                    return spec
            return None

        dropped = self.dropped_turns
        if not (spec := prepare(dropped, context - room)):
            # Each drop changes the prompt's start and costs a whole prefill, so drop a few at once.
            limit = (context - room) * 3 // 4
            choices = range(len(starts) - 1)
            dropped = bisect_left(choices, True, dropped, key=lambda n: bool(prepare(n, limit)))
            spec = prepare(dropped, limit)
        assert spec
        self.dropped_turns = dropped
        return spec


def _over(turn: Mapping[str, Any], chat: Mapping[str, Any]) -> Options:
    """A turn's options, with the chat's in the gaps, however each spells sampling or a grammar."""
    given = {name: value for name, value in turn.items() if value is not None}
    if given.keys() & GRAMMARS:
        chat = {name: value for name, value in chat.items() if name not in GRAMMARS}
    sampling = Options.of(turn).sampling.over(Options.of(chat).sampling)
    return replace(Options.of({**chat, **given}), sampling=sampling)


def _continued(start: Message, rest: Message) -> Message:
    """One message, for the start of a reply that the caller wrote and the rest of it."""
    before, text = start.get("content") or "", rest.get("content") or ""
    whole = before + text if isinstance(before, str) else [*before, {"type": "text", "text": text}]
    return {**start, **rest, "content": whole}


def _turn_starts(messages: list[Message]) -> list[int]:
    return [index for index, message in enumerate(messages) if message.get("role") == "user"]


def _as_messages(content: Content, images: Sequence[object]) -> Sequence[Any]:
    items = [content] if isinstance(content, Mapping) else content
    if not isinstance(items, str | list | tuple) or not (items or images):
        raise InvalidArgument("a turn needs text, a list of content parts, or messages")
    if not isinstance(items, str) and any(isinstance(i, Mapping) and "role" in i for i in items):
        if images:
            raise InvalidArgument("images= goes with text; in a message, use an image part")
        return items
    body = items if isinstance(items, str) else list(items)
    return [{"role": "user", "content": with_images(body, images) if images else body}]


def _own(messages: Sequence[Any]) -> list[Message]:
    """A private copy, with images as bytes so that it outlives their files."""
    if not isinstance(messages, list | tuple) or not all(isinstance(m, Mapping) for m in messages):
        raise InvalidArgument("messages must be a list of dicts")
    try:
        return copy.deepcopy(_map_images(messages, to_bytes))
    except TypeError as error:
        raise InvalidArgument(f"messages must be plain data: {error}") from None


def _map_images(messages: Sequence[Any], change: Callable[[Any], object]) -> list[Message]:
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
