"""Builds MLX graphs as Metal would get them, on any device, and counts their dispatches."""

import io
import os
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest.mock import patch

import mlx.core as mx
from mlx.utils import tree_flatten
from mlx_lm.models import gated_delta
from mlx_vlm.models.qwen3_5 import gated_delta as vlm_delta

# On a CPU an `mx.fast` op expands into many nodes. Two scans that no model uses, and that
# `mx.compile` leaves alone, mark a fused kernel (CumMin) and attention that has missed one.
_UNFUSED = "CumMax"
# These only change strides. A reshape that has to copy cannot be told apart in a lazy graph.
_FREE = {
    *("AsStrided", "Broadcast", "Contiguous", "Copy", "Depends", "ExpandDims", "Flatten"),
    *("Reshape", "Slice", "Split", "Squeeze", "StopGradient", "Transpose", "Unflatten", "View"),
    _UNFUSED,
}
_NODE = re.compile(r'\[label ="(\w+).*\n((?:".*\n)*)')  # in DOT: a primitive, then its inputs
# (query, value) head sizes, from the kernels in MLX 0.32.5's Metal library.
_VECTOR_HEADS = {(size, size) for size in (64, 96, 128, 256)} | {(96, 64), (192, 128)}
_FULL_HEADS = {(size, size) for size in (64, 72, 80, 96, 128)} | {(96, 64)}


class Count(NamedTuple):
    dispatches: int
    unfused: int


class Tally:
    """Counts passes one after another, each without the nodes that earlier ones would have run."""

    def __init__(self) -> None:
        self._outputs: list[mx.array] = []
        self._total = Counter[str]()

    def add(self, outputs: Any) -> Count:
        arrays = [leaf for _, leaf in tree_flatten(outputs) if isinstance(leaf, mx.array)]
        self._outputs += map(mx.stop_gradient, arrays)  # new handles: writes rebind the old ones
        mx.export_to_dot(graph := io.StringIO(), *self._outputs)
        total = Counter[str]()
        for kind, inputs in _NODE.findall(graph.getvalue()):
            total[kind] += inputs.count("->") if kind == "Concatenate" else 1  # a copy for each
        new, self._total = total - self._total, total
        return Count(sum(n for kind, n in new.items() if kind not in _FREE), new[_UNFUSED])


def is_fused(queries: mx.array, keys: mx.array, values: mx.array, mask: Any) -> bool:
    """MLX's own choice on Metal, for a GPU without neural accelerators (before M5).

    It has kernels for head size 192, and for 256 in long runs, but prefers not to use them.
    """
    _, heads, length, width = queries.shape
    sizes, sharing = (width, values.shape[-1]), heads // keys.shape[1]
    if length > 8:
        return sizes in _FULL_HEADS
    if sizes == (512, 512):
        return length == 1 and sharing == 8 and not isinstance(mask, mx.array)
    return sizes in _VECTOR_HEADS and length <= keys.shape[2] and length * sharing <= 32


@contextmanager
def as_on_metal() -> Iterator[None]:
    """Evaluation does nothing meanwhile. Compiled functions keep the marks, so results are void."""
    unfused, softmax, expand = mx.fast.scaled_dot_product_attention, mx.softmax, mx.dequantize

    def attention(q: mx.array, k: mx.array, v: mx.array, **how: Any) -> mx.array:
        if not is_fused(q, k, v, how.get("mask")):
            return mx.cummax(unfused(q, k, v, **how), -1)
        output = q if q.shape[-1] == v.shape[-1] else q[..., : v.shape[-1]]
        return _kernel(output, k, v, **how)

    def marked_softmax(x: mx.array, *args: Any, **how: Any) -> mx.array:
        """Attention that is written out, as for quantised keys, has an axis for heads."""
        output = softmax(x, *args, **how)
        return mx.cummax(output, -1) if x.ndim > 3 else output

    def dequantize(packed: mx.array, *args: Any, **how: Any) -> mx.array:
        like = expand(packed, *args, **how)
        return _kernel(mx.broadcast_to(mx.array(0, like.dtype), like.shape), packed, *args, **how)

    def recurrence(q: Any, k: Any, v: Any, g: Any, beta: Any, state: Any, mask: Any) -> Any:
        output = _kernel(v, q, k, g, beta, state, mask)
        return output, mx.depends(state, output)

    fast = dict.fromkeys(("rms_norm", "layer_norm", "rope"), _kernel)
    with (
        patch.multiple(mx.fast, scaled_dot_product_attention=attention, **fast),
        patch.multiple(mx, softmax=marked_softmax, dequantize=dequantize),
        patch.multiple(mx, eval=_nothing, async_eval=_nothing),
        patch.object(gated_delta, "gated_delta_ops", recurrence),
        patch.multiple(vlm_delta, gated_delta_ops=recurrence, gated_delta_chunked=recurrence),
        patch.dict(os.environ, MLXRT_METAL_SETTINGS="1"),
    ):
        yield


def _kernel(x: mx.array, *args: Any, **keywords: Any) -> mx.array:
    """One node, shaped like `x`, that needs every array given."""
    others = [each for each in (*args, *keywords.values()) if isinstance(each, mx.array)]
    return mx.cummin(mx.depends(x, others) if others else x, -1)


def _nothing(*_: Any) -> None:
    pass
