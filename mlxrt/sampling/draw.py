"""Draws a token for every row of a batch in one lazy graph."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import mlx.core as mx
import numpy as np

from mlxrt.errors import GenerationError
from mlxrt.sampling.stages import SampleRow, adjust, masked, noise, on_rows, shape, take_rows

__all__ = [
    "Logprobs",
    "Sample",
    "SampleRow",
    "Samples",
    "best",
    "draw",
    "guess",
    "score",
    "score_each",
    "scratch_bytes",
]


@dataclass(frozen=True)
class Logprobs:
    """A token's log-probability under the model, and the likeliest tokens, best first."""

    logprob: float
    top: tuple[tuple[int, float], ...]


@dataclass(frozen=True)
class Sample:
    token: int
    logprobs: Logprobs | None = None
    error: GenerationError | None = None


class Samples:
    """Tokens that may still be lazy. Evaluate `arrays`, then `read`."""

    def __init__(
        self,
        logits: mx.array,
        rows: Sequence[SampleRow],
        tokens: mx.array,
        peaks: mx.array,
        errors: dict[int, GenerationError],
    ) -> None:
        self.tokens = tokens.astype(mx.int32).reshape(-1)
        self._errors = errors
        # Ids are exact in float32, so one array and one read bring both tokens and faults.
        self._report = mx.concatenate([tokens, peaks.astype(mx.float32)], axis=1)
        self.arrays = [self.tokens, self._report]
        asked = enumerate(row.sampler.logprobs for row in rows)
        self._tops = {index: top for index, top in asked if top is not None}
        chosen = list(self._tops)
        if chosen:
            top = max(self._tops.values())
            self._table = _tabulate(take_rows(logits, chosen), take_rows(tokens, chosen), top)
            self.arrays.append(self._table)

    def read(self) -> list[Sample]:
        lines = zip(self._tops.items(), _read(self._table) if self._tops else (), strict=True)
        logprobs = {index: _logprobs(line, top) for (index, top), line in lines}
        drawn = []
        for index, (token, peak) in enumerate(_read(self._report)):
            error = self._errors.get(index) or _fault(peak)
            drawn.append(Sample(int(token), None if error else logprobs.get(index), error))
        return drawn


def draw(logits: mx.array, rows: Sequence[SampleRow]) -> Samples:
    """Sample `logits[i]` for `rows[i]`. A row's fault is reported in its `Sample`, never raised."""
    masks, errors = _masks(rows)
    adjusted = adjust(_processed(logits, rows, errors), rows, masks)
    peaks = adjusted.max(axis=1, keepdims=True)
    tokens = _choose(adjusted, peaks, rows)
    hosted = [i for i, row in enumerate(rows) if row.sampler.on_host and i not in errors]
    if hosted:
        picks = []
        for index in hosted:
            try:
                picks.append([_on_host(adjusted[index : index + 1], rows[index])])
            except GenerationError as error:
                errors[index] = error
                picks.append([0])
        tokens[mx.array(hosted)] = mx.array(picks, tokens.dtype)
    return Samples(logits, rows, tokens, peaks, errors)


def guess(logits: mx.array, rows: Sequence[SampleRow]) -> mx.array:
    """What `draw` would choose from a draft model's logits. Host rows get their best token."""
    adjusted = adjust(logits, rows, _masks(rows)[0])
    peaks = adjusted.max(axis=1, keepdims=True)
    return _choose(adjusted, peaks, rows).astype(mx.int32).reshape(-1)


def score(logits: mx.array, targets: Sequence[int], top: int) -> list[Logprobs]:
    """The log-probability of `targets[i]` under `logits[i]`, with `top` alternatives."""
    if not targets:
        return []
    table = _tabulate(logits, mx.array(list(targets))[:, None], top)
    return [_logprobs(line, top) for line in _read(table)]


def score_each(logits: mx.array, targets: Sequence[int], top: int) -> list[Logprobs]:
    """The log-probability of every target under one row of logits, which must be sound."""
    [first] = score(logits[None], targets[:1], top)
    row = logits.astype(mx.float32)
    total = mx.logsumexp(row)
    values = cast(list[float], (row[mx.array(list(targets))] - total).tolist())
    fault = _fault(cast(float, total.item()))
    if fault:
        raise fault
    return [Logprobs(value, first.top) for value in values]


