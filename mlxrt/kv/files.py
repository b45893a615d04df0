"""The one file format behind saved sessions, saved chats and prefixes on disk.

A safetensors file whose metadata holds `mlxrt` (the kind of file), `version`, `record` (JSON) and
`checksums` (JSON: a CRC-32 for the record and for each tensor). Tensors are checked as they are
read, so damage to a chat's KV does not cost its messages.
"""

import json
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from mlxrt.errors import StorageError
from mlxrt.kv.store import Cache, Store
from mlxrt.loading.paths import write_atomically

VERSION = 1
Tensors = dict[str, NDArray[Any]]


@dataclass
class Contents:
    """What goes into a file. Plain data, so any thread can write it."""

    record: dict[str, Any] = field(default_factory=dict)
    tensors: Tensors = field(default_factory=dict)

    def add_cache(self, store: Store, cache: Cache, identity: str) -> None:
        """Add KV. `identity` names everything that it depends on besides its tokens."""
        arrays, layout = store.export(cache)
        bfloat16 = [name for name, array in arrays.items() if array.dtype == mx.bfloat16]
        for name, array in arrays.items():
            bits = array.view(mx.uint16) if array.dtype == mx.bfloat16 else array
            self.tensors[f"kv.{name}"] = np.asarray(mx.contiguous(bits))
        self.record["kv"] = {
            "identity": identity,
            "layout": layout,
            "arrays": list(arrays),
            "bfloat16": bfloat16,
        }

    def write(self, path: Path, kind: str) -> None:
        try:
            record = json.dumps(self.record)
        except (TypeError, ValueError) as error:
            raise StorageError(f"cannot write {path}: {error}") from None
        checksums = {name: _checksum(tensor) for name, tensor in self.tensors.items()}
        checksums[""] = zlib.crc32(record.encode())
        metadata = {
            "mlxrt": kind,
            "version": str(VERSION),
            "record": record,
            "checksums": json.dumps(checksums),
        }
        try:
            write_atomically(path, lambda target: save_file(self.tensors, target, metadata))
        except (OSError, SafetensorError) as error:
            raise StorageError(f"cannot write {path}: {error}") from None


class StoredFile:
    """A file being read. Anything wrong with it is a `StorageError`."""

    def __init__(self, path: Path, kind: str) -> None:
        self.path = path
        try:
            self._file = safe_open(path, "numpy")
            self.nbytes = path.stat().st_size
            metadata = self._file.metadata() or {}
            if metadata.get("mlxrt") != kind:
                raise StorageError(f"{path} is not a saved mlxrt {kind}")
            if int(metadata["version"]) > VERSION:
                raise StorageError(f"{path} was saved by a newer mlxrt: upgrade to open it")
            self._checksums: dict[str, int] = json.loads(metadata["checksums"])
            self._verify("", zlib.crc32(metadata["record"].encode()))
            self.record: dict[str, Any] = json.loads(metadata["record"])
        except FileNotFoundError:
            raise StorageError(f"{path} does not exist") from None
        except (OSError, SafetensorError, KeyError, ValueError) as error:
            raise StorageError(f"cannot read {path} as a saved mlxrt {kind}: {error}") from None

    def tensor(self, name: str) -> NDArray[Any]:
        try:
            tensor: NDArray[Any] = self._file.get_tensor(name)
        except (OSError, SafetensorError, TypeError) as error:
            raise StorageError(f"{self.path} is damaged: {error}") from None
        self._verify(name, _checksum(tensor))
        return tensor

    def has_cache(self, identity: str) -> bool:
        return bool(self.record.get("kv", {}).get("identity") == identity)

    def cache(self, store: Store) -> Cache | None:
        """The KV in this file, or None if it is damaged: it can always be recomputed."""
        kv = self.record["kv"]
        try:
            arrays = {name: mx.array(self.tensor(f"kv.{name}")) for name in kv["arrays"]}
            arrays |= {name: arrays[name].view(mx.bfloat16) for name in kv["bfloat16"]}
            return store.restore(arrays, kv["layout"])
        except (StorageError, ValueError):
            return None

    def _verify(self, name: str, checksum: int) -> None:
        if not isinstance(self._checksums, Mapping) or self._checksums.get(name) != checksum:
            raise StorageError(f"{self.path} is damaged: a checksum does not match")


def _checksum(tensor: NDArray[Any]) -> int:
    return zlib.crc32(tensor.reshape(-1).view(np.uint8).data)
