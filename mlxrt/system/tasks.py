"""Long work on the engine's thread, such as reading weights, that gives way to the steps.

A task is a greenlet: a coroutine that can pause from inside ordinary functions, which is where
mlx-vlm runs its layers. It stays on the one thread, as MLX needs.
"""

import time
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

from greenlet import GreenletExit, getcurrent, greenlet

T = TypeVar("T")
_progressed = time.monotonic()


class _Pausable(greenlet):
    pass


class Task(Generic[T]):
    """Queued as it is made. Tasks take turns, but those of one `lane` run one after another."""

    def __init__(self, work: Callable[[], T], lane: Hashable = None) -> None:
        self.outcome: Future[T] = Future()
        self._lane = self if lane is None else lane
        self._greenlet = _Pausable(work)
        _lanes.setdefault(self._lane, {})[self] = None

    @property
    def done(self) -> bool:
        return self.outcome.done()

    def cancel(self) -> None:
        """Stop the work where it is, running its `finally` blocks."""
        if not self.done:
            self._leave()
            self.outcome.cancel()
            self._greenlet.parent = getcurrent()
            self._greenlet.throw(GreenletExit)

    def _resume(self) -> None:
        self._greenlet.parent = getcurrent()
        try:
            result = self._greenlet.switch()
        except BaseException as error:  # a Rust library's panic is no Exception
            self._fail(error)
            return
        if self._greenlet.dead:
            self._leave()
            self.outcome.set_result(result)

    def _fail(self, error: BaseException) -> None:
        self._leave()
        self.outcome.set_exception(error)

    def _leave(self) -> None:
        del _lanes[self._lane][self]
        if not _lanes[self._lane]:
            del _lanes[self._lane]


_lanes: dict[Hashable, dict[Task[Any], None]] = {}
_waiting: set[greenlet] = set()


def give_way() -> None:
    """In a task, let the engine take steps. Leave no evaluation in flight across it."""
    current = getcurrent()
    if isinstance(current, _Pausable) and current.parent is not None:
        current.parent.switch()


def wait_for_step() -> None:
    """In a task, do nothing until the engines have had their next turn."""
    _waiting.add(getcurrent())
    give_way()


def wake_all() -> None:
    _waiting.clear()


def pending() -> bool:
    return bool(_lanes)


def can_resume() -> bool:
    return _next_lane() is not None


def resume_next() -> None:
    """Run the task whose turn it is until it gives way."""
    lane = _next_lane()
    if lane is None:
        return
    _lanes[lane] = _lanes.pop(lane)
    task = next(iter(_lanes[lane]))
    task._resume()
    if task._greenlet not in _waiting:
        note_progress()


def _next_lane() -> Hashable | None:
    for lane, queued in _lanes.items():
        if next(iter(queued))._greenlet not in _waiting:
            return lane
    return None


def fail_all(error: Exception) -> None:
    """Answer every task with `error`, and never resume it: its thread is lost."""
    for task in [task for lane in _lanes.values() for task in lane]:
        task._fail(error)


def note_progress() -> None:
    """Long work has moved on, so requests that wait for it are not hung. Safe on any thread."""
    global _progressed
    _progressed = time.monotonic()


def last_progress() -> float:
    return _progressed
