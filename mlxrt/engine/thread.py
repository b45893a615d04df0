"""The one thread that touches MLX, whose streams and lazy arrays belong to a thread."""

import atexit
import contextlib
import logging
import os
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from typing import Any, Protocol, TypeVar

from mlxrt.engine.housekeeping import Housekeeping
from mlxrt.errors import ModelClosed
from mlxrt.memory.budget import MemoryBudget
from mlxrt.system import tasks

PAUSE_SECONDS = 0.02  # a caller who decodes in a loop is back sooner, and overlaps the last pass
clock = time.perf_counter
T = TypeVar("T")
log = logging.getLogger("mlxrt")


class AnyEngine(Protocol):
    """A language model's engine, or a retrieval model's."""

    budget: MemoryBudget

    @property
    def busy(self) -> bool: ...

    def advance(self) -> bool:
        """Take a step. False if all its work waits for something else."""

    def rest(self) -> None:
        """No model has had work for some seconds."""

    def pause(self) -> None: ...

    @property
    def has_work(self) -> bool: ...

    @property
    def is_overdrawn(self) -> bool:
        """Whether its slabs hold padding that somebody has claimed since."""

    def fit_slabs(self) -> None: ...

    def close(self) -> None: ...


class EngineThread:
    """Runs calls from other threads, and tasks, between the steps of its engines."""

    def __init__(self) -> None:
        self.engines: list[AnyEngine] = []
        # SimpleQueue.put is re-entrant, so finalisers may post.
        self._calls: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._last: AnyEngine | None = None
        self._owed_to_tasks = 0.0  # seconds
        self._gone: str | None = None  # why no call will be answered any more
        self._answer: Future[Any] | None = None  # of the call that is running
        self.is_stuck = False  # then MLX's allocator would wait for ever too, holding the GIL
        self._housekeeping = Housekeeping()
        self._start()
        atexit.register(self._shut_down)
        os.register_at_fork(after_in_child=self._lose_thread)

    @property
    def is_current(self) -> bool:
        return threading.current_thread() is self._thread

    def post(self, function: Callable[[], object]) -> None:
        self._calls.put(function)

    def check_serving(self) -> None:
        if self._gone:
            raise ModelClosed(self._gone)

    def call(self, function: Callable[[], T]) -> T:
        if self.is_current:
            return function()
        self.check_serving()
        future: Future[T] = Future()

        def run() -> None:
            self._answer = future
            try:
                future.set_result(function())
            except BaseException as error:
                fail_future(future, error)
            finally:
                self._answer = None

        self.post(run)
        return future.result()

    def call_as_task(self, function: Callable[[], T]) -> T:
        """Like `call`, for long work: the engines take steps whenever it gives way."""
        if self.is_current:
            return function()
        return self.call(lambda: tasks.Task(function)).outcome.result()

    def turn_to(self, engine: AnyEngine | None) -> None:
        """Let the last engine finish its pass before another begins.

        MLX raises a pass's error once, to whoever waits next, and that must be its own engine.
        """
        last = self._last
        self._last = engine
        if last is not None and last is not engine:
            last.pause()

    def fit_slabs(self, besides: AnyEngine | None = None) -> None:
        """Give a turn to each engine that owes padding, and then return to `besides`."""
        for engine in list(self.engines):
            if engine is not besides and engine.is_overdrawn:
                self.turn_to(engine)
                engine.fit_slabs()
        self.turn_to(besides)

    def call_unless_exiting(self, function: Callable[[], object]) -> None:
        """For closing things, which exiting has done already."""
        if not self._gone:
            self.call(function)

    def replace_thread(self, error: Exception) -> None:
        """Give up on a thread that may wait for ever, and fail its call. Any thread may ask."""
        answer = self._answer
        if answer:
            fail_future(answer, error)
        tasks.fail_all(error)
        self.is_stuck = True
        self._start()

    def _start(self) -> None:
        self._thread = threading.Thread(target=self._serve, name="mlxrt", daemon=True)
        self._thread.start()

    def _lose_thread(self) -> None:
        self._gone = "models do not survive a fork: start processes with the 'spawn' method"

    def _serve(self) -> None:
        while self.is_current:
            if tasks.pending() or self._has_busy_engine():
                self._housekeeping.note_work()
            else:
                _survive(self._wait_for_call())
            if not self._housekeeping.seconds_until_due and not self.is_stuck:
                _survive(self._keep_house)
            # Only the calls already here: a stream of new ones must not hold up the step.
            for _ in range(self._calls.qsize()):
                _survive(self._calls.get())
            self._advance()
        threading.Event().wait()  # it must never end: see _shut_down

    def _wait_for_call(self) -> Callable[[], object]:
        with contextlib.suppress(queue.Empty):
            return self._calls.get(timeout=PAUSE_SECONDS)
        _survive(lambda: self.turn_to(None))  # or the wait would count as the last pass's time
        has_chores = bool(self.engines) or not self._housekeeping.has_tidied_up
        timeout = self._housekeeping.seconds_until_due if has_chores and not self.is_stuck else None
        try:
            return self._calls.get(timeout=timeout)
        except queue.Empty:
            return lambda: None

    def _keep_house(self) -> None:
        self._housekeeping.run({engine.budget for engine in self.engines})
        if self._housekeeping.has_tidied_up:
            for engine in self.engines:
                engine.rest()

    def _has_busy_engine(self) -> bool:
        return any(engine.busy for engine in self.engines)

    def _advance(self) -> None:
        """Give each engine a step, and the tasks as much time as the steps take."""
        if not tasks.pending():
            self._owed_to_tasks = 0.0  # a new task does not pay for the last one
        start = clock()
        stepped = False
        for engine in list(self.engines):
            if engine.busy:
                self.turn_to(engine)
                stepped |= bool(_survive(engine.advance))
        if tasks.pending():
            self.turn_to(None)
            stepped |= self._run_tasks(clock() - start if stepped else None)
        if not stepped and (tasks.pending() or self._has_busy_engine()):
            time.sleep(0.001)  # the memory that they wait for is held elsewhere

    def _run_tasks(self, step_seconds: float | None) -> bool:
        """Returns False if all of them only wait."""
        if step_seconds is None:
            self._owed_to_tasks = 0.0
        else:
            self._owed_to_tasks += step_seconds
        before = tasks.last_progress()
        tasks.wake_all()
        while tasks.can_resume() and self._owed_to_tasks >= 0 and self.is_current:
            _survive(self.fit_slabs)  # the task allocates what it, or its job, has claimed
            start = clock()
            _survive(tasks.resume_next)
            self._owed_to_tasks -= clock() - start
        if not tasks.can_resume():
            self._owed_to_tasks = min(self._owed_to_tasks, 0.0)  # waiting saves up no time
        return tasks.last_progress() != before

    def _shut_down(self) -> None:
        """Close the engines, then leave the thread asleep.

        The process aborts if the interpreter exits during a pass, or while this thread ends and
        runs MLX's thread-local destructors.
        """
        if self._gone:
            return
        stopped = threading.Event()

        def stop() -> None:
            for engine in list(self.engines):
                _survive(engine.close)
            self._gone = "the interpreter is exiting"
            tasks.fail_all(ModelClosed(self._gone))
            stopped.set()
            threading.Event().wait()

        self.post(stop)
        stopped.wait()


def fail_future(future: Future[Any], error: BaseException) -> None:
    with contextlib.suppress(InvalidStateError):  # it has its answer already
        future.set_exception(error)


def _survive(function: Callable[[], object]) -> object:
    try:
        return function()
    except BaseException:  # users' code may raise anything, and all callers need this thread
        log.exception("unexpected error on the engine thread")
        return None


_creating = threading.Lock()
_instance: EngineThread | None = None


def engine_thread() -> EngineThread:
    """Takes no lock once it exists: the collector may run a finaliser that asks at any moment."""
    global _instance
    if _instance is None:
        with _creating:
            _instance = _instance or EngineThread()
    return _instance
