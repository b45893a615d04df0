"""Tensors that stay in a checkpoint's files, and are read a few rows at a time.

They are read and not mapped: a mapped file that is cut or unplugged would kill the process.
"""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import NamedTuple

from mlxrt.checkpoints.checkpoint import Checkpoint
from mlxrt.checkpoints.held import OpenFile
from mlxrt.errors import GenerationError

THREADS = 8  # an SSD needs several requests at once for its full speed


class StoredTensor(NamedTuple):
    file: OpenFile
    offset: int
    dtype: str
    shape: tuple[int, ...]
    row_bytes: int

    def read_into(self, buffer: memoryview, row: int, skipped_bytes: int = 0) -> None:
        offset = self.offset + row * self.row_bytes + skipped_bytes
        count = os.preadv(self.file.descriptor, [buffer], offset)
        if count != buffer.nbytes:
            raise OSError("a file ends early")


Read = Callable[[], None]


class StoredFiles:
    """Keeps each file open, so that deleting or replacing it changes nothing."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._tensors = checkpoint.tensors
        self._files: dict[Path, OpenFile] = {}

    def __getitem__(self, name: str) -> StoredTensor:
        tensor = self._tensors[name]
        if tensor.file not in self._files:
            self._files[tensor.file] = OpenFile(tensor.file)
        row_bytes = tensor.nbytes // tensor.shape[0]
        file = self._files[tensor.file]
        return StoredTensor(file, tensor.offset, tensor.dtype, tensor.shape, row_bytes)

    def check_unchanged(self) -> None:
        for file in self._files.values():
            file.check_unchanged()


class Reading:
    """Reads from these files, which are under way on other threads."""

    def __init__(self, files: StoredFiles, reads: Sequence[Read]) -> None:
        self._files = files
        shares = [reads[first::THREADS] for first in range(min(THREADS, len(reads)))]
        self._running = [_threads().submit(_read_in_turn, share) for share in shares]

    def wait(self) -> None:
        """Raises, and never leaves other bytes, if a file was written into, cut or unplugged."""
        errors = [each.exception() for each in self._running]  # none may still write afterwards
        self._files.check_unchanged()
        for error in filter(None, errors):
            raise GenerationError(f"cannot read the model's weights from disk: {error}") from error


def _read_in_turn(reads: Sequence[Read]) -> None:
    for read in reads:
        read()


@cache
def _threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(THREADS, "mlxrt-read")
