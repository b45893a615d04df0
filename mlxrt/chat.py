"""A conversation. Its messages are the truth; the prefix cache spares each turn their prefill."""

import copy
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from mlxrt.api.backend import Backend, Message, SavedChat
from mlxrt.api.checks import checked_count, checked_path
from mlxrt.api.keywords import Keywords
from mlxrt.api.messages import has_system, map_images, turn_starts, with_images
from mlxrt.api.options import Options
from mlxrt.api.reply import Reply
from mlxrt.api.stream import Mailbox, Stream, replies_to
from mlxrt.errors import InvalidArgument
from mlxrt.vision.images import to_bytes

if TYPE_CHECKING:
    from mlxrt.api.functions import Toolbox

Content = str | Mapping[str, Any] | Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class _InFlight:
    sent: list[Message]
    continues: bool
    dropped_turns: int
    cache_keys: list[int]
    mailbox: Mailbox  # not its stream, which cancels the turn when its reader drops it


class Chat:
    """Made by `Model.chat`."""

    def __init__(
        self,
        backend: Backend,
        system: str | None,
        messages: Sequence[Mapping[str, Any]],
        options: Mapping[str, Any],
    ) -> None:
        if Options.of(options).images:
            raise InvalidArgument("images belong to one turn: pass them to send or stream")
        self._dropped_turns = 0  # as of the last turn that joined the history
        self._backend = backend
        self._options = dict(options)
        self._messages = _own(messages)
        self._turn: _InFlight | None = None
        self._keys: list[int] | None = None  # the cache's, for the last prompt and its reply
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
    def dropped_turns(self) -> int:
        """How many of the oldest turns no longer fit the prompt."""
        with self._lock:
            self._collect()
            return self._turn.dropped_turns if self._turn else self._dropped_turns

    @property
    def system(self) -> Any:
        return self._messages[0].get("content") if has_system(self._messages) else None

    @system.setter
    def system(self, text: str | None) -> None:
        if not isinstance(text, str | None):
            raise InvalidArgument(f"system must be text or None, not {type(text).__name__}")
        with self._between_turns():
            opening = [] if text is None else [{"role": "system", "content": text}]
            self._messages[: has_system(self._messages)] = opening
            self._keys = None

    def send(self, content: Content, **options: Unpack[Keywords]) -> Reply:
        """Take a turn: text, a list of content parts, or whole messages such as tool results."""
        return self.stream(content, **options).result()

    async def asend(self, content: Content, **options: Unpack[Keywords]) -> Reply:
        return (await replies_to(lambda: [self.stream(content, **options)]))[0]

    def run(self, content: Content, *, max_steps: int = 8, **options: Unpack[Keywords]) -> Reply:
        """Take a turn, and call the functions in `tools` until the model answers.

        After `max_steps` rounds of calls, it has to answer without more.
        """
        toolbox = self._toolbox(max_steps, options)
        if toolbox.has_coroutines:
            raise InvalidArgument("a tool is an async function: await chat.arun(...)")
        reply = self.send(content, **options)
        for steps_left in reversed(range(max_steps)):
            if reply.tool_calls:
                results = [toolbox.answer(call) for call in reply.tool_calls]
                reply = self.send(results, **_after_calls(options, steps_left))
        return reply

    async def arun(
        self, content: Content, *, max_steps: int = 8, **options: Unpack[Keywords]
    ) -> Reply:
        toolbox = self._toolbox(max_steps, options)
        reply = await self.asend(content, **options)
        for steps_left in reversed(range(max_steps)):
            if reply.tool_calls:
                results = [await toolbox.answer_async(call) for call in reply.tool_calls]
                reply = await self.asend(results, **_after_calls(options, steps_left))
        return reply

    def _toolbox(self, max_steps: int, options: Keywords) -> "Toolbox":
        from mlxrt.api.functions import Toolbox  # it imports pydantic

        checked_count("max_steps", max_steps, 1)
        return Toolbox(options.get("tools") or self._options.get("tools"))

    def stream(self, content: Content, **options: Unpack[Keywords]) -> Stream:
        """A cancelled reply is kept as far as it got. A turn that fails leaves no trace."""
        checked = Options.of(options, self._options)
        sent = _own(_as_messages(content, checked.images))
        with self._between_turns():
            turn = self._backend.submit_turn(
                [*self._messages, *sent], replace(checked, images=()), self._dropped_turns
            )
            continues = checked.continue_final_message
            self._turn = _InFlight(
                sent, continues, turn.dropped_turns, turn.cache_keys, turn.stream._mailbox
            )
        return turn.stream

    def undo(self) -> Message | None:
        """Remove the last user message and all that followed it, and return that message."""
        with self._between_turns():
            starts = turn_starts(self._messages)
            if not starts:
                return None
            removed = self._messages[starts[-1]]
            self._cut(starts[-1])
            return removed

    def clear(self) -> None:
        """Remove everything but the system prompt."""
        with self._between_turns():
            self._cut(has_system(self._messages))

    def fork(self) -> "Chat":
        with self._between_turns():
            other = Chat(self._backend, None, self._messages, self._options)
            other._dropped_turns = self._dropped_turns
            other._keys = self._keys
            return other

    def save(self, path: str | Path, kv: bool = True) -> None:
        """Write the messages and, unless `kv` is false, the KV that spares their next prefill."""
        with self._lock:
            saved = SavedChat(
                self.messages, self._keys if kv else None, self._options.get("adapter")
            )
        self._backend.save_chat(checked_path(path), saved)

    def __repr__(self) -> str:
        return f"<mlxrt.Chat of {len(self.messages)} messages with {self._backend.name}>"

    @classmethod
    def _load(cls, backend: Backend, path: Path, options: Mapping[str, Any]) -> "Chat":
        saved = backend.load_chat(path)
        chat = cls(backend, None, saved.messages, {"adapter": saved.adapter, **options})
        chat._keys = saved.cache_keys
        return chat

    def _cut(self, length: int) -> None:
        del self._messages[length:]
        self._dropped_turns = 0
        self._keys = None

    @contextmanager
    def _between_turns(self) -> Iterator[None]:
        """Hold the lock with no turn in flight. Others may read the history during the wait."""
        while True:
            with self._lock:
                self._collect()
                turn = self._turn
                if turn is None:
                    yield
                    return
            turn.mailbox.ended.wait()

    def _collect(self) -> None:
        """Add the turn in flight to the history, once it has ended."""
        turn = self._turn
        if turn is None:
            return
        if turn.mailbox.cancelled:
            turn.mailbox.ended.wait()
        outcome = turn.mailbox.outcome
        if outcome is not None:
            self._turn = None
        if isinstance(outcome, Reply):
            self._dropped_turns = turn.dropped_turns
            self._messages += turn.sent
            message = outcome.message
            if turn.continues:
                message = _continued(self._messages.pop(), message)
            self._messages.append(message)
            self._keys = turn.cache_keys + outcome.tokens


def _after_calls(options: Keywords, steps_left: int) -> Keywords:
    """Images, and a call that was required, belong to the first step."""
    return {**options, "images": None, "tool_choice": "auto" if steps_left else "none"}


def _continued(start: Message, rest: Message) -> Message:
    """One message, for the start of a reply that the caller wrote and the rest of it."""
    before = start.get("content") or ""
    text = rest.get("content") or ""
    whole = before + text if isinstance(before, str) else [*before, {"type": "text", "text": text}]
    return {**start, **rest, "content": whole}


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
        return copy.deepcopy(map_images(messages, to_bytes))
    except TypeError as error:
        raise InvalidArgument(f"messages must be plain data: {error}") from None
