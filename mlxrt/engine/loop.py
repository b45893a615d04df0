"""The engine's loop: admit, schedule, draft, run, commit. Work joins and leaves between steps."""

import logging
import time
import traceback
from collections import deque
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import mlx.core as mx

from mlxrt.api.backend import Unloaded
from mlxrt.api.stats import Stats, StepRecord, Totals
from mlxrt.api.stream import Mailbox
from mlxrt.engine.admission import Admission
from mlxrt.engine.calls import Call, Calls
from mlxrt.engine.chunk_size import ChunkSizer
from mlxrt.engine.commit import Committer
from mlxrt.engine.device_faults import DeviceFaults
from mlxrt.engine.job import Job
from mlxrt.engine.plan import Plan
from mlxrt.engine.request import Request
from mlxrt.engine.runner import PassSize, Runner
from mlxrt.engine.scheduler import Scheduler
from mlxrt.engine.sessions import Sessions
from mlxrt.engine.spec import RequestSpec
from mlxrt.engine.thread import engine_thread
from mlxrt.errors import EngineFailure, GenerationError, MlxrtError, ModelClosed, OutOfMemory
from mlxrt.forward.packed import PackedModel
from mlxrt.kv.disk.prefixes import DiskPrefixes
from mlxrt.memory import arbiter
from mlxrt.memory.budget import MemoryBudget
from mlxrt.memory.ledger import Ledger
from mlxrt.memory.manager import MemoryManager
from mlxrt.memory.prefix_cache import PrefixCache
from mlxrt.sampling.pool import SamplerPool
from mlxrt.speculation.speculator import Speculator
from mlxrt.speculation.strategy import Strategy
from mlxrt.system import tasks
from mlxrt.text.codec import Codec

REQUESTS_PER_POOL = 256  # under a long job, MLX's pool fills with buffers of sizes that never recur
log = logging.getLogger("mlxrt")


