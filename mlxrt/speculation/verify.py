"""Verification: sample each position as plain decoding would, and follow the draft while it agrees.

A draft never enters a draw, so it decides how many tokens a step yields but not which.
"""

from collections.abc import Callable, Sequence

import mlx.core as mx

from mlxrt.sampling import draw
from mlxrt.sampling.stages import take_rows
from mlxrt.speculation.draft import Draft
from mlxrt.speculation.drafting import DecodingRequest

Check = tuple[DecodingRequest, Draft, int]  # the int is the first of the segment's rows of logits


def verify(checks: Sequence[Check], logits: mx.array) -> list[list[int]]:
    """Commit each row's tokens. Returns the rows to keep of each segment, one for each commit."""
    positions = {
        index: draw.SampleRow(row.sampler, ahead)
        for row, draft, first in checks
        if not row.sampler.on_host
        for index, ahead in enumerate(draft.paths(), first)
    }
    ready: dict[int, draw.Drawn] = {}
    if order := sorted(positions):
        draws = draw.draw(take_rows(logits, order), [positions[index] for index in order])
        mx.async_eval(draws.arrays)
        ready = dict(zip(order, draws.read(), strict=True))

    def drawn_at(row: DecodingRequest, index: int) -> draw.Drawn:
        if index in ready:
            return ready[index]
        # A host sampler may have a memory, so it sees only positions that the reply reaches.
        return draw.draw(logits[index : index + 1], [draw.SampleRow(row.sampler)]).read()[0]

    return [_follow(*check, drawn_at) for check in checks]


def _follow(
    row: DecodingRequest,
    draft: Draft,
    first: int,
    drawn_at: Callable[[DecodingRequest, int], draw.Drawn],
) -> list[int]:
    assert row.drafting is not None
    state, paths, kept = row.drafting.current, draft.paths(), [0]
    rows = {path: index for index, path in enumerate(paths)}
    state.proposed += len(draft.tokens)  # counts come first, as any commit may write the reply
    while row.commit(drawn := drawn_at(row, first + kept[-1])):
        if (child := rows.get((*paths[kept[-1]], drawn.token))) is None:
            break
        kept.append(child)
        state.accepted += 1
    whole = kept[-1] not in (draft.parents or range(len(draft.tokens)))  # it reached a leaf
    state.acceptance.record(len(kept) - 1, whole, len(row.tokens))
    return kept
