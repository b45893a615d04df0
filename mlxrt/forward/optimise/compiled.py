"""Compiles the stretches of a layer that lie between its uses of the caches.

A stretch depends only on the number of rows, so one trace serves every length, slab and kind of
cache, and attention keeps its exact slices and its fastest kernel. Stretch n is traced by calling
the layer from its start: what earlier stretches and cache calls gave comes in as inputs, and the
call is broken off at the next cache call that gives an array.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, Self

import mlx.core as mx
from cachetools import LRUCache

from mlxrt.forward.batch import ForwardBatch
from mlxrt.forward.optimise.fusion import FEW_TOKENS
from mlxrt.forward.patching.shadow import Switch
from mlxrt.forward.patching.standins import ForwardContext, Mask, StandIn
from mlxrt.forward.structure import is_list
from mlxrt.loading.adapters import Adapter

LAYER_TRACE_BYTES = 100_000  # of the host's memory, roughly, for one layer and one shape of pass
_KEPT_SHAPES = FEW_TOKENS
_CONSTANTS = (type(None), bool, int, float, str, Mask, StandIn)
# A pass's size, its adapters and `is_one_state_batch`.
_Shape = tuple[int, frozenset[Adapter | None], bool]
_Form = tuple[Any, ...]  # nested values, in which each array is a `_Slot`


class _Slot(NamedTuple):
    """An array's place among those that a layer's call has made so far."""

    at: int


class _Arguments(NamedTuple):
    positional: _Form
    names: tuple[str, ...]
    named: _Form

    @classmethod
    def of(cls, args: Sequence[Any], kwargs: dict[str, Any], arrays: list[mx.array]) -> Self:
        return cls(_form(args, arrays), (*kwargs,), _form(kwargs.values(), arrays))

    def give(self, function: Callable[..., Any], arrays: Sequence[mx.array]) -> Any:
        if not self.names:
            return function(*_fill(self.positional, arrays))
        named = zip(self.names, _fill(self.named, arrays), strict=True)
        return function(*_fill(self.positional, arrays), **dict(named))


class _Pause(BaseException):
    """Breaks a traced call off."""


class _Untraceable(Exception):
    pass


class Compiler:
    """The compiled layers of one shadow."""

    def __init__(self, context: ForwardContext) -> None:
        self.context = context
        self.gave_up = False
        self._shapes = LRUCache[_Shape, dict[int, _Layer]](_KEPT_SHAPES)
        self._layers: dict[int, _Layer] | None = None  # of this pass, if it is compiled
        self._parts: dict[int, list[Switch]] = {}
        self._scalars: dict[int, list[tuple[Any, str]]] = {}

    @property
    def trace_count(self) -> int:
        """How many shapes of pass it has traces for."""
        return len(self._shapes)

    def evict_trace(self) -> None:
        _, layers = self._shapes.popitem()
        _close(layers)

    def begin(self, step: ForwardBatch) -> None:
        """Decoding and verifying are compiled. Prompts come in all sizes, and gain little."""
        adapters = frozenset(step.adapters)
        if len(adapters) > 1:
            # A trace holds the stack of its adapters, which only the present mix may do.
            for key in [*self._shapes]:
                if len(key[1]) > 1 and key[1] - {None} != adapters - {None}:
                    _close(self._shapes.pop(key))
        self._layers = None
        if len(step.chosen) == step.size <= FEW_TOKENS and not (step.spans or self.gave_up):
            shape = (step.size, adapters, step.is_one_state_batch)
            if shape not in self._shapes and len(self._shapes) == _KEPT_SHAPES:
                self.evict_trace()
            self._layers = self._shapes.setdefault(shape, {})
            step.offset = mx.array(step.positions[0])

    def call(self, method: Callable[..., Any], module: Any, *args: Any, **kwargs: Any) -> Any:
        """The hook on a layer."""
        if self._layers is None:
            return method(module, *args, **kwargs)
        context = self.context
        scalars = [owner[name] for owner, name in self._scalars_of(module)]
        arrays: list[Any] = [context.step.offset, *scalars, *context.lora.inputs]
        try:
            inputs = _Arguments.of(args, kwargs, arrays)
        except _Untraceable:
            return method(module, *args, **kwargs)
        layer = self._layers.get(id(module))
        if layer is None:
            layer = self._layers[id(module)] = _Layer(self, partial(method, module), module, inputs)
        return layer.run(arrays) if layer.inputs == inputs else method(module, *args, **kwargs)

    @contextmanager
    def tracing(self, trace: "_Trace", module: Any) -> Iterator[None]:
        """Meanwhile the layer's parts and cache calls go to `trace`, and it gives the positions."""
        context = self.context
        step = self.context.step
        if id(module) not in self._parts:
            leaves = [part for part in module.modules()[1:] if len(part.modules()) == 1]
            self._parts[id(module)] = [Switch(x, self._part) for x in leaves if callable(x)]
        offset = step.offset
        step.offset = trace.arrays[0]
        context.trace = trace
        step.was_traced = True
        places = self._scalars_of(module)
        scalars = [owner[name] for owner, name in places]
        try:
            _put(places, trace.arrays[1 : 1 + len(places)])
            for switch in self._parts[id(module)]:
                switch.turn(on=True)
            with context.lora.reading(trace.arrays[1 + len(places) :]):
                yield
        finally:
            _put(places, scalars)
            step.offset = offset
            context.trace = None
            for switch in self._parts[id(module)]:
                switch.turn(on=False)

    def _scalars_of(self, module: Any) -> list[tuple[Any, str]]:
        """Where the layer keeps weights of one element.

        They go in as inputs. MLX would write their values into its kernels, and so build new ones
        for each layer.
        """
        if id(module) not in self._scalars:
            self._scalars[id(module)] = [
                (owner, name)
                for owner in module.modules()
                for name, value in owner.items()
                if isinstance(value, mx.array) and value.size == 1
            ]
        return self._scalars[id(module)]

    def _part(self, method: Callable[..., Any], module: Any, *args: Any, **kwargs: Any) -> Any:
        return self.context.trace.part(id(module), partial(method, module, *args, **kwargs))


