"""Moves KV between requests and the prefix cache, in memory and on disk."""

from collections.abc import Callable

from mlxrt.kv.disk import DiskPrefixes
from mlxrt.kv.prefix import Keys
from mlxrt.kv.store import MAX_SNAPSHOTS, Store
from mlxrt.memory.ledger import Ledger, Reservation
from mlxrt.memory.prefix_cache import WORTH_WAITING, Match
from mlxrt.memory.sequence import SequenceState
from mlxrt.memory.sharing import PrefixSharing, whole_blocks

STALE_TAIL = 8  # tokens that any finished sequence may lose by being moved rather than copied
MAX_CACHED_ARRAYS = 200_000  # Metal allows a process 499,000 buffers, however small


class PrefixReuse:
    """Finished sequences stay until the budget needs their memory, or they pass `limit` bytes."""

    def __init__(
        self,
        ledger: Ledger,
        limit: int | None = None,
        disk: DiskPrefixes | None = None,
        share: bool | None = False,
    ) -> None:
        self.sharing = PrefixSharing(ledger, share)
        self._ledger = ledger
        self._store = ledger.store
        self._cache = ledger.prefix_cache
        self._limit = ledger.budget.limit if limit is None else limit
        self._max_count = MAX_CACHED_ARRAYS // _arrays_per_sequence(ledger.store)
        self._disk = disk
        self._unwritten: dict[SequenceState, None] = {}
        self._writing = 0

    @property
    def writing_bytes(self) -> int:
        return self._writing if self._disk and self._disk.writing else 0

    @property
    def can_write(self) -> bool:
        return bool(self._unwritten and self._disk and not self._disk.writing)

    def share(self, match: Match) -> int:
        """Prepare for `restore`. Returns how much of the match will then be a shared prefix."""
        if not (match.source in self._cache.idle and _continues(match)):
            self.sharing.offer(match.source, whole_blocks(match.length))
        return min(match.source.cache.prefix.length, match.length)

    def restore(
        self,
        sequence: SequenceState,
        keys: Keys,
        limit: int,
        match: Match | None,
        wanted: Reservation,
    ) -> bool:
        """If `wanted` fits, give `sequence` the match, or a longer prefix from disk."""
        ledger = self._ledger
        if not (self._take(sequence, match, wanted) if match else ledger.reserve(sequence, wanted)):
            return False
        self._read_disk(sequence, keys, limit, wanted)
        self._cache.insert(sequence, keys)
        return True

    def keep(self, sequence: SequenceState) -> None:
        """Take over the KV of a request that has left."""
        self._cache.remove(sequence)
        del sequence.tokens[sequence.cache.length :]
        sequence.logits = None
        keys = sequence.keys()
        if not len(keys) or self._supersede(sequence, keys):
            self._ledger.release(sequence)
            return
        self._ledger.park(sequence)
        self._cache.insert(sequence, keys)
        self._cache.unlock(sequence)
        if self._disk:
            self._unwritten[sequence] = None
        self.sharing.merge(sequence, keys)
        while self._cache.nbytes > self._limit or len(self._cache.idle) > self._max_count:
            self._ledger.release(self._cache.evict())

    def write_one(self, done: Callable[[], None]) -> None:
        """Start writing the oldest prefix that is not on disk."""
        sequence = next(iter(self._unwritten))
        del self._unwritten[sequence]
        if sequence in self._cache.idle:
            # A file holds a whole prefix, so a long conversation is not rewritten for each turn.
            self._write(sequence, max(len(sequence.tokens) // 8, 1), done)

    def close(self) -> None:
        for sequence in list(self._cache.idle):
            self._write(sequence, 1, lambda: None)
            self._ledger.release(sequence)
        if self._disk:
            self._disk.close()

    def _take(self, sequence: SequenceState, match: Match, wanted: Reservation) -> bool:
        """Copy the source's KV, or move it if nobody will miss it or two copies do not fit."""
        source = match.source
        if source not in self._cache.idle:
            return self._copy(sequence, match, wanted)
        self._cache.lock(source)
        try:
            if not _continues(match) and self._copy(sequence, match, wanted):
                return True
            _swap_caches(sequence, source)
            if not self._ledger.reserve(sequence, wanted):
                _swap_caches(sequence, source)
                return False
        finally:
            self._cache.unlock(source)  # after a fault too, or its memory is lost for good
        self._ledger.release(source)
        self._store.cut(sequence.cache, match.length)
        return True

    def _copy(self, sequence: SequenceState, match: Match, wanted: Reservation) -> bool:
        ledger, source = self._ledger, match.source.cache
        if copied := ledger.reserve(sequence, wanted.plus(ledger.snapshot_bytes(source))):
            ledger.replace_cache(sequence, self._store.fork(source, match.length))
        return copied

    def _read_disk(
        self, sequence: SequenceState, keys: Keys, limit: int, wanted: Reservation
    ) -> None:
        if not self._disk:
            return
        length, file = self._disk.find(keys, limit)
        have = sequence.cache.length
        if not file or length <= have or length < min(have + WORTH_WAITING, limit, 2 * have):
            return
        ledger = self._ledger
        if ledger.reserve(sequence, wanted.plus(file.nbytes)) and (cache := self._disk.read(file)):
            self._store.cut(cache, sequence.reusable(cache, length))
            ledger.replace_cache(sequence, cache)
        ledger.reserve(sequence, wanted._replace(shared=sequence.cache.prefix.length))

    def _write(self, sequence: SequenceState, least_gain: int, done: Callable[[], None]) -> None:
        if not self._disk or not self._disk.fits(sequence.cache):
            return
        self._disk.wait()
        keys, size = sequence.keys(), sequence.cache.nbytes
        if len(keys) - self._disk.find(keys, len(keys))[0] < least_gain:
            return
        if self._ledger.budget.free >= size:
            self._ledger.budget.rebalance(held_back=size)
            self._writing = size
            self._disk.write(keys, sequence.cache, done)

    def _supersede(self, sequence: SequenceState, keys: Keys) -> bool:
        """Drop an idle prefix that `sequence` covers; say whether one covers `sequence` instead."""
        common, other = self._cache.closest(keys)
        if other is None or other not in self._cache.idle:
            return False
        if common == len(other.tokens) == sequence.cache.reusable(common):
            self._ledger.release(other)
            return False
        return common == len(keys) == other.cache.reusable(common)


def _continues(match: Match) -> bool:
    """Whether a prompt is the source's next turn, though it may have rewritten the last reply."""
    source = match.source
    if source.history_length is not None and match.common >= source.history_length:
        return True
    return len(source.tokens) - match.length <= STALE_TAIL


def _swap_caches(a: SequenceState, b: SequenceState) -> None:
    a.cache, b.cache = b.cache, a.cache
    a.reserved_bytes, b.reserved_bytes = b.reserved_bytes, a.reserved_bytes


def _arrays_per_sequence(store: Store) -> int:
    arrays = sum(len(leaf.parts) for leaf in store.layout.leaves) + len(store.layout.state_shapes)
    return max(arrays, 1) * (1 + MAX_SNAPSHOTS * store.needs_snapshots)
