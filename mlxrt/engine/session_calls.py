"""Callers' calls on their sessions. Each is a coroutine that the loop resumes between steps."""

import types
from collections.abc import Callable, Coroutine, Generator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from mlxrt.api.reply import FinishReason
from mlxrt.engine.job import Job
from mlxrt.engine.thread import fail_future
from mlxrt.errors import MlxrtError
from mlxrt.memory.sequence import SequenceState
from mlxrt.sampling.draw import Drawn
from mlxrt.sampling.sampler import Sampler

T = TypeVar("T")


@types.coroutine
def next_step() -> Generator[None, None, None]:
    """Let the engine take a step."""
    yield


class SessionJob(Job):
    """Feeds a session's backlog and then, if it has a sampler, decodes one token."""

    keeps_sequence = True

    def __init__(self, sequence: SequenceState, sampler: Sampler | None = None) -> None:
        super().__init__(sequence)
        self.error: MlxrtError | None = None
        self._wanted = int(sampler is not None)
        self._ended = False
        if sampler:
            self.sampler = sampler

    @property
    def ended(self) -> bool:
        return self._ended

    @property
    def tokens_left(self) -> int:
        return self._wanted - self.generated

    @property
    def snapshot_due(self) -> bool:
        return self.prefill_left > 0  # a rewind may go back to any point

    def finish(self, reason: FinishReason) -> None:
        self._ended = True

    def fail(self, error: MlxrtError) -> None:
        if not self._ended:
            self.error, self.failed, self._ended = error, True, True

    def on_start(self) -> None:
        """Its session has all that it needs."""

    def on_token(self, drawn: Drawn) -> None:
        """The call reads the token from the session."""


@dataclass(eq=False)
class SessionCall(Generic[T]):
    """`work` has `sessions` to itself from its start to its end. It is tried anew after a fault."""

    sessions: Sequence[SequenceState]
    work: Callable[[], Coroutine[Any, None, T]]
    answer: Future[T] = field(default_factory=Future)
    faults: int = 0
    _running: Coroutine[Any, None, T] | None = None

    def resume(self) -> None:
        """Run until the work waits for a step, or has its answer. Its errors are raised."""
        self._running = self._running or self.work()
        try:
            self._running.send(None)
        except StopIteration as stop:
            if not self.answer.done():
                self.answer.set_result(stop.value)
        except BaseException:
            self._running = None
            raise

    def fail(self, error: BaseException) -> None:
        """Undo what the work has done so far, and answer with `error`."""
        if self._running:
            self._running.close()
        fail_future(self.answer, error)
