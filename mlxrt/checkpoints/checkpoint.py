"""What can be known about a checkpoint before its weights are loaded."""

import hashlib
import json
import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from mlxrt.checkpoints import config as configs
from mlxrt.checkpoints import files, recipe
from mlxrt.errors import InvalidArgument
from mlxrt.system import device

NGRAM_TABLE = ".ple_embedding.ngram_embedding."  # in the names of tensors that stay on disk
_TOWER = re.compile("vis|vpm|vit")
_ITEM_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2}
_FLOATS = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}


@dataclass(frozen=True)
class Checkpoint:
    """A complete checkpoint on disk. `name` is the hub id or folder that it was asked for by."""

    name: str
    path: Path
    config: configs.Config = field(repr=False)
    generation_config: configs.Config = field(repr=False)
    tensors: dict[str, files.Tensor] = field(repr=False)
    disk_bytes: int
    modified: float
    task: str = "generate"  # or "embed" or "rerank"
    head: str | None = None  # the kind of trained drafter, if it is one

    @property
    def weight_files(self) -> list[Path]:
        return sorted({tensor.file for tensor in self.tensors.values()})

    @property
    def architecture(self) -> str:
        return str(self.config.get("model_type"))

    @property
    def is_judge(self) -> bool:
        """Whether it is a language model that reranks by answering yes or no."""
        return self.task == "rerank" and recipe.is_judge(self.path, self.config)

    @property
    def context_length(self) -> int:
        if self.task != "generate":
            return recipe.max_tokens(self.path, self.config)
        return configs.context_length(self.config)

    @property
    def quantization(self) -> str | None:
        return configs.quantization(self.config)

    @property
    def can_be_quantised(self) -> bool:
        return self.task == "generate" and self.head is None and self.quantization is None

    @property
    def parameters(self) -> int:
        """Of quantised layers, each scale stands for a group of weights."""
        settings = self.config.get("quantization") or {}
        count = 0
        for name, tensor in self.tensors.items():
            layer, _, kind = name.rpartition(".")
            if f"{layer}.scales" not in self.tensors or kind == "bias":
                count += tensor.size
            elif kind == "scales":
                own = settings.get(layer)
                count += tensor.size * (own if isinstance(own, dict) else settings).get(
                    "group_size", 64
                )
        return count

    @property
    def has_vision(self) -> bool:
        # Text-only conversions keep the vision config, but not the tower.
        has_tower = any(_TOWER.search(name) for name in self.tensors)
        return bool(self.config.get("vision_config")) and has_tower

    @property
    def stored_dtype(self) -> str:
        """The float type that most of the weights have."""
        sizes: Counter[str] = Counter()
        for name, tensor in self.tensors.items():
            if tensor.dtype in _FLOATS and "scale_inv" not in name:
                sizes[_FLOATS[tensor.dtype]] += tensor.size
        commonest = max(sizes, key=sizes.__getitem__, default="bfloat16")
        if commonest == "float16" and sizes["bfloat16"]:
            # Quantisers write float16 scales into models whose activations overflow it.
            stated = configs.text_section(self.config) | self.config
            if "float16" not in (stated.get("dtype"), stated.get("torch_dtype")):
                return "bfloat16"
        return commonest

    def identity(self, *other_files: Path) -> str:
        """Changes with its files and with these others, and not with how they are run."""
        own_files = list(self.weight_files)
        if self.config.get("model_file"):
            own_files.append(self.path / self.config["model_file"])
        return digest([self.config, *map(files.identity, [*own_files, *other_files])])

    def choose_dtype(self, requested: str | None, budget: int) -> str:
        if requested not in (None, "auto", *_ITEM_BYTES):
            choices = ", ".join(_ITEM_BYTES)
            raise InvalidArgument(f"dtype must be auto or one of {choices}, not {requested!r}")
        if requested in _ITEM_BYTES:
            return requested
        # On a CPU only float32 products reach BLAS. A fifth of the budget is left for caches.
        if device.is_cpu() and self.weight_bytes("float32") <= 0.8 * budget:
            return "float32"
        return self.stored_dtype

    def weight_bytes(self, dtype: str) -> int:
        """Memory for the tensors that are loaded, with floats as `dtype`."""
        return sum(self.tensor_bytes(dtype).values())

    def tensor_bytes(self, dtype: str) -> dict[str, int]:
        cast = set() if dtype == self.stored_dtype else set(_FLOATS)
        if self.quantization == "fp8":
            cast.add("F8_E4M3")  # mlx-lm expands these as it loads them.
        return {
            name: tensor.size * _ITEM_BYTES[dtype] if tensor.dtype in cast else tensor.nbytes
            for name, tensor in self.tensors.items()
            if NGRAM_TABLE not in name
        }


def digest(described: object) -> str:
    return hashlib.sha256(json.dumps(described, sort_keys=True).encode()).hexdigest()[:32]
