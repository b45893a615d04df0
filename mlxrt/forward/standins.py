"""The objects that a model is given in place of its caches and masks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from mlxrt.forward.batch import ForwardBatch
from mlxrt.forward.groups import Group, MaskValue
from mlxrt.forward.lora import Lora
from mlxrt.kv.layout import Leaf


class Current:
    """How hooks and stand-ins find the step being built. It holds nothing between steps."""

    step: ForwardBatch
    hoist: Any = None

    def __init__(self) -> None:
        self.lora = Lora()


@dataclass(slots=True)
class Mask:
    """A request for a mask, which each group then makes for itself."""

    leaf: Leaf
    window: int | None
    as_array: bool


@dataclass(slots=True)
class Handle:
    """Keys and values by group. Not an array, so a model that touches them raises."""

    leaf: Leaf
    groups: Sequence[Group]
    shared: list[list[Sequence[mx.array]]]  # the pieces that come before each group's own parts
    parts: list[Sequence[mx.array]]

    @classmethod
    def read(cls, groups: Sequence[Group], index: int, leaf: Leaf) -> "Handle":
        shared = [group.slab.prefix.read(index) for group in groups]
        return cls(leaf, groups, shared, [group.read(index, leaf) for group in groups])


class _Anchor:
    """Models tie work that must run, such as a pipeline's send, to `cache.keys` or `cache[0]`."""

    def __init__(self, current: Current, index: int) -> None:
        self.current, self.index = current, index

    @property
    def keys(self) -> mx.array:
        return mx.array(0)

    @keys.setter
    def keys(self, value: mx.array) -> None:
        if hasattr(self.current, "step"):
            self.current.step.kept.append(value)

    values = keys


class StateStandIn(_Anchor):
    """Stands for recurrent state, until a split mixer swaps the real thing in."""

    def make_mask(self, *args: Any, **kwargs: Any) -> None:
        return None

    def __getitem__(self, index: int) -> mx.array:
        return self.keys

    def __setitem__(self, index: int, value: mx.array) -> None:
        self.keys = value


class KVStandIn(_Anchor):
    """Stands for one attention cache of every row in the step."""

    def __init__(self, current: Current, index: int, leaf: Leaf) -> None:
        super().__init__(current, index)
        self.leaf = leaf

    @property
    def offset(self) -> int | mx.array:
        return self.current.step.offset

    def make_mask(self, n: int, return_array: bool = False, window_size: int | None = None) -> Mask:
        return Mask(self.leaf, window_size, return_array)

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[Handle, Handle]:
        step, index, leaf = self.current.step, self.index, self.leaf
        groups, parts = step.groups, leaf.encode(keys, values)
        if len(groups) == 1 and not step.runs:
            groups[0].write(index, leaf, parts)
        else:
            # All writes come before any read: a write to an array that is being read copies it.
            for group in groups:
                group.write(index, leaf, [group.cut(part, 2) for part in parts])
        handle = step.handles[index] = Handle.read(groups, index, leaf)
        return handle, handle

    def keys_and_values(self) -> tuple[Handle, Handle]:
        handle = self.current.step.handles[self.index]
        return handle, handle


class View(_Anchor):
    """One attention cache of one group, behaving as mlx-lm's own does."""

    def __init__(self, stand_in: KVStandIn, group: Group) -> None:
        super().__init__(stand_in.current, stand_in.index)
        self._leaf, self._group = stand_in.leaf, group

    @property
    def offset(self) -> int | mx.array:
        group = self._group
        return group.offset + group.length if self.index in group.fetched else group.offset

    def make_mask(
        self, n: int, return_array: bool = False, window_size: int | None = None
    ) -> MaskValue:
        return self._group.mask(self._leaf, window_size, return_array)

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[mx.array, mx.array]:
        group, index, leaf = self._group, self.index, self._leaf
        group.write(index, leaf, leaf.encode(keys, values))
        group.fetched[index] = leaf.decode(group.read(index, leaf))
        return group.fetched[index]

    def keys_and_values(self) -> tuple[mx.array, mx.array]:
        return self._group.fetched[self.index]
