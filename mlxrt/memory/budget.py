"""One memory budget, which several models may share.

    0          used                target            ceiling
    ├───────────┼────────────────────┼──────────────────┤
                └─────── free ───────┘

The ceiling is fixed, and decides all that users see: the dtype, refusals and the context that
fits. The target follows the system (`yielding.py`). Idle memory is evicted down to the target, and
new requests wait for it, but work that has begun may use everything up to the ceiling.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum, auto
from typing import Protocol

from mlxrt.errors import InvalidArgument
from mlxrt.memory.arbiter import Arbiter
from mlxrt.system.pressure import Pressure


class Idle(IntEnum):
    """The kinds of memory that can be made again, in the order in which they are evicted."""

    EXTRA_SNAPSHOTS = auto()
    STALE_PREFIXES = auto()
    EXPERTS = auto()
    TRACES = auto()
    RECENT_PREFIXES = auto()
    IMAGES = auto()
    SESSIONS = auto()


class Evictable(Protocol):
    @property
    def evictable_bytes(self) -> int: ...

    def evict(self, kind: Idle) -> bool:
        """Give up the least recently used item of this kind. False if there is none."""


class Tenant(Protocol):
    """One model's count of its bytes."""

    scratch: int

    @property
    def weights(self) -> int: ...

    @property
    def used(self) -> int: ...


class MemoryBudget:
    """Bytes for weights, live KV, cached prefixes and scratch, claimed before they are taken."""

    def __init__(self, limit: int) -> None:
        if isinstance(limit, bool) or not isinstance(limit, int) or limit <= 0:
            raise InvalidArgument(f"memory_limit must be a positive count of bytes, not {limit!r}")
        self.ceiling = limit
        self.arbiter = Arbiter(self)
        # Both are replaced whole, so any thread may read them.
        self.tenants: tuple[Tenant, ...] = ()
        self._evictables: tuple[Evictable, ...] = ()
        self.pressure = Pressure.NORMAL
        self.device_is_short_until = 0.0
        self._held_back = 0
        self._loading = 0

    @property
    def target(self) -> int:
        return self.ceiling - self._held_back

    @target.setter
    def target(self, nbytes: int) -> None:
        self._held_back = max(self.ceiling - nbytes, 0)

    @property
    def weights(self) -> int:
        return self._loading + sum(tenant.weights for tenant in self.tenants)

    @property
    def used(self) -> int:
        return self._loading + sum(tenant.used for tenant in self.tenants)

    @property
    def free(self) -> int:
        """What can be had without evicting. Negative while more than the target is used."""
        return self.target - self.used

    @property
    def evictable_bytes(self) -> int:
        return sum(each.evictable_bytes for each in self._evictables)

    @property
    def obtainable(self) -> int:
        """The most that a claim can get: all that is idle, and the rest up to the ceiling."""
        return self.ceiling - self.used + self.evictable_bytes

    @property
    def padding_allowance(self) -> int:
        """The free bytes that each tenant may borrow to pad its slabs with."""
        return max(self.free, 0) // max(len(self.tenants), 1)

    def join(self, tenant: Tenant, *evictables: Evictable) -> None:
        self.tenants += (tenant,)
        self._evictables += evictables

    def leave(self, tenant: Tenant, *evictables: Evictable) -> None:
        self.tenants = tuple(each for each in self.tenants if each is not tenant)
        self._evictables = tuple(each for each in self._evictables if each not in evictables)

    def make_room(self, nbytes: int) -> bool:
        """Evict for a claim of `nbytes`. If it would pass the ceiling even so, evict nothing."""
        if nbytes < 0 or self.free >= nbytes:
            return True
        if self.obtainable < nbytes:
            return False
        self.evict(nbytes)
        return True

    def evict(self, wanted_free: int, up_to: Idle = Idle.SESSIONS) -> None:
        """Evict until that many bytes are free, or nothing is left of the kinds `up_to` one."""
        for kind in Idle:
            if kind > up_to or self.free >= wanted_free:
                return
            for evictable in self._evictables:
                has_more = True
                while has_more and self.free < wanted_free:
                    has_more = evictable.evict(kind)

    @contextmanager
    def loading(self, nbytes: int) -> Iterator[None]:
        """Set room aside for weights while they are read, as other models go on meanwhile."""
        self._loading += nbytes
        try:
            yield
        finally:
            self._loading -= nbytes
