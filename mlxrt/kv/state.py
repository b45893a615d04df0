"""A model's own cache objects (recurrent state, mostly), alone or stacked for decoding."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx

from mlxrt.kv.cache import Cache


def map_arrays(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """A copy of `tree` with `function` applied to its arrays and their peers in `others`."""
    if isinstance(tree, mx.array):
        return function(tree, *others)
    if isinstance(tree, list | tuple):
        return type(tree)(map_arrays(function, *xs) for xs in zip(tree, *others, strict=True))
    if isinstance(tree, dict):
        return {k: map_arrays(function, v, *(o[k] for o in others)) for k, v in tree.items()}
    return tree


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


class Stack:
    """State whose batch rows belong to `members`. A row whose owner has left is None."""

    def __init__(self, state: list[Any], members: Sequence[Cache]) -> None:
        self.state = state
        self.members: list[Cache | None] = list(members)
        for cache in members:
            leave_stack(cache)
            cache.stack = self

    def rows(self, start: int, end: int) -> list[Any]:
        if end - start == len(self.members):
            return self.state
        return map_state(lambda array: array[start:end], self.state)


def leave_stack(cache: Cache) -> None:
    if cache.stack is not None:
        cache.stack.members[cache.stack.members.index(cache)] = None
        cache.stack = None


def state_of(cache: Cache) -> list[Any]:
    """A detached copy of the cache's own row."""
    if cache.stack is None:
        return []
    row = cache.stack.members.index(cache)
    return detached(cache.stack.rows(row, row + 1))


def stack_up(caches: Sequence[Cache]) -> None:
    """Make `caches` the rows of one stack, in order. Free if they already are."""
    first = caches[0].stack
    if first is not None and first.members == caches:
        return
    runs: list[tuple[Stack, int, int]] = []
    for cache in caches:
        assert cache.stack is not None
        start = row = cache.stack.members.index(cache)
        if runs and runs[-1][0] is cache.stack and runs[-1][2] == row:
            start = runs.pop()[1]
        runs.append((cache.stack, start, row + 1))
    pieces = [stack.rows(start, end) for stack, start, end in runs]
    if len(pieces) == 1:
        Stack(detached(pieces[0]), caches)
    else:
        Stack(map_state(lambda *rows: mx.concatenate(list(rows)), *pieces), caches)


def compact(stack: Stack) -> None:
    """Give back the rows of those who left."""
    members = [cache for cache in stack.members if cache is not None]
    if members and len(members) < len(stack.members):
        stack_up(members)
        assert members[0].stack is not None
        mx.eval(arrays_in(members[0].stack.state))
