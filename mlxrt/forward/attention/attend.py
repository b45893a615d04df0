"""Routed attention: what a shadow model calls in place of its attention helper."""

from typing import Any

import mlx.core as mx

from mlxrt.forward.attention.products import attend_alone, attend_together
from mlxrt.forward.optimise import cpu
from mlxrt.forward.patching.standins import KVStandIn, Mask
from mlxrt.kv.layout import LayerCache
from mlxrt.kv.shared import joined

# For longer runs, dequantising or joining the keys for the fused kernel beats building every score.
LONGEST_PRODUCT_QUERY = 16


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
        else:
            how = {"scale": scale, "mask": visible, "sinks": sinks}
            # Given no mask array, Metal skips the keys that are hidden.
            if isinstance(visible, str) and window is not None and window < parts[0].shape[2]:
                how["window_size"] = window
            output = cpu.attention_for(own.dtype)(own, *layer.decode(parts), **how)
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
