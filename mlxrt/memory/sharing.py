"""Decides, for the prefix cache, which sequences refer to one copy of a prefix.

Sharing always saves memory, and a group reads its prefix once in a step. But a lone sequence is
faster on its own copy, since it can use the fused attention kernel.
"""

from collections.abc import Container, Sequence

from mlxrt.kv.prefix import Keys
from mlxrt.kv.shared import SharedPrefix
from mlxrt.memory.budget import Idle
from mlxrt.memory.entries import Entries
from mlxrt.memory.manager import MemoryManager
from mlxrt.memory.sequence import SequenceState

SHORTEST = 1024  # tokens in a shared piece
MAX_PIECES = 4  # in one sequence's prefix; each adds to the ops of its attention
BLOCK = 64  # requests share whole blocks, so that chance matches at the end do not part them
# Sharing rewrites a sequence's KV. Unless memory is short, it must save a part in this many of it.
WORTH_REWRITING = 4
PATIENCE = 16  # steps alone before a sequence gets a copy: it may end, or be joined, meanwhile

# For each sequence, how many tokens of its KV are also those of one prompt.
Overlaps = dict[SequenceState, int]


class PrefixSharing:
    def __init__(
        self,
        memory: MemoryManager,
        entries: Entries,
        being_saved: Container[SequenceState],
        enabled: bool,
    ) -> None:
        self._memory = memory
        self._budget = memory.budget
        self._entries = entries
        self._being_saved = being_saved  # the writer's views would keep old KV beside the new
        self._enabled = enabled
        self._steps_left: dict[SequenceState, int] = {}  # until each gets a copy, if alone

    def share(self, source: SequenceState, length: int, *, urgent: bool = False) -> None:
        """Before `source` is forked at `length`: make those tokens shared, if that pays."""
        prefix = source.cache.prefix
        if len(prefix.pieces) >= MAX_PIECES or source in self._being_saved:
            return
        copy_bytes = self._memory.store.layout.shared_bytes(length - prefix.length)
        if self._pays(source, length, urgent or not self._is_roomy(copy_bytes)):
            with self._entries.locked(source):
                self._memory.share(source, length)

    def share_with_newcomer(self, source: SequenceState, keys: Keys, length: int) -> None:
        """Before a prompt with these `keys` starts from the first `length` tokens of `source`.

        Prompts arrive one by one, so the first may have been given a copy that it now gives up.
        """
        if not self._is_shareable(length):
            return
        overlaps = self._overlaps(keys, length)
        running = [each for each in overlaps if not each.is_idle and each is not source]
        with self._entries.locked(source):
            self._refer_to_longest(source, overlaps)
            self.share(source, _whole_blocks(length))
            for other in running:
                self._refer_to_longest(other, overlaps)

    def deduplicate(self, sequence: SequenceState, *, urgent: bool = False) -> bool:
        """Give up KV that another cached sequence has too. Returns whether any was."""
        if not self._pays(sequence, sequence.cache.length, urgent):
            return False
        overlaps = self._overlaps(self._entries.keys_of(sequence), sequence.cache.length)
        others = [each for each in overlaps if each is not sequence]
        closest = max(others, key=overlaps.__getitem__, default=None)
        with self._entries.locked(sequence):
            if closest and (urgent or closest in self._entries.finished):
                length = _whole_blocks(overlaps[closest])
                _, already_shared = _longest_shared(overlaps)
                if length >= already_shared + SHORTEST and self._pays(sequence, length, urgent):
                    self.share(closest, length, urgent=urgent)
            return self._refer_to_longest(sequence, overlaps, urgent=urgent)

    def give_copies(self, running: Sequence[SequenceState], *, crowded: bool) -> None:
        """Before a step: give a copy to each that runs alone on its prefix, unless `crowded`."""
        groups: dict[SharedPrefix, list[SequenceState]] = {}
        for sequence in running:
            if sequence.cache.prefix.length:
                groups.setdefault(sequence.cache.prefix, []).append(sequence)
        has_idle_sessions = len(self._entries.idle) > len(self._entries.finished)
        has_company = len(running) > 1 or has_idle_sessions
        patience = PATIENCE if has_company else 0
        before = self._steps_left
        self._steps_left = {}
        for group in groups.values():
            if len(group) > 1:
                self._steps_left.update(dict.fromkeys(group, PATIENCE))
                continue
            (sequence,) = group
            self._steps_left[sequence] = before.get(sequence, patience) - 1
            if not crowded:
                self._copy_if_due(sequence, has_company)

    def take_back(self, sequence: SequenceState) -> bool:
        """Make a prefix that nobody else uses any more its own KV. Returns whether it had one."""
        pieces = sequence.cache.prefix.pieces
        is_last_user = bool(pieces) and all(piece.users == 1 for piece in pieces)
        return is_last_user and self._refer(sequence, sequence, 0)

    def _copy_if_due(self, sequence: SequenceState, has_company: bool) -> None:
        is_last_user = all(piece.users == 1 for piece in sequence.cache.prefix.pieces)
        if not is_last_user:
            if self._steps_left[sequence] >= 0:
                return
            needed = self._memory.ledger.growth(sequence, 0)
            may_fit = self._is_roomy(needed) if has_company else needed <= self._budget.obtainable
            if not may_fit:
                return
            # Speed is worth no recent conversation's KV, nor an idle session's.
            self._budget.evict(needed, up_to=Idle.STALE_PREFIXES)
            if self._budget.free < needed:
                return
        self._refer(sequence, sequence, 0)

    def _overlaps(self, keys: Keys, limit: int) -> Overlaps:
        closest = self._entries.closest(keys)
        return {other: min(common, limit, other.cache.length) for common, other in closest}

    def _refer_to_longest(
        self, sequence: SequenceState, overlaps: Overlaps, *, urgent: bool = False
    ) -> bool:
        """Have `sequence` refer to the longest prefix that is shared already, if that pays."""
        if sequence not in overlaps:
            return False
        holder, length = _longest_shared(overlaps)
        length = min(length, overlaps[sequence], sequence.cache.length)
        if not self._pays(sequence, length, urgent):
            return False
        return self._refer(sequence, holder, length)

    def _refer(self, sequence: SequenceState, holder: SequenceState, length: int) -> bool:
        if sequence in self._being_saved:
            return False
        with self._entries.locked(holder), self._entries.locked(sequence):
            return self._memory.refer(sequence, holder, length)

    def _pays(self, sequence: SequenceState, length: int, urgent: bool) -> bool:
        """Whether sharing its first `length` tokens is worth rewriting the sequence."""
        cache = sequence.cache
        saved_tokens = length - cache.prefix.length
        own_tokens = cache.length - cache.prefix.length
        if not self._is_shareable(saved_tokens):
            return False
        return urgent or saved_tokens * WORTH_REWRITING >= own_tokens

    def _is_shareable(self, tokens: int) -> bool:
        return self._enabled and tokens >= SHORTEST

    def _is_roomy(self, nbytes: int) -> bool:
        """Would half of what the weights leave still be there for others?"""
        budget = self._budget
        left = budget.free + self._entries.finished.nbytes - nbytes
        return 2 * left >= budget.target - budget.weights


def _longest_shared(overlaps: Overlaps) -> tuple[SequenceState, int]:
    """Who holds the longest shared prefix of the prompt, and its length."""
    lengths = {each: min(length, each.cache.prefix.length) for each, length in overlaps.items()}
    holder = max(lengths, key=lengths.__getitem__)
    return holder, lengths[holder]


def _whole_blocks(length: int) -> int:
    return length // BLOCK * BLOCK
