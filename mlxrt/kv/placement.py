"""Which sessions share a slab, and when slabs grow, merge and shrink."""

import math
import sys
from collections.abc import Callable, Sequence

import mlx.core as mx

from mlxrt.kv.cache import Cache
from mlxrt.kv.layout import KVLayout
from mlxrt.kv.shared import SharedKV, SharedPrefix
from mlxrt.kv.slab import Slab, SlotRun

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
        pairs = (layer.plain for layer in layout.layers if len(layer.plain) == 2)
        is_latent = any(keys.heads == 1 and keys.width != values.width for keys, values in pairs)
        self._longest_batched = sys.maxsize if is_latent else _LONGEST_BATCHED
        self._padded: dict[Slab[Cache], None] = {}  # the slabs that may be larger than they need be
        self.nbytes = 0
        self.shared_bytes = 0  # the part of `nbytes` that is in no slab

    def grow(self, cache: Cache) -> None:
        """Make space for `cache.need` tokens."""
        slab = cache.slab
        if slab is not None and slab.capacity >= self._layout.cells(cache.need):
            return
        members = [] if slab is None else slab.members
        slots = 0
        if len(members) > 1 and self._alike(members):
            slots = self._affordable_slots(members)
        if slots:
            self._move([(members, slots)])
        else:
            self.isolate(cache)

    def regroup(self, decoding: Sequence[Cache]) -> None:
        """Bring sessions of like length together, and shrink slabs that are mostly padding."""
        slabs = list({cache.slab: None for cache in decoding if cache.slab})
        if len(slabs) == 1 and len(slabs[0].slots) == 1:
            return
        by_prefix: dict[SharedPrefix, list[Slab[Cache]]] = {}
        for slab in slabs:
            by_prefix.setdefault(slab.prefix, []).append(slab)
        for kindred in by_prefix.values():
            for cluster, members in self._clusters(kindred):
                self._merge(cluster, members, decoding)

    def _clusters(
        self, slabs: Sequence[Slab[Cache]]
    ) -> list[tuple[list[Slab[Cache]], list[Cache]]]:
        """The slabs in groups whose members are of like length, each with those members."""
        clusters: list[tuple[list[Slab[Cache]], list[Cache]]] = []
        for slab in sorted(slabs, key=lambda slab: slab.members[0].need):
            members = slab.members
            if clusters and self._alike(clusters[-1][1] + members):
                last_slabs, last_members = clusters[-1]
                last_slabs.append(slab)
                last_members.extend(members)
            else:
                clusters.append(([slab], members))
        return clusters

    def _merge(
        self, slabs: list[Slab[Cache]], members: list[Cache], decoding: Sequence[Cache]
    ) -> None:
        """Put all `members` in one slab: the largest of theirs if it suits, or else a new one."""
        host = max(slabs, key=lambda slab: len(slab.slots))
        needed = self._capacity(members)
        at_most = max(2 * needed - host.prefix.length, needed)
        has_cells = needed <= host.capacity <= at_most
        has_slots = len(members) <= len(host.slots) <= 2 * len(members)
        if has_cells and has_slots:
            for cache in members:
                if cache.slab is not host:
                    self._join(cache, host)
            return
        slots = self._affordable_slots(members)
        if slots:
            # Slots in the order of the rows spare each pass a permutation.
            rows = {cache: row for row, cache in enumerate(decoding)}
            self._move([(sorted(members, key=lambda cache: rows.get(cache, len(rows))), slots)])

    def isolate(self, cache: Cache) -> None:
        """Put `cache` in a slab of its own, the smallest for `cache.need` after `cache.prefix`."""
        slab = cache.slab
        size = self._tight([cache])
        if slab and len(slab.slots) == 1 and (slab.nbytes, slab.prefix) == (size, cache.prefix):
            return
        others = []
        extra = size + sum(piece.nbytes for piece in cache.prefix.pieces if not piece.users)
        if slab is not None:
            others = [each for each in slab.members if each is not cache]
            if not others:
                extra -= slab.nbytes
        self.fit(extra, spare=slab)
        plan = [([cache], 1)]
        if self.nbytes + extra > self._room():  # no room for the slot that it leaves empty
            plan += self._by_class(others)
        self._move(plan)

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

    def fit(self, extra: int = 0, spare: Slab[Cache] | None = None) -> None:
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

    def _affordable_slots(self, caches: list[Cache]) -> int:
        """For one slab in place of all those of `caches`. 0 if it would not fit."""
        slot_bytes = self._slot_bytes(caches)
        freed = sum(slab.nbytes for slab in {cache.slab for cache in caches} if slab)
        free = self._room() - self.nbytes
        tight = self._tight(caches)
        for slots in (_slots_for(len(caches)), len(caches)):
            size = slots * slot_bytes
            growth = size - freed
            padding = size - tight
            # Padding counts twice, so that a limit that wavers does not undo this at once.
            if growth <= 0 or growth + padding <= free:
                return slots
        return 0

    def _join(self, cache: Cache, slab: Slab[Cache]) -> None:
        slot = slab.slots.index(None)
        for index, arrays in enumerate(slab.arrays):
            for array in arrays:
                # A NaN that the last owner left would get through the mask.
                array[slot : slot + 1] = 0
            slab.copy_in(index, slot, SlotRun(cache.slab, cache.slot, 1, cache.length))
        self._seat(cache, slab, slot)
        mx.eval(slab.arrays)

    def _move(self, plan: Sequence[tuple[list[Cache], int]]) -> None:
        """Build a slab for each (members, slots), a layer at a time, freeing what is left empty."""
        has_copies = any(cache.slab for members, _ in plan for cache in members)
        targets = []
        new_pieces = [
            piece for members, _ in plan for piece in members[0].prefix.pieces if not piece.users
        ]
        for members, slots in plan:
            slab = Slab[Cache](self._layout, slots, self._capacity(members), members[0].prefix)
            targets.append((slab, _runs(members)))
            if slots > 1:
                self._padded[slab] = None
            self.nbytes += slab.nbytes
        for index in range(len(self._layout.layers)):
            for slab, runs in targets:
                slab.fill(index, runs)
        for (slab, _), (members, _) in zip(targets, plan, strict=True):
            for slot, cache in enumerate(members):
                self._seat(cache, slab, slot)
        # Evaluation comes last, so that the books are right even if it fails.
        if has_copies:
            self._evaluate([slab for slab, _ in targets], new_pieces)

    def _evaluate(self, slabs: Sequence[Slab[Cache]], pieces: Sequence[SharedKV]) -> None:
        batch_bytes = min(_COPY_BYTES, self._room() - self.nbytes)
        pending: list[mx.array] = []
        for index in range(len(self._layout.layers)):
            pending += [array for slab in slabs for array in slab.arrays[index]]
            pending += [part for piece in pieces for part in piece.layers.get(index, ())]
            if 2 * sum(array.nbytes for array in pending) > batch_bytes:
                mx.eval(pending)
                pending = []
        mx.eval(pending)

    def _seat(self, cache: Cache, slab: Slab[Cache], slot: int) -> None:
        for piece in slab.prefix.pieces:
            self._count_users(piece, 1)
        self.vacate(cache)
        cache.slab = slab
        cache.slot = slot
        slab.slots[slot] = cache

    def _count_users(self, piece: SharedKV, change: int) -> None:
        if not piece.users:
            self.nbytes += piece.nbytes
            self.shared_bytes += piece.nbytes
        piece.users += change
        if not piece.users:
            self.nbytes -= piece.nbytes
            self.shared_bytes -= piece.nbytes
            piece.layers = {}


def _slots_for(count: int) -> int:
    """1, 2, 4, 6, 8, 12, 16, 24, 32 and so on."""
    step = max(1 << max(count.bit_length() - 2, 0), min(count, 2))
    return math.ceil(count / step) * step


def _runs(caches: Sequence[Cache]) -> list[SlotRun]:
    """`caches`, cut wherever one is not in the slot after the one before."""
    runs: list[SlotRun] = []
    for cache in caches:
        last = runs[-1] if runs else None
        if last and last.slab is cache.slab and last.first + last.slots == cache.slot:
            runs[-1] = last._replace(slots=last.slots + 1, length=max(last.length, cache.length))
        else:
            runs.append(SlotRun(cache.slab, cache.slot, 1, cache.length))
    return runs
