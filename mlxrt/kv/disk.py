"""Prefixes kept in a folder, so that they outlive the process."""

import contextlib
import hashlib
import logging
import os
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from mlxrt.errors import StorageError
from mlxrt.kv.files import Contents, StoredFile
from mlxrt.kv.prefix import Keys, PrefixIndex
from mlxrt.kv.store import Cache, Store

DEFAULT_LIMIT = 10 * 2**30
SUFFIX = ".mlxrt-prefix"  # only files that end so are ever deleted
ABANDONED_SECONDS = 3600

log = logging.getLogger("mlxrt")


@dataclass(frozen=True)
class PrefixFile:
    path: Path
    length: int
    nbytes: int
    cuts: tuple[int, ...] | None  # the lengths that it can be cut to; None for any

    def reusable(self, length: int) -> int:
        if self.cuts is None:
            return min(length, self.length)
        return max((cut for cut in self.cuts if cut <= length), default=0)


class DiskPrefixes:
    """One model's files in a folder that models may share; the size limit covers them all."""

    def __init__(self, folder: Path, limit: int, store: Store, identity: str) -> None:
        self._folder = folder
        self._limit = limit
        self._store = store
        self._identity = identity
        self._stem = hashlib.sha256(identity.encode()).hexdigest()[:16]
        self._index: PrefixIndex[PrefixFile] = PrefixIndex()
        self._files: set[PrefixFile] = set()
        self._writer = ThreadPoolExecutor(1, "mlxrt-disk")
        self._write: Future[None] | None = None
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise StorageError(f"cannot use {folder} as cache_dir: {error.strerror}") from None
        if not os.access(folder, os.W_OK):
            raise StorageError(f"cannot use {folder} as cache_dir: it is not writable")
        self._trim()
        for path in folder.glob(f"{self._stem}-*{SUFFIX}"):
            with contextlib.suppress(StorageError):
                self._adopt(StoredFile(path, "prefix"))

    @property
    def writing(self) -> bool:
        write = self._write  # any thread may ask
        return write is not None and not write.done()

    def find(self, keys: Keys, limit: int) -> tuple[int, PrefixFile | None]:
        """The longest usable prefix of `keys`, up to `limit`, and the file that holds it."""
        best: tuple[int, PrefixFile | None] = (0, None)
        for common, file in self._index.matches(keys):
            if min(common, limit) <= best[0]:
                break
            if (length := file.reusable(min(common, limit))) > best[0]:
                best = (length, file)
        return best

    def read(self, file: PrefixFile) -> Cache | None:
        """The file's KV. One that is gone, damaged or foreign is a miss, and is forgotten."""
        self.wait()
        with contextlib.suppress(StorageError, OSError):
            stored = StoredFile(file.path, "prefix")
            if stored.has_cache(self._identity) and (cache := stored.cache(self._store)):
                os.utime(file.path)
                return cache
        self._forget(file)
        return None

    def write(self, keys: Keys, cache: Cache, done: Callable[[], None]) -> None:
        """Take a copy of `cache` now, and write it on another thread. One write at a time."""
        cuts = tuple(_cuts(cache)) if self._store.needs_snapshots else None
        contents = Contents({"cuts": cuts}, {"keys": keys})
        contents.add_cache(self._store, cache, self._identity)
        name = f"{self._stem}-{hashlib.sha256(keys.data).hexdigest()[:32]}{SUFFIX}"
        file = PrefixFile(self._folder / name, len(keys), cache.nbytes, cuts)
        covered = [old for common, old in self._index.matches(keys) if common == old.length]
        for old in covered:
            self._forget(old)
        self._remember(keys, file)
        stale = [old.path for old in covered if old.path != file.path]
        try:
            self._write = self._writer.submit(self._replace, contents, file.path, stale)
            self._write.add_done_callback(lambda _: done())
        except RuntimeError:  # the interpreter is exiting, and starts no more threads
            self._replace(contents, file.path, stale)

    def fits(self, cache: Cache) -> bool:
        return cache.nbytes <= self._limit

    def wait(self) -> None:
        """Let the last write finish, and forget the files that it, or anybody else, deleted."""
        if write := self._write:
            self._write = None
            write.result()
            present = set(self._folder.glob(f"{self._stem}-*{SUFFIX}"))
            for file in [file for file in self._files if file.path not in present]:
                self._forget(file)

    def close(self) -> None:
        self._writer.shutdown()

    def _adopt(self, stored: StoredFile) -> None:
        if stored.has_cache(self._identity):
            keys, cuts = stored.tensor("keys"), stored.record["cuts"]
            cuts = None if cuts is None else tuple(cuts)
            self._remember(keys, PrefixFile(stored.path, len(keys), stored.nbytes, cuts))

    def _remember(self, keys: Keys, file: PrefixFile) -> None:
        self._files.add(file)
        self._index.insert(keys, file)

    def _forget(self, file: PrefixFile) -> None:
        self._files.discard(file)
        self._index.remove(file)

    def _replace(self, contents: Contents, path: Path, stale: list[Path]) -> None:
        try:
            contents.write(path, "prefix")
            for old in stale:
                old.unlink(missing_ok=True)
            self._trim()
        except (StorageError, OSError) as error:
            log.warning("a prefix was not kept on disk: %s", error)

    def _trim(self) -> None:
        """Delete the least recently used files beyond the limit, and what a crash left behind."""
        files = []
        for path in self._folder.glob(f"*{SUFFIX}*"):
            with contextlib.suppress(OSError):  # another process may be trimming too
                stat = path.stat()
                if path.suffix == SUFFIX:
                    files.append((stat.st_mtime_ns, stat.st_size, path))
                elif stat.st_mtime < time.time() - ABANDONED_SECONDS:
                    path.unlink()
        total = 0
        for _, size, path in sorted(files, reverse=True):
            if (total := total + size) > self._limit:
                with contextlib.suppress(OSError):
                    path.unlink()


def _cuts(cache: Cache) -> list[int]:
    cuts = [cache.length + 1]
    while cut := cache.reusable(cuts[-1] - 1):
        cuts.append(cut)
    return cuts[1:]
