"""Qwen's experts, from the layouts that transformers saves to that of mlx-lm's switch layers."""

import re

import mlx.core as mx

Arrays = dict[str, mx.array]

_ONE_BY_ONE = re.compile(r"(.*)\.experts\.(\d+)\.(\w+_proj\.\w+)")
_FUSED = re.compile(r"(.*)\.experts\.(gate_up|down)_proj(?:\.(weight|scales|biases))?")


def as_switch_layers(arrays: Arrays) -> Arrays:
    kept: Arrays = {}
    experts: dict[str, dict[int, mx.array]] = {}
    for name, array in arrays.items():
        single = _ONE_BY_ONE.fullmatch(name)
        fused = _FUSED.fullmatch(name)
        if single:
            experts.setdefault(f"{single[1]}.switch_mlp.{single[3]}", {})[int(single[2])] = array
        elif fused:
            projections = fused[2].split("_")
            parts = mx.split(array, len(projections), axis=-2)
            for projection, part in zip(projections, parts, strict=True):
                own = f"{fused[1]}.switch_mlp.{projection}_proj.{fused[3] or 'weight'}"
                kept[own] = mx.contiguous(part)
        else:
            kept[name] = array
    for name, parts_by_index in experts.items():
        kept[name] = mx.stack([parts_by_index[index] for index in range(len(parts_by_index))])
    return kept
