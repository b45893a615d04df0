"""Decides which sequences refer to one copy of a prefix, and which have their own.

Sharing always saves memory. But a lone sequence is faster on its own copy, since it can use the
fused attention kernel, and on some devices a group is too.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from mlxrt.kv.prefix import Keys
from mlxrt.kv.shared import SharedPrefix
from mlxrt.memory.ledger import Ledger
from mlxrt.memory.sequence import SequenceState

SHORTEST = 1024  # tokens in a shared piece
MAX_PIECES = 4  # in one sequence's prefix; each adds to the ops of its attention
BLOCK = 64  # requests share whole blocks, so that chance matches at the end do not part them
# Sharing rewrites a sequence's KV. Unless memory is short, it must save a part in this many of it.
WORTH_REWRITING = 4
PATIENCE = 16  # steps alone before a sequence gets a copy: it may end, or be joined, meanwhile


class PrefixSharing:
    """With `mode` True a group always shares, with False never, and with None if that is faster."""

    def __init__(self, ledger: Ledger, mode: bool | None) -> None:
        self._ledger = ledger
        self._store = ledger.store
        self._cache = ledger.prefix_cache
        self._mode = mode
        self._patience: dict[SequenceState, int] = {}

    def is_shareable(self, tokens: int) -> bool:
        return self._mode is not False and tokens >= SHORTEST

    def offer(self, source: SequenceState, length: int, *, urgent: bool = False) -> None:
        """Before `source` is forked at `length`: make those tokens shared, if that is worth it."""
        cache = source.cache
        gain = length - cache.prefix.length
        urgent = urgent or not self._is_roomy(self._store.layout.shared_bytes(gain))
        if self._is_worth(source, length, urgent) and len(cache.prefix.pieces) < MAX_PIECES:
            self._change(source, length, lambda: self._store.share(cache, length), adds=gain)

    def gather(self, source: SequenceState, keys: Keys, length: int) -> None:
        """Before a request with these `keys` starts from the first `length` tokens of `source`.

        Requests arrive one by one, so the first may have been given a copy that it now gives up.
        """
        if not self.is_shareable(length):
            return
        common = self._common(keys, length)
        with self._locked(source):
            self._follow(source, common)
            self.offer(source, _whole_blocks(length))
            for other in common:
                if other not in self._cache.idle:
                    self._follow(other, common)

    def merge(self, sequence: SequenceState, keys: Keys, *, urgent: bool = False) -> bool:
        """Give up KV that another cached sequence has too. Returns whether any was."""
        if not self._is_worth(sequence, sequence.cache.length, urgent):
            return False
        common = self._common(keys, sequence.cache.length)
        others = [each for each in common if each is not sequence]
        closest = max(others, key=common.__getitem__, default=None)
        with self._locked(sequence):
            if closest and (urgent or closest in self._cache.idle):
                length = _whole_blocks(common[closest])
                is_new = length >= _best_holder(common)[1] + SHORTEST
                if is_new and self._is_worth(sequence, length, urgent):
                    self.offer(closest, length, urgent=urgent)
            return self._follow(sequence, common, urgent=urgent)

    def reclaim(self, running: Sequence[SequenceState]) -> bool:
        """Memory is short: have a running sequence give up its copy of a prefix, if one can."""
        return any(self.merge(each, self._cache.keys_of(each), urgent=True) for each in running)

    def settle(self, running: Sequence[SequenceState], *, crowded: bool) -> None:
        """Before a step: hand out copies where they are faster, unless others wait for memory."""
        groups: dict[SharedPrefix, list[SequenceState]] = {}
        for sequence in running:
            if sequence.cache.prefix.length:
                groups.setdefault(sequence.cache.prefix, []).append(sequence)
        undisturbed = len(running) == 1 and not self._ledger.idle_sessions
        before, self._patience = self._patience, {}
        for prefix, group in groups.items():
            if len(group) > 1:
                self._patience.update(dict.fromkeys(group, PATIENCE))
                continue
            (sequence,) = group
            left = self._patience[sequence] = before.get(sequence, PATIENCE * (not undisturbed)) - 1
            is_last_user = all(piece.users == 1 for piece in prefix.pieces)
            if not crowded and (
                is_last_user or (left < 0 and self._find_room(group, sparing=not undisturbed))
            ):
                self._adopt(sequence, sequence, 0)

    def _common(self, keys: Keys, limit: int) -> dict[SequenceState, int]:
        """How much KV, up to `limit`, the closest sequences have for `keys`."""
        found = self._cache.candidates(keys)
        return {other: min(length, limit, other.cache.length) for length, other in found}

    def _follow(
        self, sequence: SequenceState, common: dict[SequenceState, int], *, urgent: bool = False
    ) -> bool:
        """Have `sequence` refer to the longest prefix that is shared already, if that pays."""
        if sequence not in common:
            return False
        holder, length = _best_holder(common)
        length = min(length, common[sequence], sequence.cache.length)
        return self._is_worth(sequence, length, urgent) and self._adopt(sequence, holder, length)

    def _is_worth(self, sequence: SequenceState, length: int, urgent: bool) -> bool:
        cache = sequence.cache
        gain, own = length - cache.prefix.length, cache.length - cache.prefix.length
        pays = urgent or gain * WORTH_REWRITING >= own
        return self.is_shareable(gain) and pays

    def _is_roomy(self, nbytes: int) -> bool:
        """Would half of what the weights leave still be there for others?"""
        budget = self._ledger.budget
        return 2 * (budget.free + self._cache.nbytes - nbytes) >= budget.limit - budget.weights

    def _find_room(self, group: Sequence[SequenceState], *, sparing: bool) -> bool:
        """For a copy each. Speed is worth no recent conversation's KV, nor an idle session's."""
        needed = sum(self._ledger.growth(sequence, 0) for sequence in group)
        if self._is_roomy(needed) if sparing else self._ledger.budget.obtainable >= needed:
            self._ledger.evict_stale_prefixes(needed)
            return self._ledger.budget.free >= needed
        return False

    def _adopt(self, sequence: SequenceState, source: SequenceState, length: int) -> bool:
        cache = sequence.cache
        kept = source.cache.prefix.cut(length).pieces
        freed = sum(
            each.nbytes for each in cache.prefix.pieces if each.users == 1 and each not in kept
        )
        with self._locked(source):
            return self._change(
                sequence,
                length,
                lambda: self._store.adopt(cache, source.cache, length),
                frees=freed,
            )

    def _change(
        self,
        sequence: SequenceState,
        length: int,
        change: Callable[[], None],
        *,
        adds: int = 0,
        frees: int = 0,
    ) -> bool:
        """Make a `change` that leaves `length` tokens shared, if there is room to make it."""
        ledger, layout = self._ledger, self._store.layout
        if sequence in ledger.writes:  # the writer's views would keep the old KV beside the new
            return False
        growth = ledger.growth(sequence, length) + layout.shared_bytes(adds) - frees
        # The KV moves a leaf at a time, through memory that no step is using just now.
        moved = max(sequence.reserved_tokens, sequence.cache.length) - length + adds
        in_transit = max(layout.capacity(moved) * layout.widest_cell - ledger.scratch, 0)
        with self._locked(sequence):
            if fits := ledger.budget.make_room(max(growth, 0) + in_transit):
                change()
                ledger.rebook(sequence)
        return fits

    @contextmanager
    def _locked(self, sequence: SequenceState) -> Iterator[None]:
        was_idle = sequence in self._cache.idle
        self._cache.lock(sequence)
        try:
            yield
        finally:
            if was_idle:
                self._cache.unlock(sequence)


def _best_holder(common: dict[SequenceState, int]) -> tuple[SequenceState, int]:
    ready = {each: min(length, each.cache.prefix.length) for each, length in common.items()}
    return max(ready.items(), key=lambda each: each[1])


def _whole_blocks(length: int) -> int:
    return length // BLOCK * BLOCK
