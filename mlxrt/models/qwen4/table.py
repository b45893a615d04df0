"""The n-gram table. It can be a third of the checkpoint, and a token needs a few of its rows."""

import re
from collections.abc import Mapping
from functools import partial

import mlx.core as mx
import numpy as np

from mlxrt.checkpoints.stored import Reading, StoredFiles, StoredTensor
from mlxrt.models.layers import DTYPES

# After the table's own name: whole, or in shards under any of three namings.
_PART = re.compile(r"(?:(?:shard_|shards\.)?(\d+)\.)?(weight|scales|biases)")
_FLOATS = ("F32", "F16", "BF16")


class Table:
    """`tensors` are named by what follows the table's own name."""

    def __init__(
        self, files: StoredFiles, tensors: Mapping[str, StoredTensor], width: int, rows: int
    ) -> None:
        self._files = files
        shards: dict[int, dict[str, StoredTensor]] = {}
        for name, tensor in tensors.items():
            found = _PART.fullmatch(name)
            if found is None:
                raise ValueError(f"the n-gram table has a tensor {name}, which is not known")
            shards.setdefault(int(found[1] or 0), {})[found[2]] = tensor
        self._shards = [shards[index] for index in range(len(shards))]
        self._width = width
        self._starts = np.cumsum([0, *(shard["weight"].shape[0] for shard in self._shards)])
        formats = {_format(shard) for shard in self._shards}
        if self._starts[-1] < rows or len(formats) != 1:
            raise ValueError("the n-gram table is incomplete, or its shards differ in format")
        first = self._shards[0]
        is_plain = first["weight"].dtype in _FLOATS and first["weight"].shape[1] == width
        if not is_plain and "scales" not in first:
            raise ValueError("the n-gram table is in a format that is not known")

    def read(self, rows: np.ndarray) -> mx.array:
        distinct, places = np.unique(rows, return_inverse=True)
        shards = np.searchsorted(self._starts, distinct, side="right") - 1
        wanted = list(zip(shards.tolist(), (distinct - self._starts[shards]).tolist(), strict=True))
        first = self._shards[0]
        buffers = {name: np.empty((len(wanted), first[name].row_bytes), np.uint8) for name in first}
        reads = [
            partial(self._shards[shard][name].read_into, buffer[at].data, row)
            for name, buffer in buffers.items()
            for at, (shard, row) in enumerate(wanted)
        ]
        Reading(self._files, reads).wait()
        parts = {
            name: mx.array(buffer[places]).view(DTYPES[first[name].dtype])
            for name, buffer in buffers.items()
        }
        return self._dequantised(parts) if "scales" in parts else parts["weight"]

    def _dequantised(self, parts: dict[str, mx.array]) -> mx.array:
        bits = 32 * parts["weight"].shape[1] // self._width
        group_size = self._width // parts["scales"].shape[1]
        mode = "affine"
        if "biases" not in parts:
            mode = "nvfp4" if group_size == 16 else f"mxfp{bits}"
        packed = (parts["weight"], parts["scales"], parts.get("biases"))
        return mx.dequantize(*packed, group_size, bits, mode, dtype=mx.float32)


def _format(shard: Mapping[str, StoredTensor]) -> frozenset[object]:
    return frozenset((name, each.dtype, each.shape[1:]) for name, each in shard.items())
