"""Verification: sample each position as plain decoding would, and follow the draft while it agrees.

A draft never enters a draw, so it decides how many tokens a step yields but not which.
"""

from collections.abc import Iterator, Mapping, Sequence

import mlx.core as mx

from mlxrt.sampling import draw
from mlxrt.sampling.stages import take_rows
from mlxrt.speculation.draft import Draft
from mlxrt.speculation.drafting import DecodingRequest

Check = tuple[DecodingRequest, Draft, int]  # the int is the first of the segment's rows of logits


class Verification:
    """The tokens that one draft yields. Commit each before taking the next."""

    def __init__(self, check: Check, logits: mx.array, ready: Mapping[int, draw.Sample]) -> None:
        self.kept = [0]  # the segment's rows to keep, one for each token taken
        self._check = check
        self._logits = logits
        self._ready = ready

    def __iter__(self) -> Iterator[draw.Sample]:
        row, draft, first = self._check
        assert row.drafting is not None
        state = row.drafting.current
        paths = draft.paths()
        kept = self.kept
        rows = {path: index for index, path in enumerate(paths)}
        state.proposed += len(draft.tokens)  # counts come first, as any commit may write the reply
        while True:
            sample = self._draw(row, first + kept[-1])
            yield sample
            child = rows.get((*paths[kept[-1]], sample.token))
            if child is None:
                break
            kept.append(child)
            state.accepted += 1
        whole = kept[-1] not in (draft.parents or range(len(draft.tokens)))  # it reached a leaf
        state.acceptance.record(len(kept) - 1, whole, len(row.tokens))

    def _draw(self, row: DecodingRequest, index: int) -> draw.Sample:
        if index in self._ready:
            return self._ready[index]
        return draw.draw(self._logits[index : index + 1], [draw.SampleRow(row.sampler)]).read()[0]


def verify(checks: Sequence[Check], logits: mx.array) -> list[Verification]:
    """Draw all the drafts' positions in one batch."""
    positions = {
        index: draw.SampleRow(row.sampler, ahead)
        for row, draft, first in checks
        if not row.sampler.runs_users_code
        for index, ahead in enumerate(draft.paths(), first)
    }
    ready: dict[int, draw.Sample] = {}
    order = sorted(positions)
    if order:
        lazy_samples = draw.draw(take_rows(logits, order), [positions[index] for index in order])
        mx.async_eval(lazy_samples.arrays)
        ready = dict(zip(order, lazy_samples.read(), strict=True))
    return [Verification(check, logits, ready) for check in checks]
