"""Other threads' calls on an engine. Each is a coroutine that the loop resumes between steps.

It awaits steps, or a task for long work. It can be cancelled at any await, and is tried anew
once after a fault. A `decode` is such a coroutine and no task, as tasks forbid overlapped passes.
"""

import types
from collections.abc import Callable, Coroutine, Generator, Sequence
from concurrent.futures import CancelledError, Future
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from mlxrt.engine.thread import fail_future
from mlxrt.errors import EngineFailure, MlxrtError
from mlxrt.memory.sequence import SequenceState
from mlxrt.system.tasks import Task

T = TypeVar("T")
ATTEMPTS = 2


@types.coroutine
def next_step() -> Generator[None, None, None]:
    """Let the engine take a step."""
    yield


async def in_task(work: Callable[[], T]) -> T:
    """Do long work, which gives way to the steps."""
    task = Task(work)
    try:
        while not task.done:
            await next_step()
    finally:
        task.cancel()
    return task.outcome.result()


@dataclass(eq=False)
class Call(Generic[T]):
    """`work` has `sessions` to itself from its start to its end."""

    sessions: Sequence[SequenceState]
    work: Callable[[], Coroutine[Any, None, T]]
    answer: Future[T] = field(default_factory=Future)
    is_cancelled: bool = False  # set by its caller's thread
    faults: int = 0
    _running: Coroutine[Any, None, T] | None = None

    def resume(self) -> None:
        """Run until the work waits for a step, or has its answer. Its errors are raised."""
        if self._running is None:
            self._running = self.work()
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
        try:
            if self._running:
                self._running.close()
        finally:
            fail_future(self.answer, error)


class Calls:
    """Those under way. `recover` deals with a fault, and returns the error to answer with."""

    def __init__(self, recover: Callable[[BaseException], MlxrtError]) -> None:
        self._recover = recover
        self._calls: list[Call[Any]] = []

    def __bool__(self) -> bool:
        return bool(self._calls)

    def add(self, call: Call[Any]) -> None:
        self._calls.append(call)

    def resume(self) -> None:
        """Go on with each call whose sessions no earlier call is using."""
        taken: set[SequenceState] = set()
        for call in self._calls[:]:
            if call.is_cancelled:
                call.fail(CancelledError())
            elif not call.answer.done() and taken.isdisjoint(call.sessions):
                self._resume(call)
            if call.answer.done():
                self._calls.remove(call)
            else:
                taken.update(call.sessions)

    def fail(self, error: MlxrtError) -> None:
        for call in self._calls:
            call.fail(error)

    def abandon(self, error: MlxrtError) -> None:
        """Answer them, and undo nothing. Any thread may call it."""
        for call in self._calls[:]:
            fail_future(call.answer, error)

    def _resume(self, call: Call[Any]) -> None:
        try:
            call.resume()
        except BaseException as error:
            if _is_refusal(error):
                call.fail(error)
                return
            fault = self._recover(error)
            call.faults += 1
            if call.faults == ATTEMPTS:
                call.fail(fault)


def _is_refusal(error: BaseException) -> bool:
    """Whether an error is an answer to the caller, and not a fault that may have spoilt KV."""
    return isinstance(error, MlxrtError) and not isinstance(error, EngineFailure)
