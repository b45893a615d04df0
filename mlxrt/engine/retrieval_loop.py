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

from mlxrt.api.retrieval import Outputs
from mlxrt.api.stats import Stats, StepRecord, Totals
from mlxrt.engine.thread import engine_thread, fail_future
from mlxrt.errors import GenerationError, ModelClosed, OutOfMemory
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

    def __init__(self, rows: Sequence[Row], width: int) -> None:
        self.rows = rows
        self.outcome: Future[Outputs] = Future()
        self.outputs = Outputs(
            np.empty((len(rows), width), np.float32), sum(len(row.tokens) for row in rows)
        )
        self.left = sorted(range(len(rows)), key=lambda index: len(rows[index].tokens))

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

    def __init__(self, network: Network, budget: MemoryBudget) -> None:
        self.network = network
        self.budget = budget
        self.ledger = RetrievalLedger(network.nbytes)
        self._jobs: list[RowJob] = []
        self._pass: tasks.Task[None] | None = None
        self._pass_tokens = FEWEST_TOKENS
        self._totals = Totals()
        self._recent: deque[StepRecord] = deque(maxlen=256)
        self._progressed = time.monotonic()
        budget.join(self.ledger)
        engine_thread().engines.append(self)

    @property
    def busy(self) -> bool:
        return bool(self._jobs) and (self._pass is None or self._pass.done)

    def submit(self, job: RowJob) -> None:
        if self not in engine_thread().engines:
            fail_future(job.outcome, ModelClosed("the model is closed"))
        elif not job.rows:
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
        if not self._jobs:
            return True
        length = self._jobs[0].longest_left
        row_bytes = self.network.row_bytes(length)
        rows_in_time = max(self._pass_tokens // length, 1)
        rows_in_memory = self.budget.obtainable // row_bytes
        if rows_in_memory < 1:
            return False
        suitable = ((job, index) for job in self._jobs for index in job.next_rows(length))
        taken = list(islice(suitable, min(rows_in_time, rows_in_memory)))
        self.budget.make_room(len(taken) * row_bytes)
        self.ledger.scratch = len(taken) * row_bytes
        for job, _ in taken:
            job.left.pop()
        self._pass = tasks.Task(lambda: self._run(taken, length))
        return True

    def refusal(self, job: RowJob) -> OutOfMemory | None:
        """Why its longest row would not fit even alone, if so. Safe on any thread."""
        length = job.longest_left
        needed = self.network.row_bytes(length)
        available = self.budget.ceiling - self.budget.weights
        if needed <= available:
            return None
        return OutOfMemory(f"beside the weights, an input of {length} tokens", needed, available)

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
            weight_bytes=self.ledger.weights,
            kv_bytes=0,
            prefix_bytes=0,
            active_bytes=mx.get_active_memory(),
            seconds_since_progress=time.monotonic() - progressed if jobs else 0.0,
            failure=None,
            recent=tuple(self._recent),
        )

    def close(self) -> None:
        engine_thread().turn_to(None)
        engine_thread().engines.remove(self)
        if self._pass:
            self._pass.cancel()
        for job in self._jobs:
            fail_future(job.outcome, ModelClosed("the model was closed during this request"))
        self.budget.leave(self.ledger)

    def _run(self, taken: list[tuple[RowJob, int]], length: int) -> None:
        rows = [job.rows[index] for job, index in taken]
        began = time.perf_counter()
        try:
            values = self.network.run(rows)
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # they hold the pass's arrays
            self._totals.faults += 1
            for job, _ in taken:
                fail_future(job.outcome, GenerationError(f"the model failed: {error!r:.300}"))
            return
        finally:
            self.ledger.scratch = 0
            self._jobs = [*self._jobs[1:], *self._jobs[:1]]
        self._record(rows, length, time.perf_counter() - began)
        for (job, index), row in zip(taken, values, strict=True):
            job.outputs.values[index] = row
            if not np.isfinite(row).all():
                message = f"the model overflowed on input {index}: load it with dtype float32"
                fail_future(job.outcome, GenerationError(message))
        for job in dict(taken):
            if not job.left and not job.outcome.done():
                job.outcome.set_result(job.outputs)

    def _record(self, rows: Sequence[Row], length: int, seconds: float) -> None:
        tokens = sum(len(row.tokens) for row in rows)
        self._recent.append(StepRecord(self._totals.steps, 0, tokens, 0, seconds))
        self._totals.steps += 1
        self._totals.prompt_tokens += tokens
        fitting = len(rows) * length * LAYER_SECONDS / self.network.layer_seconds
        self._pass_tokens = int(min(max(fitting, FEWEST_TOKENS), MOST_TOKENS))
