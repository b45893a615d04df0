"""Checkpoints on the Hugging Face hub, and in its cache."""

import contextlib
import errno
import platform
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]
from huggingface_hub.utils.tqdm import tqdm

from mlxrt.checkpoints import files, fit, heads, recipe, recipe_files
from mlxrt.errors import LoadError, MlxrtError, OutOfMemory, format_bytes
from mlxrt.system import terminal
from mlxrt.system.awake import Wakefulness

_TRAINING_LOGS = ("trainer_state.json", "*_results.json")
_LISTING_TIMEOUT = 30
_OPTIONAL_TIMEOUT = 5  # for a listing that a model on disk can do without


def is_valid_id(name: str) -> bool:
    try:
        validate_repo_id(name)
    except errors.HFValidationError:
        return False
    return True


def cached(repository: str) -> Path | None:
    """The repository's folder, if all that is needed is on disk. Never uses the network."""
    config = huggingface_hub.try_to_load_from_cache(repository, "config.json")
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    if not files.has_every_shard(folder) or recipe.lacks_files(folder):
        return None
    if files.has_vocabulary(folder) or heads.kind_of(repository, files.read_json(Path(config))):
        return folder  # a trained drafter has no tokenizer
    return None


def cached_repositories() -> list[str]:
    folders = Path(constants.HF_HUB_CACHE).glob("models--*")
    names = (folder.name.removeprefix("models--").replace("--", "/") for folder in folders)
    return sorted(filter(is_valid_id, names))


def cached_bytes(repository: str) -> int:
    """What the repository takes on disk, with its unfinished downloads."""
    targets = {path.resolve() for path in _folder(repository).rglob("*") if path.is_file()}
    return sum(target.stat().st_size for target in targets)


def delete(repository: str) -> None:
    """Remove every revision. The hub's client knows which files other repositories share."""
    folder = _folder(repository)
    none = frozenset[Path]()
    huggingface_hub.DeleteCacheStrategy(
        0, none, none, repos=frozenset([folder]), snapshots=none, cache_dir=folder.parent
    ).execute()
    if folder.exists():
        raise LoadError(f"cannot delete {folder}: check its permissions")


def _folder(repository: str) -> Path:
    return Path(constants.HF_HUB_CACHE, f"models--{repository.replace('/', '--')}")


def _check_disk(repository: str, size: int, *, may_ask: bool) -> None:
    nearest = next(folder for folder in _folder(repository).absolute().parents if folder.exists())
    needed = size - cached_bytes(repository)
    free = shutil.disk_usage(nearest).free
    if needed <= free:
        return
    shortage = (
        f"{repository} needs {format_bytes(needed)} of disk, but {nearest} has {format_bytes(free)}"
    )
    cure = "make room, or point HF_HOME at another disk"
    if platform.system() == "Darwin":  # its count leaves out tens of GB that it can purge
        question = f"{shortage}, beside what macOS can purge. Download it anyway?"
        if may_ask and terminal.can_ask() and terminal.agrees(question):
            return
        cure += ", or run mlxrt pull at a terminal to count on what macOS can purge"
    raise LoadError(f"{shortage}: {cure}")


def download(
    repository: str, *, progress: bool, budget: int | None, check: Callable[[Path], None]
) -> Path:
    """Fetch a checkpoint. `check` sees its settings, and may raise before the weights come."""
    with _explained(repository), Wakefulness():
        api = huggingface_hub.HfApi()
        info = api.model_info(repository, files_metadata=True, timeout=_LISTING_TIMEOUT)
        sizes = {file.rfilename: file.size or 0 for file in info.siblings or ()}
        index = {}
        if files.INDEX in sizes:
            index = files.read_json(_fetch(repository, [files.INDEX], progress=False) / files.INDEX)
        weights = files.weight_names(sizes, index)
        if not weights or "config.json" not in sizes:
            raise LoadError(f"{repository} {files.why_no_model(sizes)}")
        needed = sum(sizes.get(name, 0) for name in weights)
        if budget is not None and needed > budget:
            in_memory = needed - _bytes_left_on_disk(api, repository, weights, index)
            if in_memory > budget:
                raise OutOfMemory(repository, in_memory, budget)
        _check_disk(repository, needed, may_ask=progress)
        settings = [name for name in sizes if _is_setting(name)]
        # Weights come last, so their presence shows that a download was completed.
        folder = _fetch(repository, settings, progress=False)
        _fetch_missing(repository, folder, sizes, _module_settings(folder), progress=False)
        check(folder)
        more = [heads.MTP_FILE, files.TEMPLATE_ASIDE, *_module_weights(folder)]
        _fetch_missing(repository, folder, sizes, more, progress=progress)
        return _fetch(repository, weights, progress=progress)


def _bytes_left_on_disk(
    api: huggingface_hub.HfApi, repository: str, weights: Iterable[str], index: dict[str, Any]
) -> int:
    """Of the tensors that need not be loaded. Only the headers of their files are fetched."""
    listed = files.weight_map(index)
    holders = {file for name, file in listed.items() if fit.may_stay_on_disk(name)}
    sizes = {}
    for file in holders if listed else weights:
        header = api.parse_safetensors_file_metadata(repository, file)
        for name, tensor in header.tensors.items():
            sizes[name] = tensor.data_offsets[1] - tensor.data_offsets[0]
    return sum(sizes.values()) - fit.least_bytes(sizes)


