"""Builds the shadow model for a tier: attention, mixers, spans, taps and the head."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from mlxrt.experts.streaming import StreamedExperts
from mlxrt.forward.attention.attend import attend
from mlxrt.forward.batch import ForwardBatch
from mlxrt.forward.optimise import cpu
from mlxrt.forward.optimise.compiled import Compiler
from mlxrt.forward.patching import mixers
from mlxrt.forward.patching.mixers import Method
from mlxrt.forward.patching.shadow import Switch, hook, replace_helper, shadow
from mlxrt.forward.patching.standins import ForwardContext
from mlxrt.forward.structure import ModelStructure
from mlxrt.loading.adapters import Adapter
from mlxrt.system import device


class Packing(NamedTuple):
    """One way to run a model."""

    tier: str
    batches: bool  # decoding sessions share slabs and batch their state
    slabs: bool = True  # or else the model runs untouched, on its own cache objects
    compiles: bool = False  # decode steps run as compiled stretches


class Shadow:
    """The hooked model."""

    def __init__(
        self,
        structure: ModelStructure,
        packing: Packing,
        context: ForwardContext,
        adapters: Sequence[Adapter] = (),
    ) -> None:
        copies = shadow(structure.module)
        if device.has_cpu_settings() and packing.tier != "serial":
            cpu.install(copies.values())
        if structure.fusion and packing.slabs:
            structure.fusion.install(copies)
        # Before the other hooks, so that they take a projection and its adapters as one.
        context.lora.install(copies[id(structure.module)], adapters)
        _add_hooks(copies, structure, packing, context)
        self._module = copies[id(structure.module)]
        self._context = context
        self.compiler = Compiler(context) if packing.compiles else None
        for layer in set(structure.layers):
            if self.compiler and layer is not None and callable(copies[layer]):
                hook(copies[layer], self.compiler.call)
        ropes = () if structure.takes_positions else structure.ropes
        self._ropes = [Switch(copies[rope], partial(_rope, context)) for rope in ropes]
        self._layers = {
            index: Switch(copies[layer], partial(_layer, context, index))
            for index, layer in enumerate(structure.layers)
            if layer is not None and callable(copies[layer])
        }

    def __call__(self, step: ForwardBatch, tokens: mx.array, caches: list[Any]) -> Any:
        layers = {*step.taps, *step.hidden, *(i for _, span in step.spans for i in span.additions)}
        switches = [self._layers[index] for index in layers if index in self._layers]
        switches += self._ropes if step.axes else ()
        self._context.step = step
        try:
            if self.compiler:
                self.compiler.begin(step)
            self._context.lora.begin(step.adapters)
            for switch in switches:
                switch.turn(on=True)
            return self._module(tokens, cache=caches)
        finally:
            for switch in switches:
                switch.turn(on=False)
            # A view of a slab that outlived the step would make the next write copy that slab.
            del self._context.step
            self._context.hoist = None
            self._context.lora.begin(())


def _add_hooks(
    copies: dict[int, Any], structure: ModelStructure, packing: Packing, context: ForwardContext
) -> None:
    if packing.tier in ("routed", "hybrid"):
        for module in copies.values():
            replace_helper(module, attend)
    for key, recurrent in structure.mixers.items():
        if packing.tier == "split" or (packing.tier == "hybrid" and recurrent):
            hook(copies[key], partial(mixers.split, context, recurrent))
            for linear in structure.projections(key):
                hook(copies[linear], partial(mixers.project, context))
    for module in copies.values():
        if isinstance(module, StreamedExperts):
            hook(module, partial(_between_stretches, context))
    if structure.embedding is not None:
        hook(copies[structure.embedding], partial(_embed, context))
        if packing.slabs and hasattr(copies[structure.embedding], "as_linear"):
            hook(copies[structure.embedding], partial(_head, context), "as_linear")
    for part, wrapper in (
        (structure.trunk, _trunk),
        (structure.head, _head),
        (structure.last_mlp, partial(_mlp, len(structure.layers) - 1)),
    ):
        if packing.slabs and part is not None:
            hook(copies[part], partial(wrapper, context))


def _between_stretches(context: ForwardContext, method: Method, module: Any, *args: Any) -> Any:
    """For a module that reads its input on the host, which a compiled stretch cannot."""
    if context.trace:
        return context.trace.call(partial(method, module), *args)
    return method(module, *args)


def _rope(context: ForwardContext, method: Method, module: Any, x: mx.array, offset: Any) -> Any:
    """Rotate by each axis in turn, and take every channel from the axis that turns it."""
    step = context.step
    owners = np.pad(step.axes * 2, (0, x.shape[-1] - 2 * len(step.axes)))
    output = method(module, x, offset)
    for axis in range(1, len(step.positions)):
        turned = method(module, x, mx.array(step.positions[axis]))
        output = mx.where(mx.array(owners == axis), turned, output)
    return output


def _embed(context: ForwardContext, method: Method, *args: Any, **kwargs: Any) -> Any:
    output = method(*args, **kwargs)
    if not context.step.spans:
        return output
    rows = output.reshape(context.step.size, -1)
    for span, covered, inside in context.step.overlaps():
        rows[covered] = span.embeddings[inside].astype(rows.dtype)
    return rows.reshape(output.shape)


def _layer(context: ForwardContext, index: int, method: Method, *args: Any, **kwargs: Any) -> Any:
    result = method(*args, **kwargs)
    step = context.step
    hidden = result[0] if isinstance(result, tuple) else result
    for span, covered, inside in step.overlaps():
        if index in span.additions:
            rows = hidden.reshape(step.size, -1)
            rows = rows.at[covered].add(span.additions[index][inside].astype(rows.dtype))
            hidden = rows.reshape(hidden.shape)
    if index in step.taps:
        step.taps[index] = step.choose(_first_stream(hidden, step.size)).flatten(0, 1)
    if index in step.hidden:
        step.hidden[index] = _first_stream(hidden, step.size)
    return (hidden, *result[1:]) if isinstance(result, tuple) else hidden


def _first_stream(hidden: mx.array, size: int) -> mx.array:
    """Some models carry several residual streams, on the first axis or on the third."""
    if hidden.ndim == 3:
        return hidden
    return hidden[:, :, 0] if hidden.shape[0] * hidden.shape[1] == size else hidden[0]


def _trunk(context: ForwardContext, method: Method, *args: Any, **kwargs: Any) -> Any:
    return _narrow(context, method(*args, **kwargs))


def _head(context: ForwardContext, method: Method, module: Any, x: mx.array) -> Any:
    return method(module, _narrow(context, x))


def _narrow(context: ForwardContext, x: Any) -> Any:
    x = context.step.narrow(x)
    if context.step.narrowed:
        context.lora.select(context.step.chosen)
    return x


def _mlp(layer: int, context: ForwardContext, method: Method, module: Any, x: mx.array) -> Any:
    """The last layer's MLP, on the rows that need logits. The others get values nobody reads."""
    step = context.step
    if not step.narrows or len(step.chosen) == step.size or layer in step.hidden:
        return method(module, x)
    places = np.zeros(step.size, np.int32)
    places[step.chosen] = np.arange(len(step.chosen))
    context.lora.select(step.chosen)
    output = method(module, step.choose(x))
    context.lora.select(None)
    return mx.take(output, mx.array(places), step.axis)
