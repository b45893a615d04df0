"""The prefix cache's own books: every sequence that has KV, by its keys and by its last use."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice

from mlxrt.kv.prefix import MAX_CANDIDATES, Keys, PrefixIndex
from mlxrt.kv.shared import SharedKV
from mlxrt.memory.sequence import SequenceState


class IdleSequences:
    """Sequences whose KV may be evicted, least recently used first, and the bytes they hold."""

    def __init__(self) -> None:
        self._own_bytes = 0
        self._held: dict[SequenceState, tuple[int, Sequence[SharedKV]]] = {}
        self._users: Counter[SharedKV] = Counter()

    @property
    def nbytes(self) -> int:
        """Shared KV counts once, and only if nobody else uses it."""
        pieces = list(self._users.items())  # in one go, since any thread may ask
        shared_bytes = sum(piece.nbytes for piece, users in pieces if users == piece.users)
        return self._own_bytes + shared_bytes

    @property
    def oldest(self) -> SequenceState:
        return next(iter(self._held))

    def __len__(self) -> int:
        return len(self._held)

    def __contains__(self, sequence: object) -> bool:
        return sequence in self._held

    def __iter__(self) -> Iterator[SequenceState]:
        return iter(self._held)

    def put(self, sequence: SequenceState) -> None:
        """Add a sequence as the newest, or note the new size of one that is here."""
        before = self._held.get(sequence, (0, ()))
        self._held[sequence] = (sequence.reserved_bytes, sequence.cache.prefix.pieces)
        self._own_bytes += sequence.reserved_bytes
        self._users.update(sequence.cache.prefix.pieces)
        self._subtract(*before)

    def remove(self, sequence: SequenceState) -> None:
        self._subtract(*self._held.pop(sequence, (0, ())))

    def _subtract(self, nbytes: int, pieces: Sequence[SharedKV]) -> None:
        self._own_bytes -= nbytes
        for piece in pieces:
            self._users[piece] -= 1
            if not self._users[piece]:
                del self._users[piece]


class Entries:
    """An entry is locked while a job or a call uses it, and idle otherwise."""

    def __init__(self) -> None:
        self.idle = IdleSequences()
        self.finished = IdleSequences()  # the idle ones that are no session
        self._index: PrefixIndex[SequenceState] = PrefixIndex()
        # A session changes with every token, so its keys are made only when somebody looks.
        self._changed: dict[SequenceState, None] = {}

    def add(self, sequence: SequenceState, keys: Keys) -> None:
        self._changed.pop(sequence, None)
        self._index.insert(keys, sequence)

    def note_change(self, sequence: SequenceState) -> None:
        """Its tokens are no longer those that it was added with."""
        self._changed[sequence] = None

    def remove(self, sequence: SequenceState) -> None:
        self.lock(sequence)
        self._changed.pop(sequence, None)
        self._index.remove(sequence)

    def lock(self, sequence: SequenceState) -> None:
        sequence.is_idle = False
        self.idle.remove(sequence)
        self.finished.remove(sequence)

    def unlock(self, sequence: SequenceState) -> None:
        """Let it be evicted, as the most recently used. For an idle one, note its new size."""
        sequence.is_idle = True
        self.idle.put(sequence)
        if not sequence.is_session:
            self.finished.put(sequence)

    @contextmanager
    def locked(self, sequence: SequenceState) -> Iterator[None]:
        """Keep a sequence from eviction while room is made."""
        was_idle = sequence.is_idle
        self.lock(sequence)
        try:
            yield
        finally:
            if was_idle:  # after a fault too, or its memory is lost for good
                self.unlock(sequence)

    def closest(self, keys: Keys) -> Iterator[tuple[int, SequenceState]]:
        """The sequences that have most in common with `keys`, and how much."""
        self._index_changes()
        return islice(self._index.matches(keys), MAX_CANDIDATES)

    def keys_of(self, sequence: SequenceState) -> Keys:
        """Those that it was added with, in far less time than it takes to make them anew."""
        if sequence not in self._index:  # a session that has lost its KV, and computes it again
            self.note_change(sequence)
        self._index_changes()
        return self._index.keys_of(sequence)

    def _index_changes(self) -> None:
        for sequence in list(self._changed):
            self.add(sequence, sequence.keys())