def fetch_modules(repository: str, folder: Path, *, progress: bool) -> bool:
    """Add the sentence-transformers files that another program left out of a cached revision.

    transformers fetches none of them, and they may hold prompts, a pooling or a reranker's
    tokens. It gives whether any were added.
    """
    if not is_valid_id(repository) or folder.parent != _folder(repository) / "snapshots":
        return False
    listed = _listing(repository, folder)
    if recipe_files.MODULE_LIST not in listed:
        return False
    settings = [
        recipe_files.MODULE_LIST,
        recipe_files.MODEL_SETTINGS,
        *recipe_files.TRANSFORMER_SETTINGS,
        *(name for name in listed if name.endswith(".jinja") and _is_setting(name)),
    ]
    with _explained(repository):
        added = _fetch_missing(repository, folder, listed, settings, progress=False)
        modules = [*_module_settings(folder), *_module_weights(folder)]
        added += _fetch_missing(repository, folder, listed, modules, progress=progress)
    return bool(added)


def _listing(repository: str, folder: Path) -> list[str]:
    """The files of a cached revision. The hub is asked once, and only if modules.json is absent."""
    revision = folder.name
    with contextlib.suppress(errors.CachedRepoTreeNotFoundError):
        tree = huggingface_hub.get_cached_repo_tree(repository, revision=revision)
        return [file.path for file in tree]
    if (folder / recipe_files.MODULE_LIST).exists():
        return []
    try:
        api = huggingface_hub.HfApi()
        info = api.model_info(repository, revision=revision, timeout=_OPTIONAL_TIMEOUT)
        # This file is on disk already, but asking for it makes the client keep the listing.
        _fetch(repository, ["config.json"], progress=False, revision=revision)
    except Exception:  # Without the hub, it is a conversion as far as anyone can tell.
        return []
    return [file.rfilename for file in info.siblings or ()]


def _module_settings(folder: Path) -> list[str]:
    return recipe_files.module_files(folder, "config.json")


def _module_weights(folder: Path) -> list[str]:
    return recipe_files.module_files(folder, files.SINGLE_FILE)


def _fetch_missing(
    repository: str, folder: Path, listed: Collection[str], names: list[str], *, progress: bool
) -> list[str]:
    """Fetch those of `names` that the repository has and `folder` lacks, and say which."""
    missing = [name for name in names if name in listed and not (folder / name).is_file()]
    if missing:
        _fetch(repository, missing, progress=progress, revision=folder.name)
    return missing


def _is_setting(name: str) -> bool:
    if name.startswith("additional_chat_templates/"):
        return True
    return _matches(name, *files.SETTINGS) and not _matches(name, *_TRAINING_LOGS)


def _matches(name: str, *patterns: str) -> bool:
    return "/" not in name and any(fnmatchcase(name, pattern) for pattern in patterns)


class _Silent(tqdm):
    def __init__(self, *args: object, **options: object) -> None:
        super().__init__(*args, **options | {"disable": True})  # type: ignore[no-untyped-call]


def _fetch(
    repository: str, names: list[str], *, progress: bool, revision: str | None = None
) -> Path:
    bar = None if progress else _Silent
    folder = huggingface_hub.snapshot_download(
        repository, revision=revision, allow_patterns=names, tqdm_class=bar
    )
    return Path(folder)


@contextlib.contextmanager
def _explained(repository: str) -> Iterator[None]:
    try:
        yield
    except MlxrtError:
        raise
    except Exception as error:  # The hub's client lets those of its transports through.
        raise LoadError(_explain(repository, error)) from error


def _explain(repository: str, error: Exception) -> str:
    if isinstance(error, errors.GatedRepoError):
        return (
            f"{repository} is gated: accept its terms at {constants.ENDPOINT}/{repository}, "
            "then run `hf auth login` or set HF_TOKEN"
        )
    if isinstance(error, errors.RepositoryNotFoundError):
        return (
            f"{repository} is neither a folder nor a model on the hub: check the spelling, "
            "or run `hf auth login` if it is private"
        )
    if isinstance(error, errors.OfflineModeIsEnabled):
        return f"{repository} is not fully downloaded and HF_HUB_OFFLINE is set: unset it"
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EACCES, errno.EROFS):
        return (
            f"cannot save {repository} in {constants.HF_HUB_CACHE} ({error.strerror}): "
            "fix that, or point HF_HOME at another folder"
        )
    return (
        f"{repository} is not on disk, and downloading it from {constants.ENDPOINT} failed "
        f"({files.one_line(error)}): check the network and try again; finished files are kept"
    )


def download_bytes(repository: str) -> int | None:
    """Of its weights, if the hub answers at once."""
    try:
        api = huggingface_hub.HfApi()
        info = api.model_info(repository, files_metadata=True, timeout=_OPTIONAL_TIMEOUT)
    except Exception:  # The hub's client lets those of its transports through.
        return None
    sizes = {file.rfilename: file.size or 0 for file in info.siblings or ()}
    return sum(sizes[name] for name in files.weight_names(sizes, {}))
