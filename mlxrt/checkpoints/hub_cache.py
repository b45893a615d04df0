"""The Hugging Face cache, which other programs share. Nothing here uses the network.

    models--owner--name/
        blobs/             each file once, named by its hash
        snapshots/COMMIT/  links to them, by the files' names
        refs/main          the commit of a branch or tag
        .mlxrt-spare/      an empty file for each commit that can go unless a ref names it

A name is a repository's id, with `@revision` if it is pinned.
"""

import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import WeakFileLock, validate_repo_id  # type: ignore[attr-defined]

from mlxrt.checkpoints import files, heads, recipe
from mlxrt.errors import LoadError
from mlxrt.system.paths import write_atomically

MAIN = "main"
_SPARE = ".mlxrt-spare"
# Without one of these a model still loads, but gets other prompts or does not stop.
_SHAPING_REPLIES = ("chat_template.", "tokenizer_config.json", "generation_config.json")
_SHORTEST_COMMIT = 7


def split(name: str) -> tuple[str, str]:
    """The repository and the revision."""
    repository, _, revision = name.partition("@")
    return repository, revision or MAIN


def is_valid_name(name: str) -> bool:
    repository, revision = split(name)
    try:
        validate_repo_id(repository)
    except errors.HFValidationError:
        return False
    return all(part.strip(".") and part.isprintable() for part in revision.split("/"))


def folder_of(repository: str) -> Path:
    return Path(constants.HF_HUB_CACHE, f"models--{repository.replace('/', '--')}")


def repositories() -> list[str]:
    """With those that were never finished."""
    folders = Path(constants.HF_HUB_CACHE).glob("models--*")
    names = (folder.name.removeprefix("models--").replace("--", "/") for folder in folders)
    return sorted(filter(is_valid_name, names))


def pins(repository: str) -> list[str]:
    return [f"{repository}@{ref}" for ref in sorted(_refs(repository)) if ref != MAIN]


def model(name: str) -> Path | None:
    """The folder of a model that is whole."""
    repository = split(name)[0]
    return next((each for each in _snapshots(name) if _is_whole(repository, each)), None)


def adapter(name: str) -> Path | None:
    return next((each for each in _snapshots(name) if files.adapter_weights(each)), None)


def listed_files(repository: str, commit: str) -> list[str] | None:
    """All that the hub has for a commit, if the program that fetched it kept the list."""
    try:
        tree = huggingface_hub.get_cached_repo_tree(repository, revision=commit)
    except errors.CachedRepoTreeNotFoundError:
        return None
    return [file.path for file in tree]


def _refs(repository: str) -> dict[str, str]:
    folder = folder_of(repository) / "refs"
    found = (file for file in folder.rglob("[!.]*") if file.is_file())
    return {file.relative_to(folder).as_posix(): file.read_text().strip() for file in found}


def _snapshots(name: str) -> list[Path]:
    """Those that a name may mean, the best first."""
    if not is_valid_name(name):
        return []
    repository, revision = split(name)
    commit = _refs(repository).get(revision)
    present = list(folder_of(repository).glob("snapshots/*/"))
    if revision == MAIN:
        # Another program moves the ref as soon as it fetches one file of a later commit.
        return sorted(present, key=lambda each: (each.name != commit, -each.stat().st_mtime))
    wanted = commit or revision
    is_commit = len(wanted) >= _SHORTEST_COMMIT
    return [each for each in present if is_commit and each.name.startswith(wanted)]


def _is_whole(repository: str, folder: Path) -> bool:
    config = folder / "config.json"
    if not config.is_file() or not files.has_every_shard(folder) or recipe.lacks_files(folder):
        return False
    listed = listed_files(repository, folder.name) or []
    shaping = (name for name in listed if name.startswith(_SHAPING_REPLIES))
    if not all((folder / name).is_file() for name in shaping if files.is_setting(name)):
        return False
    # A trained drafter has no tokenizer.
    return files.has_vocabulary(folder) or bool(heads.kind_of(repository, files.read_json(config)))


# Changing it


@contextmanager
def changing(repository: str) -> Iterator[None]:
    """Wait for another mlxrt that fetches this repository, and clear what a killed one left."""
    lock = _lock_file(repository, "mlxrt")
    lock.parent.mkdir(parents=True, exist_ok=True)
    with WeakFileLock(lock):
        _delete_blobs(repository, folder_of(repository).glob("blobs/*.incomplete"))
        yield


def mark_spare(repository: str, commit: str) -> None:
    mark = folder_of(repository) / _SPARE / commit
    mark.parent.mkdir(parents=True, exist_ok=True)
    mark.touch()


def point(name: str, commit: str) -> None:
    """Make a name mean this commit, once that is whole."""
    repository, revision = split(name)
    before = _refs(repository).get(revision)
    if before != commit:
        if before:
            mark_spare(repository, before)
        ref = folder_of(repository) / "refs" / revision
        # Outside refs/, where the hub's client would take a leftover for a ref.
        staged = folder_of(repository) / _SPARE / ".ref"
        write_atomically(staged, lambda file: file.write_text(commit))
        staged.chmod(0o644)
        ref.parent.mkdir(parents=True, exist_ok=True)
        staged.replace(ref)


def delete_spare(repository: str) -> None:
    """Delete the commits that our downloads replaced or gave up, and files that none uses."""
    folder = folder_of(repository)
    with changing(repository):
        wanted = set(_refs(repository).values())
        for mark in folder.glob(f"{_SPARE}/*"):
            if mark.name not in wanted:
                shutil.rmtree(folder / "snapshots" / mark.name, ignore_errors=True)
            mark.unlink()
        used = {file.resolve() for file in (folder / "snapshots").rglob("*")}
        unused = (blob for blob in folder.glob("blobs/*") if blob.resolve() not in used)
        _delete_blobs(repository, unused)


def file_sizes(repository: str) -> dict[Path, int]:
    """The bytes of its files and unfinished downloads, by where they really are."""
    found = (path.resolve() for path in folder_of(repository).rglob("*") if path.is_file())
    return {file: file.stat().st_size for file in found}


def delete(name: str) -> None:
    """Remove a pin, or a repository with every revision. Links are not followed."""
    repository, revision = split(name)
    folder = folder_of(repository)
    if revision != MAIN and len(_refs(repository)) > 1:
        mark_spare(repository, _refs(repository)[revision])
        (folder / "refs" / revision).unlink()
        delete_spare(repository)
    elif folder.is_symlink():
        folder.unlink()
    else:
        _execute_deletion(repository, repos=[folder])
        if folder.exists():
            raise LoadError(f"cannot delete {folder}: check its permissions")


def _lock_file(repository: str, name: str) -> Path:
    return Path(constants.HF_HUB_CACHE, ".locks", folder_of(repository).name, f"{name}.lock")


def _delete_blobs(repository: str, blobs: Iterable[Path]) -> None:
    """But not one that another program is fetching, and so holds the lock of."""
    for blob in list(blobs):
        lock = _lock_file(repository, blob.name.partition(".")[0])
        with suppress(TimeoutError), WeakFileLock(lock, timeout=0.1):
            _execute_deletion(repository, blobs=[blob])


def _execute_deletion(
    repository: str, *, repos: Iterable[Path] = (), blobs: Iterable[Path] = ()
) -> None:
    """The hub's client knows which files other repositories share."""
    huggingface_hub.DeleteCacheStrategy(
        expected_freed_size=0,
        blobs=frozenset(blobs),
        refs=frozenset(),
        repos=frozenset(repos),
        snapshots=frozenset(),
        cache_dir=folder_of(repository).parent,
    ).execute()
