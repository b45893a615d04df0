"""Random adapters on a model's attention projections, to measure what adapters cost."""

import json
from pathlib import Path

import mlx.core as mx
import numpy as np

from mlxrt.bench.jobs import Skipped
from mlxrt.checkpoints import files
from mlxrt.loading import adapters
from mlxrt.loading.weights import Module

RANKS = {"rank-8": 8, "rank-16": 16}
_SPREAD = 0.1  # of the weights: enough to change tokens, which shows that the adapters ran


def write(model: Module, parent: Path) -> dict[str, Path]:
    widths = {
        path: adapters.widths(module)
        for path, module in model.named_modules()
        if isinstance(module, adapters.PROJECTIONS)
        and any(word in path.rpartition(".")[0] for word in ("attn", "attention"))
    }
    if not widths:
        raise Skipped("the model has no attention projections")
    random = np.random.default_rng(0)
    for name, rank in RANKS.items():
        tensors = {
            f"{path}.lora_{half}": mx.array(random.normal(0, _SPREAD, shape))
            for path, (inputs, outputs) in widths.items()
            for half, shape in (("a", (inputs, rank)), ("b", (rank, outputs)))
        }
        (folder := parent / name).mkdir()
        mx.save_safetensors(str(folder / files.MLX_ADAPTER), tensors)
        (folder / files.ADAPTER_CONFIG).write_text(json.dumps({"lora_parameters": {"scale": 1}}))
    return {name: parent / name for name in RANKS}
