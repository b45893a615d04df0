"""Routed attention: what a shadow model calls in place of its attention helper."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx

from mlxrt.forward.groups import MaskValue
from mlxrt.forward.standins import Handle, Mask
from mlxrt.kv.layout import Leaf
from mlxrt.loading import device

# For longer runs, dequantising and the fused kernel beat building every score.
_LONGEST_QUANTISED_QUERY = 16
# The CPU has no fused kernel, and computes even the scores that a causal mask hides.
_CPU_QUERY_BLOCK = 64


def attend(
    queries: mx.array,
    keys: Any,
    values: Any,
    cache: Any = None,
    scale: float = 1.0,
    mask: Any = None,
    sinks: mx.array | None = None,
) -> mx.array:
    """Attention for queries [T, heads, 1, width], with one call for each group of rows."""
    if type(keys) is not Handle or values is not keys or not (mask is None or type(mask) is Mask):
        raise TypeError("the model builds its own keys, values or mask")
    leaf = keys.leaf
    window = (mask and mask.window) or leaf.window
    outputs = []
    for group, parts in zip(keys.groups, keys.parts, strict=True):
        own = group.take(queries, 2)
        if leaf.bits is not None and group.length <= _LONGEST_QUANTISED_QUERY:
            output = _quantised(own * scale, parts, leaf, group.mask(leaf, window, True), sinks)
        elif isinstance(visible := group.mask(leaf, window), str):
            output = _causal(own, *leaf.decode(parts), window, scale=scale, sinks=sinks)
        else:
            output = mx.fast.scaled_dot_product_attention(
                own, *leaf.decode(parts), scale=scale, mask=visible, sinks=sinks
            )
        outputs.append(group.give(output, 2))
    return outputs[0] if len(outputs) == 1 else mx.concatenate(outputs)


def _causal(
    queries: mx.array, keys: mx.array, values: mx.array, window: int | None, **how: Any
) -> mx.array:
    """Given no mask array, Metal skips the keys that are hidden. On a CPU we leave them out."""
    length, earlier = queries.shape[2], keys.shape[2] - queries.shape[2]
    if window is not None and window < keys.shape[2]:
        how["window_size"] = window
    if length <= _CPU_QUERY_BLOCK or not device.has_cpu_settings():
        return mx.fast.scaled_dot_product_attention(queries, keys, values, mask="causal", **how)
    outputs = []
    for start in range(0, length, _CPU_QUERY_BLOCK):
        end = start + _CPU_QUERY_BLOCK
        oldest = 0 if window is None else max(earlier + start - window + 1, 0)
        seen = (x[:, :, oldest : earlier + end] for x in (keys, values))
        own = queries[:, :, start:end]
        outputs.append(mx.fast.scaled_dot_product_attention(own, *seen, mask="causal", **how))
    return mx.concatenate(outputs, axis=2)


def _quantised(
    queries: mx.array,
    parts: Sequence[mx.array],
    leaf: Leaf,
    mask: MaskValue,
    sinks: mx.array | None,
) -> mx.array:
    rows, heads, length, _ = queries.shape
    keys, key_scales, key_biases, values, scales, biases = parts
    how: dict[str, Any] = {"group_size": leaf.group_size, "bits": leaf.bits}
    # Heads that share keys become extra rows of one product.
    folded = (rows, keys.shape[1], heads // keys.shape[1] * length, -1)
    scores = mx.quantized_matmul(queries.reshape(folded), keys, key_scales, key_biases, **how)
    scores = scores.reshape(rows, heads, length, -1)
    if isinstance(mask, mx.array):
        scores = mx.where(mask, scores, mx.finfo(scores.dtype).min)
    if sinks is not None:
        column = mx.broadcast_to(
            sinks.astype(scores.dtype)[:, None, None], (rows, heads, length, 1)
        )
        scores = mx.concatenate([column, scores], axis=-1)
    weights = mx.softmax(scores, axis=-1, precise=True)
    if sinks is not None:
        weights = weights[..., 1:]
    weights = weights.reshape(folded)
    if not device.has_cpu_settings():  # the CPU would copy what is broadcast
        # Metal splits a long context among threadgroups only in products of very few rows.
        weights = mx.expand_dims(weights, 3)
        values, scales, biases = (mx.expand_dims(part, 2) for part in (values, scales, biases))
    output = mx.quantized_matmul(weights, values, scales, biases, transpose=False, **how)
    return output.reshape(rows, heads, length, -1)
