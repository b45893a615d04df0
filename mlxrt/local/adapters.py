"""Loads the adapters that a model's requests may choose from."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from mlxrt.api.checks import checked_path
from mlxrt.errors import OutOfMemory
from mlxrt.forward.packed import PackedModel
from mlxrt.loading import adapters
from mlxrt.loading.weights import Weights
from mlxrt.memory.budget import MemoryBudget


def attach_adapters(
    folders: Mapping[str, str | Path],
    model_name: str,
    weights: Weights,
    packed: PackedModel,
    budget: MemoryBudget,
) -> Weights:
    """Returns the weights, with the adapters counted among them."""
    loaded, nbytes = [], 0
    for name, folder in folders.items():
        adapter = adapters.read(
            name, checked_path(folder), weights.module, model_name, weights.dtype
        )
        loaded.append(adapter)
        nbytes += adapter.nbytes * min(len(folders), 2)  # a pass stacks a copy of several
        if not budget.make_room(nbytes):
            raise OutOfMemory(f"{model_name}'s adapters", nbytes, budget.obtainable)
    packed.adapt(loaded)
    return replace(weights, nbytes=weights.nbytes + nbytes)
