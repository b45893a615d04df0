"""Finding a checkpoint, and what can be known about it before its weights are loaded."""

import contextlib
import os
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from mlxrt.errors import InvalidArgument, LoadError, wrong_task
from mlxrt.loading import config as configs
from mlxrt.loading import device, files, generation, heads, hub, recipe

_ITEM_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2}
_FLOATS = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}


@dataclass(frozen=True)
class Source:
    """A complete checkpoint on disk. `name` is the hub id or folder that it was asked for by."""

    name: str
    path: Path
    config: configs.Config = field(repr=False)
    generation_config: configs.Config = field(repr=False)
    tensors: dict[str, files.Tensor] = field(repr=False)
    disk_bytes: int
    modified: float
    task: str = "generate"  # or "embed" or "rerank"

    @property
    def weight_files(self) -> list[Path]:
        return sorted({tensor.file for tensor in self.tensors.values()})

    @property
    def architecture(self) -> str:
        return str(self.config.get("model_type"))

    @property
    def is_judge(self) -> bool:
        """Whether it is a language model that reranks by answering yes or no."""
        return self.task == "rerank" and self.architecture in recipe.DECODERS

    @property
    def context_length(self) -> int:
        if self.task != "generate":
            return recipe.max_tokens(self.path, self.config)
        return configs.context_length(self.config)

    @property
    def quantization(self) -> str | None:
        return configs.quantization(self.config)

    @property
    def has_vision(self) -> bool:
        # Text-only conversions keep the vision config, but not the tower.
        has_tower = any("vis" in name for name in self.tensors)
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
        """Memory for every tensor in the files, with floats as `dtype`."""
        cast = set() if dtype == self.stored_dtype else set(_FLOATS)
        if self.quantization == "fp8":
            cast.add("F8_E4M3")  # mlx-lm expands these as it loads them.
        return sum(
            tensor.size * _ITEM_BYTES[dtype] if tensor.dtype in cast else tensor.nbytes
            for tensor in self.tensors.values()
        )


def locate(
    model: str | Path,
    *,
    progress: bool = True,
    trust_remote_code: bool = False,
    budget: int | None = None,
    drafter: bool = False,
    retrieval: bool = False,
) -> Source:
    """Find a folder or a hub id, downloading it only if it is not on disk.

    A `drafter` may be a trained head, which is no language model and has no tokenizer. With
    `retrieval`, it may be an embedding model or a reranker.
    """
    if not isinstance(model, str | Path) or not str(model).strip():
        raise InvalidArgument(f"model must be a folder or a hub id, not {model!r}")
    name = str(model)

    def check(folder: Path, config: configs.Config) -> None:
        task = recipe.task_of(folder, config)
        if retrieval and task != "generate":
            recipe.read(name, folder, config)
        elif task == "embed" or (task == "rerank" and config["model_type"] in recipe.ENCODERS):
            handle = {"embed": "Embedder", "rerank": "Reranker"}[task]
            raise LoadError(
                f"{wrong_task(name, task, 'generate')}: use it through mlxrt.{handle}, or "
                "`mlxrt serve`"
            )
        elif heads.kind_of(name, config) is None:
            configs.check_loadable(name, config, trust_remote_code=trust_remote_code)
        elif not drafter:
            raise LoadError(
                f"{name} is a trained drafter: load the model that it was trained for, and pass "
                "this as draft_model= (--draft-model)"
            )

    def check_before_download(folder: Path) -> None:
        config = files.read_json(folder / "config.json")
        check(folder, config)
        configs.check_layout(name, config)

    try:
        folder = _local_folder(model) or hub.cached(name)
        folder = folder or hub.download(
            name, progress=progress, budget=budget, check=check_before_download
        )
        source = _read(name, folder)
    except OSError as error:
        raise LoadError(f"cannot read {name}: {files.one_line(error)}") from error
    check(source.path, source.config)
    return source


def on_disk() -> list[Source]:
    """The complete models in the hub's cache that mlxrt runs, by name."""
    sources = []
    for name in hub.cached_repositories():
        with contextlib.suppress(LoadError, OSError):
            if folder := hub.cached(name):
                source = _read(name, folder)
                if source.task == "generate":
                    configs.check_loadable(name, source.config, trust_remote_code=True)
                else:
                    recipe.read(name, folder, source.config)
                if heads.kind_of(name, source.config) is None:
                    sources.append(source)
    return sources


def _local_folder(model: str | Path) -> Path | None:
    """The folder that `model` names, or None if it should be looked for on the hub."""
    path = Path(os.path.expanduser(model))  # noqa: PTH111  (pathlib's raises on unknown users)
    if path.is_dir():
        return path.resolve()
    if path.suffix.lower() == ".gguf":
        raise LoadError(f"{model} is a GGUF file; {files.GGUF_ADVICE}")
    if path.exists():
        raise LoadError(f"{model} is a file: give the folder that holds it and config.json")
    if isinstance(model, Path) or not hub.is_valid_id(model):
        raise LoadError(f"there is no folder {str(model)!r}: give one, or a hub id (owner/name)")
    return None


def _read(name: str, folder: Path) -> Source:
    weights = files.weight_files(folder)
    if not weights or not (folder / "config.json").is_file():
        raise LoadError(f"{name} {files.why_no_model([file.name for file in folder.iterdir()])}")
    if not files.has_every_shard(folder):
        raise LoadError(f"{name} lacks some of its safetensors files: fetch it again")
    config = files.read_json(folder / "config.json")
    return Source(
        name=name,
        path=folder,
        config=config,
        generation_config=generation.read(folder, config),
        tensors=_tensors(name, folder, weights),
        disk_bytes=sum(file.stat().st_size for file in folder.iterdir() if file.is_file()),
        modified=max(file.stat().st_mtime for file in weights),
        task=recipe.task_of(folder, config),
    )


def _tensors(name: str, folder: Path, weights: list[Path]) -> dict[str, files.Tensor]:
    """Where two files hold one tensor, the index decides, or else model.safetensors wins."""
    index = files.weight_map(files.read_json(folder / files.INDEX))
    tensors: dict[str, files.Tensor] = {}
    for file in sorted(weights, key=lambda file: file.name != files.SINGLE_FILE):
        found = files.read_tensors(file)
        for key in found.keys() & tensors.keys():
            first, named = tensors[key].file, folder / index.get(key, "")
            if named == first:
                del found[key]
            elif named != file and first.name == files.SINGLE_FILE:
                found = {}
                break
            elif named != file:
                raise LoadError(
                    f"{name} holds {key} twice, in {first.name} and {file.name}, and no index says "
                    "which is meant: remove the files of the older save"
                )
        tensors |= found
    return tensors
