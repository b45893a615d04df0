"""Which sessions share a slab, and when slabs grow, merge and shrink."""

import sys
from collections.abc import Callable, Sequence

import mlx.core as mx

from mlxrt.kv.cache import Cache
from mlxrt.kv.layout import KVLayout
from mlxrt.kv.shared import SharedKV, SharedPrefix
from mlxrt.kv.slab import Slab

# Padding a session by this many tokens costs less than attending to it separately.
_CHEAP_PADDING = 128
# A longer session has a slab of its own. Uneven rows need a mask, which rules out Metal's fastest
# attention from this length on, and each join would copy gigabytes.
_LONGEST_BATCHED = 8192
# Copies are evaluated in batches of about this size: few waits, and little memory held twice.
_COPY_BYTES = 8 << 20


class Placement:
    """Keeps slabs and shared KV within `room()` bytes, if they would fit with no padding."""

    def __init__(self, layout: KVLayout, room: Callable[[], int]) -> None:
        self._layout = layout
        self._room = room
        # Latent attention, with one head of unlike keys and values, has no fused kernel to lose,
        # and takes about fifteen dispatches a layer for each slab.
        pairs = (leaf.plain for leaf in layout.leaves if len(leaf.plain) == 2)
        is_latent = any(keys.heads == 1 and keys.width != values.width for keys, values in pairs)
        self._longest_batched = sys.maxsize if is_latent else _LONGEST_BATCHED
        self._padded: dict[Slab, None] = {}  # the slabs that may be larger than they need be
        self.nbytes = 0
        self.shared_bytes = 0  # the part of `nbytes` that is in no slab

    def grow(self, cache: Cache) -> None:
        """Make space for `cache.need` tokens."""
        slab = cache.slab
        if slab is not None and slab.capacity >= self._layout.cells(cache.need):
            return
        members = [] if slab is None else slab.members
        if not (len(members) > 1 and self._alike(members) and self._gather(members)):
            self.isolate(cache)

    def regroup(self, decoding: Sequence[Cache]) -> None:
        """Bring sessions of like length together, and shrink slabs that are mostly padding."""
        slabs = {cache.slab: None for cache in decoding}
        if len(slabs) == 1 and (only := decoding[0].slab) and len(only.slots) == 1:
            return
        by_prefix: dict[SharedPrefix, list[Slab]] = {}
        for slab in filter(None, slabs):
            by_prefix.setdefault(slab.prefix, []).append(slab)
        for kindred in by_prefix.values():
            self._regroup(kindred, decoding)

    def _regroup(self, slabs: Sequence[Slab], decoding: Sequence[Cache]) -> None:
        shared = slabs[0].prefix.length
        crews = sorted(((s, s.members) for s in slabs), key=lambda crew: crew[1][0].need)
        clusters: list[tuple[list[Slab], list[Cache]]] = []
        for slab, members in crews:
            if clusters and self._alike(clusters[-1][1] + members):
                clusters[-1][0].append(slab)
                clusters[-1][1].extend(members)
            else:
                clusters.append(([slab], members))
        for cluster, members in clusters:
            host = max(cluster, key=lambda slab: len(slab.slots))
            capacity = self._capacity(members)
            suits = capacity <= host.capacity <= max(2 * capacity - shared, capacity)
            if suits and len(members) <= len(host.slots) <= 2 * len(members):
                for cache in members:
                    if cache.slab is not host:
                        self._join(cache, host)
            else:
                # Slots in the order of the rows spare each pass a permutation.
                order = {cache: row for row, cache in enumerate(decoding)}
                self._gather(sorted(members, key=lambda cache: order.get(cache, len(order))))

    def isolate(self, cache: Cache) -> None:
        """Put `cache` in a slab of its own, the smallest for `cache.need` after `cache.prefix`."""
        slab = cache.slab
        size = self._tight([cache])
        if slab and len(slab.slots) == 1 and (slab.nbytes, slab.prefix) == (size, cache.prefix):
            return
        others = [] if slab is None else [c for c in slab.members if c is not cache]
        extra = size - (slab.nbytes if slab is not None and not others else 0)
        extra += sum(piece.nbytes for piece in cache.prefix.pieces if not piece.users)
        self.fit(extra, spare=slab)
        crowded = self.nbytes + extra > self._room()
        self._move([([cache], 1), *self._by_class(others if crowded else [])])

    def copy(self, parent: Cache, child: Cache) -> None:
        """Give `child` the first `child.length` tokens of `parent`, in a slab of its own."""
        self.fit(self._tight([child]))
        child.slab = parent.slab
        child.slot = parent.slot
        self._move([([child], 1)])

    def vacate(self, cache: Cache) -> None:
        slab = cache.slab
        cache.slab = None
        if slab is not None and slab.slots[cache.slot] is cache:
            slab.slots[cache.slot] = None
            self._padded[slab] = None
            for piece in slab.prefix.pieces:
                self._count_users(piece, -1)
            if not any(slab.slots):
                self._padded.pop(slab, None)
                self.nbytes -= slab.nbytes
                slab.arrays = []

    def note_padding(self, cache: Cache) -> None:
        """`cache` needs less than it did."""
        if cache.slab is not None:
            self._padded[cache.slab] = None

    def fit(self, extra: int = 0, spare: Slab | None = None) -> None:
        """Give back padding, the worst first, until `extra` more bytes fit or none is left."""
        room = self._room() - extra
        if self.nbytes <= room:
            return
        padding = {slab: slab.nbytes - self._tight(slab.members) for slab in self._padded}
        self._padded = {slab: None for slab in padding if padding[slab] > 0}
        for slab in sorted(self._padded, key=lambda slab: -padding[slab]):
            if self.nbytes > room and slab is not spare:
                self._move(self._by_class(slab.members))

    def _alike(self, caches: Sequence[Cache]) -> bool:
        needs = [cache.need - cache.prefix.length for cache in caches]
        shortest = self._layout.cells(min(needs))
        longest = self._layout.cells(max(needs))
        return longest <= min(shortest + max(shortest, _CHEAP_PADDING), self._longest_batched)

    def _tight(self, caches: Sequence[Cache]) -> int:
        return sum(self._slot_bytes([cache]) for cache in caches)

    def _capacity(self, caches: Sequence[Cache]) -> int:
        """Of a slab for `caches`, which have one prefix."""
        return self._layout.capacity(max(c.need for c in caches), caches[0].prefix.length)

    def _slot_bytes(self, caches: Sequence[Cache]) -> int:
        return self._layout.slot_bytes(self._capacity(caches), caches[0].prefix.length)

    def _by_class(self, caches: Sequence[Cache]) -> list[tuple[list[Cache], int]]:
        classes: dict[int, list[Cache]] = {}
        for cache in caches:
            classes.setdefault(self._capacity([cache]), []).append(cache)
        return [(members, len(members)) for members in classes.values()]

    def _gather(self, caches: list[Cache]) -> bool:
        """Replace the slabs of `caches`, which are all their members, with one. Does it fit?"""
        slot_bytes = self._slot_bytes(caches)
        freed = sum(slab.nbytes for slab in {cache.slab for cache in caches} if slab)
        free = self._room() - self.nbytes
        tight = self._tight(caches)
        for slots in (_slots_for(len(caches)), len(caches)):
            size = slots * slot_bytes
            # Padding counts twice, so that a limit that wavers does not undo this at once.
            if size <= freed or (size - freed) + (size - tight) <= free:
                self._move([(caches, slots)])
                return True
        return False

    def _join(self, cache: Cache, slab: Slab) -> None:
        slot = slab.slots.index(None)
        for index, arrays in enumerate(slab.arrays):
            for array in arrays:
                # A NaN that the last owner left would get through the mask.
                array[slot : slot + 1] = 0
            slab.copy_in(index, slot, [cache])
        self._seat(cache, slab, slot)
        mx.eval(slab.arrays)

    def _move(self, plan: Sequence[tuple[list[Cache], int]]) -> None:
        """Build a slab for each (members, slots), a leaf at a time, freeing what is left empty."""
        copies = any(cache.slab for members, _ in plan for cache in members)
        targets = []
        new = [
            piece for members, _ in plan for piece in members[0].prefix.pieces if not piece.users
        ]
        for members, slots in plan:
            slab = Slab(self._layout, slots, self._capacity(members), members[0].prefix)
            targets.append((slab, _runs(members)))
            if slots > 1:
                self._padded[slab] = None
            self.nbytes += slab.nbytes
        for index in range(len(self._layout.leaves)):
            for slab, runs in targets:
                slab.fill(index, runs)
        for (slab, _), (members, _) in zip(targets, plan, strict=True):
            for slot, cache in enumerate(members):
                self._seat(cache, slab, slot)
        # Evaluation comes last, so that the books are right even if it fails.
        batch = min(_COPY_BYTES, self._room() - self.nbytes)
        pending: list[mx.array] = []
        for index in range(len(self._layout.leaves) if copies else 0):
            pending += [array for slab, _ in targets for array in slab.arrays[index]]
            pending += [part for piece in new for part in piece.leaves.get(index, ())]
            if sum(array.nbytes for array in pending) * 2 > batch:
                mx.eval(pending)
                pending = []
        mx.eval(pending)

    def _seat(self, cache: Cache, slab: Slab, slot: int) -> None:
        for piece in slab.prefix.pieces:
            self._count_users(piece, 1)
        self.vacate(cache)
        cache.slab = slab
        cache.slot = slot
        slab.slots[slot] = cache

    def _count_users(self, piece: SharedKV, change: int) -> None:
        grown = piece.nbytes * (bool(piece.users + change) - bool(piece.users))
        self.nbytes += grown
        self.shared_bytes += grown
        piece.users += change
        if not piece.users:
            piece.leaves = {}


def _slots_for(count: int) -> int:
    """1, 2, 4, 6, 8, 12, 16, 24, 32 and so on."""
    step = max(1 << max(count.bit_length() - 2, 0), min(count, 2))
    return -(-count // step) * step


def _runs(caches: Sequence[Cache]) -> list[list[Cache]]:
    """`caches`, cut wherever one is not in the slot after the one before."""
    runs: list[list[Cache]] = []
    for cache in caches:
        last = runs[-1][-1] if runs else None
        if last is not None and last.slab is cache.slab and last.slot + 1 == cache.slot:
            runs[-1].append(cache)
        else:
            runs.append([cache])
    return runs
