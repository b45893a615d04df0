"""Tensors that stay in a checkpoint's files, and are read a few rows at a time.

They are read and not mapped: a mapped file that is cut or unplugged would kill the process.
"""

import os
from collections.abc import Sequence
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


class Read(NamedTuple):
    """Fill `into` from the tensor, starting at a row."""

    tensor: StoredTensor
    row: int
    into: memoryview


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


def read_all(reads: Sequence[Read]) -> None:
    """Raises, and never gives other bytes, if a file has been written into, cut or unplugged."""
    shares = [reads[first::THREADS] for first in range(min(THREADS, len(reads)))]
    running = [_threads().submit(_read_in_turn, share) for share in shares]
    errors = [each.exception() for each in running]  # none may still write when this returns
    for file in {read.tensor.file for read in reads}:
        file.check_unchanged()
    for error in filter(None, errors):
        raise GenerationError(f"cannot read the model's weights from disk: {error}") from error


def _read_in_turn(reads: Sequence[Read]) -> None:
    for tensor, row, into in reads:
        offset = tensor.offset + row * tensor.row_bytes
        count = os.preadv(tensor.file.descriptor, [into], offset)
        if count != into.nbytes:
            raise OSError("a file ends early")


@cache
def _threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(THREADS, "mlxrt-read")
