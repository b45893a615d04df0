"""A reply on its way from the engine's thread to its reader."""

import asyncio
import contextlib
import threading
from collections import deque
from collections.abc import AsyncIterator, Callable, Generator, Iterator, Sequence
from functools import partial
from queue import SimpleQueue
from typing import Any, Generic, Self, TypeVar

from mlxrt.api.reply import Chunk, Reply
from mlxrt.errors import MlxrtError

K = TypeVar("K")


class Mailbox:
    """An unbounded queue of chunks, so that a slow reader never holds up a step."""

    def __init__(self) -> None:
        self.cancelled = False
        self.outcome: Reply | MlxrtError | None = None
        self.ended = threading.Event()
        self._chunks: deque[Chunk] = deque()
        self._changed = threading.Condition()
        self._wake_task: Callable[[], object] | None = None
        self._sink: Callable[[Chunk | MlxrtError], None] | None = None
        self._on_end: list[Callable[[], object]] = []

    def put(self, item: Chunk | MlxrtError) -> None:
        """Add a chunk or an error. The first outcome stands: nothing is taken after it."""
        with self._changed:
            if self.outcome is not None:
                return
            self.outcome = item.reply if isinstance(item, Chunk) else item
            if self._sink:
                self._sink(item)
            elif isinstance(item, Chunk):
                self._chunks.append(item)
            if self.outcome is not None:
                self.ended.set()
                while self._on_end:
                    self._on_end.pop()()
            self._changed.notify_all()
            wake = self._wake_task
            self._wake_task = None
        if wake:
            wake()

    def forward(self, sink: Callable[[Chunk | MlxrtError], None]) -> None:
        """Give all that has come and will come to `sink`, which must not block, not to `get`."""
        with self._changed:
            self._sink = sink
            while self._chunks:
                sink(self._chunks.popleft())
            if isinstance(self.outcome, MlxrtError):
                sink(self.outcome)

    def on_end(self, callback: Callable[[], object]) -> None:
        """Call `callback`, which must not block or raise, once there is an outcome."""
        with self._changed:
            if self.outcome is None:
                self._on_end.append(callback)
            else:
                callback()

    def get(self) -> Chunk | None:
        """The next chunk, or None after the last."""
        with self._changed:
            self._changed.wait_for(self._ready)
            if self._chunks:
                return self._chunks.popleft()
        if isinstance(self.outcome, MlxrtError):
            raise self.outcome
        return None

    async def wait(self) -> None:
        """Return once `get` would not block."""
        with self._changed:
            if self._ready():
                return
            self._wake_task = _setter(arrived := asyncio.Event())
        await arrived.wait()

    def _ready(self) -> bool:
        return bool(self._chunks) or self.outcome is not None


class Stream:
    """The chunks of one reply, for `for` or `async for`. Leaving the loop cancels the request."""

    def __init__(
        self,
        mailbox: Mailbox,
        prompt_tokens: int,
        cancel: Callable[[], None],
        unenforced: tuple[str, ...] = (),
    ) -> None:
        self.prompt_tokens = prompt_tokens
        self.unenforced = unenforced  # as its reply's, but known from the start
        self._mailbox = mailbox
        self._cancel = cancel

    def result(self) -> Reply:
        """Wait for the whole reply; after `close`, for as much as there was."""
        try:
            self._mailbox.ended.wait()
        finally:
            self.close()
        if isinstance(self._mailbox.outcome, MlxrtError):
            raise self._mailbox.outcome
        assert self._mailbox.outcome is not None
        return self._mailbox.outcome

    def close(self) -> None:
        """Cancel the request, if it still runs. Does not wait."""
        if self._mailbox.outcome is None and not self._mailbox.cancelled:
            self._mailbox.cancelled = True
            self._cancel()

    def __next__(self) -> Chunk:
        chunk = self._mailbox.get()
        if chunk is None:
            raise StopIteration
        return chunk

    def __iter__(self) -> Iterator[Chunk]:
        with self:
            yield from iter(self._mailbox.get, None)

    async def __anext__(self) -> Chunk:
        await self._mailbox.wait()
        chunk = self._mailbox.get()
        if chunk is None:
            raise StopAsyncIteration
        return chunk

    async def __aiter__(self) -> AsyncIterator[Chunk]:
        with self:
            while chunk := await anext(self, None):
                yield chunk

    def __await__(self) -> Generator[Any, None, Reply]:
        """`result`, for a task. Cancelling the task cancels the request."""
        self._mailbox.on_end(_setter(ended := asyncio.Event()))
        with self:
            yield from ended.wait().__await__()
        return self.result()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        self.close()


class InFlight(Generic[K]):
    """Streams, each under a key, to be taken in the order they end. Leaving cancels the rest."""

    def __init__(self) -> None:
        self._streams: dict[Mailbox, tuple[K, Stream]] = {}
        self._ended: SimpleQueue[Mailbox] = SimpleQueue()

    def __len__(self) -> int:
        return len(self._streams)

    @property
    def has_ended(self) -> bool:
        """Whether `take` would not wait."""
        return not self._ended.empty()

    def add(self, key: K, stream: Stream) -> None:
        self._streams[stream._mailbox] = key, stream
        stream._mailbox.on_end(partial(self._ended.put, stream._mailbox))

    def take(self) -> tuple[K, Reply | MlxrtError]:
        mailbox = self._ended.get()
        assert mailbox.outcome is not None
        return self._streams.pop(mailbox)[0], mailbox.outcome

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for _key, stream in self._streams.values():
            stream.close()


async def replies_to(start: Callable[[], Sequence[Stream]]) -> list[Reply]:
    """Run `start`, which tokenises and may wait, off the event loop, and await its streams."""

    def close_all(started: "asyncio.Future[Sequence[Stream]]") -> None:
        for stream in () if started.cancelled() or started.exception() else started.result():
            stream.close()

    starting = asyncio.get_running_loop().run_in_executor(None, start)
    try:
        return [await stream for stream in await asyncio.shield(starting)]
    finally:
        starting.add_done_callback(close_all)  # a cancelled task may leave before they start


def _setter(event: asyncio.Event) -> Callable[[], None]:
    """A function with which any thread can set an event of the running loop."""
    loop = asyncio.get_running_loop()

    def set_event() -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(event.set)

    return set_event
