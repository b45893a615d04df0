"""Routed attention: what a shadow model calls in place of its attention helper."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx

from mlxrt.forward.groups import MaskValue
from mlxrt.forward.standins import Handle, Mask
from mlxrt.kv.layout import Leaf

# For longer runs, dequantising and the fused kernel beat building every score.
_LONGEST_QUANTISED_QUERY = 16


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
    leaf, window = keys.leaf, None if mask is None else mask.window
    outputs = []
    for group, parts in zip(keys.groups, keys.parts, strict=True):
        own = group.take(queries, 2)
        if leaf.bits is not None and group.length <= _LONGEST_QUANTISED_QUERY:
            output = _quantised(own * scale, parts, leaf, group.mask(leaf, window, True), sinks)
        else:
            output = mx.fast.scaled_dot_product_attention(
                own, *leaf.decode(parts), scale=scale, mask=group.mask(leaf, window), sinks=sinks
            )
        outputs.append(group.give(output, 2))
    return outputs[0] if len(outputs) == 1 else mx.concatenate(outputs)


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
    output = mx.quantized_matmul(
        weights.reshape(folded), values, scales, biases, transpose=False, **how
    )
    return output.reshape(rows, heads, length, -1)
