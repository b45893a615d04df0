"""A model's own cache objects (recurrent state, mostly), alone or stacked for decoding."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx
from mlx.utils import tree_map

from mlxrt.kv.cache import Cache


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


class Stack:
    """State whose batch rows belong to `members`. A row whose owner has left is None."""

    def __init__(self, state: list[Any], members: Sequence[Cache]) -> None:
        self.state = state
        self.members: list[Cache | None] = list(members)

    def rows(self, start: int, end: int) -> list[Any]:
        if end - start == len(self.members):
            return self.state
        return map_state(lambda array: array[start:end], self.state)


def state_of(cache: Cache) -> list[Any]:
    """A detached copy of the cache's own row."""
    if cache.stack is None:
        return []
    row = cache.stack.members.index(cache)
    return detached(cache.stack.rows(row, row + 1))


class Stacks:
    """All the stacks of one store. `rows` counts the vacant ones too."""

    def __init__(self) -> None:
        self.rows = 0
        self._with_vacancies: dict[Stack, None] = {}

    def assign(self, state: list[Any], members: Sequence[Cache]) -> None:
        """Give `members` the rows of `state`, in place of what they had."""
        stack = Stack(state, members)
        self.rows += len(members)
        for cache in members:
            self.leave(cache)
            cache.stack = stack

    def leave(self, cache: Cache) -> None:
        stack = cache.stack
        cache.stack = None
        if stack is not None:
            stack.members[stack.members.index(cache)] = None
            self._with_vacancies[stack] = None
            if not any(stack.members):
                del self._with_vacancies[stack]
                self.rows -= len(stack.members)

    def gather(self, caches: Sequence[Cache]) -> None:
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
            self.assign(detached(pieces[0]), caches)
        else:
            self.assign(map_state(lambda *rows: mx.concatenate(list(rows)), *pieces), caches)

    def compact(self) -> None:
        """Give back the rows of those who left."""
        for stack in list(self._with_vacancies):
            members = [cache for cache in stack.members if cache is not None]
            self.gather(members)
            assert members[0].stack is not None
            mx.eval(arrays_in(members[0].stack.state))
