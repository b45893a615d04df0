"""What one step is to do."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from mlxrt.engine.job import Job
from mlxrt.speculation.draft import Draft


class ScheduledChunk(NamedTuple):
    """The next `length` tokens of a job's backlog."""

    job: Job
    length: int


@dataclass(frozen=True)
class Plan:
    decoding: Sequence[Job] = ()  # each feeds one token, sampled first unless it is known
    sampling_only: Sequence[Job] = ()  # each samples a token that this step does not feed
    chunks: Sequence[ScheduledChunk] = ()
    drafts: Mapping[Job, Draft] = field(default_factory=dict)  # for some of `decoding`
    alone: Job | None = None  # the step's only job, so that any fault is plainly its own

    def __bool__(self) -> bool:
        return bool(self.decoding or self.sampling_only or self.chunks)

    @property
    def prefill_tokens(self) -> int:
        return sum(chunk.length for chunk in self.chunks)

    @property
    def taps(self) -> set[int]:
        jobs = [*self.decoding, *(chunk.job for chunk in self.chunks)]
        return {layer for job in jobs for layer in job.sequence.taps}

    @property
    def overlaps(self) -> bool:
        """Whether its pass may overlap its neighbours' host work.

        A long pass is waited for, so that its time is its own and a newcomer is in the next one.
        """
        return not (self.chunks or self.drafts or self.alone)
