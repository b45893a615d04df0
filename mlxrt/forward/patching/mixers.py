"""Split mixers: a module that mixes tokens runs once a group, and its projections once in all."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import mlx.core as mx

from mlxrt.forward.attention.groups import Group, Rows, SegmentGroup
from mlxrt.forward.patching.lora import Lora
from mlxrt.forward.patching.standins import Current, KVStandIn, Mask, StateStandIn, View
from mlxrt.forward.segment import Segment
from mlxrt.forward.structure import is_list

Method = Callable[..., Any]


@dataclass
class _Call:
    """A mixer's packed call. It outlives the step when a draft may have to be replayed."""

    method: Method
    mixer: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    size: int
    offset: int | mx.array
    lora: Lora
    sources: dict[int, mx.array] = field(default_factory=dict)  # packed arrays, by their cuts' ids

    def run(self, group: Rows) -> Any:
        self.sources = {}
        args = [self._localise(value, group) for value in self.args]
        kwargs = {key: self._localise(value, group) for key, value in self.kwargs.items()}
        self.lora.select(group.taken)
        output = self.method(self.mixer, *args, **kwargs)
        self.lora.select(None)
        return output

    def replay(self, segment: Segment, first: int, count: int) -> None:
        self.lora.begin([segment.adapter] * self.size)
        try:
            self.run(SegmentGroup(first, Segment(segment.cache, count), routed=False))
        finally:
            self.lora.begin(())

    def _localise(self, value: Any, group: Rows) -> Any:
        if isinstance(value, mx.array):
            return self._cut(value, group)
        if isinstance(value, StateStandIn):
            return group.state[value.index]
        if isinstance(value, Mask) and isinstance(group, Group):
            return group.mask(value.leaf, value.window, value.as_array)
        if isinstance(value, KVStandIn):
            if not isinstance(group, Group):
                raise TypeError("one module has both attention and recurrent state")
            return View(value, group)
        if is_list(value):
            return type(value)(*(self._localise(item, group) for item in value.caches))
        if type(value) in (tuple, list):
            return type(value)(self._localise(item, group) for item in value)
        return value

    def _cut(self, value: mx.array, group: Rows) -> Any:
        if value is self.offset:
            return group.offset
        if value.ndim < 2 or value.shape[0] != self.size:
            return value
        own = group.take(value, _token_axis(value))
        self.sources[id(own)] = value
        return own


@dataclass
class _Hoist:
    """What the projections of the mixer that is running have been asked for."""

    call: _Call
    group: Rows
    packed: dict[tuple[int, int], mx.array] = field(default_factory=dict)
    last: tuple[Method, Any, mx.array, mx.array] | None = None  # method, module, input, output


def split(
    current: Current, recurrent: bool, method: Method, mixer: Any, *args: Any, **kwargs: Any
) -> Any:
    step = current.step
    if current.trace:
        if recurrent and step.is_one_stack and not any(map(is_list, (*args, *kwargs.values()))):
            return _trace_recurrent(current, partial(method, mixer), args, kwargs)
        again = partial(split, current, recurrent, method, mixer)
        return current.trace.call(again, *args, **kwargs)
    groups = step.state_groups if recurrent else step.groups
    call = _Call(method, mixer, args, kwargs, step.size, step.offset, current.lora)
    for run in step.runs if recurrent else ():
        draft = run.segment.cache.draft
        if draft is not None:
            draft.replays.append(partial(call.replay, run.segment, run.first))
    if len(groups) == 1:
        return _join(groups, [call.run(groups[0])])
    hoist = current.hoist = _Hoist(call, groups[0])
    outputs = []
    endings = []
    for hoist.group in groups:
        outputs.append(call.run(hoist.group))
        if hoist.last is not None and hoist.last[3] is outputs[-1]:
            endings.append(hoist.last)
    current.hoist = None
    if len(endings) == len(groups) and len({id(ending[1]) for ending in endings}) == 1:
        # Each group's own output projection is dropped before it is ever evaluated.
        project, module = endings[0][:2]
        return project(module, _join(groups, [ending[2] for ending in endings]))
    return _join(groups, outputs)


def _trace_recurrent(
    current: Current, mixer: Method, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Compile the mixer too: only reading and writing its state are left out of the trace."""
    copies = {}

    def localise(value: Any) -> Any:
        if not isinstance(value, StateStandIn):
            return value
        copies[value] = copy(value.real)
        copies[value].cache = list(current.trace.call(value.read))
        return copies[value]

    output = mixer(*map(localise, args), **{key: localise(x) for key, x in kwargs.items()})
    for stand_in, cache in copies.items():
        current.trace.defer(stand_in.write, *cache.cache)
    return output


def project(current: Current, method: Method, module: Any, *args: Any, **kwargs: Any) -> Any:
    """A mixer's Linear. Given a group's cut of the mixer's input, it runs on the whole."""
    hoist: _Hoist | None = current.hoist
    if hoist is None or kwargs or len(args) != 1 or args[0].ndim != 3:
        return method(module, *args, **kwargs)
    source = hoist.call.sources.get(id(args[0]))
    if source is None:
        output = method(module, *args)
        hoist.last = (method, module, args[0], output)
        return output
    key = (id(module), id(source))
    if key not in hoist.packed:
        current.lora.select(None)
        hoist.packed[key] = method(module, source)
        current.lora.select(hoist.group.taken)
    return hoist.group.take(hoist.packed[key], 1)


def _token_axis(x: mx.array) -> int:
    """Where a packed array's tokens go: [batch, heads, tokens, width] or [batch, tokens, ...]."""
    return 2 if x.ndim == 4 and x.shape[2] == 1 else 1


def _join(groups: Sequence[Rows], outputs: Sequence[Any]) -> Any:
    if isinstance(outputs[0], tuple):
        return tuple(_join(groups, column) for column in zip(*outputs, strict=True))
    if outputs[0] is None:
        return None
    rows = [group.give(output, 1) for group, output in zip(groups, outputs, strict=True)]
    return rows[0] if len(rows) == 1 else mx.concatenate(rows)