def best(
    logits: mx.array, masks: Sequence[bytes | None], count: int
) -> list[list[tuple[int, float]]]:
    """Each row's likeliest tokens among those that its mask allows, with their logprobs."""
    logits = logits.astype(mx.float32)
    logprobs = masked(logits - mx.logsumexp(logits, axis=1, keepdims=True), masks)
    count = min(count, logits.shape[1])
    ids = mx.argpartition(-logprobs, count - 1, axis=1)[:, :count]
    pairs = mx.stack([ids, mx.take_along_axis(logprobs, ids, axis=1)], axis=2).flatten(1)
    tops = (_logprobs([0, *line], count).top for line in _read(pairs))
    return [[pair for pair in top if pair[1] > -math.inf] for top in tops]


def scratch_bytes(rows: int, vocab: int, *, scoring: bool = False) -> int:
    """An upper bound on what `draw`, with every stage in use, or `score` holds at once."""
    copies = 4 if scoring else 24
    return copies * mx.float32.size * rows * vocab


def _processed(
    logits: mx.array, rows: Sequence[SampleRow], errors: dict[int, GenerationError]
) -> mx.array:
    def process(chosen: mx.array, indices: list[int]) -> mx.array:
        results = []
        for place, index in enumerate(indices):
            try:
                results.append(rows[index].sampler.process(chosen[place : place + 1]))
            except GenerationError as error:
                errors[index] = error
                results.append(chosen[place : place + 1])
        return mx.concatenate(results)

    uses = [at if row.sampler.settings.logits_processors else None for at, row in enumerate(rows)]
    if all(use is None for use in uses):
        return logits
    return on_rows(logits.astype(mx.float32), process, uses)


def _masks(rows: Sequence[SampleRow]) -> tuple[list[bytes | None], dict[int, GenerationError]]:
    masks: list[bytes | None] = [None] * len(rows)
    errors = {}
    for index, row in enumerate(rows):
        try:
            masks[index] = row.sampler.mask(row.ahead)
        except GenerationError as error:
            errors[index] = error
    return masks, errors


def _choose(logits: mx.array, peaks: mx.array, rows: Sequence[SampleRow]) -> mx.array:
    """Gumbel-max for rows that sample on the device, and the plain maximum for the others."""
    random = [not (row.sampler.settings.greedy or row.sampler.on_host) for row in rows]
    if any(random):
        centred = logits.astype(mx.float32) - peaks
        uses = [row if used else None for row, used in zip(rows, random, strict=True)]
        logits = on_rows(centred, _perturb, uses)
    return mx.argmax(logits, axis=1, keepdims=True)


def _perturb(scores: mx.array, rows: list[SampleRow]) -> mx.array:
    return shape(scores, rows) + noise(rows, scores.shape[1])


def _on_host(logits: mx.array, row: SampleRow) -> int:
    logits = logits.astype(mx.float32)
    if row.sampler.settings.shaped:
        logits = shape(logits - logits.max(), [row])
    values = np.array(logits)[0]
    fault = _fault(float(values.max()))
    if fault:
        raise fault
    return row.sampler.draw_on_host(values)


def _fault(peak: float) -> GenerationError | None:
    if math.isfinite(peak):
        return None
    if peak < 0:
        return GenerationError("no token is possible: the grammar and logit_bias ban them all")
    return GenerationError("the model's logits are NaN or infinite; try loading another dtype")


def _tabulate(logits: mx.array, targets: mx.array, top: int) -> mx.array:
    """For each row: the target's logprob, then `top` pairs of id and logprob, in no order."""
    logits = logits.astype(mx.float32)
    total = mx.logsumexp(logits, axis=1, keepdims=True)
    own = mx.take_along_axis(logits, targets, axis=1) - total
    top = min(top, logits.shape[1])
    if not top:
        return own
    ids = mx.argpartition(-logits, top - 1, axis=1)[:, :top]
    pairs = mx.stack([ids, mx.take_along_axis(logits, ids, axis=1) - total], axis=2)
    return mx.concatenate([own, pairs.flatten(1)], axis=1)


def _logprobs(line: list[float], top: int) -> Logprobs:
    pairs = zip(map(int, line[1::2]), line[2::2], strict=True)
    return Logprobs(line[0], tuple(sorted(pairs, key=lambda pair: (-pair[1], pair[0]))[:top]))


def _read(table: mx.array) -> list[list[float]]:
    return cast(list[list[float]], table.tolist())
