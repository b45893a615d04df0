"""Attention as matrix products, for keys that the fused kernel cannot take.

Those are quantised keys, and keys in several arrays: the kernel gives no log-sum-exp with which to
merge its results. Parts are a layer's keys and then its values, one array each or three.
"""

from collections.abc import Sequence
from itertools import accumulate

import mlx.core as mx

from mlxrt.forward.attention.groups import MaskValue
from mlxrt.forward.optimise import cpu
from mlxrt.kv.layout import LayerCache
from mlxrt.system import device

# Metal gives a product of few rows and columns few threadgroups, however long its inner axis.
# So a long run of values is weighed in blocks of this many, which it takes as a batch.
_VALUE_BLOCK = 1024


def attend_alone(
    queries: mx.array,
    own: Sequence[mx.array],
    layer: LayerCache,
    mask: MaskValue,
    sinks: mx.array | None,
) -> mx.array:
    """Each row of scaled queries, [rows, heads, length, width], attends to its own parts."""
    rows, heads, length, _ = queries.shape
    # Heads that share keys become extra rows of one product.
    folded = (rows, own[0].shape[1], heads // own[0].shape[1] * length, -1)
    scores = _score(queries.reshape(folded), own, layer).reshape(rows, heads, length, -1)
    weights = _softmax(_masked(scores, mask), None if sinks is None else sinks[:, None, None])
    return _weigh_own(weights.reshape(folded), own, layer).reshape(rows, heads, length, -1)


def attend_together(
    queries: mx.array,
    shared: Sequence[Sequence[mx.array]],
    own: Sequence[mx.array],
    layer: LayerCache,
    mask: MaskValue,
    sinks: mx.array | None,
) -> mx.array:
    """All rows attend to the `shared` pieces, which are read once, and then each to its own.

    The mask covers a row's own keys, or else all of them.
    """
    rows, heads, length, _ = queries.shape
    kv_heads = own[0].shape[1]
    # With the KV heads first, the queries of all rows are the rows of one product.
    by_row = (kv_heads, rows, heads // kv_heads * length, -1)
    by_head = (kv_heads, rows, heads // kv_heads, length, -1)
    stacked = (1, kv_heads, rows * heads // kv_heads * length, -1)
    folded = queries.reshape(rows, kv_heads, *by_row[2:])
    together = folded.swapaxes(0, 1).reshape(stacked)

    scores = [_score(together, piece, layer).reshape(by_head) for piece in shared]
    scores.append(_score(folded, own, layer).swapaxes(0, 1).reshape(by_head))
    if isinstance(mask, mx.array) and mask.shape[-1] == own[0].shape[2]:
        scores[-1] = _masked(scores[-1], mask)
        mask = None
    sinks = None if sinks is None else sinks.reshape(kv_heads, 1, -1, 1, 1)
    weights = _softmax(_masked(mx.concatenate(scores, axis=-1), mask), sinks)
    weights = weights.astype(layer.plain[-1].dtype)

    *weights_shared, weights_own = mx.split(
        weights, list(accumulate(each.shape[-1] for each in scores[:-1])), axis=-1
    )
    output = _weigh_own(weights_own.reshape(by_row).swapaxes(0, 1), own, layer)
    for each, piece in zip(weights_shared, shared, strict=True):
        output += _weigh_shared(each.reshape(stacked), piece, layer).reshape(by_row).swapaxes(0, 1)
    return output.reshape(rows, heads, length, -1)


def _score(queries: mx.array, parts: Sequence[mx.array], layer: LayerCache) -> mx.array:
    return _product(queries, parts[: len(parts) // 2], layer, transpose=True)


def _weigh(weights: mx.array, parts: Sequence[mx.array], layer: LayerCache) -> mx.array:
    return _product(weights, parts[len(parts) // 2 :], layer, transpose=False)


def _product(
    x: mx.array, parts: Sequence[mx.array], layer: LayerCache, *, transpose: bool
) -> mx.array:
    if layer.bits is None:
        return x @ (parts[0].swapaxes(-1, -2) if transpose else parts[0])
    packed, scales, biases = parts
    return mx.quantized_matmul(
        x, packed, scales, biases, transpose=transpose, group_size=layer.group_size, bits=layer.bits
    )


def _weigh_own(weights: mx.array, parts: Sequence[mx.array], layer: LayerCache) -> mx.array:
    if layer.bits is None or device.has_cpu_settings():  # the CPU would copy what is broadcast
        return _weigh(weights, parts, layer)
    # Metal splits a long context among threadgroups only in quantised products of very few rows.
    broadcast = [mx.expand_dims(part, 2) for part in parts]
    return _weigh(mx.expand_dims(weights, 3), broadcast, layer).squeeze(3)


def _weigh_shared(weights: mx.array, parts: Sequence[mx.array], layer: LayerCache) -> mx.array:
    blocks, rest = divmod(weights.shape[-1], _VALUE_BLOCK)
    if blocks < 2 or device.has_cpu_settings():
        return _weigh(weights, parts, layer)
    end = blocks * _VALUE_BLOCK
    shape = (blocks, _VALUE_BLOCK)
    in_blocks = [mx.unflatten(part[:, :, :end], 2, shape) for part in parts]
    partial = _weigh(mx.unflatten(weights[..., :end], 3, shape).swapaxes(2, 3), in_blocks, layer)
    output = partial.astype(mx.float32).sum(axis=2).astype(partial.dtype)
    if rest:
        output += _weigh(weights[..., end:], [part[:, :, end:] for part in parts], layer)
    return output


def _masked(scores: mx.array, mask: MaskValue) -> mx.array:
    if not isinstance(mask, mx.array):
        return scores
    return mx.where(mask, scores, mx.finfo(scores.dtype).min)


def _softmax(scores: mx.array, sinks: mx.array | None) -> mx.array:
    if sinks is None:
        return cpu.softmax(scores)
    column = mx.broadcast_to(sinks.astype(scores.dtype), (*scores.shape[:-1], 1))
    return cpu.softmax(mx.concatenate([column, scores], axis=-1))[..., 1:]
