"""Which caches' state lies in the rows of one batch."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx

from mlxrt.kv.cache import Cache, StateBatch
from mlxrt.kv.state import arrays_in, detached, map_state


def state_of(cache: Cache) -> list[Any]:
    """A detached copy of the cache's own row."""
    if cache.state_batch is None:
        return []
    row = cache.state_batch.members.index(cache)
    return detached(cache.state_batch.rows(row, row + 1))


class StateBatches:
    """All the stacks of one store. `rows` counts the vacant ones too."""

    def __init__(self) -> None:
        self.rows = 0
        self._with_vacancies: dict[StateBatch, None] = {}

    def assign(self, state: list[Any], members: Sequence[Cache]) -> None:
        """Give `members` the rows of `state`, in place of what they had."""
        state_batch = StateBatch(state, members)
        self.rows += len(members)
        for cache in members:
            self.leave(cache)
            cache.state_batch = state_batch

    def leave(self, cache: Cache) -> None:
        state_batch = cache.state_batch
        cache.state_batch = None
        if state_batch is not None:
            state_batch.members[state_batch.members.index(cache)] = None
            self._with_vacancies[state_batch] = None
            if not any(state_batch.members):
                del self._with_vacancies[state_batch]
                self.rows -= len(state_batch.members)

    def join(self, caches: Sequence[Cache]) -> None:
        """Make `caches` the rows of one stack, in order. Free if they already are."""
        first = caches[0].state_batch
        if first is not None and first.members == caches:
            return
        runs: list[tuple[StateBatch, int, int]] = []
        for cache in caches:
            assert cache.state_batch is not None
            start = row = cache.state_batch.members.index(cache)
            if runs and runs[-1][0] is cache.state_batch and runs[-1][2] == row:
                start = runs.pop()[1]
            runs.append((cache.state_batch, start, row + 1))
        pieces = [state_batch.rows(start, end) for state_batch, start, end in runs]
        if len(pieces) == 1:
            self.assign(detached(pieces[0]), caches)
        else:
            self.assign(map_state(lambda *rows: mx.concatenate(list(rows)), *pieces), caches)

    def compact(self) -> None:
        """Give back the rows of those who left."""
        for state_batch in list(self._with_vacancies):
            members = [cache for cache in state_batch.members if cache is not None]
            self.join(members)
            assert members[0].state_batch is not None
            mx.eval(arrays_in(members[0].state_batch.state))
