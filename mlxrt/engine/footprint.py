"""The memory that jobs need, estimated before it is taken. Safe on any thread."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass

from mlxrt.memory.ledger import Ledger
from mlxrt.vision.item import MultimodalItem

MIN_CHUNK = 16  # every running job has scratch reserved for a chunk of this size


@dataclass(frozen=True)
class Footprint:
    """What a job adds to a step's scratch, beyond its tokens."""

    unsplittable: int = 0  # its longest run of tokens that must be in one chunk
    tower_bytes: int = 0  # for making an image's embeddings
    scored: bool = False  # its chunks have logits for every token

    @classmethod
    def of(cls, mm_items: Sequence[MultimodalItem], scored: bool) -> "Footprint":
        return cls(
            max((each.end - each.start for each in mm_items if each.bidirectional), default=0),
            max((each.scratch_bytes for each in mm_items), default=0),
            scored,
        )


def step_bytes(
    ledger: Ledger,
    jobs: Sequence[Footprint],
    lengths: Sequence[int],
    chunk: int = MIN_CHUNK,
    draft_tokens: int = 0,
    shared: Sequence[int] = (),
) -> int:
    """The scratch for a step in which all `jobs` decode, beside a chunk and drafts."""
    rows = len(jobs) + draft_tokens
    chunk += max(job.unsplittable for job in jobs)
    scored_rows = chunk if any(job.scored for job in jobs) else 0
    step = ledger.step_bytes(rows + chunk, rows, lengths, scored_rows, shared)
    return step + max(job.tower_bytes for job in jobs)


def least_bytes(ledger: Ledger, job: Footprint, length: int) -> int:
    """What it takes to reach `length` tokens, alone and without drafts."""
    return ledger.sequence_bytes(length) + step_bytes(ledger, [job], [length])


def longest_sequence(ledger: Ledger, context: int, room: int) -> int:
    """How much of `context` a lone text request can reach in `room` bytes."""
    lengths = range(1, context + 1)
    return bisect_right(lengths, room, key=lambda length: least_bytes(ledger, Footprint(), length))
