"""A slab: the keys and values of one or more sessions, one array a layer."""

from collections.abc import Iterable, Sequence

import mlx.core as mx

from mlxrt.kv.cache import Cache, Parts
from mlxrt.kv.layout import KVLayout


class Slab:
    """`arrays[leaf]` holds that leaf's parts. Token n is in cell n, or n modulo the ring's size.

    Arrays are changed by item assignment only. That rebinds the Python object, so whoever else
    holds the object (a pass's output, say) does not keep the old buffer and force a copy.
    """

    def __init__(self, layout: KVLayout, slots: int, capacity: int) -> None:
        self.layout = layout
        self.capacity = capacity
        self.slots: list[Cache | None] = [None] * slots
        self.arrays: list[list[mx.array]] = [[] for _ in layout.leaves]
        self.nbytes = slots * layout.slot_bytes(capacity)

    @property
    def members(self) -> list[Cache]:
        return [cache for cache in self.slots if cache is not None]

    def fill(self, index: int, runs: Iterable[Sequence[Cache]]) -> None:
        """Allocate one leaf and copy into it, from slot 0, runs of neighbours in other slabs."""
        leaf = self.layout.leaves[index]
        self.arrays[index] = [
            mx.zeros((len(self.slots), heads, leaf.cells(self.capacity), width), dtype)
            for heads, width, dtype in leaf.parts
        ]
        slot = 0
        for run in runs:
            self.copy_in(index, slot, run)
            slot += len(run)

    def copy_in(self, index: int, slot: int, run: Sequence[Cache]) -> None:
        source, first = run[0].slab, run[0].slot
        cells = self.layout.leaves[index].cells(max(cache.length for cache in run))
        if source is not None and cells:
            for array, old in zip(self.arrays[index], source.arrays[index], strict=True):
                # An update of a whole array is not a copy, and would leave a view of `old`.
                rows = old[first : first + len(run), :, :cells]
                whole = rows.shape == array.shape
                array[slot : slot + len(run), :, :cells] = mx.array(rows) if whole else rows

    def write(self, index: int, slot: int, start: int, parts: Sequence[mx.array]) -> None:
        """Store tokens from offset `start` on; a ring keeps only those that fit."""
        ring, count = self.layout.leaves[index].ring, parts[0].shape[2]
        if ring is None or start % ring + count <= ring:
            cell = start if ring is None else start % ring
            for array, part in zip(self.arrays[index], parts, strict=True):
                array[slot : slot + 1, :, cell : cell + count] = part
            return
        first = max(count - ring, 0)
        wrap = min(first + ring - (start + first) % ring, count)
        for begin, end in ((first, wrap), (wrap, count)):
            if begin < end:
                self.write(index, slot, start + begin, [p[:, :, begin:end] for p in parts])

    def read(self, indices: Iterable[int], slot: int, length: int) -> Parts:
        """Evaluated copies of the cells in use. A live view would force a copy of the slab."""
        parts: Parts = {}
        for index in indices:
            cells = self.layout.leaves[index].cells(length)
            parts[index] = [mx.array(a[slot : slot + 1, :, :cells]) for a in self.arrays[index]]
        mx.eval(list(parts.values()))
        return parts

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
    assert caches[0].slab is not None
    array = caches[0].slab.arrays[index][0]
    cells = [max(cache.length - 1, 0) % array.shape[2] for cache in caches]
    return array[mx.array([cache.slot for cache in caches]), :, mx.array(cells)]
