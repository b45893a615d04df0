"""The engine's loop: requests join and leave between steps, and a failed step is survived."""

import logging
import time
import traceback
from collections import deque
from collections.abc import Callable
from dataclasses import asdict
from typing import TypeVar

import mlx.core as mx

from mlxrt.api.stats import Stats, StepRecord, Totals
from mlxrt.api.stream import Mailbox
from mlxrt.engine.batch import Batcher
from mlxrt.engine.chunk_size import Pacing
from mlxrt.engine.request import Request
from mlxrt.engine.runner import Runner
from mlxrt.engine.scheduler import Admission
from mlxrt.engine.session_ops import Sessions
from mlxrt.engine.spec import RequestSpec
from mlxrt.engine.thread import engine_thread
from mlxrt.errors import EngineFailure, GenerationError, MlxrtError, ModelClosed, OutOfMemory
from mlxrt.forward.packed import PackedModel
from mlxrt.memory.ledger import Memory
from mlxrt.memory.prefix_cache import Prefixes
from mlxrt.memory.sequence import SequenceState
from mlxrt.sampling.pool import SamplerPool
from mlxrt.speculation.speculator import Speculator
from mlxrt.speculation.strategy import Strategy
from mlxrt.text.codec import Codec

T = TypeVar("T")
log = logging.getLogger("mlxrt")


