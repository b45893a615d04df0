"""Routed attention: what a shadow model calls in place of its attention helper."""

from typing import Any

import mlx.core as mx

from mlxrt.forward.attention.products import attend_alone, attend_together
from mlxrt.forward.patching.standins import KVStandIn, Mask
from mlxrt.kv.layout import LayerCache
from mlxrt.kv.shared import joined
from mlxrt.system import device

# For longer runs, dequantising or joining the keys for the fused kernel beats building every score.
LONGEST_PRODUCT_QUERY = 16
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
    is_ours = isinstance(keys, KVStandIn) and values is keys
    if not is_ours or not (mask is None or type(mask) is Mask):
        raise TypeError("the model builds its own keys, values or mask")
    if keys.context.trace:
        output: mx.array = keys.context.trace.call(
            attend, queries, keys, keys, None, scale, mask, sinks
        )
        return output
    layer = keys.layer
    fetched = keys.fetch()
    window = (mask and mask.window) or layer.window
    outputs = []
    for group, shared, parts in zip(fetched.groups, fetched.shared, fetched.parts, strict=True):
        own = group.take(queries, 2)
        is_short = group.length <= LONGEST_PRODUCT_QUERY
        if shared and not is_short:
            parts = joined([*shared, parts])
        needs_products = is_short and (bool(shared) or layer.bits is not None)
        visible = group.mask(layer, window, as_array=needs_products)
        if needs_products and shared:
            output = attend_together(
                _scaled(own, scale, layer), shared, parts, layer, visible, sinks
            )
        elif needs_products:
            output = attend_alone(_scaled(own, scale, layer), parts, layer, visible, sinks)
        elif isinstance(visible, str):
            plain_keys, plain_values = layer.decode(parts)
            output = _causal(own, plain_keys, plain_values, window, scale=scale, sinks=sinks)
        else:
            output = mx.fast.scaled_dot_product_attention(
                own, *layer.decode(parts), scale=scale, mask=visible, sinks=sinks
            )
        outputs.append(group.give(output, 2))
    return outputs[0] if len(outputs) == 1 else mx.concatenate(outputs)


def _scaled(queries: mx.array, scale: float, layer: LayerCache) -> mx.array:
    """In float32, so that the scores are, as they are inside the fused kernel.

    Keys with a large bias give scores in the thousands, of which 16 bits keep no fraction.
    Quantised keys have lost more than that already.
    """
    if layer.bits is None:
        queries = queries.astype(mx.float32)
    return queries * scale


def _causal(
    queries: mx.array, keys: mx.array, values: mx.array, window: int | None, **how: Any
) -> mx.array:
    """Given no mask array, Metal skips the keys that are hidden. On a CPU we leave them out."""
    length = queries.shape[2]
    earlier = keys.shape[2] - queries.shape[2]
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
