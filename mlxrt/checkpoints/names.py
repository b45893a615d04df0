"""From what a user types for a model to its hub id or folder."""

import difflib
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from mlxrt.errors import InvalidArgument, LoadError
from mlxrt.system import paths
from mlxrt.system.text_files import read_text

# What the names of a model's conversions add to its own.
_BUILD = re.compile(
    r"^meta-|[-_.](mlx|hf|bnb|unsloth|awq|dwq|qat|\d+-?bits?|b?fp?\d+|mxfp\d|q\d\w*)\b"
)


def model_in(name: str) -> str:
    """What is left of a hub id or a path without its owner and its build."""
    name = name.partition("/snapshots/")[0].partition("@")[0].rstrip("/")
    return _BUILD.sub("", re.split("/|--", name)[-1].lower())


def in_full(model: str) -> str:
    """A folder's full path, by which it is found from anywhere. Any other name stays."""
    folder = Path(os.path.expanduser(model))  # noqa: PTH111  (pathlib's raises on unknown users)
    with suppress(OSError, ValueError):
        if model and folder.is_dir():
            return str(folder.resolve())
    return model


def from_address(typed: str) -> str:
    """The name in a pasted address of the hub. Anything else stays."""
    from huggingface_hub import constants, parse_hf_uri  # its client is slow to import

    with suppress(ValueError):
        found = parse_hf_uri(typed.strip(), endpoint=constants.ENDPOINT)
        if found.type == "model":
            return found.id if found.revision in (None, "main") else f"{found.id}@{found.revision}"
    return typed


def copies_dir() -> Path:
    """Where `pull --bits` keeps its copies, as `owner/name`."""
    return paths.data_dir() / "models"


def as_hub_id(folder_name: str) -> str:
    return re.sub(r"[^\w.]+|\.\.+", "-", folder_name, flags=re.ASCII).strip("-.") or "model"


def in_folder(folder: Path) -> dict[str, str]:
    """The models in a folder, as `name` or `publisher/name`, and the path of each."""
    weights = (*folder.glob("[!.]*/*.safetensors"), *folder.glob("[!.]*/[!.]*/*.safetensors"))
    found = sorted({file.parent for file in weights})
    return {each.relative_to(folder).as_posix(): str(each.resolve()) for each in found}


def in_lm_studio() -> dict[str, str]:
    home = Path.home() / ".lmstudio"
    with suppress(InvalidArgument):
        home = Path(read_text(Path.home() / ".lmstudio-home-pointer").strip())
    folder = home / "models"
    with suppress(ValueError, KeyError, TypeError):
        folder = Path(json.loads(read_text(home / "settings.json"))["downloadsFolder"])
    return in_folder(folder)


def downloaded() -> dict[str, str]:
    """What to load for each downloaded model's name. The hub's cache wins over LM Studio."""
    from mlxrt.checkpoints import hub_cache

    ours = [*filter(hub_cache.model, hub_cache.repositories()), *in_folder(copies_dir())]
    return in_lm_studio() | {name: name for name in ours}


def _plain(name: str) -> str:
    return name.lower().removesuffix(":latest").replace(":", "-")  # Ollama's are like qwen3:4b


def is_part(typed: str, name: str) -> bool:
    """With an owner, only the whole name counts: `Qwen/Qwen3-4B` is not its `-Instruct` sibling."""
    if "@" not in typed and name[:1] != "/":
        name = name.partition("@")[0]  # a name without a revision means them all
    if "/" in typed:
        whole = _plain(in_full(typed))
        return _plain(name) == whole or _plain(name).endswith(f"/{whole}")
    return bool(typed) and _plain(typed) in _plain(name if name[:1] != "/" else Path(name).name)


def pick(typed: str, known: Mapping[str, str]) -> str | None:
    """The value of the one name that `typed` means, or None if it means none."""
    parts = [name for name in known if is_part(typed, name)]
    whole = [name for name in parts if _plain(Path(name).name) == _plain(typed)]
    matches = [typed] if typed in known else whole or parts
    if len({known[name] for name in matches}) > 1:
        raise InvalidArgument(f"{typed!r} fits several models: {', '.join(matches)}")
    return known[matches[0]] if matches else None


def resolve(typed: str, others: Mapping[str, str]) -> str:
    """A folder, an address or a part of a name. What fits nothing is left for the hub to find.

    `others` are models beside the downloaded ones, each with what to load for it.
    """
    if typed in others or Path(in_full(typed)).is_absolute():
        return others.get(typed, typed)
    name, at, revision = from_address(typed).partition("@")
    return (pick(name, {**others, **downloaded()}) or name) + at + revision


def complete(name: str) -> str:
    """The downloaded model that has just this name, with or without its owner; or else `name`.

    A program gets no part of a name, since a later download could change what that means.
    """
    known = downloaded()
    whole = [each for each in known if name.lower() in (each.lower(), Path(each).name.lower())]
    return pick(name, {each: known[each] for each in whole}) or name


def nearest(typed: str, known: Iterable[str]) -> str:
    """A hint to end an error with, or nothing."""
    wanted = _plain(typed).rpartition("/")[2]
    spellings: dict[str, str] = {}
    for name in known:
        last = _plain(name).rpartition("/")[2]
        spellings |= {last: name, last[: len(wanted) + 1]: name}
    close = difflib.get_close_matches(wanted, spellings, n=1, cutoff=0.7)
    return f"; did you mean {spellings[close[0]]}?" if close else ""


@contextmanager
def suggesting(typed: Iterable[str], other_names: Iterable[str]) -> Iterator[None]:
    """Add the nearest name on disk to the error for a model that could not be fetched."""
    try:
        yield
    except LoadError as error:
        for name in typed:
            if str(error).startswith(f"{name} is ") and not Path(in_full(name)).is_absolute():
                known = [*other_names, *downloaded()]
                if name not in known:
                    raise LoadError(f"{error}{nearest(name, known)}") from error
        raise
