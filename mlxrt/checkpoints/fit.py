"""Whether a model fits in memory whole, fits with its experts left on disk, or does not fit."""

import re
import shlex
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from mlxrt.checkpoints.checkpoint import NGRAM_TABLE, Checkpoint
from mlxrt.errors import format_bytes
from mlxrt.system import device

# The group is the name of the layer's experts.
_ROUTED = re.compile(
    r"(.*\.(?:experts|switch_mlp|switch_glu)|.*moe(?=\.(?:(?:in|out)put_linear|\w+_proj)\.))\."
)
_FULLEST = 0.95  # of the budget; weights beyond this would leave next to no context
_ROOMY = 0.8  # and these leave enough
_SCALE_BITS = 0.5  # for each quantised weight: a scale and a bias of 16 bits for 64 of them


class Fit(NamedTuple):
    dtype: str
    nbytes: int  # the least that the weights take
    streams: bool = False
    expands: bool = False  # quantised weights are held in float32


def fit(
    checkpoint: Checkpoint, dtype: str | None, budget: int, expert_pool: int | None = None
) -> Fit:
    """`dtype` and `expert_pool` are the load's options."""
    chosen = checkpoint.choose_dtype(dtype, budget)
    whole = checkpoint.weight_bytes(chosen)
    is_wanted = whole > _FULLEST * budget if expert_pool is None else expert_pool > 0
    if not is_wanted or least_bytes(checkpoint.tensor_bytes(chosen)) >= whole:
        expanded = whole + _growth_if_expanded(checkpoint)
        may_expand = dtype in (None, "auto") and device.has_cpu_settings()
        if may_expand and whole < expanded <= budget // 2:
            return Fit(chosen, expanded, expands=True)
        return Fit(chosen, whole)
    if dtype in (None, "auto") and device.is_cpu():
        chosen = "float32"  # MLX has no other product of experts there
    return Fit(chosen, least_bytes(checkpoint.tensor_bytes(chosen)), streams=True)


def least_bytes(sizes: Mapping[str, int]) -> int:
    """For tensors of these sizes, with only one layer's routed experts in memory."""
    resident = 0
    layers = Counter[str]()
    for name, nbytes in sizes.items():
        routed = _ROUTED.match(name)
        if routed:
            layers[routed[1]] += nbytes
        elif NGRAM_TABLE not in name:
            resident += nbytes
    return resident + max(layers.values(), default=0)


def how_to_shrink(name: str, parameters: int, budget: int) -> str:
    """For a model with this many unquantised parameters: how it would fit, or nothing."""
    for bits in (8, 6, 4, 3):
        nbytes = parameters * (bits + _SCALE_BITS) / 8
        if 0 < nbytes <= _ROOMY * budget:
            command = shlex.join(["mlxrt", "pull", name, "--bits", str(bits)])
            return f"make a copy of about {format_bytes(nbytes)} with `{command}`"
    return ""


def may_stay_on_disk(name: str) -> bool:
    return NGRAM_TABLE in name or _ROUTED.match(name) is not None


def _growth_if_expanded(checkpoint: Checkpoint) -> int:
    settings = checkpoint.config.get("quantization")
    bits = settings.get("bits") if isinstance(settings, dict) else None
    if not isinstance(bits, int) or bits < 1:
        return 0
    packed = sum(each.nbytes for each in checkpoint.tensors.values() if each.dtype == "U32")
    return packed * 32 // bits - packed
