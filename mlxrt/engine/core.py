"""The engine's loop: schedule, draft, run, commit. Work joins and leaves between steps."""

import logging
import time
import traceback
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any, TypeVar

import mlx.core as mx

from mlxrt import tasks
from mlxrt.api.stats import Stats, StepRecord, Totals
from mlxrt.api.stream import Mailbox
from mlxrt.engine import footprint
from mlxrt.engine.chunk_size import ChunkSizer
from mlxrt.engine.commit import Committer
from mlxrt.engine.job import Job
from mlxrt.engine.plan import Plan
from mlxrt.engine.request import Request
from mlxrt.engine.runner import Runner
from mlxrt.engine.scheduler import Scheduler
from mlxrt.engine.session_calls import SessionCall
from mlxrt.engine.session_ops import Sessions
from mlxrt.engine.spec import RequestSpec
from mlxrt.engine.thread import engine_thread, fail_future
from mlxrt.errors import EngineFailure, GenerationError, MlxrtError, ModelClosed, OutOfMemory
from mlxrt.forward.packed import PackedModel
from mlxrt.memory.ledger import Ledger
from mlxrt.memory.reuse import PrefixReuse
from mlxrt.memory.sequence import SequenceState
from mlxrt.sampling.pool import SamplerPool
from mlxrt.speculation.speculator import Speculator
from mlxrt.speculation.strategy import Strategy
from mlxrt.text.codec import Codec

T = TypeVar("T")
ATTEMPTS = 2  # at a caller's own work, if it meets a fault
REQUESTS_PER_POOL = 256  # under a long job, MLX's pool fills with buffers of sizes that never recur
log = logging.getLogger("mlxrt")


