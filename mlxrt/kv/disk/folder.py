"""The files in `cache_dir`, kept within a size limit. Models and processes may share a folder."""

import contextlib
import heapq
import os
import shutil
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from mlxrt.errors import StorageError
from mlxrt.system.paths import is_partial, remove_if_abandoned

DEFAULT_LIMIT = 10 * 2**30  # beside the largest file, so that any prefix can be kept
SUFFIX = ".mlxrt-prefix"  # only files that end so are ever deleted
# The folder's timestamp shows most changes by others at once. A listing this often shows the rest.
LISTING_SECONDS = 2
_SPARE_DISK_BYTES = 1 << 30


class CacheFolder:
    """An index of the folder, so that a request's cost does not grow with it. Thread-safe."""

    def __init__(self, path: Path, limit: int | None) -> None:
        try:
            path.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise StorageError(f"cannot use {path} as cache_dir: {error.strerror}") from None
        if not os.access(path, os.W_OK):
            raise StorageError(f"cannot use {path} as cache_dir: it is not writable")
        self.path = path
        self._limit = limit
        self._lock = threading.Lock()
        self._sizes: dict[str, int] = {}
        self._total = self._largest = 0
        self._by_use: list[tuple[int, str]] = []  # a heap; an entry is checked when it comes up
        self._partials: list[Path] = []  # that living processes are writing
        self._changes: dict[str, bool] = {}
        self._stamp = 0
        self._listed = 0.0
        self._is_adding = False
        self._list()
        self._trim()

    def changes(self) -> dict[str, bool]:
        """The files that have come (True) or gone (False) since the last call."""
        with self._lock:
            self._catch_up()
            changes = self._changes
            self._changes = {}
        return changes

    @contextlib.contextmanager
    def adding(self, name: str, nbytes: int, replaces: Sequence[str]) -> Iterator[None]:
        """Around the writing of a file, one at a time. Afterwards the folder is trimmed."""
        if self._limit is not None and nbytes > self._limit:
            raise StorageError(f"it takes {nbytes} bytes, and cache_dir_limit is {self._limit}")
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        if shutil.disk_usage(self.path).free < nbytes + _SPARE_DISK_BYTES:
            raise StorageError(f"the disk that holds {self.path} is nearly full")
        with self._lock:
            self._catch_up()
            self._is_adding = True
        try:
            yield
            with self._lock:
                self._note(name)
            for old in replaces:
                self._delete(old)
            self._trim()
        finally:
            self._stamp = _modified(self.path)
            self._is_adding = False

    def _catch_up(self) -> None:
        changed_by_others = not self._is_adding and _modified(self.path) != self._stamp
        if changed_by_others or time.monotonic() > self._listed + LISTING_SECONDS:
            self._list()

    def _list(self) -> None:
        self._stamp = _modified(self.path)
        self._listed = time.monotonic()
        self._partials = []
        names: set[str] = set()
        with contextlib.suppress(OSError):  # the user may delete the folder
            names = set(os.listdir(self.path))  # noqa: PTH208 (ten times faster than iterdir)
        for name in self._sizes.keys() - names:
            self._forget(name)
        for name in names - self._sizes.keys():
            if not name.endswith(SUFFIX):
                continue
            path = self.path / name
            if not is_partial(path):
                self._note(name)
            elif not remove_if_abandoned(path):
                self._partials.append(path)
        self._largest = max(self._sizes.values(), default=0)
        if len(self._by_use) > 2 * len(self._sizes):
            self._by_use = sorted(each for each in self._by_use if each[1] in self._sizes)

    def _note(self, name: str) -> None:
        stat = _stat(self.path / name)
        if stat:
            self._total += stat.st_size - self._sizes.get(name, 0)
            self._sizes[name] = stat.st_size
            self._changes[name] = True
            self._largest = max(self._largest, stat.st_size)
            heapq.heappush(self._by_use, (stat.st_mtime_ns, name))

    def _forget(self, name: str) -> None:
        self._total -= self._sizes.pop(name, 0)
        self._changes[name] = False

    def _delete(self, name: str) -> None:
        with contextlib.suppress(OSError):  # slow for a large file, so not under the lock
            (self.path / name).unlink()
        with self._lock:
            self._forget(name)

    def _trim(self) -> None:
        for name in iter(self._next_beyond_limit, None):
            self._delete(name)

    def _next_beyond_limit(self) -> str | None:
        """The least recently used file, if they take too much. Reading one updates its time."""
        with self._lock:
            limit = DEFAULT_LIMIT + self._largest if self._limit is None else self._limit
            limit -= sum(stat.st_size for stat in map(_stat, self._partials) if stat)
            while self._total > limit and self._by_use:
                noted, name = heapq.heappop(self._by_use)
                if name not in self._sizes:
                    continue
                used = _modified(self.path / name)
                if used <= noted:
                    return name
                heapq.heappush(self._by_use, (used, name))
        return None


def _stat(path: Path) -> os.stat_result | None:
    try:
        return path.stat()
    except OSError:  # another process may have deleted it
        return None


def _modified(path: Path) -> int:
    stat = _stat(path)
    return stat.st_mtime_ns if stat else 0
