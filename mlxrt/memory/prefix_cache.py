"""The prefix cache: match, acquire, release and evict. Nobody else changes its entries.

Every sequence that has KV is an entry, so requests and sessions start from each other's.

    waiting ──acquire──▶ running ──release──▶ finished ──evict──▶ gone
                          ▲   │
                    using │   ▼
                       idle session ──evict──▶ only its tokens
"""

from collections import deque
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice

from mlxrt.kv.disk.prefixes import DiskPrefixes
from mlxrt.kv.prefix import Keys, PrefixIndex
from mlxrt.memory.budget import Idle
from mlxrt.memory.entries import Entries
from mlxrt.memory.ledger import Reservation
from mlxrt.memory.manager import MemoryManager
from mlxrt.memory.match import WORTH_REUSING, Match, least_useful
from mlxrt.memory.sequence import SequenceState
from mlxrt.memory.sharing import PrefixSharing
from mlxrt.memory.write_back import WriteBack
from mlxrt.system.tasks import Task

MAX_SNAPSHOT_POINTS = 8
RECENT_PREFIXES = 4  # likely to be live conversations, and so worth more than a faster step
MAX_BULK_PREFIXES = 64  # or a table's rows, which nobody continues, would fill the budget
MAX_CACHED_ARRAYS = 200_000  # Metal allows a process 499,000 buffers, however small

# The reservations to try, best first, for a sequence with this many shared tokens.
Options = Callable[[int], Sequence[Reservation]]