class Engine:
    """Serves one model, on the engine's thread unless a method says otherwise."""

    def __init__(
        self,
        packed: PackedModel,
        codec: Codec,
        ledger: Ledger,
        reuse: PrefixReuse,
        speculator: Speculator,
        sizer: ChunkSizer,
        overlap: bool,
    ) -> None:
        self.packed = packed
        self.store = packed.store
        self.ledger = ledger
        self.reuse = reuse
        self.speculator = speculator
        self.failure: EngineFailure | None = None
        self._codec = codec
        self._sizer = sizer
        self._totals = Totals()
        self._recent: deque[StepRecord] = deque(maxlen=256)
        self._progressed = time.monotonic()
        self._requests: dict[Mailbox, Request] = {}  # waiting and running
        self._retired = 0
        self._calls: list[SessionCall[Any]] = []
        self._samplers = SamplerPool(codec.end_tokens)
        self._scheduler = Scheduler(ledger, reuse, sizer, self._totals)
        self._runner = Runner(packed, overlap, self._record)
        self._committer = Committer(self._runner, ledger, speculator, self._totals)
        self.sessions = Sessions(
            self._scheduler, ledger, reuse.sharing, self._runner, self._samplers
        )
        ledger.overheads.append(lambda: speculator.reserved_bytes)
        engine_thread().engines.append(self)

    @property
    def busy(self) -> bool:
        return not self.failure and bool(self._scheduler or self._calls or self.reuse.has_written)

    def advance(self) -> bool:
        """One turn of the loop. False if every job had to wait."""
        alone, stepped = self._scheduler.alone, True
        try:
            if self.reuse.has_written:
                self.reuse.trim()
            stepped = self._step()
            self._retire(self._scheduler.ended())
            self.sessions.park_idle()
        except BaseException as error:  # a Rust library's panic is no Exception
            self._recover(error, alone)
        self._resume_calls()
        return stepped

    def _step(self) -> bool:
        plan = self._scheduler.schedule()
        if not plan:
            return False
        plan = self._draft(plan)
        result = self._runner.run(plan, self.speculator.taps)
        self._committer.commit(plan, result)
        self._scheduler.end_step(plan)
        return True

    def _draft(self, plan: Plan) -> Plan:
        if plan.alone or not (chosen := self.speculator.choose(plan.decoding)):
            return plan
        # A draft follows a known token, so these rows read theirs now. That also waits for the
        # last pass, whose error a strategy might otherwise swallow as its own.
        first = Plan(drawing=[job for job in chosen if not job.drawn])
        self._committer.commit(first, self._runner.run(first))
        drafts = self.speculator.propose([job for job in chosen if job.drawn and not job.ended])
        return self._scheduler.with_drafts(plan, drafts)

    def submit(self, spec: RequestSpec, mailbox: Mailbox) -> None:
        if self.failure:
            mailbox.put(self.failure)
            return
        self._note_arrival()
        request = Request(spec, mailbox, self.store, self._samplers, self._codec, self._totals)
        self._scheduler.add(request)
        self._requests[mailbox] = request

    def cancel(self, mailbox: Mailbox) -> None:
        if request := self._requests.get(mailbox):
            request.finish("cancelled")
            engine_thread().turn_to(self)
            try:
                self._retire([request])
            except Exception as error:
                self._recover(error, None)

    def start_call(self, call: SessionCall[Any]) -> None:
        if self.failure:
            call.fail(self.failure)
            return
        engine_thread().turn_to(self)
        self._note_arrival()
        self._calls.append(call)
        self._resume_calls()

    def attempt(self, work: Callable[[], T]) -> T:
        """Do work that needs no step. After a fault, recover and try once more."""
        engine_thread().turn_to(self)
        faults: list[GenerationError] = []
        while len(faults) < ATTEMPTS and not self.failure:
            try:
                return work()
            except Exception as error:
                if _is_refusal(error):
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
        """End all work, now and later. Any thread may call it, even during a step."""
        self.failure = failure
        for request in list(self._requests.values()):
            request.fail(failure)
        for call in self._calls[:]:
            fail_future(call.answer, failure)

    def register(self, strategy: Strategy) -> None:
        """Add a strategy, and charge the budget with what it reserves."""
        budget, reserved = self.ledger.budget, self.speculator.reserved_bytes
        self.speculator.register(strategy)
        if not budget.make_room(0):
            needed = self.speculator.reserved_bytes - reserved
            self.speculator.unregister(strategy)
            raise OutOfMemory("this strategy", needed, budget.obtainable)
        budget.rebalance()

    def refusal(self, spec: RequestSpec) -> OutOfMemory | None:
        """Why the prompt would not fit even alone, if so. Safe on any thread."""
        length = len(spec.prompt.tokens)
        job = footprint.Footprint.of(spec.inserts, spec.options.prompt_logprobs is not None)
        needed, available = footprint.least_bytes(self.ledger, job, length + 1), self._room_alone
        if spec.drafting and not spec.drafting.automatic:
            needed += spec.drafting.bytes_for(length + 1)
        if needed <= available:
            return None
        return OutOfMemory(f"beside the weights, a prompt of {length} tokens", needed, available)

    def longest_sequence(self, context: int) -> int:
        """How much of `context` the budget holds for a lone text request. Safe on any thread."""
        return footprint.longest_sequence(self.ledger, context, self._room_alone)

    def stats(self) -> Stats:
        """Safe on any thread."""
        running, jobs = self._scheduler.running[:], len(self._scheduler)
        prefix_bytes = self.ledger.prefix_cache.nbytes
        progressed = max(self._progressed, tasks.last_progress())
        return Stats(
            **asdict(self._totals),
            running=sum(isinstance(job, Request) and not job.ended for job in running),
            waiting=max(jobs - len(running), 0),
            sessions=len(self.sessions),
            memory_limit=self.ledger.budget.limit,
            weight_bytes=self.ledger.weights,
            kv_bytes=max(self.ledger.kv - prefix_bytes, 0),
            prefix_bytes=prefix_bytes,
            active_bytes=mx.get_active_memory(),
            seconds_since_progress=time.monotonic() - progressed if jobs else 0.0,
            failure=str(self.failure) if self.failure else None,
            recent=tuple(self._recent),
        )

    def close(self) -> None:
        engine_thread().turn_to(None)
        engine_thread().engines.remove(self)
        try:
            for request in self._requests.values():
                if not request.ended:
                    request.mailbox.put(ModelClosed("the model was closed during this request"))
            if not self.failure:
                self._fail_calls(ModelClosed("the model was closed during this call"))
                self._retire(list(self._requests.values()))
                self.sessions.close_all()
                self.reuse.close()
        finally:
            self.speculator.close()
            self.ledger.close()

    @property
    def _room_alone(self) -> int:
        budget = self.ledger.budget
        return budget.limit - budget.weights - self.speculator.reserved_bytes

    def _retire(self, jobs: Sequence[Job]) -> None:
        requests = [job for job in jobs if isinstance(job, Request)]
        if requests:
            self._runner.wait_for_pass()  # KV that a failed pass has touched must not be cached
        if jobs:
            self._scheduler.retire(jobs)
        for request in requests:
            del self._requests[request.mailbox]
            request.give_back_sampler()
            self._retired += 1
            if not self._retired % REQUESTS_PER_POOL:
                mx.clear_cache()

    def _resume_calls(self) -> None:
        """Go on with each call whose sessions no earlier call is using."""
        taken: set[SequenceState] = set()
        for call in self._calls[:]:
            if self.failure:
                return
            if taken.isdisjoint(call.sessions):
                self._resume(call)
            if call.answer.done():
                self._calls.remove(call)
            else:
                taken.update(call.sessions)

    def _resume(self, call: SessionCall[Any]) -> None:
        try:
            call.resume()
        except BaseException as error:
            if _is_refusal(error):
                call.fail(error)
                return
            fault = self._recover(error, None)
            call.faults += 1
            if call.faults == ATTEMPTS:
                call.fail(fault)

    def _fail_calls(self, error: MlxrtError) -> None:
        for call in self._calls:
            call.fail(error)

    def _recover(self, error: BaseException, alone: Job | None) -> GenerationError:
        """Drop the KV that a fault may have touched. It is rebuilt from the tokens.

        Nothing says which job caused the fault, so each then runs alone until it has decoded a
        token, and only one that fails `alone` is given up.
        """
        self._totals.faults += 1
        log.warning("a step failed: %r", error, exc_info=log.isEnabledFor(logging.DEBUG))
        traceback.clear_frames(error.__traceback__)  # they hold the step's arrays
        fault = GenerationError(f"the model failed on this request: {error!r:.300}")
        try:
            if isinstance(error, EngineFailure):
                raise error
            self._runner.abandon()
            self._scheduler.recover(alone, error if isinstance(error, MlxrtError) else fault)
            requests = [request for request in self._requests.values() if request.ended]
            self._retire(list(dict.fromkeys([*self._scheduler.ended(), *requests])))
        except Exception as fatal:
            failure = self.failure or EngineFailure(f"the model has stopped: {fatal}")
            self._fail_calls(failure)
            self.halt(failure)
        return fault

    def _note_arrival(self) -> None:
        if not self._scheduler:
            self._progressed = time.monotonic()

    def _record(
        self, rows: int, prefill: int, drafts: int, seconds: float, is_typical: bool
    ) -> None:
        step = StepRecord(self._totals.steps, rows, prefill, drafts, seconds)
        self._totals.steps += 1
        self._progressed = time.monotonic()
        self._recent.append(step)
        if is_typical:
            self._sizer.observe(step)
            self.speculator.observe(rows, prefill, drafts, seconds)


def _is_refusal(error: BaseException) -> bool:
    """Whether an error is an answer to the caller, and not a fault that may have spoilt KV."""
    return isinstance(error, MlxrtError) and not isinstance(error, EngineFailure)
