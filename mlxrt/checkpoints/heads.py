"""Recognises trained drafters: checkpoints of their own, and heads inside a model's."""

import re
from dataclasses import replace

from mlxrt.checkpoints import files
from mlxrt.checkpoints.checkpoint import Checkpoint
from mlxrt.checkpoints.config import Config, is_qwen4, text_section
from mlxrt.errors import LoadError

MTP_FILE = "mtp.safetensors"
MTP_PREFIX = re.compile(r"^(model\.)?(language_model\.)?mtp\.")
MTP_TARGETS = ("qwen3_5", "qwen3_5_moe", "qwen3_next")

_MODEL_TYPES = {
    "qwen3_5_mtp": "mtp",
    "qwen4_exp_mtp": "qwen4_mtp",
    "gemma4_assistant": "assistant",
    "gemma4_unified_assistant": "assistant",
    "eagle3": "eagle3",
}
_COUNTS = ("mtp_num_hidden_layers", "num_nextn_predict_layers")


def kind_of(name: str, config: Config) -> str | None:
    """The kind of head that this is, or None for a language model. Raises for other drafters."""
    model_type = str(config.get("speculators_model_type") or config.get("model_type"))
    names = f"{config.get('architectures')} {model_type}".lower()
    dflash = config.get("dflash_config")
    settings = {**config, **dflash} if isinstance(dflash, dict) else config
    is_dspark = "dspark" in f"{names} {settings.get('projector_type')}" or settings.get(
        "markov_rank"
    )
    has_qwens_layers = model_type in ("qwen3", "dspark", "dflash2")
    if is_dspark or "dflash2" in names:
        if has_qwens_layers:
            return "dspark" if is_dspark else "dflash2"
        variant = f"{model_type} {'DSpark' if is_dspark else 'DFlash2'}"
    elif model_type in _MODEL_TYPES:
        return _MODEL_TYPES[model_type]
    elif "speculators_model_type" in config:
        variant = f"Speculators {model_type}"
    elif "'dflashdraftmodel'" in names:
        return "dflash"
    elif dflash or model_type.endswith(("_mtp", "_assistant")):
        variant = f"{model_type} DFlash" if dflash else model_type
    elif "eagle3" in names or "draft_vocab_size" in config:
        return "eagle3"
    else:
        return None
    raise LoadError(
        f"{name} is a {variant} drafter, which mlxrt does not run: it runs Qwen's MTP, DFlash, "
        "DFlash2, DSpark, Gemma 4's assistant and EAGLE-3"
    )


def given(checkpoint: Checkpoint) -> Checkpoint | None:
    """The head that `draft_model=` names, unless it names a language model."""
    kind = kind_of(checkpoint.name, checkpoint.config)
    return None if kind is None else replace(checkpoint, head=kind)


def inside(checkpoint: Checkpoint) -> Checkpoint | None:
    """A model's own head. Most conversions drop the tensors, and leave the config as it was."""
    if not _has_known_head(checkpoint):
        return None
    tensors = {name: each for name, each in checkpoint.tensors.items() if MTP_PREFIX.match(name)}
    if not tensors and (checkpoint.path / MTP_FILE).is_file():
        tensors = files.read_tensors(checkpoint.path / MTP_FILE)
    name = f"the MTP head of {checkpoint.name}"
    kind = "qwen4_mtp" if is_qwen4(checkpoint.config) else "mtp"
    return replace(checkpoint, name=name, tensors=tensors, head=kind) if tensors else None


def _has_known_head(checkpoint: Checkpoint) -> bool:
    return checkpoint.architecture in MTP_TARGETS or is_qwen4(checkpoint.config)


def why_none(checkpoint: Checkpoint) -> str | None:
    """Why a model whose config lists a head has none to run."""
    if not any(text_section(checkpoint.config).get(key) for key in _COUNTS):
        return None
    if _has_known_head(checkpoint):
        return "the config lists an MTP head, but the checkpoint lacks its tensors"
    return f"the config lists an MTP head, but those of {checkpoint.architecture} are not run"
