"""Which sessions share a slab, and when slabs grow, merge and shrink."""

from collections.abc import Callable, Sequence

import mlx.core as mx

from mlxrt.kv.cache import Cache
from mlxrt.kv.layout import KVLayout
from mlxrt.kv.slab import Slab

# Padding a session by this many tokens costs less than attending to it separately.
_CHEAP_PADDING = 128
# A longer session has a slab of its own. Uneven rows need a mask, which rules out Metal's fastest
# attention from this length on, and each join would copy gigabytes.
_LONGEST_SHARED = 8192
# Copies are evaluated in batches of about this size: few waits, and little memory held twice.
_COPY_BYTES = 8 << 20


class Placement:
    """Keeps all slabs within `room()` bytes, provided that they would fit with no padding."""

    def __init__(self, layout: KVLayout, room: Callable[[], int]) -> None:
        self._layout = layout
        self._room = room
        self._padded: dict[Slab, None] = {}  # the slabs that may be larger than they need be
        self.nbytes = 0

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
        crews = sorted(((s, s.members) for s in slabs if s), key=lambda crew: crew[1][0].need)
        clusters: list[tuple[list[Slab], list[Cache]]] = []
        for slab, members in crews:
            if clusters and self._alike(clusters[-1][1] + members):
                clusters[-1][0].append(slab)
                clusters[-1][1].extend(members)
            else:
                clusters.append(([slab], members))
        for cluster, members in clusters:
            host = max(cluster, key=lambda slab: len(slab.slots))
            capacity = self._layout.capacity(max(cache.need for cache in members))
            suits = capacity <= host.capacity <= 2 * capacity
            if suits and len(members) <= len(host.slots) <= 2 * len(members):
                for cache in members:
                    if cache.slab is not host:
                        self._join(cache, host)
            else:
                # Slots in the order of the rows spare each pass a permutation.
                order = {cache: row for row, cache in enumerate(decoding)}
                self._gather(sorted(members, key=lambda cache: order.get(cache, len(order))))

    def isolate(self, cache: Cache) -> None:
        """Put `cache` in a slab of its own, of the smallest class that holds `cache.need`."""
        slab, size = cache.slab, self._tight([cache])
        if slab is not None and len(slab.slots) == 1 and slab.nbytes == size:
            return
        others = [] if slab is None else [c for c in slab.members if c is not cache]
        extra = size - (slab.nbytes if slab is not None and not others else 0)
        self.fit(extra, spare=slab)
        crowded = self.nbytes + extra > self._room()
        self._move([([cache], 1), *self._by_class(others if crowded else [])])

    def copy(self, parent: Cache, child: Cache) -> None:
        """Give `child` the first `child.length` tokens of `parent`, in a slab of its own."""
        self.fit(self._tight([child]))
        child.slab, child.slot = parent.slab, parent.slot
        self._move([([child], 1)])

    def vacate(self, cache: Cache) -> None:
        slab, cache.slab = cache.slab, None
        if slab is not None and slab.slots[cache.slot] is cache:
            slab.slots[cache.slot] = None
            self._padded[slab] = None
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
        needs = [cache.need for cache in caches]
        shortest, longest = self._layout.cells(min(needs)), self._layout.cells(max(needs))
        return longest <= min(shortest + max(shortest, _CHEAP_PADDING), _LONGEST_SHARED)

    def _tight(self, caches: Sequence[Cache]) -> int:
        return sum(self._layout.slot_bytes(self._layout.capacity(c.need)) for c in caches)

    def _by_class(self, caches: Sequence[Cache]) -> list[tuple[list[Cache], int]]:
        classes: dict[int, list[Cache]] = {}
        for cache in caches:
            classes.setdefault(self._layout.capacity(cache.need), []).append(cache)
        return [(members, len(members)) for members in classes.values()]

    def _gather(self, caches: list[Cache]) -> bool:
        """Replace the slabs of `caches`, which are all their members, with one. Does it fit?"""
        slot_bytes = self._layout.slot_bytes(self._layout.capacity(max(c.need for c in caches)))
        freed = sum(slab.nbytes for slab in {cache.slab for cache in caches} if slab)
        free, tight = self._room() - self.nbytes, self._tight(caches)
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
        for members, slots in plan:
            slab = Slab(self._layout, slots, self._layout.capacity(max(c.need for c in members)))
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
            if sum(array.nbytes for array in pending) * 2 > batch:
                mx.eval(pending)
                pending = []
        mx.eval(pending)

    def _seat(self, cache: Cache, slab: Slab, slot: int) -> None:
        self.vacate(cache)
        cache.slab, cache.slot = slab, slot
        slab.slots[slot] = cache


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