class Engine:
    """Serves one model. Apart from `stats`, everything here runs on the owning thread."""

    def __init__(
        self,
        packed: PackedModel,
        codec: Codec,
        memory: Memory,
        prefixes: Prefixes,
        speculator: Speculator,
        pacing: Pacing,
        overlap: bool,
    ) -> None:
        self.packed = packed
        self.store = packed.store
        self.memory = memory
        self.prefixes = prefixes
        self.speculator = speculator
        self.failure: EngineFailure | None = None
        self._codec = codec
        self._pacing = pacing
        self._totals = totals = Totals()
        self._recent: deque[StepRecord] = deque(maxlen=256)
        self._progressed = time.monotonic()
        self._samplers = SamplerPool(codec.end_tokens)
        self._runner = runner = Runner(packed, overlap, self._record)
        self.sessions = Sessions(self.store, memory, runner, self._samplers)
        self.admission = Admission(memory, prefixes, runner, speculator, self._samplers, totals)
        self._scheduler = self.admission.scheduler
        self._batcher = Batcher(
            runner, self.admission, speculator, pacing, memory, self.store, totals
        )
        memory.spares = [prefixes, *memory.spares, self.sessions]
        memory.extras += [lambda: speculator.reserved_bytes, lambda: prefixes.writing_bytes]
        engine_thread().workers.append(self)

    @property
    def busy(self) -> bool:
        return not self.failure and (bool(self._scheduler) or self.prefixes.can_write)

    def submit(self, spec: RequestSpec, mailbox: Mailbox) -> None:
        if self.failure:
            mailbox.put(self.failure)
            return
        if not self._scheduler:
            self._progressed = time.monotonic()
        session = SequenceState(list(spec.prompt.tokens), self.store.new(), list(spec.inserts))
        if self.store.needs_snapshots:
            bounds = spec.prompt.boundaries
            session.marks = {*bounds[:1], *bounds[-2:], len(session.tokens) - 1}
        sampler = self._samplers.take(spec.sampling)
        self.admission.enqueue(Request(spec, mailbox, session, sampler, self._codec, self._totals))

    def cancel(self, mailbox: Mailbox) -> None:
        if request := self.admission.requests.get(mailbox):
            request.finish("cancelled")
            engine_thread().turn_to(self)
            try:
                self.admission.leave(request)
            except Exception as error:
                self._recover(error, None)

    def advance(self) -> None:
        """One turn of the loop."""
        running = self._scheduler.running
        suspect = next((request for request in running if request.suspect), None)
        try:
            if self.prefixes.can_write:
                self.prefixes.write_one(done=lambda: engine_thread().post(lambda: None))
            if suspect is None:
                self._scheduler.admit(self._pacing.idle_chunk, self.admission.start)
            for request in [r for r in running if len(r.tokens) >= r.session.reserved]:
                self.admission.grow(request)
            if suspect and suspect in running:
                self._batcher.serve_alone(suspect)
            elif running and suspect is None:
                self._batcher.serve(running)
            elif self._scheduler:
                time.sleep(0.001)  # the memory that they wait for is held elsewhere
            for request in [request for request in running if request.ended]:
                self.admission.leave(request)
            self.sessions.park_idle()
        except BaseException as error:  # a Rust library's panic is no Exception
            self._recover(error, suspect)

    def attempt(self, work: Callable[[], T]) -> T:
        """Do a caller's own work on sessions. After a fault, rebuild and try once more."""
        engine_thread().turn_to(self)
        faults: list[GenerationError] = []
        while len(faults) < 2 and not self.failure:
            try:
                return work()
            except Exception as error:
                if isinstance(error, MlxrtError) and not isinstance(error, EngineFailure):
                    raise
                faults.append(self._recover(error, None))
        raise self.failure or faults[-1]

    def pause(self) -> None:
        """Wait for the pass in flight, and recover if it fails."""
        if self.failure:
            return
        try:
            self._runner.wait_for_pass()
        except Exception as error:
            self._recover(error, None)

    def halt(self, failure: EngineFailure) -> None:
        """End every request, now and later. Any thread may call it, even during a step."""
        self.failure = failure
        for request in list(self.admission.requests.values()):
            request.fail(failure)

    def register(self, strategy: Strategy) -> None:
        """Add a strategy, and charge the budget with what it reserves."""
        budget, reserved = self.memory.budget, self.speculator.reserved_bytes
        self.speculator.register(strategy)
        if not budget.make_room(0):
            needed = self.speculator.reserved_bytes - reserved
            self.speculator.unregister(strategy)
            raise OutOfMemory("this strategy", needed, budget.obtainable)
        budget.rebalance()

    def stats(self) -> Stats:
        running, jobs = self._scheduler.running[:], len(self._scheduler)
        return Stats(
            **asdict(self._totals),
            running=sum(not request.ended for request in running),
            waiting=max(jobs - len(running), 0),
            sessions=len(self.sessions),
            memory_limit=self.memory.budget.limit,
            weight_bytes=self.memory.weights,
            kv_bytes=max(self.memory.kv - self.prefixes.nbytes, 0),
            prefix_bytes=self.prefixes.nbytes,
            active_bytes=mx.get_active_memory(),
            seconds_since_progress=time.monotonic() - self._progressed if jobs else 0.0,
            failure=str(self.failure) if self.failure else None,
            recent=tuple(self._recent),
        )

    def close(self) -> None:
        engine_thread().turn_to(None)
        engine_thread().workers.remove(self)
        try:
            for request in list(self.admission.requests.values()):
                if not request.ended:
                    request.mailbox.put(ModelClosed("the model was closed during this request"))
                if not self.failure:
                    self.admission.leave(request)
            if not self.failure:
                self.sessions.close_all()
                self.prefixes.close()
        finally:
            self.speculator.close()
            self.memory.close()

    def _recover(self, error: BaseException, alone: Request | None) -> GenerationError:
        """Drop the KV that a fault may have touched. It is rebuilt from the tokens.

        Nothing says which request caused the fault, so each then runs alone until it has
        decoded a token, and only one that fails `alone` is given up.
        """
        self._totals.faults += 1
        log.warning("a step failed: %r", error, exc_info=log.isEnabledFor(logging.DEBUG))
        traceback.clear_frames(error.__traceback__)  # they hold the step's arrays
        fault = GenerationError(f"the model failed on this request: {error!r:.300}")
        try:
            if isinstance(error, EngineFailure):
                raise error
            self._runner.abandon()
            self.sessions.drop_active()
            self.admission.rebuild(alone, error if isinstance(error, MlxrtError) else fault)
        except Exception as fatal:
            self.halt(self.failure or EngineFailure(f"the model has stopped: {fatal}"))
        return fault

    def _record(self, rows: int, prefill: int, drafts: int, seconds: float) -> None:
        step = StepRecord(self._totals.steps, rows, prefill, drafts, seconds)
        self._totals.steps += 1
        self._progressed = time.monotonic()
        self._recent.append(step)
        self._pacing.observe(step)
        self.speculator.observe(rows, prefill, drafts, seconds)
