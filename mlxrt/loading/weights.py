"""A checkpoint's weights as an mlx-lm model, ready to run."""

import hashlib
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten, tree_map_with_path
from mlx_lm import utils as mlx_lm

from mlxrt.errors import LoadError
from mlxrt.loading import config as configs
from mlxrt.loading import files
from mlxrt.loading.source import Source

Module = Any  # mlx-lm's models are not typed.

_ADAPTER_FILES = ("adapter_config.json", "adapters.safetensors")
_LANGUAGE_PREFIX = re.compile(r"(model\.)?(text_model|language_model)\.(model\.)?|(?=lm_head\.)")
# Weights that are cast or sharded are read a part at a time, or memory would hold them twice.
_GROUPS_WHEN_CONVERTING = 16


@dataclass(frozen=True)
class Weights:
    """`fingerprint` differs between any two models that could give different logits."""

    module: Module
    dtype: str
    nbytes: int
    parameters: int
    fingerprint: str


def load_weights(
    source: Source,
    *,
    dtype: str,
    adapter: Path | None = None,
    trust_remote_code: bool = False,
    prepare: Callable[[Module], None] | None = None,
) -> Weights:
    """Load on the thread that owns MLX. `prepare` gets the model before any weight is read."""
    configs.check_loadable(source.name, source.config, trust_remote_code=trust_remote_code)
    adapter = None if adapter is None else _checked_adapter(Path(adapter).expanduser())
    try:
        module = _build(source, trust_remote_code)
    except Exception as error:  # Model files raise whatever a bad config leads them to.
        raise LoadError(
            f"mlx-lm cannot build {source.name} ({files.one_line(error)}): its config and weights "
            "may not match; fetch it again, or use another conversion"
        ) from error
    parameters = mlx_lm.get_total_parameters(module)
    if adapter is not None:
        _apply_adapter(module, adapter, source.name)
    if prepare is not None:
        prepare(module)
    module.eval()
    if casting := dtype != source.stored_dtype:
        _cast(module, getattr(mx, dtype))
    try:
        nbytes = _evaluate(module, groups=_GROUPS_WHEN_CONVERTING if casting or prepare else 1)
    except RuntimeError as error:
        raise LoadError(f"cannot load {source.name}: {files.one_line(error)}") from error
    return Weights(module, dtype, nbytes, parameters, _fingerprint(source, dtype, adapter))


def _build(source: Source, trust_remote_code: bool) -> Module:
    if configs.wraps_language_model(source.config):
        return _build_wrapped(source)
    return mlx_lm.load_model(source.path, lazy=True, trust_remote_code=trust_remote_code)[0]


def _build_wrapped(source: Source) -> Module:
    """Take just the language model out of a vision checkpoint."""
    has_head = any("lm_head." in name for name in source.tensors)
    text = {**configs.text_section(source.config), "tie_word_embeddings": not has_head}
    model_class, arguments_class = mlx_lm._get_classes(text)

    def sanitize(model: Module, weights: dict[str, mx.array]) -> Any:
        kept = {}
        for name, array in weights.items():
            if prefix := _LANGUAGE_PREFIX.match(name):
                rest = name[prefix.end() :]
                kept[rest if rest.startswith("lm_head.") else f"model.{rest}"] = array
        return model_class.sanitize(model, kept) if hasattr(model_class, "sanitize") else kept

    renaming = type(model_class.__name__, (model_class,), {"sanitize": sanitize})
    module, _ = mlx_lm.load_model(
        source.path,
        lazy=True,
        model_config=text,
        get_model_classes=lambda config: (renaming, arguments_class),
    )
    module.__class__ = model_class
    return module


def _checked_adapter(folder: Path) -> Path:
    is_complete = all((folder / name).is_file() for name in _ADAPTER_FILES)
    if not is_complete and (folder / "adapter_model.safetensors").is_file():
        raise LoadError(
            f"{folder} is a PEFT adapter, and only mlx-lm's can be loaded: merge it into its base "
            "model with PEFT, and load the result"
        )
    if not is_complete:
        raise LoadError(
            f"{folder} is not an adapter: give the folder in which mlx_lm.lora wrote "
            f"{' and '.join(_ADAPTER_FILES)}"
        )
    if not files.read_tensors(folder / _ADAPTER_FILES[1]):
        raise LoadError(f"the adapter in {folder} holds no weights: train it again")
    return folder


def _apply_adapter(module: Module, folder: Path, model_name: str) -> None:
    try:
        mlx_lm.load_adapters(module, folder)
    except Exception as error:
        raise LoadError(
            f"the adapter in {folder} does not fit {model_name} ({files.one_line(error)}): "
            "load the model that it was trained on"
        ) from error


def _cast(module: Module, dtype: mx.Dtype) -> None:
    may_cast = getattr(module, "cast_predicate", lambda path: True)

    def cast(path: str, array: mx.array) -> mx.array:
        is_float = mx.issubdtype(array.dtype, mx.floating)
        return array.astype(dtype) if is_float and may_cast(path) else array

    module.update(tree_map_with_path(cast, module.parameters()))


def _evaluate(module: Module, groups: int) -> int:
    """Read the weights in that many groups, and return their bytes."""
    arrays = dict(tree_flatten(module.parameters())).values()
    total: int = sum(array.nbytes for array in arrays)
    group, group_bytes = [], 0
    for array in arrays:
        group.append(array)
        group_bytes += array.nbytes
        if group_bytes * groups >= total:
            mx.eval(group)
            group, group_bytes = [], 0
    mx.eval(group)
    mx.clear_cache()
    return total


def _fingerprint(source: Source, dtype: str, adapter: Path | None) -> str:
    parts = files.weight_files(source.path)
    if model_file := source.config.get("model_file"):
        parts.append(source.path / model_file)
    if adapter is not None:
        parts += [adapter / name for name in _ADAPTER_FILES]
    described = json.dumps([source.config, dtype, *map(files.identity, parts)], sort_keys=True)
    return hashlib.sha256(described.encode()).hexdigest()[:32]
