"""Room for some experts of one format, from any of the layers that have it.

The arrays are written through their buffers, never by an op: MLX would copy a whole array for each
write. So the caller must wait for all that reads a slot before it lets one be replaced.
"""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import mlx.core as mx
import numpy as np

Arrays = dict[str, mx.array]
Gaps = list[tuple[int, int]]  # experts that must be read, each with its slot


class Part(NamedTuple):
    """One expert's share of a parameter."""

    shape: tuple[int, ...]
    dtype: mx.Dtype
    nbytes: int


class Slots:
    """There are never fewer than one layer's experts."""

    def __init__(self, parts: Mapping[str, Part], per_layer: int) -> None:
        self.per_layer = per_layer
        self.slot_bytes = sum(part.nbytes for part in parts.values())
        self._parts = parts
        self.resize(per_layer)

    def resize(self, count: int) -> None:
        """This empties them, and runs no op."""
        self.count = count
        self.arrays: Arrays = {}
        self.first_layer: Arrays = {}  # views of as many slots as a layer has experts
        self.rows: dict[str, np.ndarray] = {}  # the same memory, as bytes
        self.forget()

    def forget(self) -> None:
        self._held: OrderedDict[tuple[int, int], int] = OrderedDict()  # least recently used first
        self._free = list(range(self.count))

    def allocate(self) -> None:
        mx.clear_cache()  # MLX would keep the arrays of the last size
        for name, part in self._parts.items():
            buffer = mx.zeros((self.count, part.nbytes), mx.uint8)
            self.arrays[name] = buffer.view(part.dtype).reshape(self.count, *part.shape)
            self.first_layer[name] = self.arrays[name][: self.per_layer]
            mx.eval(self.arrays[name], self.first_layer[name])
            self.rows[name] = np.array(buffer, copy=False)

    def slot_of(self, layer: int, expert: int) -> int:
        return self._held[layer, expert]

    def claim(self, layer: int, experts: Sequence[int]) -> Gaps:
        """Give each a slot, in place of the least recently used."""
        held = self._held
        missing = []
        for expert in experts:
            if (layer, expert) in held:
                held.move_to_end((layer, expert))
            else:
                missing.append(expert)
        for expert in missing:
            held[layer, expert] = self._free.pop() if self._free else held.popitem(last=False)[1]
        return [(expert, held[layer, expert]) for expert in missing]

    def line_up(self, layer: int, experts: Sequence[int]) -> Gaps:
        """Put each in the slot of its own number. Later slots keep what decoding has gathered."""
        held = self._held
        for key, slot in list(held.items()):
            if slot < self.per_layer and key != (layer, slot):
                del held[key]
        gaps = []
        for expert in experts:
            slot = held.get((layer, expert), -1)
            if slot < 0:
                held[layer, expert] = expert
                gaps.append((expert, expert))
            elif slot != expert:
                for rows in self.rows.values():
                    rows[expert] = rows[slot]
        self._free = sorted(set(range(self.count)) - set(held.values()))
        return gaps
