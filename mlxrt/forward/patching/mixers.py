"""Split mixers: a module that mixes tokens runs once a group, and its projections once in all."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx

from mlxrt.forward.attention.groups import Group, Rows, SegmentGroup
from mlxrt.forward.patching.lora import Lora
from mlxrt.forward.patching.standins import ForwardContext, KVStandIn, Mask, StateStandIn, View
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
            return group.mask(value.layer, value.window, value.as_array)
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


class _Projection(NamedTuple):
    method: Method
    module: Any
    input: mx.array
    output: mx.array


@dataclass
class _Hoist:
    """What the projections of the mixer that is running have been asked for."""

    call: _Call
    group: Rows
    packed: dict[tuple[int, int], mx.array] = field(default_factory=dict)
    last: _Projection | None = None


def split(
    context: ForwardContext, recurrent: bool, method: Method, mixer: Any, *args: Any, **kwargs: Any
) -> Any:
    step = context.step
    if context.trace:
        if (
            recurrent
            and step.is_one_state_batch
            and not any(map(is_list, (*args, *kwargs.values())))
        ):
            return _trace_recurrent(context, partial(method, mixer), args, kwargs)
        again = partial(split, context, recurrent, method, mixer)
        return context.trace.call(again, *args, **kwargs)
    groups = step.state_groups if recurrent else step.groups
    call = _Call(method, mixer, args, kwargs, step.size, step.offset, context.lora)
    for run in step.runs:
        draft = run.segment.cache.draft
        if recurrent and draft is not None:
            draft.replays.append(partial(call.replay, run.segment, run.first))
    if len(groups) == 1:
        return _join(groups, [call.run(groups[0])])
    hoist = _Hoist(call, groups[0])
    context.hoist = hoist
    outputs = []
    endings = []
    for group in groups:
        hoist.group = group
        outputs.append(call.run(group))
        if hoist.last is not None and hoist.last.output is outputs[-1]:
            endings.append(hoist.last)
    context.hoist = None
    if len(endings) == len(groups) and len({id(ending.module) for ending in endings}) == 1:
        # Each group's own output projection is dropped before it is ever evaluated.
        inputs = _join(groups, [ending.input for ending in endings])
        return endings[0].method(endings[0].module, inputs)
    return _join(groups, outputs)


def _trace_recurrent(
    context: ForwardContext, mixer: Method, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Compile the mixer too: only reading and writing its state are left out of the trace."""
    copies = {}

    def localise(value: Any) -> Any:
        if not isinstance(value, StateStandIn):
            return value
        copies[value] = copy(value.real)
        copies[value].cache = list(context.trace.call(value.read))
        return copies[value]

    output = mixer(*map(localise, args), **{key: localise(x) for key, x in kwargs.items()})
    for stand_in, cache in copies.items():
        context.trace.defer(stand_in.write, *cache.cache)
    return output


def project(context: ForwardContext, method: Method, module: Any, *args: Any, **kwargs: Any) -> Any:
    """A mixer's Linear. Given a group's cut of the mixer's input, it runs on the whole."""
    hoist: _Hoist | None = context.hoist
    if hoist is None or kwargs or len(args) != 1 or args[0].ndim != 3:
        return method(module, *args, **kwargs)
    source = hoist.call.sources.get(id(args[0]))
    if source is None:
        output = method(module, *args)
        hoist.last = _Projection(method, module, args[0], output)
        return output
    key = (id(module), id(source))
    if key not in hoist.packed:
        context.lora.select(None)
        hoist.packed[key] = method(module, source)
        context.lora.select(hoist.group.taken)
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
