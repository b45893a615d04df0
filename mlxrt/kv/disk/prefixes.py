"""Prefixes kept in a folder, so that they outlive the process."""

import contextlib
import hashlib
import logging
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np

from mlxrt.errors import StorageError
from mlxrt.kv.disk.file_format import Contents, StoredFile, WriteCancelled
from mlxrt.kv.disk.folder import SUFFIX, CacheFolder
from mlxrt.kv.prefix import MAX_CANDIDATES, Keys, PrefixIndex
from mlxrt.kv.store import Cache, Store
from mlxrt.system.tasks import give_way

log = logging.getLogger("mlxrt")


@dataclass(frozen=True, eq=False)
class PrefixFile:
    name: str
    length: int
    cuts: tuple[int, ...] | None  # the lengths that it can be cut to; None for any

    def reusable(self, length: int) -> int:
        if self.cuts is None:
            return min(length, self.length)
        return max((cut for cut in self.cuts if cut <= length), default=0)

    def replaces(self, shorter: "PrefixFile") -> bool:
        """Whether it can be cut back to every length that a file of its first tokens can."""
        return self.cuts is None or set(shorter.cuts or ()) <= set(self.cuts)


@dataclass(frozen=True)
class PrefixWrite:
    """A file on its way to disk, straight from a cache. End it with `finish` or `cancel`."""

    _contents: Contents
    _written: Future[bool]
    _forget_file: Callable[[], None]

    @property
    def done(self) -> bool:
        return self._written.done()

    def finish(self) -> None:
        """Wait for its end."""
        if not self._written.result():
            self._forget_file()

    def cancel(self) -> None:
        """Let go of the cache at once. If the file is completed even so, it will be found."""
        if self.done:
            self.finish()
        else:
            self._written.cancel()
            self._contents.cancel()
            self._forget_file()


class DiskPrefixes:
    """One model's files. `wake` is called, on another thread, whenever a write ends."""

    def __init__(
        self, path: Path, limit: int | None, store: Store, identity: str, wake: Callable[[], None]
    ) -> None:
        self._folder = CacheFolder(path, limit)
        self._store = store
        self._identity = identity
        self._wake = wake
        self._stem = hashlib.sha256(identity.encode()).hexdigest()[:16]
        self._index: PrefixIndex[PrefixFile] = PrefixIndex()
        self._files: dict[str, PrefixFile] = {}
        self._writer = ThreadPoolExecutor(1, "mlxrt-disk")
        self._catch_up()

    def find(self, keys: Keys, limit: int) -> tuple[int, PrefixFile | None]:
        """The longest usable prefix of `keys`, up to `limit`, and the file that holds it."""
        self._catch_up()
        best: tuple[int, PrefixFile | None] = (0, None)
        for common, file in islice(self._index.matches(keys), MAX_CANDIDATES):
            if min(common, limit) <= best[0]:
                break
            length = file.reusable(min(common, limit))
            if length > best[0]:
                best = (length, file)
        return best

    def read(self, file: PrefixFile) -> Cache | None:
        """The file's KV. One that is gone, damaged or foreign is a miss, and is forgotten."""
        with contextlib.suppress(StorageError, OSError):
            path = self._folder.path / file.name
            stored = StoredFile(path, "prefix")
            with contextlib.suppress(OSError):
                os.utime(path)
            cache = stored.cache(self._store) if stored.has_cache(self._identity) else None
            if cache:
                return cache
        self._forget(file.name)
        return None

    def write(self, keys: Keys, cache: Cache) -> PrefixWrite:
        """Queue a file for the writer's thread. The cache should stay idle meanwhile."""
        cuts = tuple(_cuts(cache)) if self._store.needs_snapshots else None
        contents = Contents({"cuts": cuts}, {"keys": keys})
        contents.add_cache(self._store, cache, self._identity)
        name = f"{self._stem}-{hashlib.sha256(keys.data).hexdigest()[:32]}{SUFFIX}"
        file = PrefixFile(name, len(keys), cuts)
        shorter = (old for old in self._index.prefixes_of(keys) if old.name != name)
        replaced = [old.name for old in shorter if file.replaces(old)]
        self._remember(keys, file)
        try:
            written = self._writer.submit(self._write, contents, name, replaced)
        except RuntimeError:  # the interpreter is exiting, and starts no more threads
            written = Future()
            written.set_result(self._write(contents, name, replaced))
        written.add_done_callback(lambda _: self._wake())
        return PrefixWrite(contents, written, lambda: self._forget(name))

    def close(self) -> None:
        self._writer.shutdown()

    def _catch_up(self) -> None:
        for name, is_there in self._folder.changes().items():
            if not is_there:
                self._forget(name)
            elif name.startswith(self._stem) and name not in self._files:
                with contextlib.suppress(StorageError):
                    self._index_file(StoredFile(self._folder.path / name, "prefix"))
                give_way()

    def _index_file(self, stored: StoredFile) -> None:
        if stored.has_cache(self._identity):
            keys = stored.vector("keys", np.int64)
            cuts = stored.entry("cuts", list[int] | None)
            file = PrefixFile(stored.path.name, len(keys), None if cuts is None else tuple(cuts))
            self._remember(keys, file)

    def _remember(self, keys: Keys, file: PrefixFile) -> None:
        self._forget(file.name)
        self._files[file.name] = file
        self._index.insert(keys, file)

    def _forget(self, name: str) -> None:
        file = self._files.pop(name, None)
        if file:
            self._index.remove(file)

    def _write(self, contents: Contents, name: str, replaced: list[str]) -> bool:
        try:
            with self._folder.adding(name, contents.nbytes, replaced):
                contents.write(self._folder.path / name, "prefix")
        except WriteCancelled:
            return False
        except (StorageError, OSError) as error:
            log.warning("a prefix was not kept on disk: %s", error)
            return False
        finally:
            contents.cancel()  # a view that lived on would make the cache's next pass copy it
        return True


def _cuts(cache: Cache) -> list[int]:
    """Every length that the cache can be cut to, longest first."""
    cuts = []
    cut = cache.length
    while cut:
        cuts.append(cut)
        cut = cache.reusable(cut - 1)
    return cuts
