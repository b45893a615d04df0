"""The user's running servers. Each keeps a file in the state folder, locked while it lives.

The file is JSON with a `version` and the fields of `Server`. Only its owner can read it, since it
holds the API key. A server that was killed holds no lock, so whatever has its port now is never
taken for it.
"""

import fcntl
import json
import os
import stat
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from warnings import warn

from mlxrt.system.paths import state_dir, write_atomically

VERSION = 1


@dataclass(frozen=True)
class Server:
    url: str
    api_key: str | None = field(repr=False)
    models: dict[str, str]  # each served name's hub id or full path
    default: str | None = None  # the one for a command that names none
    adapted: bool = False  # by --adapter, so that its model is not the plain one
    pid: int | None = None  # None for a server that was named by its URL


@contextmanager
def announced(server: Server) -> Iterator[None]:
    """Let the user's commands find this process's server, until the block ends."""
    path = _path(os.getpid())
    with ExitStack() as stack:

        def write(partial: Path) -> None:
            partial.write_text(json.dumps({"version": VERSION, **asdict(server)}))

        try:
            write_atomically(path, write)
            stack.callback(path.unlink, missing_ok=True)
            fcntl.flock(stack.enter_context(path.open("rb")), fcntl.LOCK_EX)
        except OSError as error:
            warn(f"other commands will not find this server: {error}", stacklevel=1)
        yield


def servers() -> list[Server]:
    """Those that are alive, though perhaps still loading, by process id."""
    return [server for path in sorted(state_dir().glob("server-*.json")) if (server := _read(path))]


def is_alive(server: Server) -> bool:
    return server.pid is not None and _read(_path(server.pid)) == server


def _path(pid: int) -> Path:
    return state_dir() / f"server-{pid}.json"


def _read(path: Path) -> Server | None:
    with suppress(OSError, ValueError, TypeError, KeyError), path.open("rb") as file:
        status = os.fstat(file.fileno())
        if status.st_uid != os.getuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
            return None
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            content = json.load(file)
            if content["version"] == VERSION:
                return Server(**{name: content[name] for name in Server.__annotations__})
        else:
            if status.st_mtime < time.time() - 60:  # a new one may not be locked yet
                path.unlink()
    return None
