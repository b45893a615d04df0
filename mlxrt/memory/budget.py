"""One memory budget, which several models may share."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

from mlxrt.errors import InvalidArgument


class Evictable(Protocol):
    """Memory that can be given up, at the price of computing it again."""

    @property
    def nbytes(self) -> int: ...

    def evict(self) -> None:
        """Give up the least recently used part."""


class Tenant(Protocol):
    """One model's share."""

    weights: int
    scratch: int
    evictables: list[Evictable]

    @property
    def used(self) -> int: ...

    def allow_padding(self, nbytes: int) -> None: ...


class MemoryBudget:
    """Bytes for weights, live KV, cached prefixes and scratch, claimed before they are taken."""

    def __init__(self, limit: int) -> None:
        if isinstance(limit, bool) or not isinstance(limit, int) or limit <= 0:
            raise InvalidArgument(f"memory_limit must be a positive count of bytes, not {limit!r}")
        self.limit = limit
        self.tenants: tuple[Tenant, ...] = ()  # replaced whole, so any thread may read it
        self._loading = 0

    @property
    def weights(self) -> int:
        return self._loading + sum(tenant.weights for tenant in self.tenants)

    @property
    def used(self) -> int:
        return self._loading + sum(tenant.used for tenant in self.tenants)

    @property
    def free(self) -> int:
        return self.limit - self.used

    @property
    def obtainable(self) -> int:
        """What would be free once everything idle was evicted."""
        return self.free + sum(evictable.nbytes for evictable in self._evictables())

    def make_room(self, nbytes: int) -> bool:
        """Evict until `nbytes` are free. If they never would be, evict nothing."""
        if nbytes < 0 or self.free >= nbytes:
            return True
        if self.obtainable < nbytes:
            return False
        for evictable in self._evictables():
            while self.free < nbytes and evictable.nbytes:
                evictable.evict()
        return True

    @contextmanager
    def loading(self, nbytes: int) -> Iterator[None]:
        """Set room aside for weights while they are read, as other models go on meanwhile."""
        self._loading += nbytes
        try:
            self.rebalance()
            yield
        finally:
            self._loading -= nbytes

    def rebalance(self, held_back: int = 0) -> None:
        """Lend unclaimed bytes, less `held_back`, to the KV stores, which pad slabs with them."""
        share = max(self.free - held_back, 0) // max(len(self.tenants), 1)
        for tenant in self.tenants:
            tenant.allow_padding(share)

    def _evictables(self) -> list[Evictable]:
        """Each tenant's cheapest kind first."""
        ranked = [each for tenant in self.tenants for each in enumerate(tenant.evictables)]
        return [evictable for _, evictable in sorted(ranked, key=lambda each: each[0])]
