"""The one place that decides a step: who runs, with what memory, and how much of whose prompt.

Under pressure, chunks shrink and idle KV is evicted first, then newcomers wait, then a running
request is preempted. It keeps its tokens and its sampler, so it resumes with the same reply.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from mlxrt.api.options import PRIORITIES
from mlxrt.api.stats import Totals
from mlxrt.engine.chunk_size import ChunkSizer
from mlxrt.engine.footprint import MIN_CHUNK, least_bytes, step_bytes
from mlxrt.engine.job import Job
from mlxrt.engine.plan import Plan, ScheduledChunk
from mlxrt.engine.queue import JobQueue
from mlxrt.errors import MlxrtError, OutOfMemory
from mlxrt.kv.prefix import Keys
from mlxrt.memory.ledger import Ledger, Reservation
from mlxrt.memory.prefix_cache import Match
from mlxrt.memory.reuse import PrefixReuse
from mlxrt.speculation.draft import Draft


class Scheduler:
    def __init__(
        self, ledger: Ledger, reuse: PrefixReuse, sizer: ChunkSizer, totals: Totals
    ) -> None:
        self._queue = JobQueue()
        self.running = self._queue.running
        self._ledger = ledger
        self._prefix_cache = ledger.prefix_cache
        self._reuse = reuse
        self._sizer = sizer
        self._totals = totals
        self._keys: dict[Job, Keys] = {}  # of the waiting jobs
        self._given_up: set[Job] = set()  # ended before they could start
        self._starting: Job | None = None  # the one to blame if starting raises
        self._blocked: tuple[Job, int, int, int] | None = None  # who did not fit, and in what

    def __len__(self) -> int:
        return len(self._queue)

    @property
    def alone(self) -> Job | None:
        """After a fault, the job whose turn it is to run alone."""
        return next((job for job in self.running if job.retry_alone and not job.ended), None)

    def add(self, job: Job) -> None:
        """Queue a request."""
        keys = self._keys[job] = job.sequence.keys()
        if self._ledger.store.needs_snapshots:
            self._prefix_cache.note_branches(job.sequence, keys)
        match = self._prefix_cache.match(job.sequence, keys, job.cacheable)
        self._queue.add(job, len(keys) - (match.length if match else 0))

    def add_running(self, jobs: Sequence[Job]) -> None:
        """Start a call's jobs together, or raise OutOfMemory: their caller is not kept waiting."""
        ledger, before = self._ledger, self._ledger.scratch
        for job in jobs:
            if _is_full(job) and not self._extend(job):
                ledger.set_scratch(before)
                raise self._shortage(job, "a session")
        needed = self._step_bytes(jobs=[*self.running, *jobs])
        if not ledger.set_scratch(needed):
            ledger.set_scratch(before)
            raise OutOfMemory("this step", needed, ledger.budget.obtainable + before)
        for job in jobs:
            self._queue.add_running(job)

    def schedule(self) -> Plan:
        """Decide the next step, and reserve its memory."""
        for job in self.running:
            if job.task and job.task.done:
                job.finish_task()
        for job in list(filter(_is_full, self.running)):
            self._grow(job)
        if not self.alone:
            self._admit()
        is_blocked = self._blocked is not None and self._blocked[0] in self._keys
        self._reuse.sharing.settle(
            [job.sequence for job in self.running if not job.ended], crowded=is_blocked
        )
        alone = self.alone
        decoding, drawing, prefill_left = [], [], 0
        for job in [alone] if alone else self.running:
            if job.ended or job.task:
                continue
            if job.prefill_left:
                prefill_left += job.prefill_left
            elif job.drawn or job.tokens_left > 1 or job.keeps_sequence:
                decoding.append(job)
            else:
                drawing.append(job)  # nothing will follow its last token, so that is not fed
        chunks = self._chunks(prefill_left, alone) if prefill_left else []
        return Plan(decoding, drawing, chunks, alone=alone)

    def with_drafts(self, plan: Plan, drafts: Mapping[Job, Draft]) -> Plan:
        """Add drafts to a plan, if there is memory to verify them."""
        plan = replace(plan, decoding=[job for job in plan.decoding if not job.ended])
        if not drafts:
            return plan
        chunk = max(sum(length for _, length in plan.chunks), MIN_CHUNK)
        needed = self._step_bytes(chunk, sum(len(draft.tokens) for draft in drafts.values()))
        needed += len(drafts) * self._ledger.store.snapshot_bytes  # to undo them
        return replace(plan, drafts=drafts) if self._ledger.set_scratch(needed) else plan

    def ended(self) -> list[Job]:
        """The jobs that have ended since their turn came, and are yet to be retired."""
        return [*(job for job in self.running if job.ended), *self._given_up]

    def retire(self, jobs: Sequence[Job]) -> None:
        """Let go of jobs that have ended. A request's KV stays as a prefix, unless it failed."""
        for job in jobs:
            self._remove(job)
            if job.keeps_sequence:
                continue
            if job.failed:
                self._ledger.release(job.sequence)
            else:
                self._reuse.keep(job.sequence, batch=PRIORITIES[job.priority] == "batch")
        self.shrink_scratch()

    def shrink_scratch(self) -> None:
        """Keep only what the smallest step over the running jobs needs."""
        self._ledger.set_scratch(self._step_bytes() if self.running else 0)

    def recover(self, culprit: Job | None, error: MlxrtError) -> None:
        """After a fault: drop KV, and fail `culprit`; if none is known, retry each job alone."""
        starting, self._starting = self._starting, None
        if starting and starting.retry_alone:
            culprit = starting
        involved = [*self.running, *filter(None, [starting])]
        self._ledger.discard_unparked(*(job.sequence for job in involved))
        for job in involved:
            _release_drafts(job)
            job.retry_alone |= culprit is None
            if job is culprit:
                job.fail(error)
        if starting and not starting.ended:
            self._requeue(starting)

    def _admit(self) -> None:
        """Start waiting jobs in order.

        One that does not fit holds up those behind it, or small jobs would take every byte that
        is freed and a large one would never run.
        """
        while self._keys and (job := self._queue.pop_next(self._sizer.idle)):
            self._starting = job
            proceed = self._blocked != self._situation(job) and self._start(job)
            self._starting = None
            if not proceed:
                self._blocked = self._situation(job) if self.running else None
                self._queue.put_back(job)
                return

    def _situation(self, job: Job) -> tuple[Job, int, int, int]:
        """Until this changes, a job that did not fit is not worth matching again."""
        return job, self._ledger.budget.obtainable, len(self.running), len(self._ledger.writes)

    def _start(self, job: Job) -> bool:
        """Give a job its memory and its longest prefix. Returns False if it must wait for room."""
        sequence, keys = job.sequence, self._keys[job]
        limit = 0 if job.retry_alone else job.cacheable
        while True:
            match = self._prefix_cache.match(sequence, keys, limit)
            ready = match.length if match else 0
            if coming := self._prefix_cache.match_in_progress(keys, limit, ready):
                leader = next(each for each in self.running if each.sequence is coming.source)
                self._queue.follow(job, leader, coming.length)
                return True
            if self._ledger.writes and self._reuse.waits_for_disk(
                sequence, match, self._reservations(job, 0)[0]
            ):
                return False
            if wanted := (match and self._restore(job, match)) or self._restore(job, None):
                del self._keys[job]
                self._queue.start(job)
                job.task = self._reuse.read_disk(sequence, keys, limit, wanted)
                if not job.task:
                    job.on_start()
                self._make_room_for_padding()
                return True
            if self._reclaim_copies():
                continue
            if victim := self._queue.victim(below=job.priority):
                self._preempt(victim)
            elif self.running or self._others_will_free_memory():
                return False
            elif not _shed_drafts(job):
                self._end_for_memory(job)
                self._given_up.add(job)
                return True

    def _restore(self, job: Job, match: Match | None) -> Reservation | None:
        keys = self._keys[job]
        for wanted in self._reservations(job, self._reuse.share(match, keys) if match else 0):
            if self._reuse.restore(job.sequence, keys, match, wanted):
                return wanted
        return None

    def _reclaim_copies(self) -> bool:
        requests = [job.sequence for job in self.running if not job.keeps_sequence]
        return self._reuse.sharing.reclaim(requests)

    def _grow(self, job: Job) -> None:
        """Make room for a running job's next tokens, or take it out of the running."""
        while job in self.running and not job.ended and not self._extend(job):
            if self._reclaim_copies():
                continue
            victim = self._queue.victim()
            # A lone job that starts anew can do without a shared prefix that it only partly uses.
            frees = len(self.running) > 1 or job.cache.prefix.length
            if victim and (frees or self._others_will_free_memory()):
                self._preempt(victim)
            elif not _shed_drafts(job):
                self._end_for_memory(job)

    def _extend(self, job: Job) -> bool:
        reservations = self._reservations(job, job.cache.prefix.length)
        return any(self._ledger.reserve(job.sequence, each) for each in reservations)

    def _reservations(self, job: Job, shared: int) -> list[Reservation]:
        """For the job's tokens and a margin; then without it, if waiting would not help."""
        others = [each.footprint for each in self.running if each is not job]
        lengths, parts = self._ledger.unparked_lengths(besides=job.sequence)
        reservations = []
        for margin in [job.margin] if others and not job.keeps_sequence else [job.margin, 1]:
            tokens = len(job.tokens) + margin
            scratch = step_bytes(
                self._ledger, [job.footprint, *others], [tokens, *lengths], shared=[shared, *parts]
            )
            drafts = job.drafting.bytes_for(tokens) if job.drafting else 0
            reservations.append(Reservation(tokens, drafts, scratch, shared))
        return reservations

    def _make_room_for_padding(self) -> None:
        """Sequences share a slab only if there are free bytes to pad the shorter ones with."""
        sizes = [job.sequence.reserved_bytes for job in self.running]
        self._ledger.evict_stale_prefixes(sum(sizes) - max(sizes))

    def _chunks(self, prefill_left: int, alone: Job | None) -> list[ScheduledChunk]:
        limit = self._affordable_chunk(min(self._sizer.idle, prefill_left))
        if alone:
            chunks = [ScheduledChunk(alone, alone.chunk(limit))]
        else:
            chunks = self._queue.chunks(limit, min(limit, self._sizer.streaming))
        for job, length in chunks:
            job.await_spans(length, lane=self)  # there is scratch for one tower at a time
        return [chunk for chunk in chunks if not chunk.job.task]

    def _affordable_chunk(self, wanted: int) -> int:
        """Reserve scratch for the largest chunk that fits in free memory.

        A large chunk at a long context takes gigabytes, which are not worth a conversation's KV.
        """
        ledger, chunk = self._ledger, max(wanted, MIN_CHUNK)
        efficient = self._step_bytes(min(chunk, self._sizer.efficient))
        ledger.evict_stale_prefixes(efficient - ledger.scratch)
        room = ledger.budget.free + ledger.scratch
        while (needed := self._step_bytes(chunk)) > room and chunk > MIN_CHUNK:
            chunk = max(1 << (chunk - 1).bit_length() - 1, MIN_CHUNK)
        ledger.set_scratch(needed)
        return min(chunk, wanted)

    def _step_bytes(
        self, chunk: int = MIN_CHUNK, draft_tokens: int = 0, jobs: Sequence[Job] = ()
    ) -> int:
        footprints = [job.footprint for job in jobs or self.running]
        lengths, shared = self._ledger.unparked_lengths()
        return step_bytes(self._ledger, footprints, lengths, chunk, draft_tokens, shared)

    def _preempt(self, job: Job) -> None:
        self._totals.preemptions += 1
        self._requeue(job)

    def _requeue(self, job: Job) -> None:
        self._remove(job)
        self._prefix_cache.remove(job.sequence)
        self._ledger.drop(job.sequence)
        self.shrink_scratch()
        self.add(job)

    def _remove(self, job: Job) -> None:
        self._queue.remove(job)
        self._keys.pop(job, None)
        self._given_up.discard(job)
        self._blocked = None
        job.cancel_task()
        _release_drafts(job)

    def _end_for_memory(self, job: Job) -> None:
        """End a job that does not fit although nothing else runs."""
        if job.generated:
            job.finish("length")
        else:
            job.fail(self._shortage(job, "a prompt"))

    def _shortage(self, job: Job, what: str) -> OutOfMemory:
        length = len(job.tokens)
        needed = least_bytes(self._ledger, job.footprint, length + 1)
        available = self._ledger.budget.obtainable + job.sequence.reserved_bytes
        return OutOfMemory(f"{what} of {length} tokens", needed, available)

    def _others_will_free_memory(self) -> bool:
        others = (each for each in self._ledger.budget.tenants if each is not self._ledger)
        return any(each.scratch for each in others)


def _is_full(job: Job) -> bool:
    """Has it reached its reservation, or lost a shared prefix that this counted on?"""
    sequence = job.sequence
    return (
        len(job.tokens) >= sequence.reserved_tokens
        or job.cache.prefix.length < sequence.reserved_shared
    )


def _shed_drafts(job: Job) -> bool:
    """Drafts must never cut a reply short, so their memory is the last thing to go."""
    return bool(job.drafting and job.drafting.shed(len(job.tokens) + 1))


def _release_drafts(job: Job) -> None:
    if job.drafting:
        job.drafting.release()
