"""Fewer dispatches a layer: projections of one input run as one product.

Their weights are stacked on the first axis, which for experts is the expert's. So each original
becomes a contiguous view of the stack, and long runs of tokens use it as before. They would gain
nothing, and later ops would have to copy their slices of a joint output.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.nn.layers.linear import Linear
from mlx.nn.layers.quantized import QuantizedLinear
from mlx_lm.models.switch_layers import QuantizedSwitchLinear, SwitchLinear

from mlxrt.forward.patching.shadow import hook, shadow
from mlxrt.system.tasks import give_way

# Up to this many tokens, a pass's time goes to dispatches and to reading weights.
FEW_TOKENS = 32
_DENSE = (Linear, QuantizedLinear)
_EXPERTS = (SwitchLinear, QuantizedSwitchLinear)
_ALIGNMENT = 8  # of the outputs, for Metal's fast product of a vector and a quantised matrix


class Fusion:
    """All that is prepared for a model, whose own weights keep their values."""

    def __init__(
        self, modules: Iterable[Any], siblings: Iterable[Sequence[Any]], simple: Iterable[Any]
    ) -> None:
        """`siblings` read the same input. `simple` modules are given one array and no more."""
        # Such as RoPE's frequencies. A trace would compute a lazy constant anew at every step.
        mx.eval([_arrays(module) for module in modules])
        self._stacks = []
        for stack in stack_up(siblings):
            self._stacks.append(stack)
            mx.clear_cache()  # no later stack fits in its members' old buffers
        self._norms = _folded_norms(simple)

    def install(self, copies: dict[int, Any]) -> None:
        for module in copies.values():
            _number_rows(module)
        for stack in self._stacks:
            stack.install(copies)
        for norm, weight in self._norms.items():
            hook(copies[norm], partial(_norm, weight))


class _Stack:
    """Stacks the weights of `members`, which hold views of the stack from then on."""

    def __init__(self, members: Sequence[Any]) -> None:
        self.members = [*map(id, members)]
        *starts, _ = accumulate((len(member.weight) for member in members), initial=0)
        self._cuts = starts[1:]
        self._first_experts = mx.array(starts, mx.uint32)
        self._module = shadow(members[0])[id(members[0])]
        _number_rows(self._module)
        for name in _arrays(members[0]):
            mx.eval([member[name] for member in members])  # the GPU must not wait for a slow disk
            stack = self._module[name] = mx.concatenate([member[name] for member in members])
            for member, view in zip(members, mx.split(stack, self._cuts), strict=True):
                member[name] = view
            mx.eval([member[name] for member in members])
        self._views = [_arrays(member) for member in members]
        self._inputs: tuple[mx.array, ...] = ()
        self._outputs: dict[int, mx.array] = {}  # those that their members have yet to ask for

    def holds(self, members: Sequence[Any]) -> bool:
        return [*map(id, members)] == self.members and all(
            member.get(name) is view
            for member, views in zip(members, self._views, strict=True)
            for name, view in views.items()
        )

    def install(self, copies: dict[int, Any]) -> None:
        for index, member in enumerate(self.members):
            hook(copies[member], partial(self._project, index))

    def _project(
        self, index: int, method: Callable[..., Any], module: Any, *inputs: mx.array, **how: Any
    ) -> Any:
        x, *experts = inputs
        is_many = (
            _fills_experts(module, experts[0]) if experts else x.size > FEW_TOKENS * x.shape[-1]
        )
        if is_many:
            return method(module, *inputs, **how)
        if index not in self._outputs or [*map(id, inputs)] != [*map(id, self._inputs)]:
            self._inputs = inputs
            self._outputs = dict(enumerate(self._run(x, *experts)))
        if len(self._outputs) == 1:
            self._inputs = ()  # if never evaluated, they would keep a view of a slab alive
        return self._outputs.pop(index)

    def _run(self, x: mx.array, experts: mx.array | None = None) -> list[mx.array]:
        if experts is None:
            return [*mx.split(self._module(x), self._cuts, axis=-1)]
        output = self._module(x, experts + self._first_experts.reshape(-1, *[1] * experts.ndim))
        return [part.squeeze(0) for part in mx.split(output, len(self.members))]


def stack_up(siblings: Iterable[Sequence[Any]]) -> Iterator[_Stack]:
    """Given modules that read the same input, stack those that are alike, a group at a time."""
    for modules in siblings:
        alike: dict[Any, list[Any]] = {}
        for module in filter(_can_stack, modules):
            alike.setdefault(_format(module), []).append(module)
        for members in (members for members in alike.values() if len(members) > 1):
            # A model that is packed twice must not hold two stacks.
            kept = vars(members[0])
            if "_stack" not in kept or not kept["_stack"].holds(members):
                kept.pop("_stack", None)
                kept["_stack"] = _Stack(members)
                give_way()
            yield kept["_stack"]


def _number_rows(module: Any) -> None:
    """Give quantised experts the numbers of their rows, which MLX spends a dispatch on."""
    if type(module) is QuantizedSwitchLinear:
        hook(module, _gather)


def rows_to_fill(experts: Any) -> int:
    """From this many rows on, mlx-lm sorts them by expert and Metal reads each expert once."""
    return max(64, 4 * len(experts.weight))


def _fills_experts(module: Any, experts: mx.array) -> bool:
    return experts.size >= rows_to_fill(module)


def _gather(
    method: Any, module: Any, x: mx.array, experts: mx.array, sorted_indices: bool = False
) -> Any:
    if _fills_experts(module, experts):
        return method(module, x, experts, sorted_indices=sorted_indices)
    rows = mx.array(np.arange(math.prod(x.shape[:-2]), dtype=np.uint32).reshape(x.shape[:-2]))
    how = {name: getattr(module, name) for name in ("group_size", "bits", "mode", "global_scale")}
    y = mx.gather_qmm(x, module.weight, module.scales, module.get("biases"), rows, experts, **how)
    return y + module.bias[experts][..., None, :] if "bias" in module else y


def _folded_norms(modules: Iterable[Any]) -> dict[int, mx.array]:
    """Gemma's norms add 1 to their weight at each call. Gives the sums, by the norms' ids."""
    weights = {}
    adds_one = {}
    for module in modules:
        if [*module] == ["weight"] and module.weight.ndim == 1 and hasattr(module, "eps"):
            # Each is tried, since a setting can make two norms of one class differ.
            weight = weights[id(module)] = 1.0 + module.weight
            x = mx.arange(len(weight), dtype=weight.dtype)[None, None]
            folded = mx.fast.rms_norm(x, weight, module.eps)
            adds_one[id(module)] = mx.array_equal(module(x), folded)
    mx.eval(weights, adds_one)
    return {norm: weight for norm, weight in weights.items() if adds_one[norm]}


def _norm(weight: mx.array, method: Any, module: Any, x: mx.array) -> mx.array:
    return mx.fast.rms_norm(x, weight, module.eps)


def _can_stack(module: Any) -> bool:
    if type(module) not in (*_DENSE, *_EXPERTS):
        return False
    lengths = {array.shape[:1] for array in _arrays(module).values()}
    return len(lengths) == 1 and (type(module) in _EXPERTS or len(module.weight) % _ALIGNMENT == 0)


def _format(module: Any) -> tuple[Any, ...]:
    quantisation = (getattr(module, name, None) for name in ("bits", "group_size", "mode"))
    arrays = sorted((name, x.shape[1:], str(x.dtype)) for name, x in _arrays(module).items())
    return type(module), *quantisation, *arrays


def _arrays(module: Any) -> dict[str, mx.array]:
    return {name: value for name, value in module.items() if isinstance(value, mx.array)}
