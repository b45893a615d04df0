"""A slab: the keys and values of one or more sessions, one array a layer."""

from collections.abc import Iterable, Sequence

import mlx.core as mx

from mlxrt.kv.cache import Cache
from mlxrt.kv.layout import KVLayout
from mlxrt.kv.shared import Parts, SharedPrefix, joined


class Slab:
    """`arrays[leaf]` holds that leaf's parts, for the tokens after `prefix`; see `Leaf.cell`.

    Arrays are changed by item assignment only. That rebinds the Python object, so whoever else
    holds the object (a pass's output, say) does not keep the old buffer and force a copy.
    """

    def __init__(self, layout: KVLayout, slots: int, capacity: int, prefix: SharedPrefix) -> None:
        self.layout = layout
        self.capacity = capacity  # in tokens, counting those of the prefix
        self.prefix = prefix
        self.slots: list[Cache | None] = [None] * slots
        self.arrays: list[list[mx.array]] = [[] for _ in layout.leaves]
        self.nbytes = slots * layout.slot_bytes(capacity, prefix.length)

    @property
    def members(self) -> list[Cache]:
        return [cache for cache in self.slots if cache is not None]

    def fill(self, index: int, runs: Iterable[Sequence[Cache]]) -> None:
        """Allocate one leaf and copy into it, from slot 0, runs of neighbours in other slabs."""
        leaf = self.layout.leaves[index]
        cells = leaf.cells(self.capacity, self.prefix.length)
        self.arrays[index] = [
            mx.zeros((len(self.slots), heads, cells, width), dtype)
            for heads, width, dtype in leaf.parts
        ]
        slot = 0
        for run in runs:
            self.copy_in(index, slot, run)
            slot += len(run)

    def copy_in(self, index: int, slot: int, run: Sequence[Cache]) -> None:
        source = run[0].slab
        first = run[0].slot
        leaf = self.layout.leaves[index]
        rows = slice(slot, slot + len(run))
        if source is None or not leaf.plain:
            return
        end = leaf.cells(max(cache.length for cache in run), self.prefix.length)
        # The source's cells follow on from ours, unless it shares more or less than we do.
        cell = 0 if leaf.ring else -self.prefix.length
        own = [array[first : first + len(run)] for array in source.arrays[index]]
        for piece in (*source.prefix.read(index), own):
            start = max(cell, 0)
            stop = min(cell + piece[0].shape[2], end)
            for array, old in zip(self.arrays[index], piece, strict=True) if start < stop else ():
                part = old[:, :, start - cell : stop - cell]
                # An update of a whole array is not a copy, and would leave a view of `old`.
                array[rows, :, start:stop] = mx.array(part) if part.shape == array.shape else part
            cell += piece[0].shape[2]

    def write(self, index: int, slot: int, start: int, parts: Sequence[mx.array]) -> None:
        """Store tokens from offset `start` on; a ring keeps only those that fit."""
        leaf = self.layout.leaves[index]
        ring = leaf.ring
        count = parts[0].shape[2]
        if ring is None or start % ring + count <= ring:
            cell = leaf.cell(start, self.prefix.length)
            for array, part in zip(self.arrays[index], parts, strict=True):
                array[slot : slot + 1, :, cell : cell + count] = part
            return
        first = max(count - ring, 0)
        wrap = min(first + ring - (start + first) % ring, count)
        for begin, end in ((first, wrap), (wrap, count)):
            if begin < end:
                self.write(index, slot, start + begin, [p[:, :, begin:end] for p in parts])

    def copy_of(self, index: int, slot: int, length: int) -> Sequence[mx.array]:
        """A slot's own cells, up to token `length`. A live view would force a copy of the slab."""
        cells = self.layout.leaves[index].cells(length, self.prefix.length)
        return [mx.array(array[slot : slot + 1, :, :cells]) for array in self.arrays[index]]

    def read(self, indices: Iterable[int], slot: int, length: int) -> Parts:
        """Evaluated copies of the cells in use, with those that are shared."""
        parts: Parts = {
            index: joined([*self.prefix.read(index), self.copy_of(index, slot, length)])
            for index in indices
        }
        mx.eval(list(parts.values()))
        return parts

    def runs(self, index: int, slot: int, length: int) -> list[Sequence[mx.array]]:
        """Each part of a leaf as views of its cells in use, the shared ones first.

        They are copies only where other slots would go on being written.
        """
        cells = self.layout.leaves[index].cells(length, self.prefix.length)
        own: Sequence[mx.array] = [array[:, :, :cells] for array in self.arrays[index]]
        if len(self.slots) > 1:
            own = self.copy_of(index, slot, length)
        return list(zip(*self.prefix.read(index), own, strict=True))

    def put_back(self, slot: int, parts: Parts) -> None:
        """The inverse of `read`. Cells beyond this slab's capacity cannot be in use."""
        for index, saved in parts.items():
            for array, part in zip(self.arrays[index], saved, strict=True):
                cells = min(part.shape[2], array.shape[2])
                array[slot : slot + 1, :, :cells] = part[:, :, :cells]


def cells_before(caches: Sequence[Cache], index: int) -> mx.array:
    """What a leaf of one part holds for the last token of each cache, [caches, heads, width].

    The caches are in one slab. An empty one gives its first cell.
    """
    slab = caches[0].slab
    assert slab is not None
    array = slab.arrays[index][0]
    leaf = slab.layout.leaves[index]
    cells = [leaf.cell(max(cache.length - 1, 0), slab.prefix.length) for cache in caches]
    rows = array[mx.array([cache.slot for cache in caches]), :, mx.array(cells)]
    if min(cells) >= 0:
        return rows
    last_shared = slab.prefix.read(index)[-1][0][:, :, -1]
    return mx.where(mx.array(cells)[:, None, None] < 0, last_shared, rows)