class Engine:
    """Serves one model, on the engine's thread unless a method says otherwise."""

    def __init__(
        self,
        packed: PackedModel,
        codec: Codec,
        budget: MemoryBudget,
        ledger: Ledger,
        speculator: Speculator,
        place: arbiter.Place,
        *,
        sizer: ChunkSizer,
        overlap: bool = False,
        prefix_cache_limit: int | None = None,
        disk: DiskPrefixes | None = None,
        shares_prefixes: bool = False,
    ) -> None:
        self.packed = packed
        self.store = packed.store
        self.budget = budget
        self.ledger = ledger
        self.place = place
        self.speculator = speculator
        self.failure: EngineFailure | None = None
        self._codec = codec
        self._sizer = sizer
        self._totals = Totals()
        self._recent: deque[StepRecord] = deque(maxlen=256)
        self._progressed = time.monotonic()
        self._requests: dict[Mailbox, Request] = {}  # waiting and running
        self._warming: Request | None = None
        self._retired = 0
        self._chunk = 0  # the prompt tokens of the step under way
        self._device_faults = DeviceFaults(budget)
        self._calls = Calls(self._recover)
        self._samplers = SamplerPool(codec.end_tokens)

        self.memory = MemoryManager(budget, ledger, turn=self)
        self.prefix_cache = PrefixCache(self.memory, prefix_cache_limit, disk, shares_prefixes)
        self._scheduler = Scheduler(self.memory, self.prefix_cache, sizer, place)
        self._admission = Admission(self._scheduler, self.memory, self.prefix_cache, self._totals)
        self._runner = Runner(packed, overlap, self._record)
        self._committer = Committer(
            self._runner, self.store, self.prefix_cache, speculator, self._totals
        )
        self.sessions = Sessions(
            self._admission,
            self.memory,
            self.prefix_cache,
            self._samplers,
            count_passes=lambda: self._runner.passes,
        )
        ledger.draft_weights = speculator.reserved_bytes
        budget.join(ledger, self.prefix_cache, self.memory)
        place.occupant = self
        engine_thread().engines.append(self)

    # The loop

    @property
    def busy(self) -> bool:
        if self.failure:
            return False
        return self.has_work or self._needs_trim

    def advance(self) -> bool:
        """One turn of the loop. False if every job had to wait."""
        if self.has_work:
            self.place.last_used = arbiter.clock()
        alone = self._scheduler.alone
        stepped = True
        try:
            if self._warming and self._is_wanted_elsewhere:
                self._warming.finish("cancelled")  # what it has read so far is kept
                self._retire([self._warming])
            self._trim()
            stepped = self._step()
            self._retire(self._admission.ended())
            self.sessions.shrink_idle()
            self._trim()
        except BaseException as error:  # a Rust library's panic is no Exception
            self._recover(error, alone)
        self._calls.resume()
        return stepped

    def _step(self) -> bool:
        has_room = self._admission.before_step()
        if not has_room:
            return False
        plan = self._scheduler.schedule()
        if not plan:
            return False
        self._chunk = plan.prefill_tokens
        plan = self._draft(plan)
        if not plan.chunks:  # a prompt's chunks have better use for the memory
            self.memory.grow_experts()
        self.memory.fit()
        result = self._runner.run(plan, sorted({*self.speculator.taps, *plan.taps}))
        self._committer.commit(plan, result)
        self._admission.after_step(plan)
        self._chunk = 0
        if result.samples or plan.drafts:
            self._device_faults.note_success()
        return True

    def _draft(self, plan: Plan) -> Plan:
        if plan.alone:
            return plan
        chosen = self.speculator.choose(plan.decoding)
        if not chosen:
            return plan
        self.memory.fit()  # a drafter allocates too
        # A draft follows a known token, so these rows read theirs now. That also waits for the
        # last pass, whose error a strategy might otherwise swallow as its own.
        first = Plan(sampling_only=[job for job in chosen if not job.has_next_token])
        self._committer.commit(first, self._runner.run(first))
        ready = [job for job in chosen if job.has_next_token and not job.ended]
        return self._scheduler.with_drafts(plan, self.speculator.propose(ready))

    @property
    def _needs_trim(self) -> bool:
        is_over_target = self.budget.free < 0 and self.budget.evictable_bytes > 0
        return is_over_target or self.prefix_cache.needs_trim

    def _trim(self) -> None:
        """Nobody claims a new trace or an image's pixels beforehand, and the target may fall."""
        if self._needs_trim:
            self.prefix_cache.trim()
            self.budget.evict(wanted_free=0)

    # Work that joins and leaves

    def submit(self, spec: RequestSpec, mailbox: Mailbox) -> None:
        if self.failure:
            mailbox.put(self.failure)
            return
        self._note_arrival()
        request = Request(spec, mailbox, self.store, self._samplers, self._codec, self._totals)
        self._scheduler.add(request)
        self._requests[mailbox] = request

    def warm(self, spec: RequestSpec) -> None:
        """Read a likely next prompt, if nobody has work."""
        if self.failure or any(each.has_work for each in engine_thread().engines):
            return
        uncounted = Totals()
        request = Request(spec, Mailbox(), self.store, self._samplers, self._codec, uncounted)
        if self._admission.start_guess(request):
            self._requests[request.mailbox] = self._warming = request

    @property
    def _is_wanted_elsewhere(self) -> bool:
        others = (each for each in engine_thread().engines if each is not self)
        has_own_work = len(self._scheduler) > 1 or bool(self._calls)
        is_loading = self.budget.arbiter.is_another_loading(self.place)
        return has_own_work or is_loading or any(each.has_work for each in others)

    def cancel(self, mailbox: Mailbox) -> None:
        request = self._requests.get(mailbox)
        if request:
            request.finish("cancelled")
            engine_thread().turn_to(self)
            try:
                self._retire([request])
            except Exception as error:
                self._recover(error)

    def start_call(self, call: Call[Any]) -> None:
        if self.failure:
            call.fail(self.failure)
            return
        engine_thread().turn_to(self)
        self._note_arrival()
        self._calls.add(call)
        self._calls.resume()

    def register(self, strategy: Strategy) -> None:
        """Add a strategy, and charge the budget with what it reserves."""
        self.speculator.register(strategy)
        needed = self.speculator.reserved_bytes - self.ledger.draft_weights
        fits = self.budget.make_room(needed)
        if not fits:
            self.speculator.unregister(strategy)
            raise OutOfMemory("this strategy", needed, self.budget.obtainable)
        self.ledger.draft_weights += needed
        self.memory.fit()

    # Taking turns with other models

    @property
    def has_work(self) -> bool:
        return not self.failure and bool(self._scheduler or self._calls)

    @property
    def is_running(self) -> bool:
        return not self.failure and self.ledger.scratch > 0

    @property
    def weight_bytes(self) -> int:
        return self.ledger.weights

    def hand_back(self) -> None:
        """It is about to be unloaded. Whoever sent its requests will send them again."""
        for request in self._requests.values():
            request.mailbox.put(Unloaded())

    def wait_for_pass(self) -> None:
        self._runner.wait_for_pass()

    def rest(self) -> None:
        if not self.failure:
            self.prefix_cache.save_while_idle()

    def pause(self) -> None:
        """Wait for the pass in flight, and recover if it fails."""
        if self.failure:
            return
        try:
            self._runner.wait_for_pass()
        except Exception as error:
            self._recover(error)

    @property
    def is_overdrawn(self) -> bool:
        return not self.failure and self.memory.is_overdrawn

    def fit_slabs(self) -> None:
        try:
            self.memory.fit_own_slabs()
        except Exception as error:
            self._recover(error)

    def let_others_fit(self) -> None:
        thread = engine_thread()
        if any(each.is_overdrawn for each in thread.engines if each is not self):
            self._runner.wait_for_pass()  # so that its error is raised here, in its own turn
            thread.fit_slabs(besides=self)

    # For any thread

    def halt(self, failure: EngineFailure) -> None:
        """End all work, now and later, even during a step."""
        self.failure = failure
        self.place.claim = None
        for request in list(self._requests.values()):
            request.fail(failure)
        self._calls.abandon(failure)

    def stats(self) -> Stats:
        running = self._scheduler.running[:]
        jobs = len(self._scheduler)
        prefix_bytes = self.prefix_cache.nbytes
        progressed = max(self._progressed, tasks.last_progress())
        experts = self.ledger.experts
        return Stats(
            **asdict(self._totals),
            running=sum(isinstance(job, Request) and not job.ended for job in running),
            waiting=max(jobs - len(running), 0),
            sessions=len(self.sessions),
            memory_limit=self.budget.ceiling,
            memory_target=self.budget.target,
            memory_pressure=self.budget.pressure.name.lower(),
            weight_bytes=self.ledger.weights,
            kv_bytes=max(self.ledger.kv - prefix_bytes, 0),
            prefix_bytes=prefix_bytes,
            expert_pool_bytes=experts.least_bytes + experts.extra_bytes if experts else 0,
            expert_hits=experts.hits if experts else 0,
            expert_misses=experts.misses if experts else 0,
            expert_bytes_read=experts.bytes_read if experts else 0,
            active_bytes=mx.get_active_memory(),
            seconds_since_progress=time.monotonic() - progressed if jobs else 0.0,
            failure=str(self.failure) if self.failure else None,
            recent=tuple(self._recent),
        )

    # Endings

    def close(self) -> None:
        engine_thread().turn_to(None)
        engine_thread().engines.remove(self)
        try:
            for request in self._requests.values():
                if not request.ended:
                    request.mailbox.put(ModelClosed("the model was closed during this request"))
            if not self.failure:
                self._calls.fail(ModelClosed("the model was closed during this call"))
                self._retire(list(self._requests.values()))
                self.sessions.close_all()
                self.prefix_cache.close()
        finally:
            self.speculator.close()
            self.budget.leave(self.ledger, self.prefix_cache, self.memory)
            self.budget.arbiter.leave(self.place)

    def _retire(self, jobs: Sequence[Job]) -> None:
        if not jobs:
            return
        self._admission.retire(jobs)
        for job in jobs:
            if isinstance(job, Request):
                del self._requests[job.mailbox]
                if job is self._warming:
                    self._warming = None
                job.give_back_sampler()
                self._retired += 1
                if self._retired % REQUESTS_PER_POOL == 0:
                    mx.clear_cache()

    def _recover(self, error: BaseException, alone: Job | None = None) -> GenerationError:
        """Drop the KV that a fault may have touched. It is rebuilt from the tokens.

        Nothing says which job caused the fault, so each then runs alone until it has decoded a
        token, and only one that fails `alone` is given up. The device's errors get more tries.
        """
        self._totals.faults += 1
        log.warning("a step failed: %r", error, exc_info=log.isEnabledFor(logging.DEBUG))
        traceback.clear_frames(error.__traceback__)  # they hold the step's arrays
        fault = GenerationError(f"the model failed on this request: {error!r:.300}")
        try:
            if isinstance(error, EngineFailure):
                raise error
            self._runner.abandon()
            should_retry = self._device_faults.is_worth_a_retry(error)
            if should_retry:
                self._sizer.back_off(self._chunk)
                alone = None
            self._chunk = 0
            self._admission.recover(alone, error if isinstance(error, MlxrtError) else fault)
            requests = [request for request in self._requests.values() if request.ended]
            self._retire(list(dict.fromkeys([*self._admission.ended(), *requests])))
        except Exception as fatal:
            failure = self.failure or EngineFailure(f"the model has stopped: {fatal}")
            self._calls.fail(failure)
            self.halt(failure)
        return fault

    def _note_arrival(self) -> None:
        if not self._scheduler:
            self._progressed = time.monotonic()

    def _record(self, size: PassSize, seconds: float, is_typical: bool) -> None:
        step = StepRecord(self._totals.steps, *size, seconds)
        self._totals.steps += 1
        self._progressed = time.monotonic()
        self._recent.append(step)
        if is_typical:
            self._sizer.observe(step)
            self.speculator.observe(*size, seconds)
