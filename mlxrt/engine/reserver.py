"""Works out what jobs and their steps need, and claims it. It runs no MLX op."""

from collections.abc import Sequence

from mlxrt.engine.footprint import MIN_CHUNK, Footprint, least_bytes, step_bytes
from mlxrt.engine.job import Job
from mlxrt.errors import OutOfMemory
from mlxrt.kv.snapshots import ESSENTIAL_SNAPSHOTS
from mlxrt.memory.budget import Idle
from mlxrt.memory.ledger import Reservation
from mlxrt.memory.manager import MemoryManager
from mlxrt.system.pressure import Pressure


class Reserver:
    """`running` is the scheduler's own list, and is only read here."""

    def __init__(self, memory: MemoryManager, running: Sequence[Job]) -> None:
        self._memory = memory
        self._budget = memory.budget
        self._ledger = memory.ledger
        self._running = running

    # For a job

    def options(self, job: Job, shared: int) -> list[Reservation]:
        """For the job's tokens and a margin; then without it, if waiting would not help."""
        others = [each.footprint for each in self._running if each is not job]
        neighbours = [
            each for each in self._ledger.in_reach_of_a_pass() if each is not job.sequence
        ]
        can_wait = bool(others) and not job.keeps_sequence
        margins = [job.margin] if can_wait else [job.margin, 1]
        reservations = []
        for margin in margins:
            tokens = len(job.tokens) + margin
            scratch = step_bytes(
                self._ledger,
                [job.footprint, *others],
                lengths=[tokens, *(each.reserved_tokens for each in neighbours)],
                shared=[shared, *(each.reserved_shared for each in neighbours)],
            )
            draft_bytes = job.drafting.bytes_for(tokens) if job.drafting else 0
            reservations.append(Reservation(tokens, draft_bytes, scratch, shared))
        return reservations

    def extend(self, job: Job) -> bool:
        """Reserve room for the job's next tokens."""
        for wanted in self.options(job, job.cache.prefix.length):
            fits = self._memory.reserve(job.sequence, wanted)
            if fits:
                return True
        return False

    def reserve_call(self, jobs: Sequence[Job]) -> OutOfMemory | None:
        """Reserve room for a call's jobs, and scratch for all; or say what is short."""
        for job in jobs:
            if job.is_full:
                fits = self.extend(job)
                if not fits:
                    return self.shortage(job)
        needed = self._step_bytes([job.footprint for job in (*self._running, *jobs)])
        fits = self._memory.reserve_scratch(needed)
        if fits:
            return None
        return OutOfMemory("this step", needed, self._budget.obtainable + self._ledger.scratch)

    def exceeds_target(self, job: Job) -> bool:
        """Whether a lowered target has no room for the job, even with all that is idle evicted."""
        budget = self._budget
        if budget.target == budget.ceiling:
            return False
        cost = self._ledger.cost(job.sequence, self.options(job, 0)[0])
        return cost > budget.free + budget.evictable_bytes

    def has_spare_room(self, job: Job) -> bool:
        """Whether it fits beside the recent prefixes. It may evict stale ones to find out."""
        snapshots = ESSENTIAL_SNAPSHOTS * self._ledger.store.snapshot_bytes
        cost = self._ledger.cost(job.sequence, self.options(job, 0)[0]) + snapshots
        self._budget.evict(cost, up_to=Idle.STALE_PREFIXES)
        return self._budget.pressure is Pressure.NORMAL and cost <= self._budget.free

    def fits_anew(self, job: Job) -> bool:
        """Would the job fit if it let go of its shared prefix, and had only its own KV?"""
        shared_bytes = sum(piece.nbytes for piece in job.cache.prefix.pieces)
        freed = job.sequence.reserved_bytes + shared_bytes
        return self.least_bytes(job) <= self._budget.obtainable + freed

    def shortage(self, job: Job) -> OutOfMemory:
        what = "a session" if job.keeps_sequence else "a prompt"
        available = self._budget.obtainable + job.sequence.reserved_bytes
        return OutOfMemory(f"{what} of {len(job.tokens)} tokens", self.least_bytes(job), available)

    def least_bytes(self, job: Job) -> int:
        """What the job takes for its next token, alone and without drafts."""
        return least_bytes(self._ledger, job.footprint, len(job.tokens) + 1)

    # For a step

    def reserve_chunk(self, wanted: int, efficient: int) -> int:
        """Reserve scratch for the largest chunk that fits in free memory.

        A large chunk at a long context takes gigabytes, which are not worth a conversation's KV.
        """
        budget = self._budget
        if budget.pressure is not Pressure.NORMAL:
            wanted = min(wanted, efficient)
        chunk = max(wanted, MIN_CHUNK)
        efficient_bytes = self._step_bytes(self._footprints, min(chunk, efficient))
        budget.evict(efficient_bytes - self._ledger.scratch, up_to=Idle.EXPERTS)
        within_target = budget.free + self._ledger.scratch
        within_ceiling = within_target + budget.ceiling - budget.target
        # A smaller chunk than the efficient one would only prolong the system's shortage.
        room = max(within_target, min(efficient_bytes, within_ceiling))
        needed = self._step_bytes(self._footprints, chunk)
        while needed > room and chunk > MIN_CHUNK:
            chunk = max(_power_of_two_below(chunk), MIN_CHUNK)
            needed = self._step_bytes(self._footprints, chunk)
        self._memory.reserve_scratch(needed)
        return min(chunk, wanted)

    def reserve_drafts(self, lengths: Sequence[int], chunk: int) -> bool:
        """Reserve scratch to verify drafts of these lengths beside a chunk, and to undo them."""
        to_verify = self._step_bytes(self._footprints, max(chunk, MIN_CHUNK), sum(lengths))
        to_undo = len(lengths) * self._ledger.store.snapshot_bytes
        return self._memory.reserve_scratch(to_verify + to_undo)

    def shrink_scratch(self) -> None:
        """Keep only what the smallest step over the running jobs needs."""
        self._memory.reserve_scratch(self._step_bytes(self._footprints) if self._running else 0)

    def make_room_for_padding(self) -> None:
        """Sequences share a slab only if there are free bytes to pad the shorter ones with."""
        sizes = [job.sequence.reserved_bytes for job in self._running]
        self._budget.evict(sum(sizes) - max(sizes), up_to=Idle.STALE_PREFIXES)

    @property
    def _footprints(self) -> list[Footprint]:
        return [job.footprint for job in self._running]

    def _step_bytes(
        self, footprints: Sequence[Footprint], chunk: int = MIN_CHUNK, draft_tokens: int = 0
    ) -> int:
        sequences = self._ledger.in_reach_of_a_pass()
        lengths = [each.reserved_tokens for each in sequences]
        shared = [each.reserved_shared for each in sequences]
        return step_bytes(self._ledger, footprints, lengths, chunk, draft_tokens, shared)


def _power_of_two_below(count: int) -> int:
    return 1 << ((count - 1).bit_length() - 1)
