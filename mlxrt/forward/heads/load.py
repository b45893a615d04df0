"""Builds a head for its target, and fills it from a checkpoint that must fit it exactly."""

from collections.abc import Callable, Collection
from typing import Any, cast

import mlx.core as mx
from mlx.nn.layers.quantized import quantize
from mlx_lm.utils import infer_quant_config

from mlxrt.checkpoints import files
from mlxrt.checkpoints.checkpoint import Checkpoint
from mlxrt.checkpoints.heads import MTP_PREFIX
from mlxrt.errors import LoadError
from mlxrt.forward.heads.assistant import GemmaAssistant
from mlxrt.forward.heads.base import Head, Mismatch, Target, Tensors
from mlxrt.forward.heads.dflash import DFlash
from mlxrt.forward.heads.dflash2 import DFlash2
from mlxrt.forward.heads.dspark import DSpark
from mlxrt.forward.heads.eagle import Eagle3
from mlxrt.forward.heads.mtp import QwenMTP
from mlxrt.forward.heads.qwen4 import Qwen4MTP
from mlxrt.forward.structure import ModelStructure

_CLASSES: dict[str, Callable[[dict[str, Any], Target, Collection[str]], Head]] = {
    "mtp": QwenMTP,
    "qwen4_mtp": Qwen4MTP,
    "dflash": DFlash,
    "dflash2": DFlash2,
    "dspark": DSpark,
    "assistant": GemmaAssistant,
    "eagle3": Eagle3,
}


def build_head(
    checkpoint: Checkpoint, structure: ModelStructure, architecture: str, dtype: str
) -> Head:
    """Its weights are left unread."""
    try:
        tensors = _read(checkpoint)
        head = _CLASSES[str(checkpoint.head)](
            checkpoint.config, Target(structure, architecture), tensors
        )
        _fill(head, head.sanitize(tensors), getattr(mx, dtype))
    except Mismatch as error:
        raise LoadError(f"{checkpoint.name} cannot draft for this model: {error}") from error
    except Exception as error:  # mlx-lm's layers raise whatever a bad config leads them to
        raise LoadError(
            f"cannot build the drafter {checkpoint.name} ({files.one_line(error)}): its config and "
            "weights may not match"
        ) from error
    return head


def _read(checkpoint: Checkpoint) -> Tensors:
    tensors: Tensors = {}
    for path in checkpoint.weight_files:
        loaded = mx.load(str(path), return_metadata=True)
        arrays, metadata = cast(tuple[Tensors, dict[str, str]], loaded)
        for name in arrays.keys() & checkpoint.tensors.keys():
            array = arrays[name]
            own_name = MTP_PREFIX.sub("", name)
            # Qwen3.5 stores its norms' weights less one, and conversions to MLX have added it.
            is_original = own_name != name and metadata.get("format") != "mlx"
            if checkpoint.head == "mtp" and is_original and "norm" in name:
                array = array + 1
            if "rotary_emb." not in name:
                tensors[own_name] = array
    return tensors


def _fill(head: Head, tensors: Tensors, dtype: mx.Dtype) -> None:
    def settings(path: str, module: Any) -> Any:
        return f"{path}.scales" in tensors and infer_quant_config(path, module, tensors)

    quantize(head, class_predicate=settings)
    wanted = head.tensors
    missing = wanted.keys() - tensors.keys()
    if missing:
        raise Mismatch(f"it lacks {_some(missing)}")
    unknown = tensors.keys() - wanted.keys()
    if unknown:
        raise Mismatch(f"it has {_some(unknown)}, which a plain {head.name} head has not")
    for name, array in sorted(tensors.items()):
        if array.shape != wanted[name].shape:
            raise Mismatch(f"its {name} has the shape {array.shape}, not {wanted[name].shape}")
        is_float = mx.issubdtype(wanted[name].dtype, mx.floating)
        tensors[name] = array.astype(dtype if is_float else wanted[name].dtype)
    head.load_weights(list(tensors.items()))
    head.eval()


def _some(names: Collection[str]) -> str:
    others = f" and {len(names) - 1} more" if len(names) > 1 else ""
    return f"the tensor {min(names)}{others}"
