"""A session's handle on its storage, and the earlier lengths that it can return to."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx

from mlxrt.kv.layout import SLACK, KVLayout
from mlxrt.kv.shared import Parts, SharedPrefix
from mlxrt.kv.slab import Slab
from mlxrt.kv.state import map_state


@dataclass(frozen=True, eq=False)
class Snapshot:
    """Rings and state as they were at `length`. Never changed, so forks share it."""

    length: int
    reach: int
    layers: Parts
    state: list[Any]
    nbytes: int


@dataclass
class DraftUndo:
    """What it takes to keep only some rows of a tentative segment."""

    before: Snapshot  # has rings only if the segment is longer than their slack
    rows: Parts = field(default_factory=dict)  # the segment's KV, where it must be written again
    replays: list[Callable[[int], object]] = field(default_factory=list)  # feed the first n rows


class Cache:
    """A passive handle: only `Store` and `PackedModel.run` change it.

        0      prefix.length        length       need        slab.capacity
        ├───────────┼─────────────────┼───────────┼────────────────┤
          shared      its slot's KV     the next     padding
                                        pass's

    A ring keeps only its newest cells. `reach` passes `length` when tokens are taken back, as the
    cells that they overwrote are lost.
    """

    def __init__(self, cache_id: int, layout: KVLayout) -> None:
        self.id = cache_id
        self._layout = layout
        self.length = 0
        self.need = 0  # the length after the pass being prepared
        self.reach = 0  # how far the rings have been written, counting tokens since taken back
        self.shifts: list[tuple[int, int]] = []  # (offset, position minus offset from there on)
        self.snapshots: list[Snapshot] = []
        self.draft: DraftUndo | None = None
        self.prefix = SharedPrefix()  # its slot holds the tokens after these
        self.slab: Slab[Cache] | None = None
        self.slot = 0
        self.state_batch: StateBatch | None = None
        self.alone_until = 0  # joins no shared slab before this length

    @property
    def nbytes(self) -> int:
        """Its size as a copy that shares nothing."""
        return self._layout.bytes_for(self.length) + sum(s.nbytes for s in self.snapshots)

    def position(self, offset: int) -> int:
        """The position of the text token at `offset`; they differ after some images."""
        for start, shift in reversed(self.shifts):
            if start <= offset:
                return offset + shift
        return offset

    def reusable(self, length: int) -> int:
        """The longest prefix, up to `length`, that this cache can be cut or forked to."""
        length = max(min(length, self.length), 0)
        if self.source_of(length) is not None:
            return length
        return max((s.length for s in self.snapshots if s.length <= length), default=0)

    def source_of(self, length: int) -> Cache | Snapshot | None:
        """Whichever still holds the rings and state for `length`."""
        ring = self._layout.smallest_ring
        sources: list[Cache | Snapshot] = [self, *self.snapshots]
        for source in sources:
            if length == source.length:
                return source
            rings_are_intact = ring is None or source.reach <= max(ring, length + SLACK + 1)
            # Recurrent state has only its own length.
            if length < source.length and rings_are_intact and not self._layout.blank_state:
                return source
        return None


class StateBatch:
    """State whose batch rows belong to `members`. A row whose owner has left is None."""

    def __init__(self, state: list[Any], members: Sequence[Cache]) -> None:
        self.state = state
        self.members: list[Cache | None] = list(members)

    def rows(self, start: int, end: int) -> list[Any]:
        if end - start == len(self.members):
            return self.state
        return map_state(lambda array: array[start:end], self.state)


def cells_before(caches: Sequence[Cache], index: int) -> mx.array:
    """What a layer of one part holds for the last token of each cache, [caches, heads, width].

    The caches are in one slab. An empty one gives its first cell.
    """
    slab = caches[0].slab
    assert slab is not None
    array = slab.arrays[index][0]
    layer = slab.layout.layers[index]
    cells = [layer.cell(max(cache.length - 1, 0), slab.prefix.length) for cache in caches]
    rows = array[mx.array([cache.slot for cache in caches]), :, mx.array(cells)]
    if min(cells) >= 0:
        return rows
    last_shared = slab.prefix.read(index)[-1][0][:, :, -1]
    return mx.where(mx.array(cells)[:, None, None] < 0, last_shared, rows)
