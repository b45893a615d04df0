"""Gives jobs their memory and their prefixes, and takes them back, as the scheduler decides.

When a job does not fit although all that is idle has been evicted:

1. memory that is held twice is reclaimed;
2. the arbiter has another model unloaded, if one can be;
3. a newcomer waits, unless a lower priority is running;
4. a running request is preempted. It keeps its tokens and its sampler, and so its reply;
5. a lone request goes on without drafts, and at last ends.
"""

from collections.abc import Sequence
from functools import partial

from mlxrt.api.options import PRIORITIES
from mlxrt.api.stats import Totals
from mlxrt.engine.job import Job
from mlxrt.engine.plan import Plan
from mlxrt.engine.scheduler import Scheduler
from mlxrt.errors import MlxrtError
from mlxrt.kv.prefix import Keys
from mlxrt.memory.manager import MemoryManager
from mlxrt.memory.match import WORTH_REUSING
from mlxrt.memory.prefix_cache import PrefixCache

WORTH_WARMING = 128  # tokens


class Admission:
    def __init__(
        self, scheduler: Scheduler, memory: MemoryManager, prefix_cache: PrefixCache, totals: Totals
    ) -> None:
        self._scheduler = scheduler
        self._reserver = scheduler.reserver
        self._running = scheduler.running
        self._memory = memory
        self._prefix_cache = prefix_cache
        self._totals = totals
        self._given_up: set[Job] = set()  # ended before they could start
        self._starting: Job | None = None  # the one to blame if starting raises

    def before_step(self) -> bool:
        """Give the running jobs room for their next tokens, then start those that wait.

        Returns False if there can be no step until another model has been unloaded.
        """
        for job in self._running:
            if job.task and job.task.done:
                job.finish_task()
        outranked = self._scheduler.victim_for_other_models()
        if outranked:
            self._preempt(outranked)
        for job in [job for job in self._running if job.is_full]:
            is_settled = self._grow(job)
            if not is_settled:
                return False
        self._start_waiting()
        sequences = [job.sequence for job in self._running if not job.ended]
        self._prefix_cache.give_copies(sequences, crowded=self._scheduler.is_crowded)
        return True

    def after_step(self, plan: Plan) -> None:
        """Give back the step's scratch, and only then take snapshots, which may need that room."""
        if not plan.overlaps:
            self._reserver.shrink_scratch()
        for job, _ in plan.chunks:
            if job.snapshot_due:
                self._memory.snapshot(job.sequence)
            else:
                self._memory.snapshot_on_the_way(job.sequence)

    def start_call(self, jobs: Sequence[Job]) -> list[Job]:
        """Start the jobs of a call on sessions, or raise OutOfMemory: no caller waits for room.

        Returns those that should try again after a step, as their prefix is being computed.
        """
        short = []
        followers = []
        for job in jobs:
            if job.prefill_left <= WORTH_REUSING:
                short.append(job)
                continue
            keys = job.sequence.keys()
            leader = self._scheduler.leader_for(job, keys)
            if leader:
                leader.job.sequence.snapshot_at.add(leader.length)
                followers.append(job)
            else:
                self._start_session(job, keys)
        if short:
            self._start_together(short)
        return followers

    def start_guess(self, job: Job) -> bool:
        """Queue a likely next prompt, if enough of it is new and it costs no recent prefix."""
        sequence = job.sequence
        sequence.is_guess = True
        match = self._prefix_cache.match(sequence, sequence.keys(), job.cacheable)
        new_tokens = len(job.tokens) - (match.length if match else 0)
        is_current = self._prefix_cache.twin_of(sequence) is not None  # no later turn has come
        is_useful = is_current and new_tokens >= WORTH_WARMING
        is_worth_it = is_useful and self._reserver.has_spare_room(job)
        if is_worth_it:
            self._scheduler.add(job)
        else:
            self._memory.free(sequence)
        return is_worth_it

    def ended(self) -> list[Job]:
        """The jobs that have ended since their turn came, and are yet to be retired."""
        return [*(job for job in self._running if job.ended), *self._given_up]

    def retire(self, jobs: Sequence[Job]) -> None:
        """Let go of jobs that have ended. A request's KV stays as a prefix, unless it failed."""
        for job in jobs:
            job.stop_helpers()
            if not job.keeps_sequence:
                self._give_up_sequence(job)
            self._scheduler.remove(job)
            self._given_up.discard(job)
        self._reserver.shrink_scratch()

    def recover(self, culprit: Job | None, error: MlxrtError) -> None:
        """After a fault: drop KV, and fail `culprit`; if none is known, retry each job alone."""
        starting = self._starting
        self._starting = None
        involved = list(self._running)
        if starting:
            involved.append(starting)
            if starting.retry_alone:
                culprit = starting
        self._prefix_cache.discard_after_fault([job.sequence for job in involved])
        for job in involved:
            job.release_drafts()
            if culprit is None:
                job.retry_alone = True
            elif job is culprit:
                job.fail(error)
        if starting and not starting.ended:
            self._requeue(starting)

    def _start_waiting(self) -> None:
        while True:
            waiting = self._scheduler.next_to_start()
            if waiting is None:
                return
            job, keys = waiting
            self._starting = job
            must_wait = not self._start_request(job, keys)
            self._starting = None
            if must_wait:
                self._scheduler.hold(job)
                return

    def _start_request(self, job: Job, keys: Keys) -> bool:
        """Start it, or end it if it can never fit. Returns False if it must wait for room."""
        while not self._scheduler.should_wait(job, keys):
            has_started = self._try_start(job, keys)
            if has_started:
                self._reserver.make_room_for_padding()
                return True
            has_more_room = self._reclaim()
            if has_more_room:
                continue
            is_making_way = self._scheduler.make_way(job)
            if is_making_way:
                return False
            victim = self._scheduler.victim_for_newcomer(job)
            if victim:
                self._preempt(victim)
            elif self._scheduler.will_free_memory:
                return False
            elif job.drafts_take_memory:
                job.shed_drafts()
            else:
                self._end_for_memory(job)
                self._given_up.add(job)
                return True
        return False

    def _start_session(self, job: Job, keys: Keys) -> None:
        while True:
            has_started = self._try_start(job, keys)
            if has_started:
                return
            has_more_room = self._reclaim_for_call([job])
            if not has_more_room:
                raise self._reserver.shortage(job)

    def _start_together(self, jobs: Sequence[Job]) -> None:
        """For those with too little to feed to look for a prefix, as in every `decode`."""
        while True:
            shortage = self._reserver.reserve_call(jobs)
            if shortage is None:
                break
            has_more_room = self._reclaim_for_call(jobs)
            if not has_more_room:
                raise shortage
        for job in jobs:
            self._scheduler.start(job)

    def _try_start(self, job: Job, keys: Keys) -> bool:
        """Give a job its memory and its longest prefix, if it fits."""
        limit = job.reusable
        options = partial(self._reserver.options, job)
        reserved = self._prefix_cache.acquire(job.sequence, keys, limit, options)
        if reserved is None:
            return False
        self._scheduler.start(job)
        job.task = self._prefix_cache.read_file(job.sequence, keys, limit, reserved)
        if job.task is None:
            job.on_start()
        return True

    def _grow(self, job: Job) -> bool:
        """Make room for a running job's next tokens, or take it out of the running.

        Returns False if it must wait for another model to be unloaded.
        """
        while job in self._running and not job.ended:
            fits = self._reserver.extend(job)
            if fits:
                break
            has_more_room = self._reclaim()
            if has_more_room:
                continue
            is_making_way = self._scheduler.make_way(job)
            if is_making_way:
                return False
            victim = self._scheduler.victim_for_growth(job)
            if victim:
                self._preempt(victim)
            elif job.drafts_take_memory:
                job.shed_drafts()
            else:
                self._end_for_memory(job)
        return True

    def _reclaim(self) -> bool:
        sequences = [job.sequence for job in self._running]
        had_extras = any(map(self._memory.drop_extra_snapshots, sequences))
        return had_extras or self._prefix_cache.reclaim(sequences)

    def _reclaim_for_call(self, jobs: Sequence[Job]) -> bool:
        """Failing all else, a lone session drops a shared prefix that it hardly uses."""
        has_more_room = self._reclaim()
        for job in jobs:
            has_more_room |= self._memory.drop_extra_snapshots(job.sequence)
            has_more_room |= self._prefix_cache.take_back_prefix(job.sequence)
        if has_more_room or self._running or len(jobs) > 1:
            return has_more_room
        (job,) = jobs
        helps = job.cache.prefix.length > 0 and self._reserver.fits_anew(job)
        if helps:
            self._prefix_cache.drop(job.sequence)
        return helps

    def _preempt(self, job: Job) -> None:
        self._totals.preemptions += 1
        self._requeue(job)

    def _requeue(self, job: Job) -> None:
        job.stop_helpers()
        self._scheduler.remove(job)
        self._prefix_cache.drop(job.sequence)
        self._reserver.shrink_scratch()
        self._scheduler.add(job)

    def _end_for_memory(self, job: Job) -> None:
        """End a job that does not fit although nothing else runs."""
        if job.generated:
            job.finish("length")
        else:
            job.fail(self._reserver.shortage(job))

    def _give_up_sequence(self, job: Job) -> None:
        if job.failed:
            self._memory.turn.wait_for_pass()
            self._prefix_cache.free(job.sequence)
        else:
            self._prefix_cache.release(job.sequence, bulk=PRIORITIES[job.priority] == "batch")
