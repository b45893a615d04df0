"""Runs an embedding model or a reranker beside the engines, on their thread and their budget.

Each pass is a task, so replies go on between its layers and get half of the time.
"""

import time
import traceback
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import asdict, dataclass
from itertools import islice

import mlx.core as mx
import numpy as np

from mlxrt.api.options import DEFAULT_PRIORITY
from mlxrt.api.retrieval import Outputs, PartlyDone
from mlxrt.api.stats import Stats, StepRecord, Totals
from mlxrt.engine.chunk_size import BACK_OFF
from mlxrt.engine.device_faults import DeviceFaults
from mlxrt.engine.thread import engine_thread, fail_future
from mlxrt.errors import EngineFailure, GenerationError, ModelClosed, OutOfMemory
from mlxrt.memory import arbiter
from mlxrt.memory.budget import MemoryBudget
from mlxrt.retrieval.network import Network
from mlxrt.retrieval.rows import Row
from mlxrt.system import tasks

LAYER_SECONDS = 0.05  # what a pass is sized for, since a reply may have to wait for one layer
FEWEST_TOKENS = 512  # in a pass
MOST_TOKENS = 8192  # unless one row is longer
SHORTEST_SHARE = 0.75  # of a pass's longest row, which bounds its padding


class RowJob:
    """One caller's rows. Failing its `outcome` stops it."""

    def __init__(self, rows: Sequence[Row], width: int, begun: PartlyDone | None = None) -> None:
        self.rows = rows
        self.claim = arbiter.Claim(DEFAULT_PRIORITY, arbiter.clock())
        self.outcome: Future[Outputs] = Future()
        self.outputs = Outputs(
            np.empty((len(rows), width), np.float32), sum(len(row.tokens) for row in rows)
        )
        self.left = sorted(range(len(rows)), key=lambda index: len(rows[index].tokens))
        if begun:
            self.outputs.values[:] = begun.values
            self.left = list(begun.left)

    @property
    def longest_left(self) -> int:
        return len(self.rows[self.left[-1]].tokens) if self.left else 0

    def next_rows(self, length: int) -> Iterator[int]:
        """Those of the longest rows left that suit a pass of this length."""
        for index in reversed(self.left):
            if not SHORTEST_SHARE * length <= len(self.rows[index].tokens) <= length:
                return
            yield index


@dataclass(eq=False)
class RetrievalLedger:
    """The model's `Tenant` of the budget. It keeps nothing between passes."""

    weights: int
    scratch: int = 0

    @property
    def used(self) -> int:
        return self.weights + self.scratch


