"""The `prompt-lookup` strategy: propose what followed the latest tokens when they last occurred."""

from collections.abc import Sequence
from itertools import cycle, islice

import numpy as np

from mlxrt.speculation.certificate import invariant
from mlxrt.speculation.strategy import DraftRow, Strategy

SIZES = (4, 2, 1)  # of the n-grams indexed
SLICE = 4096  # tokens indexed in one step, so that a long prompt holds nobody up
BULK = 256  # from this many on they are indexed in NumPy, at a small part of a dict's time and size
_MIX = 0x9E3779B97F4A7C15  # odd, and spreads a product's bits
# By the length of the match, the chance that it goes on for each further token.
CHANCES = (0.0, 0.15, 0.35, 0.45, 0.5, 0.52, 0.54, 0.56, 0.6, 0.7, 0.8, 0.85, 0.9)


class Index:
    """Follows the best earlier match for the end of a growing list of tokens."""

    def __init__(self) -> None:
        self.source = 0  # where the match's continuation starts
        self.matched = 0  # the match's length
        self._after: dict[int, int] = {}  # an n-gram's hash -> the position after its last use
        self._table: _Table | None = None  # the same for the prompt
        self._indexed = 0
        self._seen = 0

    def update(self, tokens: Sequence[int]) -> None:
        if len(tokens) == self._seen:
            return
        self._extend(tokens)
        added = len(tokens) - self._seen
        self._seen = len(tokens)
        if self.matched and tokens[self.source : self.source + added] == tokens[-added:]:
            self.source += added
            self.matched += added
        else:
            self.matched = 0
        for size in SIZES:
            source = size > self.matched and self._find(tokens[-size:])
            if source and (matched := _match_length(tokens, source)) > self.matched:
                self.source = source
                self.matched = matched

    def continuation(self, tokens: Sequence[int], limit: int) -> list[int]:
        """A match that runs into the end of `tokens` is a loop, and so goes round again."""
        known = tokens[self.source : self.source + limit] if self.matched else ()
        return list(islice(cycle(known), limit))

    def _find(self, gram: Sequence[int]) -> int:
        return self._after.get(hash(tuple(gram))) or (self._table.get(gram) if self._table else 0)

    def _extend(self, tokens: Sequence[int]) -> None:
        """Index n-grams that have a token after them, which the final ones do not yet."""
        end = min(len(tokens) - 1, self._indexed + SLICE)
        if end - self._indexed >= BULK:
            self._table = self._table or _Table(len(tokens) * len(SIZES))
            start = max(self._indexed + 1 - max(SIZES), 0)
            self._table.add(tokens[start:end], start)
        else:
            for size in SIZES:
                start = max(self._indexed + 1 - size, 0)
                window = tokens[start:end]
                grams = zip(*(window[shift:] for shift in range(size)), strict=False)
                self._after.update(zip(map(hash, grams), range(start + size, end + 1), strict=True))
        self._indexed = end


class _Table:
    """Positions by an n-gram's hash. A collision loses the earlier one, and with it one guess."""

    def __init__(self, count: int) -> None:
        bits = (4 * count).bit_length()
        self._shift = 64 - bits
        self._after = np.zeros(1 << bits, np.int32)

    def add(self, window: Sequence[int], start: int) -> None:
        ids = np.array(window, np.uint64) + 1
        hashes = np.zeros(len(ids) + 1, np.uint64)
        for size in range(1, max(SIZES) + 1):
            hashes = (hashes[:-1] + ids[size - 1 :]) * _MIX
            if size in SIZES:
                self._after[hashes >> self._shift] = np.arange(len(hashes)) + start + size

    def get(self, gram: Sequence[int]) -> int:
        mixed = 0
        for token in gram:
            mixed = (mixed + token + 1) * _MIX % 2**64
        return int(self._after[mixed >> self._shift])


class PromptLookup(Strategy):
    id = "prompt-lookup"
    capabilities = ("block", "host-compatible")
    certificates = invariant(id, "block")

    def propose(self, rows: Sequence[DraftRow]) -> list[list[int]]:
        return [_index(row).continuation(row.tokens, row.limit) for row in rows]

    def forecast(self, row: DraftRow) -> tuple[float, None]:
        return CHANCES[min(_index(row).matched, len(CHANCES) - 1)], None


def _index(row: DraftRow) -> Index:
    index: Index = row.state or Index()
    row.state = index
    index.update(row.tokens)
    return index


def _match_length(tokens: Sequence[int], source: int) -> int:
    most = min(source, len(CHANCES))
    pairs = zip(tokens[source - most : source][::-1], tokens[-most:][::-1], strict=True)
    return next((length for length, (a, b) in enumerate(pairs) if a != b), most)
