"""KV that several caches refer to: the start of their full-attention layers, never changed."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import mlx.core as mx

Parts = dict[int, Sequence[mx.array]]  # by layer index, each [1, heads, cells, width]


@dataclass(eq=False)
class SharedKV:
    """The cells of the tokens from `start` on. It is freed when its last user leaves."""

    start: int
    layers: Parts
    nbytes: int
    users: int = 0


@dataclass(frozen=True)
class SharedPrefix:
    """The first `length` tokens of a cache. Each piece is used up to the start of the next."""

    pieces: tuple[SharedKV, ...] = ()
    length: int = 0

    def cut(self, length: int) -> SharedPrefix:
        if length >= self.length:
            return self
        return SharedPrefix(tuple(each for each in self.pieces if each.start < length), length)

    def read(self, index: int) -> list[Sequence[mx.array]]:
        """A layer's parts, piece by piece. A ring has none."""
        if not self.pieces or index not in self.pieces[0].layers:
            return []
        ends = [*(piece.start for piece in self.pieces[1:]), self.length]
        return [
            [part[:, :, : end - piece.start] for part in piece.layers[index]]
            for piece, end in zip(self.pieces, ends, strict=True)
        ]


def joined(pieces: Sequence[Sequence[mx.array]]) -> list[mx.array]:
    """One layer's parts, from consecutive runs of its cells."""
    return [mx.concatenate(list(runs), axis=2) for runs in zip(*pieces, strict=True)]
