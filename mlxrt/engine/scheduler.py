"""The one place that decides a step: who runs, with what memory, and how much of whose prompt.

Under pressure, chunks shrink and idle KV is evicted first, then newcomers wait, then a running
request is preempted. It keeps its tokens and its sampler, so it resumes with the same reply.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from mlxrt.api.options import PRIORITIES
from mlxrt.api.stats import Totals
from mlxrt.engine.chunk_size import ChunkSizer
from mlxrt.engine.job import Job
from mlxrt.engine.plan import Plan, ScheduledChunk
from mlxrt.engine.queue import JobQueue
from mlxrt.engine.reserver import Reserver
from mlxrt.errors import MlxrtError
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
        self._reserver = Reserver(ledger, self.running)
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
        while shortage := self._reserver.reserve_call(jobs, list(filter(_is_full, jobs))):
            if not (self._reclaim() or (len(jobs) == 1 and self._unshare(jobs[0]))):
                self._reserver.shrink_scratch()
                raise shortage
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
        plan = replace(
            plan, decoding=[job for job in plan.decoding if not (job.ended or job.search)]
        )
        if not drafts:
            return plan
        lengths = [len(draft.tokens) for draft in drafts.values()]
        fits = self._reserver.reserve_drafts(lengths, sum(length for _, length in plan.chunks))
        return replace(plan, drafts=drafts) if fits else plan

    def end_step(self, plan: Plan) -> None:
        """Give back the step's scratch, and only then take snapshots, which may need that room."""
        if not plan.overlaps:
            self._reserver.shrink_scratch()
        for job, _ in plan.chunks:
            if job.snapshot_due:
                self._ledger.snapshot(job.sequence)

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
        self._reserver.shrink_scratch()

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
                sequence, match, self._reserver.options(job, 0)[0]
            ):
                return False
            if wanted := (match and self._restore(job, match)) or self._restore(job, None):
                del self._keys[job]
                self._queue.start(job)
                job.task = self._reuse.read_disk(sequence, keys, limit, wanted)
                if not job.task:
                    job.on_start()
                self._reserver.make_room_for_padding()
                return True
            if self._reclaim():
                continue
            if victim := self._queue.victim(below=job.priority):
                self._preempt(victim)
            elif self.running or self._reserver.others_will_free_memory():
                return False
            elif not _shed_drafts(job):
                self._end_for_memory(job)
                self._given_up.add(job)
                return True

    def _restore(self, job: Job, match: Match | None) -> Reservation | None:
        keys = self._keys[job]
        for wanted in self._reserver.options(job, self._reuse.share(match, keys) if match else 0):
            if self._reuse.restore(job.sequence, keys, match, wanted):
                return wanted
        return None

    def _reclaim(self) -> bool:
        """Take back memory that costs nobody any KV. Returns whether there was some."""
        requests = [job.sequence for job in self.running if not job.keeps_sequence]
        return self._ledger.park_idle_sessions() or self._reuse.sharing.reclaim(requests)

    def _unshare(self, job: Job) -> bool:
        """Drop a lone session's KV, if a shared prefix that it hardly uses is in its way."""
        helps = not self.running and job.cache.prefix.length > 0 and self._reserver.fits_anew(job)
        if helps:
            self._ledger.drop(job.sequence)
        return helps

    def _grow(self, job: Job) -> None:
        """Make room for a running job's next tokens, or take it out of the running."""
        while job in self.running and not job.ended and not self._reserver.extend(job):
            if self._reclaim():
                continue
            victim = self._queue.victim()
            # A lone job that starts anew can do without a shared prefix that it only partly uses.
            frees = len(self.running) > 1 or job.cache.prefix.length
            if victim and (frees or self._reserver.others_will_free_memory()):
                self._preempt(victim)
            elif not _shed_drafts(job):
                self._end_for_memory(job)

    def _chunks(self, prefill_left: int, alone: Job | None) -> list[ScheduledChunk]:
        limit = self._reserver.reserve_chunk(
            min(self._sizer.idle, prefill_left), self._sizer.efficient
        )
        if alone:
            chunks = [ScheduledChunk(alone, alone.chunk(limit))]
        else:
            chunks = self._queue.chunks(limit, min(limit, self._sizer.streaming))
        for job, length in chunks:
            job.await_spans(length, lane=self)  # there is scratch for one tower at a time
        if not (ready := [chunk for chunk in chunks if not chunk.job.task]):
            self._reserver.shrink_scratch()
        return ready

    def _preempt(self, job: Job) -> None:
        self._totals.preemptions += 1
        self._requeue(job)

    def _requeue(self, job: Job) -> None:
        self._remove(job)
        self._prefix_cache.remove(job.sequence)
        self._ledger.drop(job.sequence)
        self._reserver.shrink_scratch()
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
            job.fail(self._reserver.shortage(job, "a prompt"))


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
