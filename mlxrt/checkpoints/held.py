"""A checkpoint's files as they were at its load, for what is read only later.

Its folder may be deleted or written again meanwhile. Settings are kept in memory, and the files of
the weights are kept open, which keeps their content unless somebody writes into them.
"""

import os
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mlxrt.checkpoints import files
from mlxrt.checkpoints.checkpoint import Checkpoint
from mlxrt.errors import LoadError


class _OpenFile:
    def __init__(self, path: Path) -> None:
        self._path = path.resolve()
        self._descriptor = os.open(self._path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self._loaded = os.fstat(self._descriptor)

    @property
    def has_changed(self) -> bool:
        now = os.fstat(self._descriptor)
        return (now.st_size, now.st_mtime_ns) != (self._loaded.st_size, self._loaded.st_mtime_ns)

    def path(self) -> Path:
        """By which it can be opened now."""
        if self._path.exists() and os.path.samestat(self._path.stat(), self._loaded):
            return self._path
        os.lseek(self._descriptor, 0, os.SEEK_SET)  # on macOS, what is opened shares its offset
        return Path(f"/dev/fd/{self._descriptor}")


class HeldFiles:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._name = checkpoint.name
        found = {file for pattern in files.SETTINGS for file in checkpoint.path.glob(pattern)}
        self.settings = {
            f.name: f.read_bytes() for f in found if f.is_file() and f.name != files.INDEX
        }
        self._weights = [_OpenFile(file) for file in checkpoint.weight_files]

    @contextmanager
    def folder(self, *, weights: bool) -> Iterator[Path]:
        """A copy to load from. The `weights` must be read before the block ends."""
        with tempfile.TemporaryDirectory(prefix="mlxrt-") as name:
            folder = Path(name)
            for file_name, content in self.settings.items():
                (folder / file_name).write_bytes(content)
            if not weights:
                yield folder
                return
            for index, file in enumerate(self._weights):
                (folder / f"model-{index}.safetensors").symlink_to(file.path())
            self._check()
            yield folder
            self._check()

    def _check(self) -> None:
        if any(file.has_changed for file in self._weights):
            raise LoadError(f"the weights of {self._name} were overwritten: load it again")
