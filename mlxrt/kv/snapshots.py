"""Which snapshots a cache keeps, and what all of a store's take."""

from collections import Counter
from collections.abc import Sequence

from mlxrt.kv.cache import Cache, Snapshot

ESSENTIAL_SNAPSHOTS = 4
MAX_SNAPSHOTS = 12  # the extra ones make an edit far back cheaper, and are evicted first


class SnapshotCounts:
    """`nbytes` counts each snapshot once, however many forks have it."""

    def __init__(self) -> None:
        self.nbytes = 0
        self._users: Counter[Snapshot] = Counter()

    def assign(self, cache: Cache, snapshots: list[Snapshot]) -> None:
        users = self._users
        self.nbytes += sum(each.nbytes for each in snapshots if each not in users)
        users.update(snapshots)
        users.subtract(cache.snapshots)
        for snapshot in cache.snapshots:
            if not users[snapshot]:
                del users[snapshot]
                self.nbytes -= snapshot.nbytes
        cache.snapshots = snapshots


def essential(snapshots: Sequence[Snapshot]) -> list[Snapshot]:
    """The first, usually a system prompt, and the latest, where a next turn goes on."""
    return [*snapshots[:1], *snapshots[1:][1 - ESSENTIAL_SNAPSHOTS :]]


def thinned(snapshots: Sequence[Snapshot], spacing: int) -> list[Snapshot]:
    """Those to keep. Between the essential ones they lie evenly, and not much closer than that."""
    kept = list(snapshots)

    def gap_without(index: int) -> int:
        return kept[index + 1].length - kept[index - 1].length

    while len(kept) > ESSENTIAL_SNAPSHOTS:
        extras = range(1, len(kept) + 1 - ESSENTIAL_SNAPSHOTS)
        least_missed = min(extras, key=gap_without)
        if gap_without(least_missed) > spacing and len(kept) <= MAX_SNAPSHOTS:
            break
        del kept[least_missed]
    return kept
