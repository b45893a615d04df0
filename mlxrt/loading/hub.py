"""Checkpoints on the Hugging Face hub, and in its cache."""

import contextlib
import errno
import shutil
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]
from huggingface_hub.utils.tqdm import tqdm

from mlxrt.errors import LoadError, MlxrtError, OutOfMemory, format_bytes
from mlxrt.loading import files, heads, recipe

_SETTINGS = ("*.json", "*.jinja", "*.py", "merges.txt", *files.VOCABULARIES)
_TRAINING_LOGS = ("trainer_state.json", "*_results.json")
_LISTING_TIMEOUT = 30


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
    folder, none = _folder(repository), frozenset[Path]()
    huggingface_hub.DeleteCacheStrategy(
        0, none, none, repos=frozenset([folder]), snapshots=none, cache_dir=folder.parent
    ).execute()
    if folder.exists():
        raise LoadError(f"cannot delete {folder}: check its permissions")


def _folder(repository: str) -> Path:
    return Path(constants.HF_HUB_CACHE, f"models--{repository.replace('/', '--')}")


def _check_disk(repository: str, size: int) -> None:
    nearest = next(folder for folder in _folder(repository).absolute().parents if folder.exists())
    needed, free = size - cached_bytes(repository), shutil.disk_usage(nearest).free
    if needed > free:
        raise LoadError(
            f"{repository} needs {format_bytes(needed)} of disk, but {nearest} has "
            f"{format_bytes(free)}: make room, or point HF_HOME at another disk"
        )


def download(
    repository: str, *, progress: bool, budget: int | None, check: Callable[[Path], None]
) -> Path:
    """Fetch a checkpoint. `check` sees its settings, and may raise before the weights come."""
    with _explained(repository):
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
            raise OutOfMemory(repository, needed, budget)
        _check_disk(repository, needed)
        settings = [name for name in sizes if _is_setting(name)]
        # Weights come last, so their presence shows that a download was completed.
        check(_fetch(repository, settings, progress=False))
        if more := [n for n in sizes if n == heads.MTP_FILE or recipe.MODULE_WEIGHTS.fullmatch(n)]:
            _fetch(repository, more, progress=progress)
        return _fetch(repository, weights, progress=progress)


def _is_setting(name: str) -> bool:
    if name.startswith("additional_chat_templates/") or recipe.MODULE_SETTINGS.fullmatch(name):
        return True
    return _matches(name, *_SETTINGS) and not _matches(name, *_TRAINING_LOGS)


def _matches(name: str, *patterns: str) -> bool:
    return "/" not in name and any(fnmatchcase(name, pattern) for pattern in patterns)


class _Silent(tqdm):
    def __init__(self, *args: object, **options: object) -> None:
        super().__init__(*args, **options | {"disable": True})  # type: ignore[no-untyped-call]


def _fetch(repository: str, names: list[str], *, progress: bool) -> Path:
    bar = None if progress else _Silent
    return Path(huggingface_hub.snapshot_download(repository, allow_patterns=names, tqdm_class=bar))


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
