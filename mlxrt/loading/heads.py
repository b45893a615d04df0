"""Recognises trained drafters: checkpoints of their own, and heads inside a model's."""

import hashlib
import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from mlxrt.errors import LoadError
from mlxrt.loading import files
from mlxrt.loading.config import Config, text_section

if TYPE_CHECKING:
    from mlxrt.loading.source import Source

MTP_FILE = "mtp.safetensors"
MTP_PREFIX = re.compile(r"^(model\.)?(language_model\.)?mtp\.")
MTP_TARGETS = ("qwen3_5", "qwen3_5_moe", "qwen3_next")

_MODEL_TYPES = {
    "qwen3_5_mtp": "mtp",
    "gemma4_assistant": "assistant",
    "gemma4_unified_assistant": "assistant",
    "eagle3": "eagle3",
}
_COUNTS = ("mtp_num_hidden_layers", "num_nextn_predict_layers")


@dataclass(frozen=True)
class HeadSource:
    name: str
    kind: str
    config: Config = field(repr=False)
    tensors: dict[str, files.Tensor] = field(repr=False)

    @property
    def files(self) -> list[Path]:
        return sorted({tensor.file for tensor in self.tensors.values()})

    @property
    def fingerprint(self) -> str:
        described = json.dumps([self.config, *map(files.identity, self.files)], sort_keys=True)
        return hashlib.sha256(described.encode()).hexdigest()[:32]


def kind_of(name: str, config: Config) -> str | None:
    """The kind of head that this is, or None for a language model. Raises for other drafters."""
    model_type = str(config.get("speculators_model_type") or config.get("model_type"))
    names = f"{config.get('architectures')} {model_type}".lower()
    dflash = config.get("dflash_config")
    settings = {**config, **dflash} if isinstance(dflash, dict) else config
    if "dspark" in f"{names} {settings.get('projector_type')}" or settings.get("markov_rank"):
        variant = "DSpark"
    elif "dflash2" in names:
        variant = "DFlash2"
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
        "Gemma 4's assistant and EAGLE-3"
    )


def given(source: "Source") -> HeadSource | None:
    """The head that `draft_model=` names, unless it names a language model."""
    kind = kind_of(source.name, source.config)
    return None if kind is None else HeadSource(source.name, kind, source.config, source.tensors)


def inside(source: "Source") -> HeadSource | None:
    """A model's own head. Most conversions drop the tensors, and leave the config as it was."""
    if source.architecture not in MTP_TARGETS:
        return None
    tensors = {name: each for name, each in source.tensors.items() if MTP_PREFIX.match(name)}
    if not tensors and (source.path / MTP_FILE).is_file():
        tensors = files.read_tensors(source.path / MTP_FILE)
    name = f"the MTP head of {source.name}"
    return HeadSource(name, "mtp", source.config, tensors) if tensors else None


def why_none(source: "Source") -> str | None:
    """Why a model whose config lists a head has none to run."""
    if not any(text_section(source.config).get(key) for key in _COUNTS):
        return None
    if source.architecture in MTP_TARGETS:
        return "the config lists an MTP head, but the checkpoint lacks its tensors"
    return f"the config lists an MTP head, but those of {source.architecture} are not run"
