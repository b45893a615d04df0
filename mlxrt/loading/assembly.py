"""Builds a checkpoint's model, as its makers meant it. The weights are left unread."""

import contextlib
import copy
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mlx_lm import utils as mlx_lm

from mlxrt.checkpoints import config as configs
from mlxrt.checkpoints import files, vlm
from mlxrt.checkpoints.checkpoint import Checkpoint
from mlxrt.checkpoints.config import Config
from mlxrt.errors import LoadError
from mlxrt.loading import from_vlm, tensors
from mlxrt.loading.corrections import Module, Unsupported, correct
from mlxrt.loading.normalise import normalise
from mlxrt.models.qwen4.args import Args as Qwen4Args
from mlxrt.models.qwen4.model import Model as Qwen4

# Raise it when a change here, in `normalise` or in `corrections` gives some model other logits.
# It is part of every fingerprint, so KV that was stored before is computed again.
VERSION = 1

# How MLX says that weights do not fit a model.
_MISFITS = ("Expected shape", "Missing", "Received")
# Families of which mlx-vlm has a later model than mlx-lm: GLM-5.2, whose layers share an indexer.
_NEWER_IN_MLX_VLM = ("glm_moe_dsa",)
_TIED = "tie_word_embeddings"


def assemble(checkpoint: Checkpoint, trust_remote_code: bool) -> Module:
    try:
        return _assemble(checkpoint, trust_remote_code)
    except Unsupported as error:
        raise LoadError(
            f"{checkpoint.name} has {error}, "
            f"which {_source(checkpoint)}'s {checkpoint.architecture} model cannot run"
        ) from error
    except Exception as error:  # Model files raise whatever a bad config leads them to.
        # The files are whole: their lengths have been checked.
        detail = f" ({files.one_line(error)})"
        layout = configs.foreign_layout(checkpoint.config)
        if layout:
            configs.check_layout(checkpoint.name, checkpoint.config)
            raise configs.unreadable_layout(checkpoint.name, layout, detail) from error
        raise LoadError(
            f"{_source(checkpoint)} cannot build {checkpoint.name}{detail}: its config and weights "
            "may not match, or be in a layout that it does not read; use an MLX build, such as "
            "mlx-community's"
        ) from error


def check_borrowed(module: from_vlm.Language, checkpoint: Checkpoint) -> None:
    """Once its weights are read."""
    try:
        module.check()
    except Exception as error:
        cause = f"it has {error}" if isinstance(error, Unsupported) else files.one_line(error)
        raise LoadError(
            f"mlxrt cannot run mlx-vlm's {checkpoint.architecture} model ({cause}): "
            f"choose another model than {checkpoint.name}"
        ) from error


def _assemble(checkpoint: Checkpoint, trust_remote_code: bool) -> Module:
    stated = mlx_lm._decode_tagged_floats(checkpoint.config)
    own_file = stated.get("model_file")
    if own_file:  # Its own code says what its config means.
        with staged(
            checkpoint, {**stated, "model_file": str(checkpoint.path / own_file)}
        ) as folder:
            return mlx_lm.load_model(folder, lazy=True, trust_remote_code=trust_remote_code)[0]

    if _source(checkpoint) == "mlx-vlm":
        return _from_mlx_vlm(checkpoint)
    try:
        return _from_mlx_lm(checkpoint, stated)
    except Unsupported:
        raise
    except Exception as error:
        # mlx-lm may know only an earlier model of the family, or another of the same name.
        if not vlm.has_family(stated) or _is_copy_of_mlx_lms(stated):
            raise
        try:
            return _from_mlx_vlm(checkpoint)
        except Exception:
            raise error from None


def _source(checkpoint: Checkpoint) -> str:
    config = checkpoint.config
    if "model_file" in config or configs.is_supported(config):
        return "mlx-lm"
    # mlx-lm's model of the same name could not give an image's tokens their places.
    if configs.wraps_language_model(config) and not _has_position_axes(config):
        return "mlx-lm"
    return "mlx-vlm" if vlm.has_family(config) else "mlx-lm"


def _has_position_axes(config: Config) -> bool:
    text = configs.text_section(config)
    return any(
        "mrope_section" in (text.get(key) or ()) for key in ("rope_scaling", "rope_parameters")
    )


def _is_copy_of_mlx_lms(config: Config) -> bool:
    """Then a config that we could not mend for the one must not run, unmended, on the other."""
    return configs.is_supported(config) and config["model_type"] not in _NEWER_IN_MLX_VLM


