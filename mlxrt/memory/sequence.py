"""What the engine holds for one sequence: its tokens, its KV cache and its pending logits."""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from mlxrt.kv.prefix import Keys
from mlxrt.kv.store import Cache
from mlxrt.memory.logits import Logits
from mlxrt.vision.insert import Insert


@dataclass(eq=False)
class SequenceState:
    """Tokens are the truth. The cache covers a prefix of them, and can be dropped at any time."""

    tokens: list[int]
    cache: Cache
    inserts: list[Insert] = field(default_factory=list)
    logits: Logits | None = None  # from feeding the last token
    snapshot_at: set[int] = field(default_factory=set)  # lengths that others may want to resume at
    history_length: int | None = None  # of the prompt's messages, which the next turn repeats
    reserved_tokens: int = 0  # the length that memory is set aside for
    reserved_bytes: int = 0

    @property
    def backlog(self) -> int:
        """How many tokens have yet to be fed."""
        return len(self.tokens) - self.cache.length

    def keys(self) -> Keys:
        return prefix_keys(self.tokens, self.inserts)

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


class IdleSequences:
    """Sequences whose KV may be evicted, least recently used first, and the bytes they hold."""

    def __init__(self) -> None:
        self.nbytes = 0
        self._sizes: OrderedDict[SequenceState, int] = OrderedDict()

    def __len__(self) -> int:
        return len(self._sizes)

    def __contains__(self, sequence: object) -> bool:
        return sequence in self._sizes

    def __iter__(self) -> Iterator[SequenceState]:
        return iter(self._sizes)

    def put(self, sequence: SequenceState) -> None:
        """Add a sequence as the newest, or note the new size of one that is here."""
        self.nbytes += sequence.reserved_bytes - self._sizes.get(sequence, 0)
        self._sizes[sequence] = sequence.reserved_bytes

    def remove(self, sequence: SequenceState) -> None:
        self.nbytes -= self._sizes.pop(sequence, 0)

    def evict(self) -> SequenceState:
        """Take out the least recently used. The caller frees it."""
        self.remove(sequence := next(iter(self._sizes)))
        return sequence


def prefix_keys(tokens: Sequence[int], inserts: Sequence[Insert]) -> Keys:
    """The tokens, with each insert's replaced by a negative number made from its content."""
    keys = np.array(tokens, np.int64)
    for insert in inserts:
        keys[insert.start : insert.end] = -1 - (int.from_bytes(insert.digest[:8]) >> 1)
    return keys
