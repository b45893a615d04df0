"""Where chats and typed input are kept, readable by their owner alone."""

import json
import os
import re
import secrets
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from mlxrt.checkpoints.names import in_full
from mlxrt.errors import InvalidArgument, StorageError
from mlxrt.system.paths import data_dir, write_atomically

HISTORY = "history-v1"
_NAME = re.compile(r"\w[\w .-]{0,59}")
_FRESH_NAME = re.compile(r"\d{8}-\d{4}-[0-9a-f]{4}")
_SUFFIX = ".safetensors"


class AdapterNote(NamedTuple):
    """The adapter that a chat was last saved with."""

    flags: tuple[str, ...] = ()  # the values of --adapter, with folders in full
    is_servers: bool = False  # a server applied it to every request, from a folder not known here


def chat_path(name: str) -> Path:
    if not _NAME.fullmatch(name):
        raise InvalidArgument(
            f"{name!r} cannot name a chat; use up to 60 letters, digits, spaces, dots and "
            "hyphens, starting with a letter or digit"
        )
    return data_dir() / "chats" / f"{name}{_SUFFIX}"


def fresh_name() -> str:
    return f"{time.strftime('%Y%m%d-%H%M')}-{secrets.token_hex(2)}"


def is_fresh(name: str) -> bool:
    return bool(_FRESH_NAME.fullmatch(name))


def names() -> list[str]:
    """The saved chats, newest first."""
    paths = (data_dir() / "chats").glob(f"*{_SUFFIX}")
    newest = sorted(paths, key=lambda path: path.stat().st_mtime_ns, reverse=True)
    return [path.stem for path in newest if _NAME.fullmatch(path.stem)]


def find(name: str | None) -> str:
    """The name, checked; for None, the newest chat's."""
    if name is not None and chat_path(name).is_file():
        return name
    known = names()
    if not known:
        raise StorageError("there are no saved chats yet")
    if name is None:
        return known[0]
    raise StorageError(f"no chat is saved as {name!r}; the newest are {', '.join(known[:10])}")


def make_folder(folder: Path) -> None:
    data_dir().mkdir(0o700, parents=True, exist_ok=True)
    folder.mkdir(0o700, exist_ok=True)


def history_path() -> Path:
    """The input history's file, created if need be. Its format's version is in its name."""
    make_folder(data_dir())
    path = data_dir() / HISTORY
    path.touch(0o600)
    return path


def check_free(name: str) -> str:
    if chat_path(name).exists():
        raise StorageError(f"another chat is saved as {name!r}; choose a new name")
    return name


def remember_model(name: str, model: str) -> None:
    """Note which model a chat is with. A folder is noted in full, to be found from anywhere."""
    content = os.fsencode(in_full(model))
    write_atomically(_model_path(name), lambda path: path.write_bytes(content))


def model_of(name: str) -> str | None:
    with suppress(OSError):
        return os.fsdecode(_model_path(name).read_bytes()).removesuffix("\n") or None
    return None


def remember_adapter(name: str, adapter: AdapterNote) -> None:
    if adapter == AdapterNote():
        _adapter_path(name).unlink(missing_ok=True)
        return
    content = json.dumps(adapter._asdict())
    write_atomically(_adapter_path(name), lambda path: path.write_text(content))


def adapter_of(name: str) -> AdapterNote:
    try:
        noted = json.loads(_adapter_path(name).read_bytes())
        return AdapterNote(tuple(noted["flags"]), noted["is_servers"])
    except FileNotFoundError:
        return AdapterNote()
    except (ValueError, LookupError, TypeError) as error:
        raise StorageError(f"{_adapter_path(name)} is damaged: give --model") from error


def delete(name: str) -> None:
    for path in (chat_path(name), _model_path(name), _adapter_path(name)):
        path.unlink(missing_ok=True)


def _model_path(name: str) -> Path:
    return chat_path(name).with_suffix(".model-v1")


def _adapter_path(name: str) -> Path:
    return chat_path(name).with_suffix(".adapter-v1")
