"""Claims the memory that jobs and their steps need. The scheduler says for whom."""

from collections.abc import Sequence

from mlxrt.engine.footprint import MIN_CHUNK, least_bytes, step_bytes
from mlxrt.engine.job import Job
from mlxrt.errors import OutOfMemory
from mlxrt.memory.ledger import Ledger, Reservation


class Reserver:
    """`running` is the scheduler's own list, and is only read here."""

    def __init__(self, ledger: Ledger, running: Sequence[Job]) -> None:
        self._ledger = ledger
        self._running = running

    def options(self, job: Job, shared: int) -> list[Reservation]:
        """For the job's tokens and a margin; then without it, if waiting would not help."""
        others = [each.footprint for each in self._running if each is not job]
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

    def extend(self, job: Job) -> bool:
        """Reserve room for the job's next tokens."""
        options = self.options(job, job.cache.prefix.length)
        return any(self._ledger.reserve(job.sequence, each) for each in options)

    def reserve_call(self, jobs: Sequence[Job], full: Sequence[Job]) -> OutOfMemory | None:
        """Extend the `full` jobs of a call, and reserve scratch for all; or say what is short."""
        for job in full:
            if not self.extend(job):
                return self.shortage(job, "a session")
        ledger, needed = self._ledger, self._step_bytes(jobs=[*self._running, *jobs])
        if ledger.set_scratch(needed):
            return None
        return OutOfMemory("this step", needed, ledger.budget.obtainable + ledger.scratch)

    def reserve_chunk(self, wanted: int, efficient: int) -> int:
        """Reserve scratch for the largest chunk that fits in free memory.

        A large chunk at a long context takes gigabytes, which are not worth a conversation's KV.
        """
        ledger, chunk = self._ledger, max(wanted, MIN_CHUNK)
        ledger.evict_stale_prefixes(self._step_bytes(min(chunk, efficient)) - ledger.scratch)
        room = ledger.budget.free + ledger.scratch
        while (needed := self._step_bytes(chunk)) > room and chunk > MIN_CHUNK:
            chunk = max(1 << (chunk - 1).bit_length() - 1, MIN_CHUNK)
        ledger.set_scratch(needed)
        return min(chunk, wanted)

    def reserve_drafts(self, lengths: Sequence[int], chunk: int) -> bool:
        """Reserve scratch to verify drafts of these lengths beside a chunk, and to undo them."""
        needed = self._step_bytes(max(chunk, MIN_CHUNK), sum(lengths))
        return self._ledger.set_scratch(needed + len(lengths) * self._ledger.store.snapshot_bytes)

    def shrink_scratch(self) -> None:
        """Keep only what the smallest step over the running jobs needs."""
        self._ledger.set_scratch(self._step_bytes() if self._running else 0)

    def make_room_for_padding(self) -> None:
        """Sequences share a slab only if there are free bytes to pad the shorter ones with."""
        sizes = [job.sequence.reserved_bytes for job in self._running]
        self._ledger.evict_stale_prefixes(sum(sizes) - max(sizes))

    def shortage(self, job: Job, what: str) -> OutOfMemory:
        available = self._ledger.budget.obtainable + job.sequence.reserved_bytes
        return OutOfMemory(f"{what} of {len(job.tokens)} tokens", self._least(job), available)

    def fits_anew(self, job: Job) -> bool:
        """Would the job fit if it let go of its shared prefix, and had only its own KV?"""
        freed = job.sequence.reserved_bytes + sum(each.nbytes for each in job.cache.prefix.pieces)
        return self._least(job) <= self._ledger.budget.obtainable + freed

    def others_will_free_memory(self) -> bool:
        """Whether another model on the budget is at work."""
        others = (each for each in self._ledger.budget.tenants if each is not self._ledger)
        return any(each.scratch for each in others)

    def _least(self, job: Job) -> int:
        return least_bytes(self._ledger, job.footprint, len(job.tokens) + 1)

    def _step_bytes(
        self, chunk: int = MIN_CHUNK, draft_tokens: int = 0, jobs: Sequence[Job] = ()
    ) -> int:
        footprints = [job.footprint for job in jobs or self._running]
        lengths, shared = self._ledger.unparked_lengths()
        return step_bytes(self._ledger, footprints, lengths, chunk, draft_tokens, shared)
