"""Which trained drafter was made for a model. Their makers name them after it."""

import re
from contextlib import suppress

from mlxrt.checkpoints import heads, hub_cache, names
from mlxrt.checkpoints.checkpoint import Checkpoint
from mlxrt.checkpoints.finding import locate
from mlxrt.errors import LoadError

_KINDS = ("dflash2", "dspark", "dflash", "assistant", "mtp", "eagle3")  # the best first
_KIND_IN_NAME = re.compile(rf"[-_.](speculator\.)?({'|'.join(_KINDS)})(-b\d+)?$")
# Those that are offered. The ids are from mlx-vlm's documentation.
KNOWN = (
    "z-lab/Qwen3.8-27B-DFlash2",
    "z-lab/Qwen3.5-4B-DFlash",
    "z-lab/Qwen3-8B-DFlash-b16",
    "LiquidAI/LFM2.5-2.6B-DSpark",
    "mlx-community/gemma-4-E2B-it-assistant-bf16",
    "mlx-community/gemma-4-E4B-it-assistant-bf16",
    "mlx-community/gemma-4-26B-A4B-it-assistant-bf16",
    "mlx-community/gemma-4-31B-it-assistant-bf16",
)


def on_disk_for(model: str) -> Checkpoint | None:
    """The best in the hub's cache. This never uses the network."""
    found = []
    for name in hub_cache.repositories():
        with suppress(LoadError):
            if _is_for(name, model) and hub_cache.model(name):
                found.append(heads.given(locate(name, drafter=True)))
    ranks = {kind: rank for rank, kind in enumerate(_KINDS)}
    return min(filter(None, found), key=lambda each: ranks.get(str(each.head), 99), default=None)


def to_offer_for(model: str) -> str | None:
    known = next((name for name in KNOWN if _is_for(name, model)), None)
    return known if known and on_disk_for(model) is None else None


def _is_for(drafter: str, model: str) -> bool:
    target, is_drafter = _KIND_IN_NAME.subn("", names.model_in(drafter))
    return bool(is_drafter) and target == names.model_in(model)
