"""The owner of one model's memory. Every claim, and every move of KV outside a pass, is made here.

A claim evicts and books, and runs no MLX op, unless a prefix that it evicts is written to disk.
A move changes arrays, and keeps the books in step.

Slabs are padded with bytes that nobody has claimed, so a claim may count on bytes that are still
held as padding. `fit` gives those back. It runs before each move and before each pass.
"""

from collections.abc import Iterable
from typing import Protocol

from mlxrt.kv.snapshots import ESSENTIAL_SNAPSHOTS
from mlxrt.kv.store import Cache
from mlxrt.memory.budget import Idle, MemoryBudget
from mlxrt.memory.ledger import Ledger, Reservation
from mlxrt.memory.sequence import SequenceState
from mlxrt.system.pressure import Pressure


class Turn(Protocol):
    """The engine whose turn it is."""

    def wait_for_pass(self) -> None:
        """An error in the pass in flight is raised here."""

    def let_others_fit(self) -> None:
        """Have other models give back their padding, each in a turn of its own."""


class MemoryManager:
    def __init__(self, budget: MemoryBudget, ledger: Ledger, turn: Turn) -> None:
        self.budget = budget
        self.ledger = ledger
        self.store = ledger.store
        self.turn = turn

    # Claims

    def reserve(self, sequence: SequenceState, wanted: Reservation) -> bool:
        """Replace a sequence's reservation, evicting if need be: all or nothing."""
        ledger = self.ledger
        fits = self.budget.make_room(ledger.cost(sequence, wanted))
        if fits:
            nbytes = ledger.reservation_bytes(wanted, sequence.cache)
            ledger.book(sequence, tokens=wanted.tokens, shared=wanted.shared, nbytes=nbytes)
            ledger.scratch = max(wanted.scratch, ledger.scratch)
        return fits

    def reserve_scratch(self, nbytes: int) -> bool:
        """Replace the steps' scratch, likewise."""
        if nbytes == self.ledger.scratch:
            return True
        fits = self.budget.make_room(nbytes - self.ledger.scratch)
        if fits:
            self.ledger.scratch = nbytes
        return fits

    def grow_experts(self) -> None:
        """Give their pool what it wants of the free memory. That empties it, so it grows seldom."""
        pool = self.ledger.experts
        if pool is None or self.budget.pressure is not Pressure.NORMAL:
            return
        held = pool.extra_bytes
        wanted = pool.wanted_extra_bytes
        if held < wanted:
            self.budget.evict(2 * (wanted - held), up_to=Idle.STALE_PREFIXES)
            size = min(wanted, (held + self.budget.free) * 3 // 4)  # the rest is for KV to grow in
            if size > 1.5 * held or size == wanted:
                pool.resize(size)

    # Padding

    @property
    def is_overdrawn(self) -> bool:
        """Whether its slabs hold padding that has been claimed since."""
        return self.store.nbytes > self._store_limit

    def fit(self) -> None:
        """Give back claimed padding, in every model, before anything is allocated in its place."""
        self.fit_own_slabs()
        if len(self.budget.tenants) > 1:
            self.turn.let_others_fit()

    def fit_own_slabs(self) -> None:
        self.update_store_limit()
        if self.store.nbytes > self.store.limit:
            self.store.fit()

    def update_store_limit(self) -> None:
        self.store.limit = self._store_limit

    @property
    def _store_limit(self) -> int:
        return self.ledger.kv + self.budget.padding_allowance

    # Moves

    def copy(
        self, source: SequenceState, sequence: SequenceState, length: int, wanted: Reservation
    ) -> bool:
        """Reserve `wanted`, and give `sequence` the source's first `length` tokens of KV."""
        inherited = sum(each.nbytes for each in source.cache.snapshots if each.length <= length)
        fits = self.reserve(sequence, wanted.plus(inherited))
        if fits:
            self._begin_move()
            self.store.cut(sequence.cache, 0)  # its reservation does not cover two caches
            self.replace_cache(sequence, self.store.fork(source.cache, length))
        return fits

    def take_over(
        self, source: SequenceState, sequence: SequenceState, wanted: Reservation
    ) -> bool:
        """Reserve `wanted`, and give `sequence` the source's cache itself."""
        fits = self.budget.make_room(self.ledger.cost(source, wanted) - sequence.reserved_bytes)
        if fits:
            self.transfer(source, sequence)
            self.reserve(sequence, wanted)
        return fits

    def transfer(self, source: SequenceState, sequence: SequenceState) -> None:
        """Hand over the source's cache and its reservation. It is left with nothing."""
        self.replace_cache(sequence, source.cache)
        self.ledger.book(
            sequence,
            tokens=source.reserved_tokens,
            shared=source.reserved_shared,
            nbytes=source.reserved_bytes,
        )
        source.cache = self.store.new()
        source.logits = None
        self.ledger.book(source, tokens=0, shared=0, nbytes=0)

    def replace_cache(self, sequence: SequenceState, cache: Cache) -> None:
        self.store.release(sequence.cache)
        sequence.cache = cache
        sequence.logits = None

    def cut(self, sequence: SequenceState, length: int) -> None:
        self._begin_move()
        self.store.cut(sequence.cache, length)

    def share(self, sequence: SequenceState, length: int) -> bool:
        """Make the sequence's first `length` tokens a shared prefix, if there is room to."""
        new_tokens = length - sequence.cache.prefix.length
        new_bytes = self.store.layout.shared_bytes(new_tokens)
        fits = self._make_room_to_rewrite(sequence, length, new_tokens, new_bytes)
        if fits:
            self._begin_move()
            self.store.share(sequence.cache, length)
            self._book_prefix(sequence)
        return fits

    def refer(self, sequence: SequenceState, holder: SequenceState, length: int) -> bool:
        """Have it use `length` tokens of the holder's shared prefix, and own the rest."""
        kept = holder.cache.prefix.cut(length).pieces
        left = [piece for piece in sequence.cache.prefix.pieces if piece not in kept]
        freed_bytes = sum(piece.nbytes for piece in left if piece.users == 1)
        fits = self._make_room_to_rewrite(sequence, length, 0, -freed_bytes)
        if fits:
            self._begin_move()
            self.store.refer(sequence.cache, holder.cache, length)
            self._book_prefix(sequence)
        return fits

    def snapshot(self, sequence: SequenceState) -> None:
        """Keep the sequence's sliding and recurrent state as it is now, if there is room."""
        if not self.store.needs_snapshots:
            return
        most = self.store.snapshot_bytes
        fits = self.budget.make_room(most)
        if fits:
            before = self.ledger.snapshot_bytes(sequence.cache)
            self.ledger.add(sequence, most)
            self._begin_move()
            self.store.snapshot(sequence.cache)
            taken = self.ledger.snapshot_bytes(sequence.cache) - before
            self.ledger.add(sequence, taken - most)

    def snapshot_on_the_way(self, sequence: SequenceState) -> None:
        """Take an extra one, far enough from the last, if that costs nobody any memory."""
        cache = sequence.cache
        store = self.store
        if store.needs_snapshots and self.budget.free >= store.snapshot_bytes:
            last = cache.snapshots[-1].length if cache.snapshots else 0
            if cache.length - last >= store.snapshot_spacing(len(sequence.tokens)):
                self.snapshot(sequence)

    def shrink(self, sequence: SequenceState) -> None:
        """Give a sequence a slab of its own, and book only what it holds."""
        cache = sequence.cache
        self._begin_move()
        self.store.shrink(cache)
        shared = cache.prefix.length
        nbytes = self.store.bytes_for(cache.length, shared) + self.ledger.snapshot_bytes(cache)
        if sequence.logits:
            sequence.logits.detach()
            nbytes += sequence.logits.batch.nbytes
        self.ledger.book(sequence, tokens=0, shared=shared, nbytes=nbytes)

    # Freeing, which runs no MLX op either

    def drop_extra_snapshots(self, sequence: SequenceState) -> bool:
        """Returns whether it had any."""
        if len(sequence.cache.snapshots) <= ESSENTIAL_SNAPSHOTS:
            return False
        before = self.ledger.snapshot_bytes(sequence.cache)
        self.store.drop_extra_snapshots(sequence.cache)
        self.ledger.add(sequence, self.ledger.snapshot_bytes(sequence.cache) - before)
        return True

    def drop(self, sequence: SequenceState) -> None:
        """Free the sequence's KV and its reservation. Its tokens stay, and it can go on."""
        self.free(sequence)
        sequence.cache = self.store.new()

    def free(self, sequence: SequenceState) -> None:
        """Free a sequence for good."""
        self.store.release(sequence.cache)
        sequence.logits = None
        self.ledger.book(sequence, tokens=0, shared=0, nbytes=0)

    def discard(self, sequences: Iterable[SequenceState]) -> None:
        """Empty caches that a failed pass may have touched. Their reservations stand."""
        caches = []
        for sequence in sequences:
            sequence.logits = None
            caches.append(sequence.cache)
        self.store.discard(caches)

    @property
    def evictable_bytes(self) -> int:
        """Beside KV, which is the prefix cache's to evict."""
        return self.ledger.cache_bytes

    def evict(self, kind: Idle) -> bool:
        ledger = self.ledger
        if kind is Idle.IMAGES and ledger.images and ledger.image_bytes:
            ledger.images.evict()
            return True
        if kind is Idle.EXPERTS and ledger.experts and ledger.expert_bytes:
            ledger.experts.resize(ledger.expert_bytes // 2)
            return True
        if kind is Idle.TRACES:
            for model in ledger.models:
                if ledger.idle_traces(model):
                    model.evict_trace()
                    return True
        return False

    def _begin_move(self) -> None:
        # A pass in flight would make MLX copy the arrays, and its error would pass for the move's.
        self.turn.wait_for_pass()
        self.fit()

    def _make_room_to_rewrite(
        self, sequence: SequenceState, shared: int, new_tokens: int, shared_growth: int
    ) -> bool:
        """For a change that leaves `shared` tokens shared, of which `new_tokens` were not."""
        layout = self.store.layout
        growth = self.ledger.growth(sequence, shared) + shared_growth
        # The KV moves a layer at a time, through memory that no step is using just now.
        moved_tokens = max(sequence.reserved_tokens, sequence.cache.length) - shared + new_tokens
        layer_bytes = layout.capacity(moved_tokens) * layout.widest_cell
        in_transit = max(layer_bytes - self.ledger.scratch, 0)
        return self.budget.make_room(max(growth, 0) + in_transit)

    def _book_prefix(self, sequence: SequenceState) -> None:
        """Follow a change in how much of its cache is shared."""
        shared = sequence.cache.prefix.length
        nbytes = sequence.reserved_bytes + self.ledger.growth(sequence, shared)
        self.ledger.book(sequence, tokens=sequence.reserved_tokens, shared=shared, nbytes=nbytes)
