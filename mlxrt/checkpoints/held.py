"""A checkpoint's files as they were at its load, for what is read only later.

Its folder may be deleted or written again meanwhile. Settings are kept in memory, and the files of
the weights are kept open, which keeps their content unless somebody writes into them.
"""

import json
import os
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mlxrt.checkpoints import files
from mlxrt.checkpoints.checkpoint import Checkpoint
from mlxrt.errors import GenerationError, LoadError


class OpenFile:
    def __init__(self, path: Path) -> None:
        self._path = path.resolve()
        self.descriptor = os.open(self._path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)
        self._loaded = os.fstat(self.descriptor)

    @property
    def has_changed(self) -> bool:
        now = os.fstat(self.descriptor)
        return (now.st_size, now.st_mtime_ns) != (self._loaded.st_size, self._loaded.st_mtime_ns)

    def check_unchanged(self) -> None:
        try:
            has_changed = self.has_changed
        except OSError as error:  # its disk is gone
            raise GenerationError(f"cannot read {self._path.name}: {error.strerror}") from error
        if has_changed:
            raise GenerationError(
                f"the model's file {self._path.name} was changed while in use: load it again"
            )

    def path(self) -> Path:
        """By which it can be opened now."""
        if self._path.exists() and os.path.samestat(self._path.stat(), self._loaded):
            return self._path
        os.lseek(self.descriptor, 0, os.SEEK_SET)  # on macOS, what is opened shares its offset
        return Path(f"/dev/fd/{self.descriptor}")


class HeldFiles:
    """Unless its code is `trusted`, that is left out: some of mlx-vlm's loaders would run it."""

    def __init__(self, checkpoint: Checkpoint, *, trusted: bool = False) -> None:
        self._name = checkpoint.name
        found = {file for pattern in files.SETTINGS for file in checkpoint.path.glob(pattern)}
        self.settings = {
            f.name: f.read_bytes() for f in found if f.is_file() and f.name != files.INDEX
        }
        without_code = _without_code(self.settings)
        self.has_code = without_code != self.settings
        if not trusted:
            self.settings = without_code
        self._weights = [OpenFile(file) for file in checkpoint.weight_files]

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


def _without_code(settings: dict[str, bytes]) -> dict[str, bytes]:
    kept = {}
    for name, content in settings.items():
        if name.endswith("config.json") and b'"auto_map"' in content:  # it may name any repository
            content = json.dumps(json.loads(content, object_hook=_without_auto_map)).encode()
        if not name.endswith(".py"):
            kept[name] = content
    return kept


def _without_auto_map(section: dict[str, object]) -> dict[str, object]:
    return {key: value for key, value in section.items() if key != "auto_map"}
