"""Guesses the next layer's experts, to read them meanwhile, for as long as that is faster."""

import time
from collections.abc import Callable
from typing import Any

import mlx.core as mx

from mlxrt.models.layers import leaves

_RETRY_EVERY = 16  # passes, after which the slower way is timed again


def guess(router: Callable[[mx.array], Any], x: mx.array, like: mx.array) -> mx.array:
    """What a router picks for the input of the layer before, which differs little from its own."""
    outputs = leaves([router(x)])
    for output in outputs:
        if mx.issubdtype(output.dtype, mx.integer):
            return mx.array(output)
    count = like.shape[-1]
    return mx.argpartition(outputs[0], -count, axis=-1)[..., -count:]


class Lookahead:
    """Times passes of each size with and without it."""

    def __init__(self) -> None:
        self.is_on = False
        self._seconds: dict[tuple[int, bool], float] = {}
        self._passes = 0
        self._size = 0
        self._began = 0.0

    def begin_pass(self, size: int) -> None:
        self._passes += 1
        self._size = size
        self._began = time.perf_counter()
        # A way that has no time yet goes first.
        on, off = (self._seconds.get((size, way), 0.0) for way in (True, False))
        is_retry = self._passes % _RETRY_EVERY == 0
        self.is_on = (on < off) != is_retry

    def end_pass(self) -> None:
        seconds = time.perf_counter() - self._began
        key = (self._size, self.is_on)
        self._seconds[key] = (self._seconds.get(key, seconds) + seconds) / 2
