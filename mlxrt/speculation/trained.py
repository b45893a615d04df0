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

        caches = [cache_of(row) for row in ready]
        roots = [row.tokens[-1] for row in ready]
        guesses = _Guesses(ready)
        if self._block_size is None:
            self._runner.chain(caches, roots, [row.limit for row in ready], guesses.draw_and_read)
        else:
            limits = [min(row.limit, self._block_size - 1) for row in ready]
            self._draw_block(guesses, self._runner.block(caches, roots, limits), roots, limits)
        guesses.read()
        return list((drafts | dict(zip(ready, guesses.drafts, strict=True))).values())

    def _draw_block(
        self, guesses: "_Guesses", hidden: mx.array, roots: list[int], limits: list[int]
    ) -> None:
        head = self._runner.head
        logits = head.logits(hidden)
        indices = [index for index, limit in enumerate(limits) for _ in range(limit)]
        if not (head.follows_previous or guesses.depend_on_earlier):
            guesses.draw(indices, logits)
            return
        depths = [depth for limit in limits for depth in range(limit)]
        previous = mx.array(roots, mx.int32)
        for depth in range(max(limits)):
            places = [place for place, each in enumerate(depths) if each == depth]
            owners = [indices[place] for place in places]
            rows = mx.array(places)
            own = head.logits_after(previous[mx.array(owners)], hidden[rows], logits[rows])
            previous[mx.array(owners)] = guesses.draw(owners, own)
            if guesses.depend_on_earlier:
                guesses.read()

    def forecast(self, row: DraftRow) -> tuple[float, int | None]:
        return super().forecast(row)[0], self._block_size and self._block_size - 1


class _Guesses:
    """The drafts of some rows. Their tokens stay on the device until they are read."""

    def __init__(self, rows: Sequence[DraftRow]) -> None:
        self._samplers = [sampler_of(row) for row in rows]
        self._unread: list[tuple[Sequence[int], mx.array]] = []
        self._unread_counts = Counter[int]()
        self.drafts: list[list[int]] = [[] for _ in rows]
        # A grammar and a penalty work on the host, from the tokens so far.
        self.depend_on_earlier = any(x.matcher or x.settings.penalised for x in self._samplers)

    def draw(self, indices: Sequence[int], logits: mx.array) -> mx.array:
        rows = []
        for index in indices:
            pending = (*self.drafts[index], *[0] * self._unread_counts[index])
            rows.append(draw.SampleRow(self._samplers[index], pending))
            self._unread_counts[index] += 1
        tokens = draw.guess(logits, rows)
        self._unread.append((indices, tokens))
        return tokens

    def read(self) -> None:
        """One wait, for all that was drawn."""
        mx.eval([tokens for _, tokens in self._unread])
        for indices, tokens in self._unread:
            for index, token in zip(indices, cast(list[int], tokens.tolist()), strict=True):
                self.drafts[index].append(token)
        self._unread.clear()
        self._unread_counts.clear()

    def draw_and_read(self, indices: Sequence[int], logits: mx.array) -> list[int]:
        self.draw(indices, logits)
        self.read()
        return [self.drafts[index][-1] for index in indices]
