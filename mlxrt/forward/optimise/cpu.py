"""Ops for a CPU, in float32. A Mac never runs them.

There an `mx.fast` op expands into many nodes of some microseconds each, and `exp` takes a value at
a time. These have few nodes, and a polynomial that the compiler vectorises.
"""

from collections.abc import Callable, Iterable
from functools import partial, reduce
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np
from mlx_lm.models import activations

from mlxrt.forward.patching.shadow import hook, replace_helper
from mlxrt.models.layers import nn
from mlxrt.system import device

# MLX computes even the scores that a causal mask hides, so queries go in blocks of this many.
_QUERY_BLOCK = 64
# MLX reuses a freed buffer only for one of the same size, so keys go in blocks too.
_KEY_BLOCK = 512
_FEW_VALUES = 4096  # for which MLX's own `exp` takes less time than more nodes would
_HIDDEN = -1e30


class _KeyBlock(NamedTuple):
    keys: mx.array
    values: mx.array
    bias: mx.array | None


def install(modules: Iterable[Any]) -> None:
    """On the copies of a shadow."""
    for module in modules:
        if type(module) is nn.RoPE and not module.traditional:
            hook(module, partial(_rope, _frequencies(module)))
        elif _globals_of(module).get("swiglu") is activations.swiglu:
            replace_helper(module, _swiglu, "swiglu")


def attention_for(dtype: mx.Dtype) -> Callable[..., mx.array]:
    if dtype == mx.float32 and device.has_cpu_settings():
        return _attention
    return mx.fast.scaled_dot_product_attention


def softmax(scores: mx.array) -> mx.array:
    is_ours = scores.dtype == mx.float32 and device.has_cpu_settings()
    if scores.size <= _FEW_VALUES or not is_ours:
        return mx.softmax(scores, axis=-1, precise=True)
    weights = _exp(scores - scores.max(axis=-1, keepdims=True))
    return weights / _row_sums(weights)


def _attention(
    queries: mx.array,
    keys: mx.array,
    values: mx.array,
    *,
    scale: float,
    mask: mx.array | str | None = None,
    sinks: mx.array | None = None,
    window_size: int | None = None,
) -> mx.array:
    queries = queries * scale
    if not isinstance(mask, str):
        bias = None if mask is None else mx.where(mask, 0.0, _HIDDEN)
        return _attend(queries, [_KeyBlock(keys, values, bias)], sinks)

    context = keys.shape[2]
    earlier = context - queries.shape[2]
    window = window_size or context
    outputs = []
    for asking in _spans(earlier, context, _QUERY_BLOCK):
        oldest = max(asking.start - window + 1, 0)
        blocks = [
            _KeyBlock(
                keys[:, :, seen.start : seen.stop],
                values[:, :, seen.start : seen.stop],
                _causal_bias(asking, seen, window),
            )
            for seen in _spans(oldest, asking.stop, _KEY_BLOCK)
        ]
        own = queries[:, :, asking.start - earlier : asking.stop - earlier]
        outputs.append(_attend(own, blocks, sinks))
    return outputs[0] if len(outputs) == 1 else mx.concatenate(outputs, axis=2)


def _spans(start: int, stop: int, size: int) -> list[range]:
    return [range(first, min(first + size, stop)) for first in range(start, stop, size)]


def _causal_bias(asking: range, seen: range, window: int) -> mx.array | None:
    """For the positions of some queries and keys. None if each of those sees all of these."""
    if seen[-1] <= asking[0] and asking[-1] - seen[0] < window:
        return None
    distances = np.arange(asking.start, asking.stop)[:, None] - np.arange(seen.start, seen.stop)
    is_visible = (distances >= 0) & (distances < window)
    return mx.array(np.where(is_visible, np.float32(0), np.float32(_HIDDEN)))


