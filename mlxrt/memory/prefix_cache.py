"""The prefix cache: match, lock, insert and evict. It only keeps books; callers move the KV."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from mlxrt.kv.prefix import MAX_CANDIDATES, Keys, PrefixIndex
from mlxrt.memory.sequence import IdleSequences, SequenceState

WORTH_WAITING = 32  # shared tokens that pay for a step's wait, a snapshot or a read from disk
MAX_SNAPSHOT_POINTS = 8


@dataclass(frozen=True)
class Match:
    """`source` has `common` tokens in common with a prompt, and KV for the first `length`."""

    source: SequenceState
    common: int
    length: int


class PrefixCache:
    """The sequences of running requests, which are locked, and of finished ones."""

    def __init__(self) -> None:
        self.idle = IdleSequences()  # those that are not locked
        self._cached: PrefixIndex[SequenceState] = PrefixIndex()
        self._waiting: PrefixIndex[SequenceState] = PrefixIndex()

    @property
    def nbytes(self) -> int:
        """What eviction could free."""
        return self.idle.nbytes

    def match(self, sequence: SequenceState, keys: Keys, limit: int) -> Match | None:
        """The longest prefix, up to `limit`, that is ready for `sequence` to go on from."""
        best, longest = None, 0
        for common, other in self.candidates(keys):
            if min(common, limit) <= longest:
                break
            if (length := sequence.reusable(other.cache, min(common, limit))) > longest:
                best, longest = Match(other, common, length), length
        return best

    def match_in_progress(self, keys: Keys, limit: int, ready: int) -> Match | None:
        """A prefix that is being prefilled, is longer than the `ready` one and is worth a wait."""
        for common, other in self.candidates(keys):
            length = min(common, limit)
            if length <= ready or length < min(WORTH_WAITING, limit):
                break
            if other.cache.length < length and other not in self.idle:
                return Match(other, common, length)
        return None

    def closest(self, keys: Keys) -> tuple[int, SequenceState | None]:
        """The sequence that shares most with `keys`, and how much."""
        return next(self._cached.matches(keys), (0, None))

    def keys_of(self, sequence: SequenceState) -> Keys:
        """Those that it was inserted with, in far less time than it takes to make them anew."""
        return self._cached.keys_of(sequence)

    def lock(self, sequence: SequenceState) -> None:
        self.idle.remove(sequence)

    def unlock(self, sequence: SequenceState) -> None:
        """Let a sequence be evicted, as the most recently used."""
        self.idle.put(sequence)

    def insert(self, sequence: SequenceState, keys: Keys) -> None:
        """Add a sequence, locked."""
        self._waiting.remove(sequence)
        self._cached.insert(keys, sequence)

    def evict(self) -> SequenceState:
        """Take out the least recently used sequence that is not locked. The caller frees it."""
        self.remove(sequence := self.idle.evict())
        return sequence

    def remove(self, sequence: SequenceState) -> None:
        self.idle.remove(sequence)
        self._waiting.remove(sequence)
        self._cached.remove(sequence)

    def note_branches(self, sequence: SequenceState, keys: Keys) -> None:
        """Where a waiting prompt branches from another, have both take a snapshot."""
        for index in (self._cached, self._waiting):
            for common, other in islice(index.matches(keys), 1):
                for each in (sequence, other):
                    has_room = len(each.snapshot_at) < MAX_SNAPSHOT_POINTS
                    if has_room and WORTH_WAITING <= common < len(each.tokens):
                        each.snapshot_at.add(common)
        self._waiting.insert(keys, sequence)

    def candidates(self, keys: Keys) -> Iterator[tuple[int, SequenceState]]:
        """The sequences that have most in common with `keys`, and how much."""
        return islice(self._cached.matches(keys), MAX_CANDIDATES)
