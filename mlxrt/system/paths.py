"""Where mlxrt keeps its files, and how it writes them."""

import contextlib
import fcntl
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import platformdirs


def cache_dir() -> Path:
    """For what can be made again. The folder may not exist yet."""
    return _in_home("cache") or platformdirs.user_cache_path("mlxrt")


def data_dir() -> Path:
    """For what the user would miss. The folder may not exist yet."""
    return _in_home("data") or platformdirs.user_data_path("mlxrt")


def state_dir() -> Path:
    """For what concerns running processes. The folder may not exist yet."""
    return _in_home("state") or platformdirs.user_state_path("mlxrt")


def settings_path() -> Path:
    return (_in_home("") or platformdirs.user_config_path("mlxrt")) / "settings.toml"


def _in_home(name: str) -> Path | None:
    home = os.environ.get("MLXRT_HOME")
    return Path(home, name).expanduser() if home else None


def write_atomically(path: Path, write: Callable[[Path], object]) -> None:
    """Have `write` fill a hidden file beside `path`, then put it in place, for its owner only.

    Readers see the old file or the new one, never a part. Missing folders are made.
    """
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    # The suffix stays last, because MLX appends its own to a name that lacks it.
    handle, name = tempfile.mkstemp(prefix=".", suffix=f".partial{path.suffix}", dir=path.parent)
    partial = Path(name)
    try:
        with contextlib.suppress(OSError):  # some file systems have no locks
            fcntl.flock(handle, fcntl.LOCK_EX)
        write(partial)
        partial.chmod(0o600)
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
        os.close(handle)


def is_partial(path: Path) -> bool:
    return path.name.startswith(".") and path.stem.endswith(".partial")


def remove_if_abandoned(partial: Path) -> bool:
    """Delete a file of `write_atomically` if its writer has died, which frees its lock."""
    with contextlib.suppress(OSError), partial.open("rb") as file:
        stat = partial.stat()
        if stat.st_size or stat.st_mtime < time.time() - 60:  # a new one may not be locked yet
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            partial.unlink()
            return True
    return False
