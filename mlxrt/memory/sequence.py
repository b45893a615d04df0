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

import mlx.core as mx
import numpy as np

from mlxrt.kv.prefix import Keys
from mlxrt.kv.store import Cache
from mlxrt.loading.adapters import Adapter
from mlxrt.memory.logits import Logits
from mlxrt.vision.item import MultimodalItem


@dataclass(eq=False)
class SequenceState:
    """Tokens are the truth. The cache covers a prefix of them, and can be dropped at any time."""

    is_session: ClassVar[bool] = False  # its owner keeps it between jobs

    tokens: list[int]
    cache: Cache
    mm_items: list[MultimodalItem] = field(default_factory=list)
    adapter: Adapter | None = None
    logits: Logits | None = None  # from feeding the last token
    taps: tuple[int, ...] = ()  # the layers whose output its owner wants
    hidden: dict[int, mx.array] = field(default_factory=dict)  # theirs, for the last token fed
    snapshot_at: set[int] = field(default_factory=set)  # lengths that others may want to resume at
    history_length: int | None = None  # of the prompt's messages, which the next turn repeats
    turn: object = None  # common to a request and the guess at what follows it
    is_guess: bool = False  # at a next turn: it takes no KV away from others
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
        return prefix_keys(self.tokens, self.mm_items, self.adapter)

    def chunk(self, limit: int) -> int:
        """How many tokens the next chunk takes: up to a snapshot, and bidirectional spans whole."""
        computed = self.cache.length
        stops = (length for length in self.snapshot_at if length > computed)
        end = min(computed + limit, len(self.tokens), *stops)
        for item in self.mm_items:
            if item.bidirectional and item.start < end < item.end:
                end = item.start if item.start > computed else item.end
        return end - computed

    def reusable(self, cache: Cache, length: int) -> int:
        """The longest prefix of `cache`, up to `length`, from which this sequence can go on."""
        length = cache.reusable(min(length, cache.length))
        for item in reversed(self.mm_items):
            if item.bidirectional and item.start < length < item.end:
                length = cache.reusable(item.start)
        return length


def prefix_keys(
    tokens: Sequence[int], mm_items: Sequence[MultimodalItem], adapter: Adapter | None = None
) -> Keys:
    """The tokens, with each item's replaced by a negative number made from its content.

    An adapter replaces the first key likewise, so that no prefix is common to two adapters.
    """
    keys = np.array(tokens, np.int64)
    for item in mm_items:
        keys[item.start : item.end] = _negative_key(item.digest)
    if adapter and len(keys):
        keys[0] = _negative_key(
            hashlib.sha256(f"{adapter.fingerprint} {keys[0]}".encode()).digest()
        )
    return keys


def _negative_key(digest: bytes) -> int:
    return -1 - (int.from_bytes(digest[:8]) >> 1)
