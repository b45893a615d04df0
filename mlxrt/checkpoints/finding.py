"""From a model's name to its checkpoint: a folder, a download, or the hub."""

import contextlib
import os
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

from mlxrt.checkpoints import config as configs
from mlxrt.checkpoints import files, generation, heads, hub, hub_cache, names, other_formats, recipe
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
    check = partial(_check, trusted=trust_remote_code, drafter=drafter, retrieval=retrieval)
    try:
        folder = _on_disk(model)
        if folder is None:
            name = names.complete(names.from_address(name))
            folder = _on_disk(name)
        if folder is None:
            folder = _download(name, check, progress=progress, budget=budget)
        checkpoint = _read(name, folder)
    except OSError as error:
        raise LoadError(f"cannot read {name}: {files.one_line(error)}") from error
    check(name, checkpoint.path, checkpoint.config)
    return checkpoint


def locate_any(model: str | Path) -> Checkpoint:
    """A checkpoint of any kind, for a look at its files. None of its code runs."""
    return locate(model, trust_remote_code=True, drafter=True, retrieval=True)


def update(name: str, budget: int | None) -> Path:
    """Fetch what the hub has now for a model of any kind, or for an adapter."""
    check = partial(_check, trusted=True, drafter=True, retrieval=True)
    return _download(name, check, progress=True, budget=budget, takes_adapter=True)


def is_local(model: str) -> bool:
    """Whether it is a folder or a quantised copy, of which the hub knows nothing."""
    return _local_folder(model) is not None


def is_on_disk(model: str) -> bool:
    return _on_disk(model) is not None


def adapter_folder(given: str | Path) -> Path:
    """A folder, or else the adapter of that id in the hub's cache."""
    folder = Path(given).expanduser()
    return folder if folder.is_dir() else hub_cache.adapter(str(given)) or folder


def on_disk() -> list[Checkpoint]:
    """The complete models in the hub's cache that mlxrt runs, and the quantised copies."""
    found = list(names.in_folder(names.copies_dir()))
    for repository in hub_cache.repositories():
        found += [repository, *hub_cache.pins(repository)]
    return runnable(sorted(set(found)))


def runnable(models: Iterable[str]) -> list[Checkpoint]:
    """Those of these names and folders that are whole models on disk."""
    checkpoints = []
    for name in models:
        with contextlib.suppress(LoadError, OSError):
            folder = _on_disk(name)
            if folder:
                checkpoint = _read(name, folder)
                _check(name, folder, checkpoint.config, trusted=True, drafter=False, retrieval=True)
                checkpoints.append(checkpoint)
    return checkpoints


def _check(
    name: str,
    folder: Path,
    config: configs.Config,
    *,
    trusted: bool,
    drafter: bool,
    retrieval: bool,
) -> None:
    task = recipe.task_of(folder, config)
    if retrieval and task != "generate":
        recipe.read(name, folder, config)
    elif task == "embed" or (task == "rerank" and config["model_type"] in recipe.ENCODERS):
        handle = {"embed": "Embedder", "rerank": "Reranker"}[task]
        raise LoadError(
            f"{wrong_task(name, task, 'generate')}: use it through mlxrt.{handle}, or `mlxrt serve`"
        )
    elif heads.kind_of(name, config) is None:
        configs.check_loadable(name, config, trust_remote_code=trusted)
    elif not drafter:
        raise LoadError(
            f"{name} is a trained drafter: load the model that it was trained for, and pass "
            "this as draft_model= (--draft-model)"
        )


def _download(
    name: str, check: Callable[[str, Path, configs.Config], None], **options: Any
) -> Path:
    def check_before_weights(folder: Path) -> None:
        config = files.read_json(folder / "config.json")
        check(name, folder, config)
        configs.check_layout(name, config)

    other_formats.refuse(name)
    if not hub_cache.is_valid_name(name):
        raise _no_folder(name)
    return hub.download(name, check=check_before_weights, **options)


def _on_disk(model: str | Path) -> Path | None:
    return _local_folder(model) or hub_cache.model(str(model))


def _local_folder(model: str | Path) -> Path | None:
    """The folder that `model` names, or None if it should be looked for on the hub."""
    path = Path(os.path.expanduser(model))  # noqa: PTH111  (pathlib's raises on unknown users)
    if path.is_dir():
        return path.resolve()
    if path.exists() or isinstance(model, Path):
        other_formats.refuse(str(model))
        if path.exists():
            raise LoadError(f"{model} is a file: give the folder that holds it and config.json")
        raise _no_folder(model)
    copy = names.copies_dir() / model
    is_copy = hub_cache.is_valid_name(model) and (copy / "config.json").is_file()
    return copy if is_copy else None


def _no_folder(model: str | Path) -> LoadError:
    return LoadError(f"there is no folder {str(model)!r}: give one, or a hub id (owner/name)")


def _read(name: str, folder: Path) -> Checkpoint:
    weights = files.weight_files(folder)
    if not weights or not (folder / "config.json").is_file():
        present = [file.name for file in folder.iterdir()]
        if other_formats.holds_gguf(present):
            raise other_formats.gguf_error(name)
        raise LoadError(f"{name} {files.why_no_model(present)}")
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