def _attend(queries: mx.array, blocks: list[_KeyBlock], sinks: mx.array | None) -> mx.array:
    """Heads that share keys are rows of one product, which reads those keys once."""
    rows, heads, length, width = queries.shape
    kv_heads = blocks[0].keys.shape[1]
    folded = queries.reshape(rows, kv_heads, -1, width)
    scores = [_scores(folded, block, length) for block in blocks]
    if len(blocks) == 1 and scores[0].size <= _FEW_VALUES and sinks is None:
        return (mx.softmax(scores[0], axis=-1) @ blocks[0].values).reshape(rows, heads, length, -1)

    peaks = reduce(mx.maximum, (each.max(axis=-1, keepdims=True) for each in scores))
    if sinks is not None:
        sinks = mx.repeat(sinks, length).reshape(kv_heads, -1, 1)
        peaks = mx.maximum(peaks, sinks)
    weights = [_exp(each - peaks) for each in scores]
    totals = reduce(mx.add, map(_row_sums, weights))
    if sinks is not None:
        totals += mx.exp(sinks - peaks)
    sums = [each @ block.values for each, block in zip(weights, blocks, strict=True)]
    return (reduce(mx.add, sums) / totals).reshape(rows, heads, length, -1)


def _scores(folded: mx.array, block: _KeyBlock, length: int) -> mx.array:
    scores = folded @ block.keys.swapaxes(-1, -2)
    if block.bias is None:
        return scores
    if length == 1:
        return scores + block.bias
    by_head = scores.reshape(scores.shape[0], -1, length, scores.shape[-1])
    return (by_head + block.bias).reshape(scores.shape)


def _row_sums(x: mx.array) -> mx.array:
    """As a product, since MLX's sum is not vectorised either."""
    return x @ mx.ones((1, x.shape[-1])).T


@partial(mx.compile, shapeless=True)
def _exp(x: mx.array) -> mx.array:
    """As (1 + p)^64. Squaring p apart from the 1, at first, keeps its last digits."""
    y = mx.maximum(x, -64) * (1 / 64)
    p = y * (1 + y * (1 / 2 + y * (1 / 6 + y * (1 / 24 + y * (1 / 120)))))
    for _ in range(3):
        p = p * (p + 2)
    return mx.square(mx.square(mx.square(p + 1)))


def _swiglu(gate: mx.array, x: mx.array) -> Any:
    if gate.dtype != mx.float32 or gate.size <= _FEW_VALUES:
        return activations.swiglu(gate, x)
    # Beyond 30 the sigmoid is 0 or 1, as far as float32 can tell.
    return gate * x / (1 + _exp(mx.minimum(-gate, 30)))


def _frequencies(rope: Any) -> mx.array:
    """As MLX computes them, since a position in the thousands would show any other rounding."""
    half = rope.dims // 2
    frequencies = mx.exp(-mx.arange(half, dtype=mx.float32) * (float(np.log(rope.base)) / half))
    signed = mx.stack([-frequencies, frequencies])
    mx.eval(signed)
    return signed


def _rope(frequencies: mx.array, method: Any, rope: Any, x: mx.array, offset: Any = 0) -> Any:
    """For a packed pass, in which each row is one token at its own position."""
    is_packed = x.ndim == 4 and x.shape[2] == 1 and isinstance(offset, mx.array)
    is_few = x.size <= _FEW_VALUES * 8
    if (
        not (is_packed and is_few)
        or x.dtype != mx.float32
        or x.shape[-1] != rope.dims
        or rope.scale != 1
    ):
        return method(rope, x, offset)
    angles = offset.reshape(-1, 1, 1, 1) * frequencies
    halves = x.reshape(*x.shape[:2], 2, -1)
    return _turn(halves, halves[:, :, ::-1], mx.cos(angles), mx.sin(angles)).reshape(x.shape)


@partial(mx.compile, shapeless=True)
def _turn(x: mx.array, swapped: mx.array, cos: mx.array, sin: mx.array) -> mx.array:
    return x * cos + swapped * sin


def _globals_of(module: Any) -> dict[str, Any]:
    return getattr(type(module).__call__, "__globals__", {})
