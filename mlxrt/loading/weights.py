"""From a checkpoint to weights in memory, for every kind of model: build, transform, read."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.utils import tree_map_with_path, tree_unflatten
from mlx_lm import utils as mlx_lm

from mlxrt.checkpoints import config as configs
from mlxrt.checkpoints import files
from mlxrt.checkpoints.checkpoint import Checkpoint, digest
from mlxrt.errors import LoadError
from mlxrt.experts.pool import ExpertPool
from mlxrt.experts.streaming import stream_experts
from mlxrt.loading import adapters, assembly
from mlxrt.loading.corrections import Module as Module
from mlxrt.loading.expanding import expand
from mlxrt.loading.from_vlm import Language
from mlxrt.loading.parameters import read_parameters

# Projections, embeddings and norms. A router or a recurrence's constant may be float32 on purpose.
_ON_MAIN_PATH = re.compile(r"(?<!\.gate)(?<!router)\.(weight|bias|scales|biases)$")


@dataclass(frozen=True)
class Weights:
    """`fingerprint` differs between any two models that could give different logits."""

    module: Module
    dtype: str
    nbytes: int
    parameters: int
    fingerprint: str
    experts: ExpertPool | None = None  # if they stay on disk; `nbytes` counts its least size


def load_weights(
    checkpoint: Checkpoint,
    *,
    dtype: str,
    build: Callable[[Checkpoint], Module] | None = None,
    adapter: Path | None = None,
    trust_remote_code: bool = False,
    prepare: Callable[[Module], None] | None = None,
    read_first: Callable[[Module], None] | None = None,
    streams_experts: bool = False,
    expands: bool = False,
) -> Weights:
    """Load on the thread that owns MLX.

    `build` makes the model with its weights unread, if it is not one of mlx-lm's. `prepare` gets
    it before any weight is read, and `read_first` once it has its dtype.
    """
    adapter_file = None if adapter is None else adapters.weights_file(Path(adapter).expanduser())

    # 1. Build.
    if build is None:
        configs.check_loadable(
            checkpoint.name, checkpoint.config, trust_remote_code=trust_remote_code
        )
        module = assembly.assemble(checkpoint, trust_remote_code)
    else:
        module = build(checkpoint)
    parameters = mlx_lm.get_total_parameters(module)

    # 2. Transform, while the weights are still lazy.
    if adapter_file is not None:
        _apply_adapter(module, adapter_file, checkpoint.name)
    if prepare is not None:
        prepare(module)
    if expands:
        expand(module)
    module.eval()
    cast = partial(in_dtype, module, dtype=dtype, stored_dtype=checkpoint.stored_dtype)
    experts = stream_experts(module, checkpoint, cast) if streams_experts else None
    module.update(cast(module.parameters()))
    fingerprint = digest([assembly.VERSION, content_id(checkpoint, adapter), dtype])

    # 3. Read.
    try:
        if read_first is not None:
            read_first(module)
        nbytes = read_parameters(module.parameters())
    except RuntimeError as error:
        raise LoadError(f"cannot load {checkpoint.name}: {files.one_line(error)}") from error
    if experts:
        experts.is_open = True
        nbytes += experts.least_bytes
    if isinstance(module, Language) and prepare is None:
        assembly.check_borrowed(module, checkpoint)
    return Weights(module, dtype, nbytes, parameters, fingerprint, experts)


def _apply_adapter(module: Module, file: Path, model_name: str) -> None:
    folder = file.parent
    if file.name == files.PEFT_ADAPTER:
        from mlx_lm.tuner.lora import LoRALinear  # it imports mlx-lm's trainer, and rich

        layers = dict(module.named_modules())
        for path, (a, b) in adapters.read(
            "", folder, module, model_name, "float32"
        ).factors.items():
            adapted = LoRALinear.from_base(layers[path], r=len(b), scale=1.0)
            adapted.lora_a = a
            adapted.lora_b = b
            module.update_modules(tree_unflatten([(path, adapted)]))
        return
    adapters.check_weights(file)
    adapters.tell_of_other_base(folder, model_name)
    try:
        mlx_lm.load_adapters(module, folder)
    except Exception as error:
        raise LoadError(
            f"the adapter in {folder} does not fit {model_name} ({files.one_line(error)}): "
            "load the model that it was trained on"
        ) from error


def in_dtype(module: Module, parameters: Any, dtype: str, stored_dtype: str) -> Any:
    """The parameters for a pass in `dtype`. One stray type would make all that follows float32."""
    wanted: mx.Dtype = getattr(mx, dtype)
    may_cast = getattr(module, "cast_predicate", lambda path: True)

    def cast(path: str, array: mx.array) -> mx.array:
        if not mx.issubdtype(array.dtype, mx.floating) or not may_cast(path):
            return array
        is_kept_precise = array.dtype == mx.float32 and not _ON_MAIN_PATH.search(path)
        if is_kept_precise and dtype == stored_dtype:
            return array
        return array.astype(wanted)

    return tree_map_with_path(cast, parameters)


def content_id(checkpoint: Checkpoint, adapter: str | Path | None) -> str:
    """Changes with the files that replies depend on, and not with how they are run."""
    if adapter is None:
        return checkpoint.identity()
    file = adapters.weights_file(Path(adapter).expanduser())
    return checkpoint.identity(file.with_name(files.ADAPTER_CONFIG), file)
