"""The shapes and sizes of what one model keeps for a session."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import mlx.core as mx

# Cells that a ring has beyond its window, so that the newest tokens can be taken back.
SLACK = 32
_SMALLEST_CAPACITY = 128


class ArraySpec(NamedTuple):
    """One stored array, [slots, heads, cells, width]."""

    heads: int
    width: int
    dtype: mx.Dtype


@dataclass(frozen=True)
class LayerCache:
    """The keys and values of one attention cache. With a window, they live in a ring."""

    plain: tuple[ArraySpec, ...]  # keys and values; nothing if the model never writes this cache
    window: int | None = None
    bits: int | None = None

    @cached_property
    def ring(self) -> int | None:
        return None if self.window is None else self.window + SLACK

    @cached_property
    def group_size(self) -> int:
        return 32 if any(part.width % 64 for part in self.plain) else 64

    @cached_property
    def parts(self) -> tuple[ArraySpec, ...]:
        if self.bits is None:
            return self.plain
        parts: list[ArraySpec] = []
        for heads, width, dtype in self.plain:
            scales = ArraySpec(heads, width // self.group_size, dtype)
            parts += [ArraySpec(heads, width * self.bits // 32, mx.uint32), scales, scales]
        return tuple(parts)

    @cached_property
    def cell_bytes(self) -> int:
        return sum(heads * width * dtype.size for heads, width, dtype in self.parts)

    def cells(self, tokens: int, shared: int = 0) -> int:
        """How many a slot needs. The first `shared` tokens are held elsewhere, except by rings."""
        return tokens - shared if self.ring is None else min(tokens, self.ring)

    def cell(self, offset: int, shared: int) -> int:
        """Where in its slot a token lies."""
        return offset - shared if self.ring is None else offset % self.ring

    def encode(self, keys: mx.array, values: mx.array) -> Sequence[mx.array]:
        if self.bits is None:
            return keys, values
        return [part for x in (keys, values) for part in mx.quantize(x, self.group_size, self.bits)]

    def decode(self, parts: Sequence[mx.array]) -> tuple[mx.array, mx.array]:
        if self.bits is None:
            return parts[0], parts[1]
        keys, values = (
            mx.dequantize(packed, scales, biases, self.group_size, self.bits)
            for packed, scales, biases in (parts[:3], parts[3:])
        )
        return keys, values


class KVLayout:
    """A model's attention layers, which live in slabs, and its own cache objects, its "state"."""

    def __init__(
        self,
        layers: Sequence[LayerCache],
        blank_state: Sequence[Any] = (),
        state_shapes: Sequence[tuple[tuple[int, ...], mx.Dtype]] = (),
        state_bytes: int = 0,
        state_bytes_per_token: int = 0,
    ) -> None:
        self.layers = tuple(layers)
        self.blank_state = blank_state
        self.state_shapes = list(state_shapes)
        self.state_bytes = state_bytes
        self.state_bytes_per_token = state_bytes_per_token
        self.rings = {i: layer.ring for i, layer in enumerate(layers) if layer.ring is not None}
        self.full = [i for i, layer in enumerate(layers) if layer.plain and layer.ring is None]
        self.smallest_ring = min(self.rings.values(), default=None)
        self.widest_cell = max((layer.cell_bytes for layer in layers), default=0)
        self._cell_bytes: dict[int | None, int] = {}
        for layer in layers:
            self._cell_bytes[layer.ring] = self._cell_bytes.get(layer.ring, 0) + layer.cell_bytes
        self._most_cells = None  # unless every layer is a ring
        if None not in self._cell_bytes:
            self._most_cells = max(self.rings.values(), default=0)

    def cells(self, tokens: int) -> int:
        """The cells that the longest layer uses."""
        return tokens if self._most_cells is None else min(tokens, self._most_cells)

    def capacity(self, tokens: int, shared: int = 0) -> int:
        """The size class for `tokens`: at most an eighth is slack, except in short sessions."""
        own = tokens - shared
        step = max(_SMALLEST_CAPACITY, 1 << max(own.bit_length() - 4, 0))
        return self.cells(shared + math.ceil(own / step) * step)

    def slot_bytes(self, capacity: int, shared: int = 0) -> int:
        total = 0
        for ring, cell_bytes in self._cell_bytes.items():
            cells = min(capacity, ring) if ring else capacity - shared
            total += cells * cell_bytes
        return total

    def shared_bytes(self, tokens: int) -> int:
        return tokens * self._cell_bytes.get(None, 0)

    def bytes_for(self, tokens: int, shared: int = 0) -> int:
        """What a cache holds beside a shared prefix of that length."""
        if not tokens:
            return 0
        state = self.state_bytes + tokens * self.state_bytes_per_token
        return self.slot_bytes(self.capacity(tokens, shared), shared) + state