class RetrievalEngine:
    """Jobs take turns to lead a pass, which the others join with rows of like length."""

    is_overdrawn = False  # it has no slabs

    def __init__(self, network: Network, budget: MemoryBudget, place: arbiter.Place) -> None:
        self.network = network
        self.place = place
        self.budget = budget
        self.ledger = RetrievalLedger(network.nbytes)
        self._jobs: list[RowJob] = []
        self._pass: tasks.Task[None] | None = None
        self._pass_tokens = FEWEST_TOKENS
        self._totals = Totals()
        self._device_faults = DeviceFaults(budget)
        self._failure: EngineFailure | None = None
        self._recent: deque[StepRecord] = deque(maxlen=256)
        self._progressed = time.monotonic()
        budget.join(self.ledger)
        place.occupant = self
        engine_thread().engines.append(self)

    @property
    def busy(self) -> bool:
        return bool(self._jobs) and (self._pass is None or self._pass.done)

    @property
    def has_work(self) -> bool:
        return bool(self._jobs)

    @property
    def is_running(self) -> bool:
        return self.ledger.scratch > 0

    @property
    def weight_bytes(self) -> int:
        return self.ledger.weights

    def submit(self, job: RowJob) -> None:
        if not job.rows:
            job.outcome.set_result(job.outputs)
        else:
            self._progressed = time.monotonic()
            self._jobs.append(job)

    def advance(self) -> bool:
        """Start a pass. False if other models hold the memory for it."""
        for job in self._jobs:
            refusal = self.refusal(job)
            if refusal:
                fail_future(job.outcome, refusal)  # another model has loaded meanwhile
        self._jobs = [job for job in self._jobs if not job.outcome.done()]
        self.place.claim = None
        self.place.last_used = arbiter.clock()
        if not self._jobs:
            return True
        length = self._jobs[0].longest_left
        row_bytes = self.network.row_bytes(length)
        rows_in_time = max(self._pass_tokens // length, 1)
        rows_in_memory = self._rows_in_memory(self._jobs[0].claim, row_bytes)
        if not rows_in_memory:
            self.place.claim = self._jobs[0].claim
            return False
        self.budget.arbiter.note_start(self.place, DEFAULT_PRIORITY)
        suitable = ((job, index) for job in self._jobs for index in job.next_rows(length))
        taken = list(islice(suitable, min(rows_in_time, rows_in_memory)))
        self.budget.make_room(len(taken) * row_bytes)
        self.ledger.scratch = len(taken) * row_bytes
        for job, _ in taken:
            job.left.pop()
        self._pass = tasks.Task(lambda: self._run(taken, length))
        return True

    def _rows_in_memory(self, claim: arbiter.Claim, row_bytes: int) -> int:
        budget = self.budget
        if budget.arbiter.is_behind(self.place, claim):
            return 0
        if budget.obtainable < row_bytes:
            budget.arbiter.make_way(self.place, row_bytes)
            return 0
        within_target = budget.free + budget.evictable_bytes
        return max(within_target // row_bytes, 1)

    def refusal(self, job: RowJob) -> OutOfMemory | None:
        """Why its longest row would not fit even alone, if so. Safe on any thread."""
        length = job.longest_left
        needed = self.network.row_bytes(length)
        available = self.budget.arbiter.room_for(self.place) - self.ledger.weights
        if needed <= available:
            return None
        return OutOfMemory(f"beside the weights, an input of {length} tokens", needed, available)

    def rest(self) -> None:
        """It keeps nothing between calls."""

    def pause(self) -> None:
        """No evaluation is ever left in flight."""

    def fit_slabs(self) -> None:
        """It has none."""

    def stats(self) -> Stats:
        """Safe on any thread."""
        jobs = sum(not job.outcome.done() for job in self._jobs[:])
        progressed = max(self._progressed, tasks.last_progress())
        return Stats(
            **asdict(self._totals),
            running=jobs,
            waiting=0,
            sessions=0,
            memory_limit=self.budget.ceiling,
            memory_target=self.budget.target,
            memory_pressure=self.budget.pressure.name.lower(),
            weight_bytes=self.ledger.weights,
            kv_bytes=0,
            prefix_bytes=0,
            active_bytes=mx.get_active_memory(),
            seconds_since_progress=time.monotonic() - progressed if jobs else 0.0,
            failure=str(self._failure) if self._failure else None,
            recent=tuple(self._recent),
        )

    def hand_back(self) -> None:
        """It is about to be unloaded, between two passes. Its jobs will be sent again."""
        for job in self._jobs:
            fail_future(job.outcome, PartlyDone(job.outputs.values, job.left))

    def close(self) -> None:
        engine_thread().turn_to(None)
        engine_thread().engines.remove(self)
        if self._pass:
            self._pass.cancel()
        for job in self._jobs:
            fail_future(job.outcome, ModelClosed("the model was closed during this request"))
        self.budget.leave(self.ledger)
        self.budget.arbiter.leave(self.place)

    def _run(self, taken: list[tuple[RowJob, int]], length: int) -> None:
        rows = [job.rows[index] for job, index in taken]
        began = time.perf_counter()
        try:
            values = self.network.run(rows)
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # they hold the pass's arrays
            self._recover(error, taken, length)
            return
        finally:
            self.ledger.scratch = 0
            self._jobs = [*self._jobs[1:], *self._jobs[:1]]
        self._device_faults.note_success()
        self._record(rows, length, time.perf_counter() - began)
        for (job, index), row in zip(taken, values, strict=True):
            job.outputs.values[index] = row
            if not np.isfinite(row).all():
                message = f"the model overflowed on input {index}: load it with dtype float32"
                fail_future(job.outcome, GenerationError(message))
        for job in dict(taken):
            if not job.left and not job.outcome.done():
                job.outcome.set_result(job.outputs)

    def _recover(self, error: Exception, taken: list[tuple[RowJob, int]], length: int) -> None:
        self._totals.faults += 1
        try:
            should_retry = self._device_faults.is_worth_a_retry(error)
        except EngineFailure as failure:
            self._failure = failure
            should_retry = False
        if should_retry:
            self._pass_tokens = len(taken) * length // BACK_OFF
            for job, index in reversed(taken):
                job.left.append(index)
            return
        outcome = self._failure or GenerationError(f"the model failed: {error!r:.300}")
        for job, _ in taken:
            fail_future(job.outcome, outcome)

    def _record(self, rows: Sequence[Row], length: int, seconds: float) -> None:
        tokens = sum(len(row.tokens) for row in rows)
        self._recent.append(StepRecord(self._totals.steps, 0, tokens, 0, seconds))
        self._totals.steps += 1
        self._totals.prompt_tokens += tokens
        fitting = len(rows) * length * LAYER_SECONDS / self.network.layer_seconds
        most = min(2 * max(self._pass_tokens, length), MOST_TOKENS)  # slowly, after a back-off
        self._pass_tokens = int(min(max(fitting, FEWEST_TOKENS), most))
