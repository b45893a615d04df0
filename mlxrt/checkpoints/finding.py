"""From a model's name to its checkpoint: a folder, a download, or the hub."""

import contextlib
import os
from pathlib import Path

from mlxrt.checkpoints import config as configs
from mlxrt.checkpoints import files, generation, heads, hub, names, recipe
from mlxrt.checkpoints.checkpoint import Checkpoint
from mlxrt.errors import InvalidArgument, LoadError, wrong_task


def locate(
    model: str | Path,
    *,
    progress: bool = True,
    trust_remote_code: bool = False,
    budget: int | None = None,
    drafter: bool = False,
    retrieval: bool = False,
) -> Checkpoint:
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
        if folder is None:
            name = names.complete(name)
            folder = _local_folder(name) or hub.cached(name)
        if folder is None:
            folder = hub.download(
                name, progress=progress, budget=budget, check=check_before_download
            )
        checkpoint = _read(name, folder)
    except OSError as error:
        raise LoadError(f"cannot read {name}: {files.one_line(error)}") from error
    check(checkpoint.path, checkpoint.config)
    return checkpoint


def on_disk() -> list[Checkpoint]:
    """The complete models in the hub's cache that mlxrt runs, by name."""
    checkpoints = []
    for name in hub.cached_repositories():
        with contextlib.suppress(LoadError, OSError):
            folder = hub.cached(name)
            if folder:
                checkpoint = _read(name, folder)
                if checkpoint.task == "generate":
                    configs.check_loadable(name, checkpoint.config, trust_remote_code=True)
                else:
                    recipe.read(name, folder, checkpoint.config)
                if heads.kind_of(name, checkpoint.config) is None:
                    checkpoints.append(checkpoint)
    return checkpoints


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


def _read(name: str, folder: Path) -> Checkpoint:
    weights = files.weight_files(folder)
    if not weights or not (folder / "config.json").is_file():
        raise LoadError(f"{name} {files.why_no_model([file.name for file in folder.iterdir()])}")
    if not files.has_every_shard(folder):
        raise LoadError(f"{name} lacks some of its safetensors files: fetch it again")
    config = files.read_json(folder / "config.json")
    return Checkpoint(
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
            first = tensors[key].file
            named = folder / index.get(key, "")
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
