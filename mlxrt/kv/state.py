"""A model's own cache objects (recurrent state, mostly), and the arrays inside them."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx
from mlx.utils import tree_map


def map_arrays(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """A copy of `tree` with `function` applied to its arrays and their peers in `others`."""
    return tree_map(
        lambda leaf, *peers: function(leaf, *peers) if isinstance(leaf, mx.array) else leaf,
        tree,
        *others,
    )


def map_state(function: Callable[..., Any], *states: Sequence[Any]) -> list[Any]:
    """New cache objects like those of the first state; `copy.copy` alone would share arrays."""
    objects = [copy.copy(original) for original in states[0]]
    for new, *originals in zip(objects, *states, strict=True):
        vars(new).update(map_arrays(function, *map(vars, originals)))
    return objects


def detached(state: Sequence[Any]) -> list[Any]:
    """A copy that, once evaluated, keeps no larger parent array alive."""
    return map_state(mx.contiguous, state)


def arrays_in(state: Sequence[Any]) -> list[mx.array]:
    found: list[mx.array] = []
    pending = [value for item in state for value in vars(item).values()]
    for value in pending:
        if isinstance(value, mx.array):
            found.append(value)
        elif isinstance(value, list | tuple):
            pending += value
    return found
