"""A small cache that forgets what has gone unused for longest."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Generic, TypeVar

Value = TypeVar("Value")


class Recent(Generic[Value]):
    """Keeps the sum of `size` within `limit`, but always holds the newest value."""

    def __init__(self, limit: int, size: Callable[[Value], int]) -> None:
        self.total = 0
        self._limit, self._size = limit, size
        self._values: OrderedDict[bytes, Value] = OrderedDict()
        self._lock = threading.RLock()

    def get(self, key: bytes, make: Callable[[], Value]) -> Value:
        with self._lock:
            if key in self._values:
                self._values.move_to_end(key)
                return self._values[key]
        value = make()
        with self._lock:
            if key not in self._values:
                self._values[key] = value
                self.total += self._size(value)
            while self.total > self._limit and len(self._values) > 1:
                self.evict()
        return value

    def evict(self) -> None:
        with self._lock:
            if self._values:
                self.total -= self._size(self._values.popitem(last=False)[1])
