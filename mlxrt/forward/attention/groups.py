"""The rows of a pass that are attended to together: their writes, reads and masks."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import mlx.core as mx
import numpy as np

from mlxrt.forward.segment import Segment
from mlxrt.kv.cache import Cache
from mlxrt.kv.layout import SLACK, LayerCache
from mlxrt.kv.slab import Slab
from mlxrt.system import device

MaskValue = mx.array | str | None


class Rows:
    """Consecutive rows of a packed [T, 1] pass, as a batch of single tokens."""

    length = 1

    def __init__(self, first: int, count: int, caches: Sequence[Cache]) -> None:
        self.first = first
        self.count = count
        self.caches = caches
        self._owners: Sequence[int] = range(len(caches))  # a cache for each row that `take` gives

    @cached_property
    def offset(self) -> int | mx.array:
        return _offset([self.caches[row] for row in self._owners])

    @property
    def taken(self) -> list[int]:
        """The rows of the pass that lie on the first axis of what `take` gives."""
        return [self.first + row for row in self._owners]

    @property
    def state(self) -> list[Any]:
        state_batch = self.caches[0].state_batch
        return state_batch.state if state_batch else []

    def cut(self, x: mx.array, axis: int) -> mx.array:
        """These rows of `x`; a run lays them along `axis`."""
        return x if x.shape[0] == self.count else x[self.first : self.first + self.count]

    def take(self, x: mx.array, axis: int) -> mx.array:
        """`cut`, in the shape that this group's keys have."""
        return self.cut(x, axis)

    def give(self, y: mx.array, axis: int) -> mx.array:
        """The inverse of `take`."""
        return y


class Group(Rows):
    """Rows whose keys and values are in one slab."""

    def __init__(self, first: int, count: int, caches: Sequence[Cache]) -> None:
        super().__init__(first, count, caches)
        assert caches[0].slab is not None
        self.slab: Slab[Cache] = caches[0].slab
        self.slots = slice(caches[0].slot, caches[-1].slot + 1)
        self._shared = self.slab.prefix.length
        self.fetched: dict[int, tuple[mx.array, mx.array]] = {}
        self.joined: dict[int, Sequence[mx.array]] = {}  # rings as read before they were written
        self._masks: dict[tuple[int | None, int | None, bool], MaskValue] = {}

    def write(self, index: int, layer: LayerCache, parts: Sequence[mx.array]) -> None:
        raise NotImplementedError

    def read(self, index: int, layer: LayerCache) -> Sequence[mx.array]:
        """The group's own cells, which follow those of its slab's shared prefix."""
        raise NotImplementedError

    def mask(self, layer: LayerCache, window: int | None, as_array: bool = False) -> MaskValue:
        """The mask for what `read` returns. Layers of a kind share it.

        Our own attention is told "causal" also where it must add the window itself.
        """
        key = (layer.window, window, as_array)
        if key not in self._masks:
            self._masks[key] = self._mask(layer, window or layer.window, as_array)
        return self._masks[key]

    def _mask(self, layer: LayerCache, window: int | None, as_array: bool) -> MaskValue:
        raise NotImplementedError


class DecodeGroup(Group):
    """One token each for caches in ascending slots. Slots between are attended to in vain.

    With `routed`, only our own attention sees the keys.
    """

    def __init__(self, first: int, caches: Sequence[Cache], routed: bool) -> None:
        super().__init__(first, len(caches), caches)
        # The CPU's quantised product copies an operand that is not contiguous.
        self._reads_slack = routed and device.has_cpu_settings()
        self._starts = [cache.length for cache in caches]
        self._end = max(self._starts) + 1
        self._spread: mx.array | None = None  # a row for each slot, the empty ones included
        self._pick: mx.array | None = None  # the slot of each row
        if self.slots.stop - self.slots.start > self.count:
            slots = np.array([cache.slot - self.slots.start for cache in caches])
            self._owners = np.searchsorted(slots, np.arange(slots[-1] + 1)).tolist()
            self._spread = mx.array(self._owners)
            self._pick = mx.array(slots.tolist())
        self._even = self._pick is None and min(self._starts) + 1 == self._end
        self._indices: dict[tuple[int | None, int], tuple[mx.array, ...]] = {}

    def take(self, x: mx.array, axis: int) -> mx.array:
        x = self.cut(x, axis)
        return x if self._spread is None else x[self._spread]

    def give(self, y: mx.array, axis: int) -> mx.array:
        return y if self._pick is None else y[self._pick]

    def write(self, index: int, layer: LayerCache, parts: Sequence[mx.array]) -> None:
        if self._even:
            cell = layer.cell(self._end - 1, self._shared)
            for array, part in zip(self.slab.arrays[index], parts, strict=True):
                array[self.slots, :, cell : cell + 1] = part
            return
        for array, part in zip(self.slab.arrays[index], parts, strict=True):
            rows, heads = part.shape[:2]
            if part.size:
                array[self._cells(layer, heads)] = (
                    part if rows == self.count else self.give(part, 2)
                )

    def read(self, index: int, layer: LayerCache) -> Sequence[mx.array]:
        cut = (self.slots, slice(None), slice(layer.cells(self._extent(layer), self._shared)))
        return [array[cut] for array in self.slab.arrays[index]]

    def _extent(self, layer: LayerCache) -> int:
        whole = layer.bits is not None and self._reads_slack
        return self.slab.layout.capacity(self._end, self._shared) if whole else self._end

    def _cells(self, layer: LayerCache, heads: int) -> tuple[mx.array, ...]:
        """Scatter indices, broadcast here once so that no layer's graph has to."""
        ring = layer.ring
        if (ring, heads) not in self._indices:
            indices = np.empty((3, self.count, heads, 1), np.int32)
            indices[0].T[:] = [cache.slot for cache in self.caches]
            indices[1] = np.arange(heads)[:, None]
            indices[2].T[:] = [layer.cell(start, self._shared) for start in self._starts]
            self._indices[ring, heads] = tuple(mx.array(index) for index in indices)
        return self._indices[ring, heads]

    def _mask(self, layer: LayerCache, window: int | None, as_array: bool) -> MaskValue:
        window = min(filter(None, (window, layer.window)), default=None)
        extent = self._extent(layer)
        is_within_window = window is None or self._end <= window
        if self._even and extent == self._end and is_within_window:
            return None
        starts = np.array(self._starts, np.int32)[self._owners, None, None, None]
        # Without a window, every row sees all of the shared prefix.
        cells = np.arange(0 if window else self._shared, layer.cells(extent), dtype=np.int32)
        visible: Any = cells <= starts
        if window is not None:
            ages = (starts - cells) % (layer.ring or extent)
            visible = ages < np.minimum(window, starts + 1)
        return mx.array(visible)


