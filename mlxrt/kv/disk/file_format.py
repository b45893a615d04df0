"""The one file format behind saved sessions, saved chats and prefixes on disk.

A safetensors file whose metadata holds `mlxrt` (the kind of file), `version`, `record` (JSON) and
`checksums` (JSON: a CRC-32 for the record and for each tensor). Tensors are checked as they are
read, so damage to a chat's KV does not cost its messages.
"""

import json
import zlib
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO

import mlx.core as mx
import numpy as np
from numpy.typing import DTypeLike, NDArray
from pydantic import TypeAdapter, ValidationError
from safetensors import SafetensorError, safe_open

from mlxrt.errors import StorageError
from mlxrt.kv.store import Cache, Store
from mlxrt.system.paths import write_atomically
from mlxrt.system.tasks import give_way, note_progress

VERSION = 1
Tensor = NDArray[Any]
Runs = Sequence[Tensor]  # one tensor; if there are several, its consecutive cells, on axis 2
_BLOCK_BYTES = 16 << 20


class WriteCancelled(Exception):
    pass


class Contents:
    """What goes into a file. Plain data, so any thread can write it."""

    def __init__(
        self, record: dict[str, Any] | None = None, tensors: dict[str, Tensor] | None = None
    ) -> None:
        self.record = record or {}
        self.tensors = tensors or {}
        self._kv: dict[str, Runs] = {}
        self._is_cancelled = False

    @property
    def nbytes(self) -> int:
        return sum(run.nbytes for runs in self._all().values() for run in runs)

    def add_cache(self, store: Store, cache: Cache, identity: str) -> None:
        """Add KV, uncopied. `identity` names everything that it depends on besides its tokens."""
        arrays, layout = store.export_views(cache)
        bfloat16 = [name for name, runs in arrays.items() if runs[0].dtype == mx.bfloat16]
        arrays |= {name: [run.view(mx.uint16) for run in arrays[name]] for name in bfloat16}
        mx.eval(arrays)
        self._kv = {f"kv.{name}": list(map(np.asarray, runs)) for name, runs in arrays.items()}
        self.record["kv"] = {
            "identity": identity,
            "layout": layout,
            "arrays": list(arrays),
            "bfloat16": bfloat16,
        }

    def cancel(self) -> None:
        """Let go of the KV. A `write` on another thread raises `WriteCancelled`."""
        self._is_cancelled = True
        self._kv = {}

    def write(self, path: Path, kind: str) -> None:
        try:
            record = json.dumps(self.record)
        except (TypeError, ValueError) as error:
            raise StorageError(f"cannot write {path}: {error}") from None

        def fill(target: Path) -> None:
            with target.open("r+b") as file:
                self._stream(file, {"mlxrt": kind, "version": str(VERSION), "record": record})

        try:
            write_atomically(path, fill)
        except OSError as error:
            raise StorageError(f"cannot write {path}: {error}") from None

    def _all(self) -> dict[str, Runs]:
        return {name: [tensor] for name, tensor in self.tensors.items()} | self._kv

    def _stream(self, file: BinaryIO, metadata: dict[str, str]) -> None:
        """safetensors' own writer needs each tensor in one piece: a second copy of the KV."""
        entries = _entries(self._all())
        checksums = dict.fromkeys(["", *entries], 2**32 - 1)

        def header() -> bytes:
            described = {**metadata, "checksums": json.dumps(checksums)}
            return json.dumps({"__metadata__": described, **entries}).encode()

        room = -(-len(header()) // 8) * 8  # enough for any checksums
        file.seek(8 + room)
        checksums = dict.fromkeys(entries, 0) | {"": zlib.crc32(metadata["record"].encode())}
        for name in entries:
            runs = [self.tensors[name]] if name in self.tensors else self._kv.get(name, ())
            for block in _blocks(runs):
                if self._is_cancelled:
                    break
                checksums[name] = zlib.crc32(block.data, checksums[name])
                file.write(block.data)
                note_progress()
        if self._is_cancelled:
            raise WriteCancelled
        file.seek(0)
        file.write(room.to_bytes(8, "little") + header().ljust(room))


def _entries(tensors: Mapping[str, Runs]) -> dict[str, Any]:
    """The header's entry for each tensor. The widest types come first, so that all are aligned."""
    entries = {}
    end = 0
    for name, runs in sorted(tensors.items(), key=lambda item: -item[1][0].itemsize):
        dtype = runs[0].dtype
        shape = list(runs[0].shape)
        if len(runs) > 1:
            shape[2] = sum(run.shape[2] for run in runs)
        start = end
        end += sum(run.nbytes for run in runs)
        entries[name] = {
            "dtype": "BOOL" if dtype.kind == "b" else f"{dtype.kind.upper()}{8 * dtype.itemsize}",
            "shape": shape,
            "data_offsets": [start, end],
        }
    return entries


def _blocks(runs: Runs) -> Iterator[NDArray[np.uint8]]:
    """A tensor's bytes in order. KV goes a head at a time, since each lies in one piece."""
    if runs and runs[0].ndim == 4:
        runs = [run[head] for head in np.ndindex(runs[0].shape[:2]) for run in runs]
    for run in runs:
        data = _bytes(run)
        yield from (data[at : at + _BLOCK_BYTES] for at in range(0, len(data), _BLOCK_BYTES))


def _bytes(tensor: Tensor) -> NDArray[np.uint8]:
    return np.ascontiguousarray(tensor).reshape(-1).view(np.uint8)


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
            self._checksums = dict(json.loads(metadata["checksums"]))
            self._verify("", metadata["record"].encode())
            self.record: dict[str, Any] = dict(json.loads(metadata["record"]))
        except FileNotFoundError:
            raise StorageError(f"{path} does not exist") from None
        except (OSError, SafetensorError, KeyError, ValueError, TypeError, RecursionError) as error:
            raise StorageError(f"cannot read {path} as a saved mlxrt {kind}: {error}") from None

    def entry(self, name: str, annotation: Any) -> Any:
        """An entry of the record, which must be of that type."""
        try:
            return _adapter(annotation).validate_python(self.record[name])
        except (KeyError, ValidationError):
            raise self.damaged(f"its {name!r} is missing or malformed") from None

    def tensor(self, name: str) -> Tensor:
        try:
            tensor: Tensor = self._file.get_tensor(name)
        except (OSError, SafetensorError, TypeError, AttributeError, ValueError) as error:
            raise self.damaged(error) from None
        self._verify(name, _bytes(tensor).data)
        return tensor

    def vector(self, name: str, dtype: DTypeLike) -> Tensor:
        """The checksums cover a tensor's bytes, but not its type and shape."""
        tensor = self.tensor(name)
        if tensor.ndim != 1 or tensor.dtype != dtype:
            raise self.damaged(f"its {name!r} has the wrong type or shape")
        return tensor

    def has_cache(self, identity: str) -> bool:
        kv = self.record.get("kv")
        return isinstance(kv, dict) and kv.get("identity") == identity

    def cache(self, store: Store) -> Cache | None:
        """The KV in this file, or None if it is damaged: it can always be recomputed."""
        try:
            return store.restore(self._arrays(), self.record["kv"]["layout"])
        except (StorageError, ValueError, KeyError, TypeError):
            return None

    def damaged(self, how: object) -> StorageError:
        return StorageError(f"{self.path} is damaged: {how}")

    def _arrays(self) -> dict[str, mx.array]:
        arrays = {}
        kv = self.record["kv"]
        for name in kv["arrays"]:
            array = mx.array(self.tensor(f"kv.{name}"))
            arrays[name] = array.view(mx.bfloat16) if name in kv["bfloat16"] else array
            give_way()
        return arrays

    def _verify(self, name: str, data: bytes | memoryview) -> None:
        if self._checksums.get(name) != zlib.crc32(data):
            raise self.damaged("a checksum does not match")


_adapter = cache(TypeAdapter[Any])
