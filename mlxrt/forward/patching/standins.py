"""The objects that a model is given in place of its caches and masks."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import mlx.core as mx

from mlxrt.forward.attention.groups import Group, MaskValue
from mlxrt.forward.batch import ForwardBatch
from mlxrt.forward.patching.lora import Lora
from mlxrt.kv.layout import LayerCache


class ForwardContext:
    """How hooks and stand-ins find the step being built. It holds nothing between steps."""

    step: ForwardBatch
    hoist: Any = None
    trace: Any = None  # while a layer is being compiled, uses of the caches go to it

    def __init__(self) -> None:
        self.lora = Lora()


@dataclass(slots=True)
class Mask:
    """A request for a mask, which each group then makes for itself."""

    layer: LayerCache
    window: int | None
    as_array: bool


@dataclass(slots=True)
class Fetched:
    """The keys and values of one attention cache, by group."""

    groups: Sequence[Group]
    shared: list[list[Sequence[mx.array]]]  # the pieces that come before each group's own parts
    parts: list[Sequence[mx.array]]

    @classmethod
    def read(cls, groups: Sequence[Group], index: int, layer: LayerCache) -> "Fetched":
        shared = [group.slab.prefix.read(index) for group in groups]
        return cls(groups, shared, [group.read(index, layer) for group in groups])


class StandIn:
    """Models tie work that must run, such as a pipeline's send, to `cache.keys` or `cache[0]`."""

    def __init__(self, context: ForwardContext, index: int) -> None:
        self.context = context
        self.index = index

    @property
    def keys(self) -> mx.array:
        return mx.array(0)

    @keys.setter
    def keys(self, value: mx.array) -> None:
        if self.context.trace:
            self.context.trace.defer(partial(setattr, self, "keys"), value)
        elif hasattr(self.context, "step"):
            self.context.step.kept.append(value)

    values = keys


class StateStandIn(StandIn):
    """Stands for recurrent state, until a split mixer swaps the real thing in."""

    @property
    def real(self) -> Any:
        """The model's own cache object, in a step that `is_one_state_batch`."""
        return self.context.step.state_groups[0].state[self.index]

    def read(self) -> tuple[mx.array | None, ...]:
        return tuple(self.real.cache)

    def write(self, *arrays: mx.array | None) -> None:
        self.real.cache = list(arrays)

    def make_mask(self, *args: Any, **kwargs: Any) -> None:
        return None

    def __getitem__(self, index: int) -> mx.array:
        return self.keys

    def __setitem__(self, index: int, value: mx.array) -> None:
        self.keys = value


class KVStandIn(StandIn):
    """Stands for one attention cache of every row in the step, and for its keys and values.

    It is no array, so a model that touches those raises.
    """

    def __init__(self, context: ForwardContext, index: int, layer: LayerCache) -> None:
        super().__init__(context, index)
        self.layer = layer

    @property
    def offset(self) -> int | mx.array:
        return self.context.step.offset

    @property
    def positions(self) -> mx.array:
        return self.context.step.position_array()

    def make_mask(self, n: int, return_array: bool = False, window_size: int | None = None) -> Mask:
        return Mask(self.layer, window_size, return_array)

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[Self, Self]:
        if self.context.trace:
            self.context.trace.defer(self.update, keys, values)
        else:
            self.update(keys, values)
        return self, self

    def keys_and_values(self) -> tuple[Self, Self]:
        return self, self

    def update(self, keys: mx.array, values: mx.array) -> None:
        step = self.context.step
        index = self.index
        layer = self.layer
        groups = step.groups
        parts = layer.encode(keys, values)
        if len(groups) == 1 and not step.runs:
            groups[0].write(index, layer, parts)
        else:
            # All writes come before any read: a write to an array that is being read copies it.
            for group in groups:
                group.write(index, layer, [group.cut(part, 2) for part in parts])
        step.fetched[index] = Fetched.read(groups, index, layer)

    def fetch(self) -> Fetched:
        fetched: Fetched = self.context.step.fetched[self.index]
        return fetched


class View(StandIn):
    """One attention cache of one group, behaving as mlx-lm's own does."""

    def __init__(self, stand_in: KVStandIn, group: Group) -> None:
        super().__init__(stand_in.context, stand_in.index)
        self._layer = stand_in.layer
        self._group = group

    @property
    def offset(self) -> int | mx.array:
        group = self._group
        return group.offset + group.length if self.index in group.fetched else group.offset

    @property
    def positions(self) -> mx.array:
        """For the top of a model that runs once for each session."""
        return self.context.step.position_array()

    def size(self) -> int:
        group = self._group
        written = group.length if self.index in group.fetched else 0
        size = max(cache.length for cache in group.caches) + written
        return min(size, self._layer.window or size)

    def make_mask(
        self, n: int, return_array: bool = False, window_size: int | None = None
    ) -> MaskValue:
        return self._group.mask(self._layer, window_size, return_array)

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[mx.array, mx.array]:
        group = self._group
        index = self.index
        layer = self._layer
        group.write(index, layer, layer.encode(keys, values))
        group.fetched[index] = layer.decode(group.read(index, layer))
        return group.fetched[index]

    def keys_and_values(self) -> tuple[mx.array, mx.array]:
        return self._group.fetched[self.index]