class _Layer:
    """One layer, for one shape of pass."""

    def __init__(
        self, compiler: Compiler, function: Callable[..., Any], module: Any, inputs: _Arguments
    ) -> None:
        self.compiler = compiler
        self.function = function
        self.module = module
        self.inputs = inputs
        self.stretches: list[_Stretch] = []

    def run(self, arrays: list[mx.array]) -> Any:
        index = 0
        while True:
            if index == len(self.stretches):
                self.stretches.append(_Stretch(self, index))
            stretch = self.stretches[index]
            arrays += stretch.run(arrays)
            for function, arguments in stretch.calls:
                result = arguments.give(function, arrays)
            if stretch.is_last:
                return _fill(stretch.result, arrays)[0]
            index += 1
            form = _form((result,), arrays)
            if stretch.result != form:
                self.compiler.gave_up |= bool(stretch.result)  # what follows took it for constant
                stretch.result = form
                self.stretches[index:] = []


class _Stretch:
    """What its trace found: the cache calls that follow it, and what the layer's parts gave.

    `result` is that of the last of those calls or, for the last stretch, the layer's.
    """

    def __init__(self, layer: _Layer, index: int) -> None:
        self._layer = layer
        self._index = index
        self.calls: list[tuple[Callable[..., Any], _Arguments]] = []
        self.parts: dict[tuple[int, int], _Form] = {}
        self.result: _Form = ()
        self.is_last = self._was_traced = False
        self.compiled = mx.compile(self._trace)

    def run(self, arrays: list[mx.array]) -> list[mx.array]:
        try:
            return self.compiled(arrays)
        except ValueError:  # the layer reads an array's value, which a trace does not have
            self._layer.compiler.gave_up = True
            return self._trace(arrays)

    def _trace(self, inputs: list[mx.array]) -> list[mx.array]:
        layer = self._layer
        # An input that grows with the context would be traced anew at every step.
        layer.compiler.gave_up |= self._was_traced
        trace = _Trace(layer.stretches[: self._index], [*inputs])
        try:
            with layer.compiler.tracing(trace, layer.module):
                result = layer.inputs.give(layer.function, inputs)
            self.result = _form((result,), trace.arrays)
            self.is_last = True
        except _Pause:
            self.parts = {key: _form((x,), trace.arrays) for key, x in trace.parts.items()}
        self.calls = trace.calls
        self._was_traced = True
        return trace.arrays[len(inputs) :]


class _Trace:
    """One call of a layer, which replays the `earlier` stretches and records the next."""

    def __init__(self, earlier: Sequence[_Stretch], arrays: list[mx.array]) -> None:
        self.arrays = arrays
        self.calls: list[tuple[Callable[..., Any], _Arguments]] = []
        self.parts: dict[tuple[int, int], Any] = {}
        self._results = [stretch.result for stretch in earlier]
        self._earlier = {key: form for stretch in earlier for key, form in stretch.parts.items()}
        self._counts = Counter[int]()

    def part(self, module: int, call: Callable[[], Any]) -> Any:
        """A part that has run is not run again, although a later stretch may need its output."""
        self._counts[module] += 1
        key = (module, self._counts[module])
        if key in self._earlier:
            return _fill(self._earlier[key], self.arrays)[0]
        results_left = len(self._results)
        output = call()
        if len(self._results) == results_left:  # or else it must take that result in every replay
            self.parts[key] = output
        return output

    def defer(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        """A cache call whose result the layer does not need."""
        if not self._results:
            self.calls.append((function, _Arguments.of(args, kwargs, self.arrays)))

    def call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._results:
            return _fill(self._results.pop(0), self.arrays)[0]
        self.defer(function, *args, **kwargs)
        raise _Pause


def _put(places: Sequence[tuple[Any, str]], arrays: Sequence[mx.array]) -> None:
    for (owner, name), array in zip(places, arrays, strict=True):
        owner[name] = array


def _close(layers: dict[int, _Layer]) -> None:
    """Free the traces now, rather than when the collector finds their cycles."""
    for layer in layers.values():
        for stretch in layer.stretches:
            del stretch.compiled


def _form(values: Iterable[Any], arrays: list[mx.array]) -> _Form:
    """`values`, with a slot for each array. Those not yet among `arrays` are added."""
    form: list[Any] = []
    for value in values:
        if type(value) is mx.array:
            known = [id(array) for array in arrays]
            if id(value) not in known:
                arrays.append(value)
                known.append(id(value))
            form.append(_Slot(known.index(id(value))))
        elif type(value) is tuple:
            form.append(_form(value, arrays))
        elif isinstance(value, _CONSTANTS) or is_list(value):
            form.append(value)
        else:
            raise _Untraceable(type(value).__name__)
    return tuple(form)


def _fill(form: _Form, arrays: Sequence[mx.array]) -> tuple[Any, ...]:
    values: list[Any] = []
    for item in form:
        if type(item) is _Slot:
            values.append(arrays[item.at])
        elif type(item) is tuple:
            values.append(_fill(item, arrays))
        else:
            values.append(item)
    return tuple(values)