def _from_mlx_vlm(checkpoint: Checkpoint) -> Module:
    config = copy.deepcopy(checkpoint.config)
    text = configs.text_section(config)
    rope = configs.text_section(normalise(config)[0])
    for key in ("rope_theta", "rope_scaling"):  # as transformers means them, by their old names
        if rope.get(key) is not None:
            text.setdefault(key, rope[key])
    if checkpoint.architecture in _NEWER_IN_MLX_VLM:  # It takes its config as mlx-lm's does.
        config = normalise(config)[0]
    with staged(checkpoint, config) as folder:
        return from_vlm.load(folder)


def _from_mlx_lm(checkpoint: Checkpoint, stated: Config) -> Module:
    config, meant = normalise(stated)
    tied = _settle_head(checkpoint, config, stated)
    try:
        module = _load(checkpoint, config, tied)
    except ValueError as error:
        if not str(error).startswith(_MISFITS):
            raise
        # Made for mlx-lm: the weights may fit its defaults, and not transformers'.
        try:
            module = _load(checkpoint, stated, tied=None)
        except Exception:
            raise error from None
    correct(module, meant, checkpoint)
    if isinstance(module, Qwen4):
        module.open_tables(checkpoint)
    return module


def _settle_head(checkpoint: Checkpoint, config: Config, stated: Config) -> bool | None:
    """Whether the head is the embedding, which it also writes into `config`. None if unknown."""
    text = configs.text_section(config)
    said = [section[_TIED] for section in (config, text) if section.get(_TIED) is not None]
    if any(map(tensors.HEAD.search, checkpoint.tensors)):
        # transformers too uses a stored head that differs, whatever the config says.
        tied = (any(said) or not said) and tensors.head_copies_embedding(checkpoint)
        if tied and not said:
            return True  # With a copy, either default is right.
    elif any(said):
        tied = True
    else:
        if _TIED not in configs.text_section(stated):
            text.pop(_TIED, None)  # The head has another name, or mlx-lm's default ties it.
        return None
    config[_TIED] = text[_TIED] = tied
    return tied


def _load(checkpoint: Checkpoint, config: Config, tied: bool | None) -> Module:
    stores_head = any(map(tensors.HEAD.search, checkpoint.tensors))
    wrapped = configs.wraps_language_model(config)
    if wrapped:
        config = {**config, **configs.text_section(config), _TIED: tied or not stores_head}

    def classes(config: Config) -> tuple[type, type]:
        model_class, arguments_class = _classes(config)

        def sanitize(model: Module, _: tensors.Arrays) -> Any:
            model.__class__ = model_class
            arrays = tensors.read(checkpoint)
            is_headless = not _has_head(model)
            if is_headless:
                if tied is False and not tensors.head_copies_embedding(checkpoint):
                    raise Unsupported("a head that differs from its embedding")
                arrays = tensors.without_head(arrays)
            if tied and not stores_head and "lm_head" in model:
                arrays |= tensors.embedding_as_head(arrays)
            arrays = tensors.of_language_model(arrays) if wrapped else arrays
            arrays = tensors.as_first_published(config["model_type"], arrays)
            arrays = model.sanitize(arrays) if hasattr(model, "sanitize") else arrays
            return tensors.without_head(arrays) if is_headless else arrays  # MiniCPM's adds one.

        return type(model_class.__name__, (model_class,), {"sanitize": sanitize}), arguments_class

    with staged(checkpoint, config) as folder:
        return mlx_lm.load_model(folder, lazy=True, get_model_classes=classes)[0]


def _classes(config: Config) -> tuple[Any, type]:
    found = (Qwen4, Qwen4Args) if configs.is_qwen4(config) else configs.mlx_lm_classes(config)
    assert found
    return found


def _has_head(model: Module) -> bool:
    paths = (f"{path}." for path, _ in model.named_modules())
    return "output" in model or "lm_head" in model or any(map(tensors.HEAD.search, paths))


@contextlib.contextmanager
def staged(checkpoint: Checkpoint, config: Config) -> Iterator[Path]:
    """A folder of links, since mlx-lm reads every model*.safetensors there is, and no other."""
    with tempfile.TemporaryDirectory(prefix="mlxrt-") as name:
        folder = Path(name)
        (folder / "config.json").write_text(json.dumps(config))
        (folder / "hf_quant_config.json").symlink_to(checkpoint.path / "hf_quant_config.json")
        for index, file in enumerate(checkpoint.weight_files):
            (folder / f"model-{index}.safetensors").symlink_to(file)
        yield folder
