"""Moves KV between requests and the prefix cache, in memory and on disk."""

from collections import deque

from mlxrt.kv.disk import DiskPrefixes
from mlxrt.kv.prefix import Keys
from mlxrt.kv.store import MAX_SNAPSHOTS, Store
from mlxrt.memory.ledger import Ledger, Reservation
from mlxrt.memory.prefix_cache import WORTH_WAITING, Match
from mlxrt.memory.sequence import SequenceState
from mlxrt.memory.sharing import PrefixSharing
from mlxrt.tasks import Task

STALE_TAIL = 8  # tokens that any finished sequence may lose by being moved rather than copied
MAX_BATCH_PREFIXES = 64  # or a table's rows, which nobody continues, would fill the budget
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
        self._from_batches: deque[SequenceState] = deque()

    @property
    def has_written(self) -> bool:
        """Whether a write to disk has ended since the last `trim`."""
        return bool(self._ledger.writes) and next(iter(self._ledger.writes.values())).done

    def share(self, match: Match, keys: Keys) -> int:
        """Prepare for `restore`. Returns how much of the match will then be a shared prefix."""
        if not (match.source in self._cache.idle and _continues(match)):
            self.sharing.gather(match.source, keys, match.length)
        return min(match.source.cache.prefix.length, match.length)

    def waits_for_disk(
        self, sequence: SequenceState, match: Match | None, wanted: Reservation
    ) -> bool:
        """Whether room for `wanted` would cost a prefix that is still being written."""
        ledger, idle = self._ledger, self._cache.idle
        taken = match.source if match and match.source in idle and _continues(match) else None
        room = ledger.budget.free + (taken or sequence).reserved_bytes
        needed = ledger.sequence_bytes(wanted.tokens, wanted.shared) + wanted.extra
        needed += max(wanted.scratch - ledger.scratch, 0)
        for each in idle:
            if room >= needed:
                break
            if each is not taken:
                if each in ledger.writes:
                    return True
                room += each.reserved_bytes
        return False

    def restore(
        self, sequence: SequenceState, keys: Keys, match: Match | None, wanted: Reservation
    ) -> bool:
        """Reserve `wanted` and give `sequence` the match, if it fits."""
        ledger = self._ledger
        if not (self._take(sequence, match, wanted) if match else ledger.reserve(sequence, wanted)):
            return False
        self._cache.insert(sequence, keys)
        return True

    def read_disk(
        self, sequence: SequenceState, keys: Keys, limit: int, wanted: Reservation
    ) -> Task[None] | None:
        """After `restore`: a task that gives `sequence` a longer prefix, if a file has one."""
        if not (disk := self._disk):
            return None
        length, file = disk.find(keys, limit)
        have = sequence.cache.length
        if not file or length <= have or length < min(have + WORTH_WAITING, limit, 2 * have):
            return None
        ledger, store, unshared = self._ledger, self._store, wanted._replace(shared=0)
        # The file's KV goes into the sequence's own room, and may be longer than it needs.
        extra = max(store.bytes_for(file.length) - store.bytes_for(wanted.tokens), 0)
        extra += min(len(file.cuts or ()), MAX_SNAPSHOTS) * store.snapshot_bytes
        if not ledger.reserve(sequence, unshared.plus(extra + store.bytes_for(have))):
            return None

        def read() -> None:
            if cache := disk.read(file):
                store.cut(cache, sequence.reusable(cache, length))
                ledger.replace_cache(sequence, cache)
            shared = sequence.cache.prefix.length
            ledger.reserve(sequence, wanted._replace(scratch=0, shared=shared))

        return Task(read, lane=disk)

    def keep(self, sequence: SequenceState, *, batch: bool = False) -> None:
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
        self.sharing.merge(sequence, keys)
        # A file holds a whole prefix, so a long conversation is not rewritten for each turn.
        self._save(sequence, keys, least_gain=max(len(keys) // 8, 1))
        if batch:
            self._from_batches.append(sequence)
        self.trim()

    def trim(self) -> None:
        """Evict what is beyond the limits, once it is on disk."""
        writes, cache = self._ledger.writes, self._cache
        while self.has_written:
            writes.pop(next(iter(writes))).finish()
        while len(self._from_batches) > MAX_BATCH_PREFIXES and self._from_batches[0] not in writes:
            if (oldest := self._from_batches.popleft()) in cache.idle:
                self._ledger.release(oldest)
        self._ledger.evict_saved(
            lambda: cache.nbytes > self._limit or len(cache.idle) > self._max_count
        )

    def close(self) -> None:
        for sequence in list(self._cache.idle):
            if self._disk and sequence not in self._ledger.writes:
                self._save(sequence, sequence.keys(), least_gain=1)
            self._ledger.release_once_saved(sequence)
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

    def _save(self, sequence: SequenceState, keys: Keys, least_gain: int) -> None:
        if self._disk and len(keys) - self._disk.find(keys, len(keys))[0] >= least_gain:
            self._ledger.writes[sequence] = self._disk.write(keys, sequence.cache)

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
