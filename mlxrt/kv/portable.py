"""A cache as named arrays and JSON, and back. Nothing that comes back is taken on trust."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import mlx.core as mx

from mlxrt.kv.cache import Snapshot
from mlxrt.kv.layout import SLACK, KVLayout
from mlxrt.kv.shared import Parts
from mlxrt.kv.state import arrays_in, map_arrays

VERSION = 1
Shifts = list[tuple[int, int]]
Runs = Sequence[mx.array]  # one array; if there are several, its consecutive cells


def format_of(layout: KVLayout) -> str:
    bits = next((f"{layer.bits}bit" for layer in layout.layers if layer.bits), "plain")
    return f"kv{VERSION}-{bits}-{len(layout.layers)}+{len(layout.blank_state)}"


def snapshot_of(length: int, reach: int, parts: Parts, state: list[Any]) -> Snapshot:
    arrays = [*arrays_in(state), *(part for layer in parts.values() for part in layer)]
    return Snapshot(length, reach, parts, state, sum(array.nbytes for array in arrays))


def export(
    name: str, points: Sequence[Snapshot], cells: Mapping[int, Sequence[Runs]], shifts: Shifts
) -> tuple[dict[str, Runs], dict[str, Any]]:
    """`points` are the snapshots, then the present, whose layers' parts are in `cells`."""
    arrays: dict[str, Runs] = {}

    def keep(*runs: mx.array) -> dict[str, Any]:
        array = whole(runs)
        if not array.size:  # safetensors cannot hold these
            return {"empty": list(array.shape), "dtype": str(array.dtype).rpartition(".")[2]}
        arrays[str(len(arrays))] = [run for run in runs if run.size]
        return {"array": str(len(arrays) - 1)}

    def describe(point: Snapshot) -> dict[str, Any]:
        own = {i: [[part] for part in layer] for i, layer in point.layers.items()}
        layers = cells if point is points[-1] else own
        return {
            "length": point.length,
            "reach": point.reach,
            "leaves": {str(i): [keep(*runs) for runs in layer] for i, layer in layers.items()},
            "state": [map_arrays(keep, vars(item)) for item in point.state],
        }

    described = list(map(describe, points))
    return arrays, {"format": name, "shifts": [list(s) for s in shifts], "points": described}


def whole(runs: Runs) -> mx.array:
    return runs[0] if len(runs) == 1 else mx.concatenate(list(runs), axis=2)


def restore(
    layout: KVLayout, arrays: Mapping[str, mx.array], meta: Mapping[str, Any]
) -> tuple[list[Snapshot], Shifts]:
    """The inverse of `export`. Raises ValueError if anything does not suit `layout`."""
    try:
        _expect(meta["format"] == format_of(layout), f"format {meta['format']!r}")
        *earlier, last = _with_arrays(meta["points"], arrays)
        points = [_point(layout, point, layout.rings) for point in earlier]
        points.append(_point(layout, last, range(len(layout.layers))))
        lengths = [point.length for point in points]
        _expect(lengths == sorted(lengths), "snapshots")
        return points, [(int(start), int(shift)) for start, shift in meta["shifts"]]
    except (LookupError, TypeError, AttributeError, OverflowError) as error:
        raise ValueError(f"the saved cache is damaged: {error!r}") from error


def _expect(condition: bool, what: str) -> None:
    if not condition:
        raise ValueError(f"the saved cache does not match this model: wrong {what}")


def _with_arrays(tree: Any, arrays: Mapping[str, mx.array]) -> Any:
    if isinstance(tree, list | tuple):
        return [_with_arrays(item, arrays) for item in tree]
    if not isinstance(tree, dict):
        return tree
    if "array" in tree:
        return arrays[tree["array"]]
    if "empty" in tree:
        _expect(0 in tree["empty"], "shape")
        return mx.zeros(tree["empty"], getattr(mx, tree["dtype"]))
    return {key: _with_arrays(value, arrays) for key, value in tree.items()}


def _point(layout: KVLayout, saved: Mapping[str, Any], layers: Iterable[int]) -> Snapshot:
    length = saved["length"]
    reach = saved["reach"]
    _expect(type(length) is type(reach) is int and 0 <= length <= reach, "length")
    ring = layout.smallest_ring
    _expect(ring is None or reach <= max(ring, length + SLACK + 1), "length")
    if not length:
        return snapshot_of(0, 0, {}, [])
    parts: Parts = {index: saved["leaves"][str(index)] for index in layers}
    for index, found in parts.items():
        layer = layout.layers[index]
        wanted = [((1, p.heads, layer.cells(length), p.width), p.dtype) for p in layer.parts]
        _expect(_shapes(found) == wanted, f"keys or values in layer {index}")
    state = [copy.copy(blank) for blank in layout.blank_state]
    for item, attributes in zip(state, saved["state"], strict=True):
        _expect(attributes.keys() >= vars(item).keys(), "state")
        vars(item).update(attributes)
    if not layout.state_bytes_per_token:
        _expect(_shapes(arrays_in(state)) == layout.state_shapes, "state")
    mx.eval(arrays_in(state), list(parts.values()))
    return snapshot_of(length, reach, parts, state)


def _shapes(arrays: Sequence[mx.array]) -> list[tuple[tuple[int, ...], mx.Dtype]]:
    return [(tuple(array.shape), array.dtype) for array in arrays]
