"""The prefix cache: KV of running and finished requests, for new ones to start from."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice

from mlxrt.kv.disk import DiskPrefixes
from mlxrt.kv.prefix import Keys, PrefixIndex
from mlxrt.kv.store import Store
from mlxrt.memory.ledger import Memory
from mlxrt.memory.sequence import SequenceState

DEFAULT_CAP = 4 * 2**30
WORTH_WAITING = 32  # shared tokens that pay for a step's wait, a snapshot or a read from disk
MAX_MARKS = 8
STALE_TAIL = 8  # tokens that a finished conversation may lose by being moved rather than copied


@dataclass(frozen=True)
class Hit:
    length: int = 0
    source: SequenceState | None = None


class Prefixes:
    def __init__(
        self, store: Store, memory: Memory, cap: int | None, disk: DiskPrefixes | None
    ) -> None:
        self.nbytes = 0  # of the idle ones
        self._store = store
        self._memory = memory
        self._cap = cap
        self._disk = disk
        self._held: PrefixIndex[SequenceState] = PrefixIndex()  # running and idle
        self._expected: PrefixIndex[SequenceState] = PrefixIndex()  # waiting
        self._idle: dict[SequenceState, None] = {}  # least recently used first
        self._unwritten: dict[SequenceState, None] = {}
        self._writing = 0

    @property
    def writing_bytes(self) -> int:
        return self._writing if self._disk and self._disk.writing else 0

    @property
    def can_write(self) -> bool:
        return bool(self._unwritten and self._disk and not self._disk.writing)

    def expect(self, session: SequenceState, keys: Keys) -> None:
        """Note a waiting prompt. Where it branches from another, both will take a snapshot."""
        if not self._store.needs_snapshots:
            return
        for index in (self._held, self._expected):
            for common, other in islice(index.matches(keys), 1):
                for each in (session, other):
                    if WORTH_WAITING <= common < len(each.tokens) and len(each.marks) < MAX_MARKS:
                        each.marks.add(common)
        self._expected.insert(keys, session)

    def find(self, session: SequenceState, keys: Keys, limit: int) -> Hit:
        """The longest prefix, up to `limit`, that is ready in memory."""
        best = Hit()
        for common, other in self._held.matches(keys):
            if min(common, limit) <= best.length:
                break
            if (length := session.reusable(other.cache, min(common, limit))) > best.length:
                best = Hit(length, other)
        return best

    def closest(self, keys: Keys) -> tuple[int, SequenceState | None]:
        """The sequence in memory that shares most with `keys`, and how much."""
        return next(self._held.matches(keys), (0, None))

    def coming(self, keys: Keys, limit: int, ready: int) -> Hit | None:
        """A prefix, longer than the `ready` one and worth a wait, that is being prefilled."""
        for common, other in self._held.matches(keys):
            length = min(common, limit)
            if length <= ready or length < min(WORTH_WAITING, limit):
                break
            if other.cache.length < length and other not in self._idle:
                return Hit(length, other)
        return None

    def restore(
        self,
        session: SequenceState,
        keys: Keys,
        limit: int,
        hit: Hit,
        reserve: Callable[[int], bool],
    ) -> bool:
        """Give `session` the best prefix. `reserve(extra)` claims its memory, or says it cannot."""
        source = hit.source
        if source is None:
            started = reserve(0)
        elif source in self._idle:
            started = self._take_idle(session, source, hit.length, reserve)
        else:
            started = self._copy(session, source, hit.length, reserve) or reserve(0)
        if started:
            self._read_disk(session, keys, limit, reserve)
            self._expected.remove(session)
            self._held.insert(keys, session)
        return started

    def keep(self, session: SequenceState) -> None:
        """Take over the KV of a request that has left."""
        self.forget(session)
        del session.tokens[session.cache.length :]
        session.logits = None
        keys = session.keys()
        if not len(keys) or self._supersede(session, keys):
            self.discard(session)
            return
        self._memory.park(session)
        self._held.insert(keys, session)
        self._set_idle(session, True)
        if self._disk:
            self._unwritten[session] = None
        while self.nbytes > self._allowance():
            self.evict()

    def evict(self) -> None:
        self.discard(next(iter(self._idle)))

    def forget(self, session: SequenceState) -> None:
        self._set_idle(session, False)
        self._unwritten.pop(session, None)
        self._expected.remove(session)
        self._held.remove(session)

    def discard(self, session: SequenceState) -> None:
        self.forget(session)
        self._memory.drop(session)
        self._store.release(session.cache)

    def write_one(self, done: Callable[[], None]) -> None:
        """Start writing the oldest prefix that is not on disk."""
        session = next(iter(self._unwritten))
        del self._unwritten[session]
        # A file holds a whole prefix, so a long conversation is not rewritten for each short turn.
        self._write(session, max(len(session.tokens) // 8, 1), done)

    def close(self) -> None:
        for session in list(self._idle):
            self._write(session, 1, lambda: None)
            self.discard(session)
        if self._disk:
            self._disk.close()

    def _copy(
        self,
        session: SequenceState,
        source: SequenceState,
        length: int,
        reserve: Callable[[int], bool],
    ) -> bool:
        if copied := reserve(self._memory.snapshot_bytes(source.cache)):
            self._memory.replace_cache(session, self._store.fork(source.cache, length))
        return copied

    def _take_idle(
        self,
        session: SequenceState,
        source: SequenceState,
        length: int,
        reserve: Callable[[int], bool],
    ) -> bool:
        self._set_idle(source, False)  # not to be evicted while room is made
        try:
            branches = len(source.tokens) - length > STALE_TAIL
            if branches and self._copy(session, source, length, reserve):
                return True
            # The conversation goes on, or two copies do not fit: move its KV and its claim.
            _swap_caches(session, source)
            if not (moved := reserve(0)):
                _swap_caches(session, source)
        finally:
            self._set_idle(source, True)  # after a fault too, or its memory is lost for good
        if not moved:
            return reserve(0)  # a short prompt may fit where the source's snapshots do not
        self.discard(source)
        self._store.cut(session.cache, length)
        return True

    def _read_disk(
        self, session: SequenceState, keys: Keys, limit: int, reserve: Callable[[int], bool]
    ) -> None:
        if not self._disk:
            return
        length, file = self._disk.find(keys, limit)
        have = session.cache.length
        if not file or length <= have or length < min(have + WORTH_WAITING, limit, 2 * have):
            return
        if reserve(file.nbytes) and (cache := self._disk.read(file)):
            self._store.cut(cache, session.reusable(cache, length))
            self._memory.replace_cache(session, cache)
        reserve(0)

    def _write(self, session: SequenceState, least_gain: int, done: Callable[[], None]) -> None:
        if not self._disk or not self._disk.fits(session.cache):
            return
        self._disk.wait()
        keys, size = session.keys(), session.cache.nbytes
        if len(keys) - self._disk.find(keys, len(keys))[0] < least_gain:
            return
        if self._memory.budget.free >= size:
            self._memory.budget.rebalance(held_back=size)
            self._writing = size
            self._disk.write(keys, session.cache, done)

    def _supersede(self, session: SequenceState, keys: Keys) -> bool:
        """Drop an idle prefix that `session` covers; say whether one covers `session` instead."""
        common, other = self.closest(keys)
        if other is None or other not in self._idle:
            return False
        if common == len(other.tokens) == session.cache.reusable(common):
            self.discard(other)
            return False
        return common == len(keys) == other.cache.reusable(common)

    def _allowance(self) -> int:
        if self._cap is not None:
            return self._cap
        # Beyond the default cap, one conversation may be as long as the budget allows.
        budget = self._memory.budget
        largest = max((session.claim for session in self._idle), default=0)
        return min(DEFAULT_CAP, (budget.limit - budget.weights) // 4) + largest

    def _set_idle(self, session: SequenceState, idle: bool) -> None:
        if session in self._idle:
            del self._idle[session]
            self.nbytes -= session.claim
        if idle:
            self._idle[session] = None
            self.nbytes += session.claim


def _swap_caches(a: SequenceState, b: SequenceState) -> None:
    a.cache, b.cache = b.cache, a.cache
    a.claim, b.claim = b.claim, a.claim
