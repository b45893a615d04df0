"""What the engine holds for one sequence: its tokens, its KV cache and its pending logits.

0         cache.prefix.length     cache.length    len(tokens)   reserved_tokens   capacity
├────────────────┼─────────────────────┼───────────────┼───────────────┼─────────────┤
  shared with       its own KV, in       the backlog:     room to grow    the rest of
  others            a slot of a slab     yet to be fed    without asking  its size class
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np

from mlxrt.kv.prefix import Keys
from mlxrt.kv.store import Cache
from mlxrt.loading.adapters import Adapter
from mlxrt.memory.logits import Logits
from mlxrt.vision.insert import Insert


@dataclass(eq=False)
class SequenceState:
    """Tokens are the truth. The cache covers a prefix of them, and can be dropped at any time."""

    is_session: ClassVar[bool] = False  # its owner keeps it between jobs

    tokens: list[int]
    cache: Cache
    inserts: list[Insert] = field(default_factory=list)
    adapter: Adapter | None = None
    logits: Logits | None = None  # from feeding the last token
    snapshot_at: set[int] = field(default_factory=set)  # lengths that others may want to resume at
    history_length: int | None = None  # of the prompt's messages, which the next turn repeats
    is_idle: bool = False  # the prefix cache may evict its KV
    # Set by the ledger:
    reserved_tokens: int = 0  # the length that memory is set aside for
    reserved_shared: int = 0  # how many of those tokens need none, as they are in a shared prefix
    reserved_bytes: int = 0

    @property
    def backlog(self) -> int:
        """How many tokens have yet to be fed."""
        return len(self.tokens) - self.cache.length

    def keys(self) -> Keys:
        return prefix_keys(self.tokens, self.inserts, self.adapter)

    def chunk(self, limit: int) -> int:
        """How many tokens the next chunk takes: up to a snapshot, and bidirectional spans whole."""
        computed = self.cache.length
        stops = (length for length in self.snapshot_at if length > computed)
        end = min(computed + limit, len(self.tokens), *stops)
        for insert in self.inserts:
            if insert.bidirectional and insert.start < end < insert.end:
                end = insert.start if insert.start > computed else insert.end
        return end - computed

    def reusable(self, cache: Cache, length: int) -> int:
        """The longest prefix of `cache`, up to `length`, from which this sequence can go on."""
        length = cache.reusable(min(length, cache.length))
        for insert in reversed(self.inserts):
            if insert.bidirectional and insert.start < length < insert.end:
                length = cache.reusable(insert.start)
        return length


def prefix_keys(
    tokens: Sequence[int], inserts: Sequence[Insert], adapter: Adapter | None = None
) -> Keys:
    """The tokens, with each insert's replaced by a negative number made from its content.

    An adapter replaces the first key likewise, so that no prefix is common to two adapters.
    """
    keys = np.array(tokens, np.int64)
    for insert in inserts:
        keys[insert.start : insert.end] = _negative_key(insert.digest)
    if adapter and len(keys):
        keys[0] = _negative_key(
            hashlib.sha256(f"{adapter.fingerprint} {keys[0]}".encode()).digest()
        )
    return keys


def _negative_key(digest: bytes) -> int:
    return -1 - (int.from_bytes(digest[:8]) >> 1)
