"""What the engine holds for one sequence: its tokens, its KV cache and its pending logits."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

import mlx.core as mx
import numpy as np

from mlxrt.kv.prefix import Keys
from mlxrt.kv.store import Cache
from mlxrt.vision.insert import Insert


@dataclass(slots=True)
class Logits:
    """One row of a pass's logits. It is not sliced out, as the next step wants them all."""

    batch: mx.array
    row: int

    def detach(self) -> None:
        """Stop pinning the other rows."""
        if self.batch.shape[0] > 1:
            self.batch, self.row = self.batch[mx.array([self.row])], 0
            mx.eval(self.batch)


@dataclass(eq=False)
class SequenceState:
    """Tokens are the truth. The cache covers a prefix of them, and can be dropped at any time."""

    tokens: list[int]
    cache: Cache
    inserts: list[Insert] = field(default_factory=list)
    logits: Logits | None = None  # from feeding the last token
    marks: set[int] = field(default_factory=set)  # lengths worth a snapshot
    reserved: int = 0  # the length that memory is set aside for
    claim: int = 0  # and the bytes that this takes

    @property
    def backlog(self) -> int:
        """How many tokens have yet to be fed."""
        return len(self.tokens) - self.cache.length

    def keys(self) -> Keys:
        return prefix_keys(self.tokens, self.inserts)

    def chunk(self, limit: int) -> int:
        """How many tokens the next segment takes: up to a mark, and bidirectional spans whole."""
        fed = self.cache.length
        end = min(fed + limit, len(self.tokens), *(mark for mark in self.marks if mark > fed))
        for insert in self.inserts:
            if insert.bidirectional and insert.start < end < insert.end:
                end = insert.start if insert.start > fed else insert.end
        return end - fed

    def reusable(self, cache: Cache, length: int) -> int:
        """The longest prefix of `cache`, up to `length`, from which this session can go on."""
        length = cache.reusable(min(length, cache.length))
        for insert in reversed(self.inserts):
            if insert.bidirectional and insert.start < length < insert.end:
                length = cache.reusable(insert.start)
        return length


def prefix_keys(tokens: Sequence[int], inserts: Sequence[Insert]) -> Keys:
    """The tokens, with each insert's replaced by a negative number made from its content."""
    keys = np.array(tokens, np.int64)
    for insert in inserts:
        keys[insert.start : insert.end] = -1 - (int.from_bytes(insert.digest[:8]) >> 1)
    return keys


def pending_logits(sessions: Sequence[SequenceState]) -> mx.array:
    """The sessions' logits as one array; in steady decoding, the last pass's own."""
    rows = [session.logits for session in sessions if session.logits]
    assert len(rows) == len(sessions)
    parts = []
    for _, group in itertools.groupby(rows, key=lambda logits: id(logits.batch)):
        run = list(group)
        batch, wanted = run[0].batch, [logits.row for logits in run]
        parts.append(batch if wanted == list(range(batch.shape[0])) else batch[mx.array(wanted)])
    return parts[0] if len(parts) == 1 else mx.concatenate(parts)
