"""A slab: the keys and values of one or more sessions, one array a layer."""

from collections.abc import Iterable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import mlx.core as mx

from mlxrt.kv.layout import KVLayout
from mlxrt.kv.shared import Parts, SharedPrefix, joined

Member = TypeVar("Member")  # a `Cache`, which knows its slab and its slot


class SlotRun(NamedTuple):
    """Neighbouring slots to copy, up to token `length`. Caches that are empty have no slab."""

    slab: "Slab[Any] | None"
    first: int
    slots: int
    length: int


class Slab(Generic[Member]):
    """`arrays[i]` holds layer i's parts, for the tokens after `prefix`; see `LayerCache.cell`.

    Arrays are changed by item assignment only. That rebinds the Python object, so whoever else
    holds the object (a pass's output, say) does not keep the old buffer and force a copy.
    """

    def __init__(self, layout: KVLayout, slots: int, capacity: int, prefix: SharedPrefix) -> None:
        self.layout = layout
        self.capacity = capacity  # in tokens, counting those of the prefix
        self.prefix = prefix
        self.slots: list[Member | None] = [None] * slots
        self.arrays: list[list[mx.array]] = [[] for _ in layout.layers]
        self.nbytes = slots * layout.slot_bytes(capacity, prefix.length)

    @property
    def members(self) -> list[Member]:
        return [member for member in self.slots if member is not None]

    def fill(self, index: int, runs: Iterable[SlotRun]) -> None:
        """Allocate one layer and copy into it, from slot 0, runs of neighbours in other slabs."""
        layer = self.layout.layers[index]
        cells = layer.cells(self.capacity, self.prefix.length)
        self.arrays[index] = [
            mx.zeros((len(self.slots), heads, cells, width), dtype)
            for heads, width, dtype in layer.parts
        ]
        slot = 0
        for run in runs:
            self.copy_in(index, slot, run)
            slot += run.slots

    def copy_in(self, index: int, slot: int, run: SlotRun) -> None:
        source = run.slab
        layer = self.layout.layers[index]
        if source is None or not layer.plain:
            return
        rows = slice(slot, slot + run.slots)
        end = layer.cells(run.length, self.prefix.length)
        # The source's cells follow on from ours, unless it shares more or less than we do.
        cell = 0 if layer.ring else -self.prefix.length
        own = [array[run.first : run.first + run.slots] for array in source.arrays[index]]
        for piece in (*source.prefix.read(index), own):
            piece_cells = piece[0].shape[2]
            start = max(cell, 0)
            stop = min(cell + piece_cells, end)
            if start < stop:
                for array, old in zip(self.arrays[index], piece, strict=True):
                    part = old[:, :, start - cell : stop - cell]
                    if part.shape == array.shape:
                        part = mx.array(part)  # or the update would be no copy, but a view of `old`
                    array[rows, :, start:stop] = part
            cell += piece_cells

    def write(self, index: int, slot: int, start: int, parts: Sequence[mx.array]) -> None:
        """Store tokens from offset `start` on; a ring keeps only those that fit."""
        layer = self.layout.layers[index]
        ring = layer.ring
        count = parts[0].shape[2]
        if ring is None or start % ring + count <= ring:
            cell = layer.cell(start, self.prefix.length)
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
        cells = self.layout.layers[index].cells(length, self.prefix.length)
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
        """Each part of a layer as views of its cells in use, the shared ones first.

        They are copies only where other slots would go on being written.
        """
        cells = self.layout.layers[index].cells(length, self.prefix.length)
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