class SegmentGroup(Group):
    """The tokens of one segment, as a [1, n] sequence.

    Unless `routed`, a ring's keys are read oldest first, as a model that sees them may assume.
    """

    def __init__(self, first: int, segment: Segment, routed: bool) -> None:
        super().__init__(first, segment.length, [segment.cache])
        self.segment = segment
        self.length = segment.length
        self._start = segment.cache.length
        self._end = self._start + segment.length
        self._routed = routed
        self._joins = segment.length > (SLACK if routed else 1)

    def cut(self, x: mx.array, axis: int) -> mx.array:
        return self.give(super().cut(x, axis), axis)

    def give(self, y: mx.array, axis: int) -> mx.array:
        return y if self.length == 1 else y.swapaxes(0, axis)

    def write(self, index: int, layer: LayerCache, parts: Sequence[mx.array]) -> None:
        if layer.ring is not None and self._end > layer.ring and self._joins:
            # Writing would overwrite keys that the first rows need, so those are read first.
            oldest = self._oldest(layer)
            cell = oldest % layer.ring
            count = self._start - oldest
            cuts = (slice(cell, cell + count), slice(max(cell + count - layer.ring, 0)))
            self.joined[index] = [
                mx.concatenate([*(array[self.slots, :, cut] for cut in cuts), part], axis=2)
                for array, part in zip(self.slab.arrays[index], parts, strict=True)
            ]
        draft = self.segment.cache.draft
        if draft is not None and (self.segment.parents or index in draft.before.layers):
            draft.rows[index] = parts
        self.slab.write(index, self.slots.start, self._start, parts)

    def read(self, index: int, layer: LayerCache) -> Sequence[mx.array]:
        if index in self.joined:
            return self.joined[index]
        end = layer.cells(self._end, self._shared)
        cells = slice(0 if self._wraps(layer) else self._oldest(layer), end)
        return [array[self.slots, :, cells] for array in self.slab.arrays[index]]

    def _oldest(self, layer: LayerCache) -> int:
        return 0 if layer.window is None else max(self._start - layer.window + 1, 0)

    def _wraps(self, layer: LayerCache) -> bool:
        """Is the whole ring read as it lies?"""
        return layer.ring is not None and self._end > layer.ring and not self._joins

    def _mask(self, layer: LayerCache, window: int | None, as_array: bool) -> MaskValue:
        start = self._start
        end = self._end
        oldest = self._oldest(layer)
        blocks = [
            s
            for s in self.segment.spans
            if s.bidirectional and (window or not s.causal_in_full_layers)
        ]
        parents = self.segment.parents
        if not (blocks or parents or self._wraps(layer)):
            within_window = end - oldest <= (window or end)
            if within_window and self.length == 1:
                return None
            if (within_window or self._routed) and not as_array:
                return "causal"
        keys = mx.arange(oldest, end)
        if layer.ring is not None and self._wraps(layer):
            held = end - 1 - (end - 1 - np.arange(layer.ring, dtype=np.int32)) % layer.ring
            keys = mx.array(np.where(held < oldest, end, held))
        queries = np.arange(start, end, dtype=np.int32)
        if parents:
            ancestors = ancestry(parents)
            queries = start - 1 + ancestors.sum(axis=1, dtype=np.int32)
            keys = mx.concatenate([keys[:start], mx.array(queries)])
            visible = mx.pad(mx.array(ancestors), [(0, 0), (start, 0)], constant_values=True)
        else:
            newest = queries.copy()
            for span in blocks:
                newest[span.start - start : span.end - start] = span.end - 1
            visible = keys <= mx.array(newest[:, None])
        if window is None:
            return visible
        return visible & (keys > mx.array(queries[:, None] - window))


def _offset(caches: Sequence[Cache]) -> int | mx.array:
    positions = [cache.position(cache.length) for cache in caches]
    return positions[0] if len(positions) == 1 else mx.array(positions)


def ancestry(parents: Sequence[int]) -> np.ndarray:
    """[i, j] is true where row j is row i or one of its ancestors."""
    ancestors = np.eye(len(parents), dtype=bool)
    for row, parent in enumerate(parents):
        if parent >= 0:
            ancestors[row] |= ancestors[parent]
    return ancestors
