"""Finds where in the files each expert's part of a parameter lies.

Model files rename, stack, split and transpose tensors, each in its own way. Rather than know them
all, we read one layer as mlx-lm does, and look for the stored tensor that has the same values.
Other layers follow by their number.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from mlxrt.checkpoints.checkpoint import Checkpoint
from mlxrt.checkpoints.stored import StoredFiles, StoredTensor

_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")
_FLOATS = {mx.float32: "F32", mx.float16: "F16", mx.bfloat16: "BF16"}
_ITEMS = {"F32": "u4", "U32": "u4", "F16": "u2", "BF16": "u2", "U8": "u1"}
# Of an expert's outputs, where two projections are stored as one.
_SHARES = ("all", "first", "second", "even", "odd")


class _Layout(NamedTuple):
    name: str  # with a place for the layer's number, and for the expert's if each has a tensor
    share: str
    is_transposed: bool


class Source:
    """One parameter of one layer's experts. `dtype` is what they are read as."""

    def __init__(self, tensors: list[StoredTensor], layout: _Layout, dtype: mx.Dtype) -> None:
        self.dtype = dtype
        self._tensors = tensors
        self._layout = layout
        self._is_stacked = layout.name.count("{}") == 1
        self._shape = tensors[0].shape[1:] if self._is_stacked else tensors[0].shape

    def read(self, expert: int, into: np.ndarray) -> None:
        """Fill a row of bytes. Safe on any thread."""
        tensor = self._tensors[0 if self._is_stacked else expert]
        row = expert if self._is_stacked else 0
        _, share, is_transposed = self._layout
        wanted = _FLOATS.get(self.dtype, tensor.dtype)
        if wanted == tensor.dtype and not is_transposed and share not in ("even", "odd"):
            tensor.read_into(into.data, row, into.nbytes if share == "second" else 0)
            return
        stored = np.empty(self._shape, _ITEMS[tensor.dtype])
        tensor.read_into(stored.reshape(-1).data, row)
        outputs = _take(stored.T if is_transposed else stored, share)
        values = _cast(outputs, tensor.dtype, wanted)
        into.view(values.dtype).reshape(values.shape)[...] = values


class Finder:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.files = StoredFiles(checkpoint)
        self._tensors = checkpoint.tensors
        self._known: dict[object, _Layout] = {}

    def find(self, path: str, parameter: mx.array) -> Source | None:
        """`parameter` is lazy, and is evaluated unless an earlier layer has shown the way."""
        layer = _NUMBER.search(path)
        if layer is None:
            return None
        kind = (_NUMBER.sub("", path, count=1), parameter.shape, str(parameter.dtype))
        if kind in self._known:
            source = self._source(self._known[kind], layer[0], parameter)
            if source:
                return source
        expected = np.array(parameter.reshape(len(parameter), -1).view(mx.uint8), copy=False)
        found = {}
        for layout in self._layouts(layer[0]):
            source = self._source(layout, layer[0], parameter)
            if source and _gives(source, expected):
                found[layout] = source
        if len(found) == 1:  # with more, such as biases of zero, the next layer may tell
            (self._known[kind],) = found
        return next(iter(found.values()), None)

    def _layouts(self, layer: str) -> Iterator[_Layout]:
        for name, tensor in self._tensors.items():
            if _NUMBER.findall(name) in ([layer], [layer, "0"]):
                pattern = _NUMBER.sub("{}", name)
                is_matrix = len(tensor.shape) + pattern.count("{}") == 4
                for share in _SHARES:
                    yield _Layout(pattern, share, is_transposed=False)
                    if is_matrix:
                        yield _Layout(pattern, share, is_transposed=True)

    def _source(self, layout: _Layout, layer: str, parameter: mx.array) -> Source | None:
        """Unless the tensors are missing, or of another size or kind."""
        experts = len(parameter)
        is_stacked = layout.name.count("{}") == 1
        names = [layout.name.format(layer, at) for at in range(1 if is_stacked else experts)]
        tensors = [self._tensors.get(name) for name in names]
        first = tensors[0]
        if first is None or first.dtype not in _ITEMS or not first.shape:
            return None
        if not all(x and (x.shape, x.dtype) == (first.shape, first.dtype) for x in tensors):
            return None
        is_float = first.dtype in _FLOATS.values()
        if is_float != (parameter.dtype in _FLOATS) or (is_stacked and first.shape[0] != experts):
            return None
        stored = len(names) * (first.size if is_float else first.nbytes)
        needed = parameter.size if is_float else parameter.nbytes
        shape = first.shape[1:] if is_stacked else first.shape
        if layout.share != "all":
            outputs = shape[-1 if layout.is_transposed else 0] if shape else 1
            stored = 0 if outputs % 2 else stored // 2
        if stored != needed:
            return None
        return Source([self.files[name] for name in names], layout, parameter.dtype)


def _gives(source: Source, expected: np.ndarray) -> bool:
    row = np.empty_like(expected[0])
    for expert, values in enumerate(expected):
        source.read(expert, row)
        if not np.array_equal(row, values):
            return False
    return True


def _take(outputs: np.ndarray, share: str) -> np.ndarray:
    if share == "all":
        return outputs
    if share in ("even", "odd"):
        return outputs[int(share == "odd") :: 2]
    half = len(outputs) // 2
    return outputs[half:] if share == "second" else outputs[:half]


def _cast(bits: np.ndarray, stored: str, wanted: str) -> np.ndarray:
    """From the bits of one float type to another's. NumPy has no bfloat16."""
    if stored == wanted:
        return bits
    if stored == "BF16":
        bits = bits.astype(np.uint32) << 16
    elif stored == "F16":
        bits = bits.view(np.float16).astype(np.float32).view(np.uint32)
    if wanted == "BF16":  # to the nearest, and a tie to the even one
        return np.asarray((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, np.uint16)
    return bits.view(np.float32).astype(np.float16) if wanted == "F16" else bits
