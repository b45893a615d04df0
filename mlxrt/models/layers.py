"""MLX's layers, which come without types, and its names for a file's types."""

from typing import TYPE_CHECKING, Any

import mlx.core as mx
import mlx.nn
from mlx.utils import tree_flatten

nn: Any = mlx.nn

if TYPE_CHECKING:

    class Layer(dict[str, Any]):
        def __init__(self) -> None: ...

        def __getattr__(self, name: str) -> Any: ...

else:
    Layer = mlx.nn.Module

# By their names in a safetensors file.
DTYPES = {
    "F32": mx.float32,
    "F16": mx.float16,
    "BF16": mx.bfloat16,
    "U32": mx.uint32,
    "U8": mx.uint8,
}


def leaves(tree: Any) -> list[Any]:
    """The values in nested lists and dicts, such as a module's parameters."""
    return list(dict(tree_flatten(tree)).values())
