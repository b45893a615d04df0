"""The `trained` strategy: a head guesses ahead from the model's hidden states, with its noise."""

from collections import Counter
from collections.abc import Sequence
from typing import cast

import mlx.core as mx

from mlxrt.forward.heads.runner import HeadRunner
from mlxrt.sampling import draw
from mlxrt.speculation.certificate import invariant
from mlxrt.speculation.strategy import DraftRow, Strategy, cache_of, sampler_of


class Trained(Strategy):
    """It keeps nothing for a request: the head's state is in the request's own cache."""

    id = "trained"
    capabilities = ("linear", "host-compatible")
    certificates = invariant(id, "linear")

    def __init__(self, runner: HeadRunner, fingerprint: str) -> None:
        self.config = {"weights": fingerprint}
        self.reserved_bytes = runner.head.nbytes
        self._runner = runner
        self._block_size = runner.head.block_size

    def propose(self, rows: Sequence[DraftRow]) -> list[list[int]]:
        drafts: dict[DraftRow, list[int]] = {row: [] for row in rows}
        ready = [row for row in rows if 0 < cache_of(row).length == len(row.tokens) - 1]
        if not ready:
            return list(drafts.values())

        def guess(indices: Sequence[int], logits: mx.array) -> list[int]:
            owners = [ready[index] for index in indices]
            draws = []
            unknown = Counter[DraftRow]()
            for row in owners:
                draws.append(draw.SampleRow(sampler_of(row), (*drafts[row], *[0] * unknown[row])))
                unknown[row] += 1
            tokens = cast(list[int], draw.guess(logits, draws).tolist())
            for row, token in zip(owners, tokens, strict=True):
                drafts[row].append(token)
            return tokens

        caches = [cache_of(row) for row in ready]
        roots = [row.tokens[-1] for row in ready]
        if self._block_size is None:
            self._runner.chain(caches, roots, [row.limit for row in ready], guess)
            return list(drafts.values())
        limits = [min(row.limit, self._block_size - 1) for row in ready]
        logits = self._runner.block(caches, roots, limits)
        indices = [index for index, limit in enumerate(limits) for _ in range(limit)]
        if any(sampler_of(row).matcher or sampler_of(row).settings.penalised for row in ready):
            # Each draw depends on those before it.
            depths = [depth for limit in limits for depth in range(limit)]
            for depth in range(max(limits)):
                places = [place for place, each in enumerate(depths) if each == depth]
                guess([indices[place] for place in places], logits[mx.array(places)])
        else:
            guess(indices, logits)
        return list(drafts.values())

    def forecast(self, row: DraftRow) -> tuple[float, int | None]:
        return super().forecast(row)[0], self._block_size and self._block_size - 1
