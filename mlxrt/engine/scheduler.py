"""Decides who starts, who waits, who gives way, and what each step feeds.

It reads and changes only the books. `admission.py` moves the KV that its decisions call for.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from mlxrt.engine.chunk_size import ChunkSizer
from mlxrt.engine.job import Job
from mlxrt.engine.plan import Plan, ScheduledChunk
from mlxrt.engine.queue import JobQueue
from mlxrt.engine.reserver import Reserver
from mlxrt.kv.prefix import Keys
from mlxrt.memory.arbiter import Place
from mlxrt.memory.manager import MemoryManager
from mlxrt.memory.prefix_cache import PrefixCache
from mlxrt.speculation.draft import Draft


class Leader(NamedTuple):
    """A running job that is computing the first `length` tokens of another's prompt."""

    job: Job
    length: int


class _Blockage(NamedTuple):
    """Until one of these changes, a job that did not fit is not worth another try."""

    job: Job
    obtainable: int
    target: int
    running: int
    writes: int
    other_models: object


class Scheduler:
    def __init__(
        self, memory: MemoryManager, prefix_cache: PrefixCache, sizer: ChunkSizer, place: Place
    ) -> None:
        self._queue = JobQueue()
        self.running = self._queue.running
        self.reserver = Reserver(memory, self.running)
        self._budget = memory.budget
        self._arbiter = memory.budget.arbiter
        self._place = place
        self._prefix_cache = prefix_cache
        self._sizer = sizer
        self._waiting: dict[Job, Keys] = {}
        self._blockage: _Blockage | None = None

    def __len__(self) -> int:
        return len(self._queue)

    @property
    def alone(self) -> Job | None:
        """After a fault, the job whose turn it is to run alone."""
        return next((job for job in self.running if job.retry_alone and not job.ended), None)

    @property
    def is_crowded(self) -> bool:
        """Whether a job waits for memory."""
        return self._blockage is not None and self._blockage.job in self._waiting

    def add(self, job: Job) -> None:
        """Queue a request."""
        keys = job.sequence.keys()
        self._waiting[job] = keys
        self._prefix_cache.expect(job.sequence, keys)
        match = self._prefix_cache.match(job.sequence, keys, job.cacheable)
        cached = match.length if match else 0
        self._queue.add(job, work=len(keys) - cached)

    def remove(self, job: Job) -> None:
        self._queue.remove(job)
        self._waiting.pop(job, None)
        self._blockage = None
        if not self._waiting:
            self._place.claim = None

    # Who starts

    def next_to_start(self) -> tuple[Job, Keys] | None:
        """The caller must `start` this job, `hold` it back, or `remove` it."""
        self._place.claim = None
        while self._waiting and not self.alone:
            job = self._queue.pop_next(self._sizer.idle)
            if job is None:
                return None
            is_blocked = self._blockage == self._blockage_of(job)
            if is_blocked or self._arbiter.is_behind(self._place, job.claim):
                self._keep_waiting(job)
                return None
            keys = self._waiting[job]
            leader = self.leader_for(job, keys)
            if leader is None:
                return job, keys
            self._queue.follow(job, leader.job, leader.length)
        return None

    def leader_for(self, job: Job, keys: Keys) -> Leader | None:
        """Who to wait for, if anybody, so that a prefix is computed only once."""
        running = {each.sequence: each for each in self.running if not each.ended}
        match = self._prefix_cache.match_in_progress(job.sequence, keys, job.reusable, running)
        return Leader(running[match.source], match.length) if match else None

    def should_wait(self, job: Job, keys: Keys) -> bool:
        """Whether starting now would pass a lowered target, or hold up the steps for the disk."""
        is_any_running = any(tenant.scratch for tenant in self._budget.tenants)
        if is_any_running and self.reserver.exceeds_target(job):
            return True
        if not self._prefix_cache.has_unsaved:
            return False
        match = self._prefix_cache.match(job.sequence, keys, job.reusable)
        wanted = self.reserver.options(job, 0)[0]
        return self._prefix_cache.would_evict_unsaved(job.sequence, match, wanted)

    def start(self, job: Job) -> None:
        """It has its memory. A session's job starts without having waited."""
        if job in self._waiting:
            del self._waiting[job]
            self._queue.start(job)
            self._arbiter.note_start(self._place, job.priority)
        else:
            self._queue.add_running(job)

    def hold(self, job: Job) -> None:
        """It waits for memory, and so do those behind it.

        Otherwise small jobs would take every byte that is freed, and a large one would never run.
        """
        self._blockage = self._blockage_of(job) if self.running else None
        self._keep_waiting(job)

    def _keep_waiting(self, job: Job) -> None:
        self._place.claim = job.claim
        self._queue.put_back(job)

    def _blockage_of(self, job: Job) -> _Blockage:
        budget = self._budget
        writes = self._prefix_cache.writes_under_way
        others = self._arbiter.outlook(self._place)
        return _Blockage(job, budget.obtainable, budget.target, len(self.running), writes, others)

    # Who gives way

    @property
    def will_free_memory(self) -> bool:
        """Whether a newcomer could wait for some work to end, or for a model to be unloaded."""
        return bool(self.running) or self._arbiter.will_free_memory(self._place)

    def make_way(self, job: Job) -> bool:
        """Have another model unloaded for the job, if one can be. It goes before the next step."""
        return self._arbiter.make_way(self._place, self.reserver.least_bytes(job))

    def victim_for_other_models(self) -> Job | None:
        return self._queue.victim(below=self._arbiter.outranked_by(self._place))

    def victim_for_newcomer(self, job: Job) -> Job | None:
        return self._queue.victim(below=job.priority)

    def victim_for_growth(self, job: Job) -> Job | None:
        """It may be the job itself, if that can start again with more room than it has now."""
        has_company = len(self.running) > 1 or self._arbiter.will_free_memory(self._place)
        # Started anew, it can do without a shared prefix that it only partly uses.
        has_shared_prefix = job.cache.prefix.length > 0
        return self._queue.victim() if has_company or has_shared_prefix else None

    # What a step feeds

    def schedule(self) -> Plan:
        """Decide the next step, and reserve its scratch."""
        alone = self.alone
        jobs = [alone] if alone else self.running
        decoding = []
        sampling_only = []
        prefill_tokens = 0
        for job in jobs:
            if job.ended or job.task:
                continue
            if job.prefill_left:
                prefill_tokens += job.prefill_left
            elif job.has_next_token or job.tokens_left > 1 or job.keeps_sequence:
                decoding.append(job)
            else:
                sampling_only.append(job)  # nothing will follow its last token, so that is not fed
        chunks = self._chunks(prefill_tokens, alone) if prefill_tokens else []
        return Plan(decoding, sampling_only, chunks, alone=alone)

    def with_drafts(self, plan: Plan, drafts: Mapping[Job, Draft]) -> Plan:
        """Add drafts to a plan, if there is memory to verify them."""
        decoding = [job for job in plan.decoding if not (job.ended or job.search)]
        plan = replace(plan, decoding=decoding)
        if not drafts:
            return plan
        lengths = [len(draft.tokens) for draft in drafts.values()]
        fits = self.reserver.reserve_drafts(lengths, plan.prefill_tokens)
        return replace(plan, drafts=drafts) if fits else plan

    def _chunks(self, prefill_tokens: int, alone: Job | None) -> list[ScheduledChunk]:
        sizer = self._sizer
        limit = self.reserver.reserve_chunk(min(sizer.idle, prefill_tokens), sizer.efficient)
        if alone:
            chunks = [ScheduledChunk(alone, alone.chunk(limit))]
        else:
            chunks = self._queue.chunks(limit, min(limit, sizer.streaming))
        for job, length in chunks:
            job.await_spans(length, lane=self)  # there is scratch for one tower at a time
        ready = [chunk for chunk in chunks if not chunk.job.task]
        if not ready:
            self.reserver.shrink_scratch()
        return ready
