"""Reading a model's lazy parameters from their files."""

from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten

from mlxrt.system.tasks import give_way

_LEAST_PARTS = 16
_PART_BYTES = 256 << 20  # about a layer, and a tenth of a second from a Mac's disk


def read_parameters(parameters: dict[str, Any]) -> int:
    """Evaluate lazy weights a part at a time, giving way after each. Returns their bytes.

    In one go, weights that are cast or sharded would also be held twice.
    """
    arrays = dict(tree_flatten(parameters)).values()
    total: int = sum(array.nbytes for array in arrays)
    part = []
    part_bytes = 0
    for array in arrays:
        part.append(array)
        part_bytes += array.nbytes
        if part_bytes >= min(total / _LEAST_PARTS, _PART_BYTES):
            mx.eval(part)
            give_way()
            part = []
            part_bytes = 0
    mx.eval(part)
    mx.clear_cache()
    return total
