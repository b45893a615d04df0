"""The owner of every session's cache. All changes go through it, and none depends on a clock."""

import itertools
import sys
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import mlx.core as mx

from mlxrt.errors import InvalidArgument
from mlxrt.kv import portable
from mlxrt.kv.cache import Cache, DraftUndo, Snapshot
from mlxrt.kv.layout import SLACK, KVLayout
from mlxrt.kv.placement import Placement
from mlxrt.kv.shared import SharedKV, SharedPrefix
from mlxrt.kv.snapshots import MAX_SNAPSHOTS, SnapshotCounts, essential, thinned
from mlxrt.kv.state import arrays_in, detached
from mlxrt.kv.state_batches import StateBatches, state_of

__all__ = ["Cache", "Store"]

_SNAPSHOT_SPACINGS = (512, 2048)  # in tokens, for the smallest snapshots and for the largest


class Store:
    """With `batches`, sessions that decode together share slabs and batch their state."""

    exportable = True
    keeps_order = False  # of the decoding rows, even where their slots are in another

    def __init__(self, layout: KVLayout, *, batches: bool) -> None:
        self.layout = layout
        self.batches = batches
        self.limit = sys.maxsize
        self.format = portable.format_of(layout)
        self.needs_snapshots = bool(layout.rings or layout.blank_state)
        self.bytes_per_token = layout.slot_bytes(1) + layout.state_bytes_per_token
        self.snapshot_bytes = layout.state_bytes + sum(
            layout.layers[index].cell_bytes * ring for index, ring in layout.rings.items()
        )
        self._ids = itertools.count()
        self._caches: dict[int, Cache] = {}
        # Running totals, so that idle caches cost a step nothing.
        self._state_batches = StateBatches()
        self._tokens = 0
        self._snapshots = SnapshotCounts()
        store = weakref.proxy(self)
        self._placement = Placement(layout, lambda: store.limit - store._bytes_outside_slabs())

    @property
    def nbytes(self) -> int:
        return self._placement.nbytes + self._bytes_outside_slabs()

    @property
    def shared_bytes(self) -> int:
        return self._placement.shared_bytes

    def bytes_for(self, tokens: int, shared: int = 0) -> int:
        return self.layout.bytes_for(tokens, shared)

    def working_bytes(self, lengths: Sequence[int]) -> int:
        """What a pass may hold twice: one layer while slabs are rebuilt, and the old state."""
        layout = self.layout
        state = layout.state_bytes * len(lengths) + layout.state_bytes_per_token * sum(lengths)
        return 2 * sum(map(layout.capacity, lengths)) * layout.widest_cell + state

    def new(self) -> Cache:
        cache = Cache(next(self._ids), self.layout)
        self._caches[cache.id] = cache
        return cache

    def fork(self, cache: Cache, length: int) -> Cache:
        """The child refers to the same shared prefix, and copies the rest."""
        source = self._source(cache, length)
        child = self.new()
        if source is None:
            return child
        self._set_length(child, length)
        self._snapshots.assign(child, cache.snapshots)
        child.shifts = cache.shifts
        child.reach = cache.reach
        child.prefix = cache.prefix.cut(length)
        try:
            if source is cache and self.layout.blank_state:
                self._state_batches.assign(state_of(cache), [child])
            self._fit_state_batches()
            self._placement.copy(cache, child)
            self._return_to(child, length, source)
            self.shrink(child)
        except BaseException:
            self.release(child)
            raise
        return child

    def cut(self, cache: Cache, length: int) -> None:
        source = self._source(cache, length)
        if source is None:
            self._empty(cache)
        else:
            self._return_to(cache, length, source)

    def share(self, cache: Cache, length: int) -> None:
        """Lengthen the cache's shared prefix to `length` tokens."""
        start = cache.prefix.length
        if cache.slab is None or not start < length <= cache.length:
            raise InvalidArgument(f"this cache has no tokens of its own up to {length}")
        layers = {i: cache.slab.copy_of(i, cache.slot, length) for i in self.layout.full}
        piece = SharedKV(start, layers, self.layout.shared_bytes(length - start))
        self._set_prefix(cache, SharedPrefix((*cache.prefix.pieces, piece), length))

    def refer(self, cache: Cache, other: Cache, length: int) -> None:
        """Refer to up to `length` tokens of `other`'s shared prefix, which are `cache`'s too.

        With a `length` of 0, `cache` gets a copy of all that it shared.
        """
        self._set_prefix(cache, other.prefix.cut(min(length, cache.length)))

    def snapshot(self, cache: Cache) -> None:
        kept = cache.snapshots
        is_kept = any(each.length == cache.length for each in kept)
        if not self.needs_snapshots or not cache.length or is_kept:
            return
        coming = Snapshot(cache.length, cache.reach, {}, [], 0)
        self._snapshots.assign(
            cache, thinned([*kept, coming], self.snapshot_spacing(cache.length))[:-1]
        )
        self._placement.fit(self.snapshot_bytes)
        snapshot = self._capture(cache, self.layout.rings)
        mx.eval(arrays_in(snapshot.state))
        self._snapshots.assign(cache, [*cache.snapshots, snapshot])
        self.fit()

    @property
    def most_arrays_per_cache(self) -> int:
        arrays = sum(len(layer.parts) for layer in self.layout.layers)
        arrays += len(self.layout.state_shapes)
        versions = 1 + MAX_SNAPSHOTS if self.needs_snapshots else 1
        return max(arrays, 1) * versions

    def snapshot_spacing(self, length: int) -> int:
        """A tenth of the length. If it is short, enough that snapshots do not dwarf the KV."""
        least, most = _SNAPSHOT_SPACINGS
        as_large = self.snapshot_bytes // max(self.bytes_per_token, 1)
        return max(length // 10, min(as_large, most), least)

    def drop_extra_snapshots(self, cache: Cache) -> None:
        self._snapshots.assign(cache, essential(cache.snapshots))

    def accept(self, cache: Cache, path: Sequence[int]) -> None:
        """Keep only the rows `path` of the tentative segment that `cache` has just run."""
        draft = cache.draft
        cache.draft = None
        if draft is None or cache.slab is None:
            raise InvalidArgument("there is no tentative segment to accept")
        start = draft.before.length
        count = len(path)
        if start + count == cache.length:
            return
        if start + count == 0:
            self._empty(cache)
            return
        cache.length = start
        if draft.before.layers:
            cache.slab.put_back(cache.slot, draft.before.layers)
            cache.reach = max(draft.before.reach, start + count)
        if draft.before.state:
            self._state_batches.assign(draft.before.state, [cache])
        if count:
            for replay in draft.replays:
                replay(count)
        if count and (draft.before.layers or path[-1] != count - 1):
            rows = mx.array(list(path))
            for index, parts in draft.rows.items():
                cache.slab.write(index, cache.slot, start, [mx.take(p, rows, 2) for p in parts])
        self._set_length(cache, start + count)

    def shrink(self, cache: Cache) -> None:
        """Give `cache` the smallest slab and state that hold it, with no neighbours."""
        if cache.state_batch is not None:
            self._state_batches.assign(state_of(cache), [cache])
            mx.eval(arrays_in(cache.state_batch.state))
            self._fit_state_batches()
        if cache.slab is not None:
            self._placement.isolate(cache)
            mx.eval(cache.slab.arrays)

    def release(self, cache: Cache) -> None:
        self._empty(cache)
        self._caches.pop(cache.id, None)

    def discard(self, caches: Iterable[Cache]) -> None:
        """Empty them, and all that share an array with them."""
        spoilt = []
        for cache in caches:
            spoilt.append(cache)
            if cache.slab:
                spoilt += cache.slab.members
            if cache.state_batch:
                spoilt += filter(None, cache.state_batch.members)
        for cache in spoilt:
            self._empty(cache)

    def fit(self) -> None:
        if self.nbytes > self.limit:
            self._fit_state_batches()
            self._placement.fit()

    def export_views(self, cache: Cache) -> tuple[dict[str, portable.Runs], dict[str, Any]]:
        """The cache, uncopied. If it runs while the views live, MLX copies it then."""
        slab = cache.slab
        layers = range(len(self.layout.layers))
        cells = {i: slab.runs(i, cache.slot, cache.length) for i in layers} if slab else {}
        points = [*cache.snapshots, self._capture(cache, ())]
        return portable.export(self.format, points, cells, cache.shifts)

    def restore(self, arrays: Mapping[str, mx.array], meta: Mapping[str, Any]) -> Cache:
        """Arrays that the caller does not keep are freed as they are copied, a layer at a time."""
        (*snapshots, whole), shifts = portable.restore(self.layout, arrays, meta)
        del arrays
        cache = self.new()
        if not whole.length:
            return cache
        self._set_length(cache, whole.length)
        self._snapshots.assign(cache, snapshots)
        cache.shifts = shifts
        try:
            self._placement.isolate(cache)
            self._return_to(cache, whole.length, whole)
            whole.layers.clear()
            assert cache.slab
            for parts in cache.slab.arrays:
                mx.eval(parts)
            self.shrink(cache)
        except BaseException:
            self.release(cache)
            raise
        return cache

    def prepare(self, lengths: Mapping[Cache, int], decoding: Sequence[Cache]) -> list[Cache]:
        """Make room for a pass that adds `lengths`. Returns `decoding` in slab and slot order."""
        if any(c.draft is not None or self._caches.get(c.id) is not c for c in lengths):
            raise InvalidArgument("a cache was released, or has a draft to accept first")
        for cache, length in lengths.items():
            self._set_need(cache, cache.length + length)
            if self.layout.blank_state and cache.state_batch is None:
                self._state_batches.assign(detached(self.layout.blank_state), [cache])
        for cache in lengths:
            self._placement.grow(cache)
        if self.batches:
            self._placement.regroup([c for c in decoding if c.length >= c.alone_until])
        self.fit()
        ordered = list(decoding) if self.keeps_order else _in_slot_order(decoding)
        if self.layout.blank_state:
            self._batch_states(lengths, ordered if self.batches else [])
        return ordered

    def keep_apart(self, cache: Cache, tokens: int) -> None:
        """Keep `cache` out of shared slabs until it is `tokens` longer."""
        cache.alone_until = cache.length + tokens
        if cache.slab is not None and len(cache.slab.slots) > 1:
            self._placement.isolate(cache)

    def begin_draft(self, cache: Cache, length: int) -> None:
        overwritten_rings = self.layout.rings if length > SLACK else ()
        cache.draft = DraftUndo(self._capture(cache, overwritten_rings))

    def _batch_states(self, running: Iterable[Cache], together: list[Cache]) -> None:
        if together:
            self._state_batches.join(together)
        batched = set(together)
        for cache in running:
            if cache not in batched:
                self._state_batches.join([cache])
        self._state_batches.compact()

    def _fit_state_batches(self) -> None:
        if self.nbytes > self.limit:
            self._state_batches.compact()

    def _bytes_outside_slabs(self) -> int:
        state = self._state_batches.rows * self.layout.state_bytes
        return state + self._tokens * self.layout.state_bytes_per_token + self._snapshots.nbytes

    def _set_length(self, cache: Cache, length: int) -> None:
        cache.length = length
        self._set_need(cache, length)

    def _set_need(self, cache: Cache, need: int) -> None:
        if need < cache.need:
            self._placement.note_padding(cache)
        self._tokens += need - cache.need
        cache.need = need

    def _set_prefix(self, cache: Cache, prefix: SharedPrefix) -> None:
        if prefix != cache.prefix:
            cache.prefix = prefix
            try:
                self._placement.isolate(cache)
            except BaseException:
                self._empty(cache)
                raise

    def _capture(self, cache: Cache, layers: Iterable[int]) -> Snapshot:
        parts = cache.slab.read(layers, cache.slot, cache.length) if cache.slab and layers else {}
        return portable.snapshot_of(cache.length, cache.reach, parts, state_of(cache))

    def _source(self, cache: Cache, length: int) -> Cache | Snapshot | None:
        if cache.draft is not None and length:
            raise InvalidArgument("this cache has a draft to accept first")
        if cache.reusable(length) != length:
            raise InvalidArgument(f"a cache of {cache.length} tokens cannot return to {length}")
        return cache.source_of(length) if length else None

    def _return_to(self, cache: Cache, length: int, source: Cache | Snapshot) -> None:
        self._set_length(cache, length)
        self._set_prefix(cache, cache.prefix.cut(length))
        if isinstance(source, Snapshot) and cache.slab is not None:
            cache.slab.put_back(cache.slot, source.layers)
            cache.reach = source.reach
            if source.state:
                self._state_batches.assign(detached(source.state), [cache])
        cache.alone_until = 0
        cache.shifts = [shift for shift in cache.shifts if shift[0] <= length]
        self._snapshots.assign(cache, [s for s in cache.snapshots if s.length <= length])

    def _empty(self, cache: Cache) -> None:
        self._placement.vacate(cache)
        self._state_batches.leave(cache)
        self._set_length(cache, 0)
        self._snapshots.assign(cache, [])
        cache.reach = 0
        cache.alone_until = 0
        cache.shifts = []
        cache.draft = None
        cache.prefix = SharedPrefix()


def _in_slot_order(caches: Sequence[Cache]) -> list[Cache]:
    slabs = {cache.slab: None for cache in caches if cache.slab}
    wanted = set(caches)
    return [member for slab in slabs for member in slab.members if member in wanted]
