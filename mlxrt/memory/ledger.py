"""One model's share of the memory budget: what each sequence has reserved, and what can go."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import NamedTuple, Protocol

from mlxrt.kv.disk import PrefixWrite
from mlxrt.kv.store import Cache, Store
from mlxrt.memory.budget import Evictable, MemoryBudget
from mlxrt.memory.prefix_cache import PrefixCache
from mlxrt.memory.sequence import IdleSequences, SequenceState
from mlxrt.sampling import draw

MARGIN = 64  # tokens set aside beyond a sequence's length, so that it asks only now and then
RECENT_PREFIXES = 4  # likely to be live conversations, and so worth more than a faster step


class PassCosts(Protocol):
    """What the ledger needs to know of a model."""

    store: Store
    vocab_size: int

    def scratch_bytes(
        self, tokens: int, logit_rows: int, lengths: Sequence[int], sharing: Sequence[int]
    ) -> int: ...


class Reservation(NamedTuple):
    """Room for a sequence to reach `tokens`, with `extra` bytes, and for steps of `scratch`."""

    tokens: int
    extra: int = 0
    scratch: int = 0
    shared: int = 0  # how many of the tokens are in a shared prefix, which is counted apart

    def plus(self, nbytes: int) -> "Reservation":
        return self._replace(extra=self.extra + nbytes)


@dataclass(frozen=True)
class _IdleKV:
    """Sequences that the budget may have freed."""

    sequences: PrefixCache | IdleSequences
    free: Callable[[SequenceState], None]

    @property
    def nbytes(self) -> int:
        return self.sequences.nbytes

    def evict(self) -> None:
        self.free(self.sequences.evict())


class Ledger:
    def __init__(
        self, budget: MemoryBudget, model: PassCosts, weights: int, images: Evictable | None = None
    ) -> None:
        self.budget = budget
        self.store = model.store
        self.weights = weights
        self.scratch = 0  # for steps; zero while the model has no work
        self._reserved = 0
        self.overheads: list[Callable[[], int]] = [lambda: images.nbytes if images else 0]
        self.prefix_cache = PrefixCache()
        self.idle_sessions = IdleSequences()
        self.writes: dict[SequenceState, PrefixWrite] = {}  # of idle prefixes, oldest first
        self.evictables: list[Evictable] = [
            _IdleKV(self.prefix_cache, self.release_once_saved),
            *([images] if images else []),
            _IdleKV(self.idle_sessions, self.drop),
        ]
        self._model = model
        self._unparked: dict[SequenceState, None] = {}
        budget.tenants += (self,)

    @property
    def kv(self) -> int:
        """All sequences' reservations, and what they share."""
        return self._reserved + self.store.shared_bytes

    @property
    def used(self) -> int:
        return self.weights + self.scratch + self.kv + sum(each() for each in self.overheads)

    def allow_padding(self, nbytes: int) -> None:
        self.store.limit = self.kv + nbytes
        self.store.fit()

    def sequence_bytes(self, tokens: int, shared: int = 0) -> int:
        """For KV and one row of pending logits."""
        return self.store.bytes_for(tokens, shared) + 4 * self._model.vocab_size

    def step_bytes(
        self,
        tokens: int,
        sampled: int,
        lengths: Sequence[int],
        scored: int = 0,
        shared: Sequence[int] = (),
    ) -> int:
        """For a pass over `tokens`, of which some are `sampled` from and some only `scored`.

        `shared` is how much of each of the `lengths` is a shared prefix.
        """
        vocab, pairs = self._model.vocab_size, list(zip_longest(lengths, shared, fillvalue=0))
        own = [length - part for length, part in pairs]
        sharing = [length for length, part in pairs if part]
        return (
            self._model.scratch_bytes(tokens, sampled + scored, own, sharing)
            + draw.scratch_bytes(sampled, vocab)
            + draw.scratch_bytes(scored, vocab, scoring=True)
        )

    def snapshot_bytes(self, cache: Cache) -> int:
        return max(cache.nbytes - self.store.bytes_for(cache.length), 0)

    def unparked_lengths(self, besides: SequenceState | None = None) -> tuple[list[int], list[int]]:
        """The reserved lengths of the sequences that a pass may touch, and their shared parts.

        Idle sessions count only beside one that shares their slab: they must not make a request
        look too large for the memory that evicting them would free.
        """
        busy = [each for each in self._unparked if each not in self.idle_sessions]
        slabs = {each.cache.slab for each in busy} - {None}
        beside = [e for e in self._unparked if e in self.idle_sessions and e.cache.slab in slabs]
        touched = [each for each in (*busy, *beside) if each is not besides]
        return [e.reserved_tokens for e in touched], [e.reserved_shared for e in touched]

    def reserve(self, sequence: SequenceState, wanted: Reservation) -> bool:
        """Replace a sequence's reservation, evicting if need be: all or nothing."""
        nbytes = self.sequence_bytes(wanted.tokens, wanted.shared)
        nbytes += self.snapshot_bytes(sequence.cache) + wanted.extra
        scratch = max(wanted.scratch, self.scratch)
        if not self.budget.make_room(nbytes - sequence.reserved_bytes + scratch - self.scratch):
            return False
        self.scratch = scratch
        sequence.reserved_shared = wanted.shared
        self._book(sequence, wanted.tokens, nbytes)
        return True

    def growth(self, sequence: SequenceState, shared: int) -> int:
        """What its reservation would grow by, if that many of its tokens were shared."""
        tokens = max(sequence.reserved_tokens, sequence.cache.length)
        before = self.store.bytes_for(tokens, min(sequence.reserved_shared, tokens))
        return self.store.bytes_for(tokens, shared) - before

    def rebook(self, sequence: SequenceState) -> None:
        """Follow a change in how much of its cache is shared."""
        shared = sequence.cache.prefix.length
        nbytes = sequence.reserved_bytes + self.growth(sequence, shared)
        sequence.reserved_shared = shared
        self._book(sequence, sequence.reserved_tokens, nbytes)

    def set_scratch(self, nbytes: int) -> bool:
        if nbytes != self.scratch:
            if not self.budget.make_room(nbytes - self.scratch):
                return False
            self.scratch = nbytes
            self.budget.rebalance()
        return True

    def evict_stale_prefixes(self, wanted_free: int) -> None:
        """Free memory that a step would be faster with, but can do without."""
        idle = self.prefix_cache.idle
        self.evict_saved(lambda: len(idle) > RECENT_PREFIXES and self.budget.free < wanted_free)

    def evict_saved(self, wanted: Callable[[], bool]) -> None:
        """Evict prefixes while that is `wanted`, up to one that is still being written to disk."""
        while wanted() and next(iter(self.prefix_cache.idle)) not in self.writes:
            self.release(self.prefix_cache.evict())

    def snapshot(self, sequence: SequenceState) -> None:
        """Keep the sequence's sliding and recurrent state as it is now, if there is room."""
        size = self.store.snapshot_bytes
        if self.store.needs_snapshots and self.budget.make_room(size):
            tokens, nbytes = sequence.reserved_tokens, sequence.reserved_bytes
            held = self.snapshot_bytes(sequence.cache)
            self._book(sequence, tokens, nbytes + size)
            self.store.snapshot(sequence.cache)
            self._book(sequence, tokens, nbytes + self.snapshot_bytes(sequence.cache) - held)

    def park(self, sequence: SequenceState) -> None:
        """Shrink an idle sequence to what it holds."""
        self.store.park(sequence.cache)
        if sequence.logits:
            sequence.logits.detach()
        logits = sequence.logits.batch.nbytes if sequence.logits else 0
        cache, sequence.reserved_shared = sequence.cache, sequence.cache.prefix.length
        own = self.store.bytes_for(cache.length, cache.prefix.length) + self.snapshot_bytes(cache)
        self._book(sequence, 0, own + logits)

    def park_idle_sessions(self) -> bool:
        """Take them out of others' slabs, whose passes they make larger. Were there any?"""
        idle = [each for each in self._unparked if each in self.idle_sessions]
        guests = [each for each in idle if each.cache.slab and len(each.cache.slab.slots) > 1]
        for sequence in guests:
            self.park(sequence)
        return bool(guests)

    def replace_cache(self, sequence: SequenceState, cache: Cache) -> None:
        self.store.release(sequence.cache)
        sequence.cache, sequence.logits = cache, None

    def drop(self, sequence: SequenceState) -> None:
        """Free the sequence's KV and its reservation. Its tokens stay, and it can go on."""
        self.replace_cache(sequence, self.store.new())
        sequence.reserved_shared = 0
        self._book(sequence, 0, 0)

    def release(self, sequence: SequenceState) -> None:
        """Free a sequence for good."""
        if write := self.writes.pop(sequence, None):
            write.cancel()
        self.prefix_cache.remove(sequence)
        self.idle_sessions.remove(sequence)
        self.store.release(sequence.cache)
        sequence.logits = None
        self._book(sequence, 0, 0)

    def release_once_saved(self, sequence: SequenceState) -> None:
        """This holds up the steps if its file is not yet written, so newcomers wait for that."""
        if write := self.writes.pop(sequence, None):
            write.finish()
        self.release(sequence)

    def discard_unparked(self, *others: SequenceState) -> None:
        """Empty the caches that a failed pass may have touched. Their reservations stand."""
        sequences = [*self._unparked, *others]
        self.store.discard([sequence.cache for sequence in sequences])
        for sequence in sequences:
            sequence.logits = None
            if sequence in self.idle_sessions:
                self.idle_sessions.put(sequence)  # it shares nothing any more

    def close(self) -> None:
        self.budget.tenants = tuple(each for each in self.budget.tenants if each is not self)
        self.budget.rebalance()

    def _book(self, sequence: SequenceState, tokens: int, nbytes: int) -> None:
        self._reserved += nbytes - sequence.reserved_bytes
        sequence.reserved_tokens, sequence.reserved_bytes = tokens, nbytes
        if tokens:
            self._unparked[sequence] = None
        else:
            self._unparked.pop(sequence, None)
        if sequence in self.idle_sessions:
            self.idle_sessions.put(sequence)
        self.budget.rebalance()