class PrefixCache:
    """Finished sequences stay until the budget needs their memory, or they pass `limit` bytes."""

    def __init__(
        self,
        memory: MemoryManager,
        limit: int | None = None,
        disk: DiskPrefixes | None = None,
        shares: bool = False,
    ) -> None:
        self._memory = memory
        self._limit = memory.budget.ceiling if limit is None else limit
        self._max_count = MAX_CACHED_ARRAYS // memory.store.most_arrays_per_cache
        self._entries = Entries()
        self._files = WriteBack(memory, disk)
        self._sharing = PrefixSharing(memory, self._entries, self._files.writes, shares)
        self._waiting: PrefixIndex[SequenceState] = PrefixIndex()
        self._bulk: deque[SequenceState] = deque()

    def __len__(self) -> int:
        """How many finished sequences it holds."""
        return len(self._entries.finished)

    @property
    def nbytes(self) -> int:
        """Of the finished sequences."""
        return self._entries.finished.nbytes

    @property
    def writes_under_way(self) -> int:
        return len(self._files.writes)

    @property
    def has_unsaved(self) -> bool:
        return bool(self._files.unsaved or self._files.writes)

    # Match

    def expect(self, sequence: SequenceState, keys: Keys) -> None:
        """A prompt is waiting. Where it branches from another, have both take a snapshot."""
        if not self._memory.store.needs_snapshots:
            return
        cached = islice(self._entries.closest(keys), 1)
        waiting = islice(self._waiting.matches(keys), 1)
        for common, other in (*cached, *waiting):
            for each in (sequence, other):
                has_room = len(each.snapshot_at) < MAX_SNAPSHOT_POINTS
                if has_room and WORTH_REUSING <= common < len(each.tokens):
                    each.snapshot_at.add(common)
        self._waiting.insert(keys, sequence)

    def match(self, sequence: SequenceState, keys: Keys, limit: int) -> Match | None:
        """The longest prefix, up to `limit`, that is ready for `sequence` to go on from."""
        best = None
        least = least_useful(sequence)
        for common, other in self._entries.closest(keys):
            if min(common, limit) < least:
                break
            length = sequence.reusable(other.cache, min(common, limit))
            if length >= least:
                best = Match(other, common, length)
                least = length + 1
        return best

    def match_in_progress(
        self, sequence: SequenceState, keys: Keys, limit: int, running: Container[SequenceState]
    ) -> Match | None:
        """A prefix that is being prefilled, is longer than any ready one and is worth a wait."""
        ready = self.match(sequence, keys, limit)
        least = ready.length + 1 if ready else least_useful(sequence)
        least = max(least, min(WORTH_REUSING, limit))
        for common, other in self._entries.closest(keys):
            length = min(common, limit)
            if length < least:
                break
            if other in running and other.cache.length < length:
                return Match(other, common, length)
        return None

    def twin_of(self, sequence: SequenceState) -> SequenceState | None:
        """For a guess, the finished turn that it follows; and for that turn, its guess."""
        same_turn = (each for each in self._entries.finished if each.turn is sequence.turn)
        return next((each for each in same_turn if each.is_guess != sequence.is_guess), None)

    def would_evict_unsaved(
        self, sequence: SequenceState, match: Match | None, wanted: Reservation
    ) -> bool:
        """Whether room for `wanted` would cost a prefix not yet on disk. Begins its file."""
        taken = match.source if match and match.continues else None
        short = self._memory.ledger.cost(taken or sequence, wanted) - self._memory.budget.free
        others = (entry for entry in self._entries.finished if entry is not taken)
        return self._files.save_oldest(others, short)

    @contextmanager
    def lend(self, keys: Keys) -> Iterator[SequenceState | None]:
        """A sequence to save, with as much KV for `keys` as there is, and no other's turns."""
        memory = self._memory
        memory.turn.wait_for_pass()
        common, source = next(self._entries.closest(keys), (0, None))
        # One token more may be the end token.
        if source is None or source.cache.length <= min(common + 1, len(source.tokens)):
            yield source
            return
        length = source.cache.reusable(common)
        if not length or memory.budget.free < source.cache.nbytes:
            yield None
            return
        part = SequenceState(keys[:length].tolist(), memory.store.new())
        try:
            with self._entries.locked(source):
                is_copied = memory.copy(source, part, length, Reservation(length))
            yield part if is_copied else None
        finally:
            memory.free(part)

    # Acquire

    def acquire(
        self, sequence: SequenceState, keys: Keys, limit: int, options: Options
    ) -> Reservation | None:
        """Reserve memory for a sequence, and give it its longest prefix, up to `limit`.

        Returns the reservation that it got, or None if none fits.
        """
        reserved = None
        match = self.match(sequence, keys, limit)
        if match:
            reserved = self._start_from(match, sequence, keys, options)
        if reserved is None:
            reserved = self._start_without_match(sequence, options)
        if reserved is not None:
            self._waiting.remove(sequence)
            self._entries.add(sequence, keys)
        return reserved

    def read_file(
        self, sequence: SequenceState, keys: Keys, limit: int, reserved: Reservation
    ) -> Task[None] | None:
        """After `acquire`: a task that gives `sequence` a longer prefix, if a file has one."""
        return self._files.read(sequence, keys, limit, reserved)

    @contextmanager
    def using(self, sessions: Sequence[SequenceState]) -> Iterator[None]:
        """Keep sessions from eviction during a call, which may change their tokens."""
        for session in sessions:
            self._entries.lock(session)
        try:
            yield
        finally:
            for session in sessions:
                self._entries.note_change(session)
                self._entries.unlock(session)

    def fork(self, parent: SequenceState, child: SequenceState) -> bool:
        """Give a session all of another's KV, shared if that pays. Both must be in use."""
        length = parent.cache.length
        self._sharing.share(parent, length)
        wanted = Reservation(length, shared=parent.cache.prefix.length)
        return self._memory.copy(parent, child, length, wanted)

    def cut(self, sequence: SequenceState, length: int) -> None:
        """Take back the KV of a sequence in use to `length`, or to the last snapshot before."""
        self._entries.note_change(sequence)
        self._memory.cut(sequence, sequence.reusable(sequence.cache, length))

    def _start_from(
        self, match: Match, sequence: SequenceState, keys: Keys, options: Options
    ) -> Reservation | None:
        source = match.source
        if sequence.is_guess or not match.continues:
            self._sharing.share_with_newcomer(source, keys, match.length)
        for wanted in options(min(source.cache.prefix.length, match.length)):
            has_started = self._copy_or_take(match, sequence, wanted)
            if has_started:
                return wanted
        return None

    def _copy_or_take(self, match: Match, sequence: SequenceState, wanted: Reservation) -> bool:
        """Copy the source's KV, or take it if nobody will miss it or two copies do not fit."""
        source = match.source
        may_take = source.is_idle and not sequence.is_guess
        should_copy = not (match.continues and may_take)
        with self._entries.locked(source):
            if should_copy:
                is_copied = self._memory.copy(source, sequence, match.length, wanted)
                if is_copied or not may_take:
                    return is_copied
                self._files.save_and_wait(source)
            is_taken = self._memory.take_over(source, sequence, wanted)
        if is_taken:
            self._evict(source)
            self._memory.cut(sequence, match.length)
            other_version = self.twin_of(source)
            if other_version and not should_copy:
                self.free(other_version)
        return is_taken

    def _start_without_match(self, sequence: SequenceState, options: Options) -> Reservation | None:
        for wanted in options(sequence.cache.prefix.length):
            fits = self._memory.reserve(sequence, wanted)
            if fits:
                return wanted
        return None

    # Release

    def release(self, sequence: SequenceState, *, bulk: bool = False) -> None:
        """Take over the KV of a request that has ended, or of a session that is closed.

        Of those that come in `bulk`, only the newest stay.
        """
        self._memory.turn.wait_for_pass()  # KV that a failed pass has touched must not be kept
        self._waiting.remove(sequence)
        self._entries.remove(sequence)
        sequence.logits = None
        keys = sequence.keys()[: sequence.cache.length]
        if not self._adds_anything(sequence, keys):
            self._memory.free(sequence)
            return
        if not sequence.is_guess:
            self._evict_if_covered(sequence, keys)
        self._memory.shrink(sequence)
        # Its keys stand in for its tokens, so that it pins no image and no adapter.
        entry = SequenceState(keys.tolist(), self._memory.store.new())
        entry.history_length = sequence.history_length
        entry.turn = sequence.turn
        entry.is_guess = sequence.is_guess
        self._memory.transfer(sequence, entry)
        self._memory.free(sequence)
        self._entries.add(entry, keys)
        self._entries.unlock(entry)
        if bulk:
            self._bulk.append(entry)
        else:
            self._files.add(entry, keys)
        self._sharing.deduplicate(entry)
        self.trim()

    def drop(self, sequence: SequenceState) -> None:
        """Keep none of a sequence's KV. Its tokens stay, and it can go on."""
        self._entries.remove(sequence)
        self._memory.drop(sequence)

    def free(self, sequence: SequenceState) -> None:
        """Keep nothing of a sequence that has ended."""
        self._files.cancel(sequence)
        self._waiting.remove(sequence)
        self._entries.remove(sequence)
        self._memory.free(sequence)

    def discard_after_fault(self, involved: Sequence[SequenceState]) -> None:
        """Empty the caches that a failed pass may have touched."""
        touched = [*self._memory.ledger.growing, *involved]
        self._memory.discard(touched)
        for sequence in touched:
            if sequence.is_idle:
                self._entries.unlock(sequence)  # it shares nothing any more

    def _adds_anything(self, sequence: SequenceState, keys: Keys) -> bool:
        common, other = next(self._entries.closest(keys), (0, None))
        covered = other.cache.reusable(common) if other else 0
        if sequence.is_session:  # a search closes many forks that differ only in their last tokens
            return len(keys) - covered >= WORTH_REUSING
        if other in self._entries.finished:
            return covered < len(keys)
        return len(keys) > 0

    def _evict_if_covered(self, sequence: SequenceState, keys: Keys) -> None:
        common, other = next(self._entries.closest(keys), (0, None))
        if other is None or other not in self._entries.finished:
            return
        if common == len(other.tokens) == sequence.cache.reusable(common):
            self.free(other)

    # Evict

    @property
    def evictable_bytes(self) -> int:
        return self._entries.idle.nbytes

    def evict(self, kind: Idle) -> bool:
        """The budget calls this. A prefix that is being written is evicted once that has ended."""
        finished = self._entries.finished
        if kind is Idle.EXTRA_SNAPSHOTS and self._memory.store.needs_snapshots:
            return self._evict_extra_snapshots()
        if kind is Idle.STALE_PREFIXES and len(finished) > RECENT_PREFIXES:
            return self._evict_oldest_if_saved()
        if kind is Idle.RECENT_PREFIXES and finished:
            self._files.save_and_wait(finished.oldest)
            self._evict(finished.oldest)
            return True
        if kind is Idle.SESSIONS and self._entries.idle:
            self._evict(self._entries.idle.oldest)
            return True
        return False

    @property
    def needs_trim(self) -> bool:
        return self._files.has_written

    def trim(self) -> None:
        """Evict what is beyond the limits, once it is on disk."""
        self._files.collect()
        while len(self._bulk) > MAX_BULK_PREFIXES and self._bulk[0] not in self._files.writes:
            oldest = self._bulk.popleft()
            if oldest.is_idle:
                self._evict(oldest)
        may_evict = True
        while may_evict and (self.nbytes > self._limit or len(self) > self._max_count):
            may_evict = self._evict_oldest_if_saved()

    def save_while_idle(self) -> None:
        self._files.save_while_idle()

    def close(self) -> None:
        for entry in list(self._entries.finished):
            self._files.save_and_wait(entry)
            self._evict(entry)
        self._files.close()

    def _evict_extra_snapshots(self) -> bool:
        for entry in self._entries.idle:
            if entry not in self._files.writes and self._memory.drop_extra_snapshots(entry):
                self._entries.unlock(entry)
                return True
        return False

    def _evict_oldest_if_saved(self) -> bool:
        oldest = self._entries.finished.oldest
        self._files.save(oldest)
        is_saved = oldest not in self._files.writes
        if is_saved:
            self._evict(oldest)
        return is_saved

    def _evict(self, entry: SequenceState) -> None:
        if entry.is_session:
            self.drop(entry)
        else:
            self.free(entry)

    # Rearrange: these save memory or time, and cost nobody any KV

    def shrink(self, session: SequenceState) -> None:
        """Take an idle session out of others' slabs, and book only what it holds."""
        if session.is_idle:
            self._memory.shrink(session)
            self._entries.unlock(session)

    def reclaim(self, running: Sequence[SequenceState]) -> bool:
        """Memory is short: take back some that is held twice, or as padding. Was there any?"""
        idle = [each for each in self._memory.ledger.growing if each.is_idle]
        guests = [each for each in idle if each.cache.slab and len(each.cache.slab.slots) > 1]
        for session in guests:
            self.shrink(session)
        if guests:
            return True
        for sequence in running:
            has_saved_memory = self._sharing.deduplicate(sequence, urgent=True)
            if has_saved_memory:
                return True
        return False

    def take_back_prefix(self, session: SequenceState) -> bool:
        """A shared prefix needs scratch, and may be longer than its last user needs."""
        return self._sharing.take_back(session)

    def give_copies(self, running: Sequence[SequenceState], *, crowded: bool) -> None:
        self._sharing.give_copies(running, crowded=crowded)
