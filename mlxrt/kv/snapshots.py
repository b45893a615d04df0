"""Which snapshots a cache keeps, and what all of a store's take."""

from collections import Counter
from collections.abc import Sequence

from mlxrt.kv.cache import Cache, Snapshot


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


def thinned(snapshots: Sequence[Snapshot], length: int) -> list[Snapshot]:
    """All but one. The first, usually a system prompt, stays; gaps widen away from `length`."""
    ends = [*(each.length for each in snapshots), length]

    def gap_without(index: int) -> float:
        """As a share of its distance from `length`."""
        return (ends[index + 1] - ends[index - 1]) / (length - ends[index - 1])

    dropped = min(range(1, len(snapshots)), key=gap_without)
    return [*snapshots[:dropped], *snapshots[dropped + 1 :]]
