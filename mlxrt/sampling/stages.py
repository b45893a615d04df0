"""The device stages between logits and a token. Each touches only the rows that use it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np

from mlxrt.sampling.sampler import Sampler

_NOISE_BLOCK = 512
_XTC_THRESHOLD = 0.1
_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
_MASK_OF_BYTE = np.where(_BITS, 0, -np.inf).astype(np.float32)


@dataclass(frozen=True)
class SampleRow:
    """One position to sample. `ahead` are the uncommitted draft tokens that come before it."""

    sampler: Sampler
    ahead: tuple[int, ...] = ()


def on_rows(
    x: mx.array, stage: Callable[[mx.array, list[Any]], mx.array], uses: Sequence[Any]
) -> mx.array:
    """Run `stage` on the rows of `x` whose entry in `uses` is not None, with those entries."""
    chosen = [index for index, use in enumerate(uses) if use is not None]
    if not chosen:
        return x
    result = stage(take_rows(x, chosen), [uses[index] for index in chosen])
    if len(chosen) == len(uses):
        return result
    x = x[:]  # a new handle: assignment must not change the caller's array
    x[mx.array(chosen)] = result
    return x


def take_rows(x: mx.array, chosen: Sequence[int]) -> mx.array:
    return x if len(chosen) == x.shape[0] else x[mx.array(list(chosen))]


def adjust(logits: mx.array, rows: Sequence[SampleRow], masks: Sequence[bytes | None]) -> mx.array:
    """Apply the repetition penalty, then bias and the additive penalties, then grammar masks."""
    width = logits.shape[1]
    states = [(row.sampler.penalties, row.ahead) for row in rows]
    factors = [state.factors(width, ahead) if state.scales else None for state, ahead in states]
    offsets = [state.offsets(width, ahead) if state.shifts else None for state, ahead in states]
    for stage, uses in ((_repel, factors), (_shift, offsets), (_mask, masks)):
        if any(use is not None for use in uses):
            logits = on_rows(logits.astype(mx.float32), stage, uses)
    return logits


def masked(logits: mx.array, masks: Sequence[bytes | None]) -> mx.array:
    return on_rows(logits, _mask, masks)


def shape(scores: mx.array, rows: Sequence[SampleRow]) -> mx.array:
    """Apply temperature and the cut-offs to float32 scores whose rows peak at zero.

    Every cut-off is a threshold, so tied tokens stay or go together, whatever order a sort
    leaves them in and whichever rows share the batch.
    """
    settings = [row.sampler.settings for row in rows]
    temperatures = [each.temperature or 1.0 for each in settings]
    if any(temperature != 1 for temperature in temperatures):
        scores = scores / _column(temperatures)
    ks = [s.top_k if s.top_k and 0 < s.top_k < scores.shape[1] else None for s in settings]
    ps = [None if s.top_p == 1 else s.top_p for s in settings]
    pairs = list(zip(ks, ps, strict=True))
    scores = on_rows(scores, _top_k, [(k, p) if k else None for k, p in pairs])
    scores = on_rows(scores, _top_p, [None if k else p for k, p in pairs])
    scores = on_rows(scores, _min_p, [s.min_p or None for s in settings])
    scores = on_rows(
        scores, _typical, [None if s.typical_p == 1 else s.typical_p for s in settings]
    )
    return on_rows(scores, _xtc, [row.sampler if _xtc_fires(row) else None for row in rows])


def noise(rows: Sequence[SampleRow], width: int) -> mx.array:
    """Gumbel noise in token order. It is keyed block by block, so `width` does not change it."""
    blocks = -(-width // _NOISE_BLOCK)
    entropy = b"".join(row.sampler.entropy(len(row.ahead))[:8] for row in rows)
    keys = np.frombuffer(entropy, "<u4").reshape(-1, 1, 2).repeat(blocks, axis=1)
    keys[:, :, 1] += np.arange(blocks, dtype=np.uint32)
    gumbel = mx.vmap(lambda key: mx.random.gumbel((_NOISE_BLOCK,), key=key))
    drawn: mx.array = gumbel(mx.array(keys.reshape(-1, 2)))
    return drawn.reshape(len(rows), -1)[:, :width]


def _repel(logits: mx.array, factors: list[Any]) -> mx.array:
    factor = mx.array(np.stack(factors))
    return mx.where(logits < 0, logits * factor, logits / factor)


def _shift(logits: mx.array, offsets: list[Any]) -> mx.array:
    return logits + mx.array(np.stack(offsets))


def _mask(logits: mx.array, masks: list[bytes]) -> mx.array:
    count, width = logits.shape
    size = -(-width // 8)
    packed = b"".join(mask[:size].ljust(size, b"\0") for mask in masks)
    unpacked = mx.array(_MASK_OF_BYTE)[mx.array(np.frombuffer(packed, np.uint8))]
    # Adding, unlike selecting, keeps a NaN visible.
    return logits + unpacked.reshape(count, -1)[:, :width]


def _top_k(scores: mx.array, limits: list[tuple[int, float | None]]) -> mx.array:
    """Top-k, then top-p among what it keeps, sorting only the k best."""
    ks = [k for k, _ in limits]
    best = mx.sort(mx.topk(scores, max(ks), axis=1), axis=1)[:, ::-1]
    last = mx.array(ks)[:, None] - 1
    floor = mx.take_along_axis(best, last, axis=1)
    if any(p is not None for _, p in limits):
        weights = mx.exp(best) * (best > floor)
        tied = (scores == floor).sum(axis=1, keepdims=True) * mx.exp(floor)
        total = weights.sum(axis=1, keepdims=True) + tied
        wanted = total * _column([np.inf if p is None else p for _, p in limits])
        floor = mx.take_along_axis(best, mx.minimum(_reach(weights, wanted), last), axis=1)
    return _drop(scores, scores < floor)


def _top_p(scores: mx.array, ps: list[float]) -> mx.array:
    weights = mx.exp(scores)
    total = weights.sum(axis=1, keepdims=True)
    p = _column(ps)
    # Tokens this light hold less than 1 - p between them, so none is in the nucleus. Flattening
    # them leaves the answer as it is, and a merge sort very little to move.
    light = total * ((1 - p) / (scores.shape[1] + 1))
    ranked = -mx.sort(-mx.maximum(weights, light), axis=1)
    floor = mx.take_along_axis(ranked, _reach(ranked, total * p), axis=1)
    return _drop(scores, weights < floor)


def _min_p(scores: mx.array, ps: list[float]) -> mx.array:
    return _drop(scores, scores < _column(np.log(ps).tolist()))


def _typical(scores: mx.array, ps: list[float]) -> mx.array:
    chances = mx.softmax(scores, axis=1)
    mean = mx.where(chances > 0, chances * scores, 0).sum(axis=1, keepdims=True)
    distance = mx.abs(scores - mean)  # equal to |surprise - entropy|
    order = mx.argsort(distance, axis=1)
    rank = _reach(mx.take_along_axis(chances, order, axis=1), _column(ps))
    limit = mx.take_along_axis(distance, mx.take_along_axis(order, rank, axis=1), axis=1)
    return _drop(scores, distance > limit)


def _xtc_fires(row: SampleRow) -> bool:
    chance = row.sampler.settings.xtc_probability
    if not chance:
        return False
    return int.from_bytes(row.sampler.entropy(len(row.ahead))[8:]) < chance * 2**64


def _xtc(scores: mx.array, samplers: list[Sampler]) -> mx.array:
    given = [sampler.settings.xtc_threshold for sampler in samplers]
    threshold = _column([_XTC_THRESHOLD if each is None else each for each in given])
    chances = mx.softmax(scores, axis=1)
    likely = (chances >= threshold) & (chances > 0)
    removed = scores > mx.where(likely, scores, mx.inf).min(axis=1, keepdims=True)
    # Removing an end token would make replies run on; sparing only it would cut them short.
    ends = [token for token in samplers[0].end_tokens if token < scores.shape[1]]
    if ends:
        removed = removed & ~removed[:, mx.array(ends)].any(axis=1, keepdims=True)
    return _drop(scores, removed)


def _reach(weights: mx.array, wanted: mx.array) -> mx.array:
    """The index at which each row's running sum reaches `wanted`, or else the last."""
    return (mx.cumsum(weights, axis=1)[:, :-1] < wanted).sum(axis=1, keepdims=True)


def _drop(scores: mx.array, dropped: mx.array) -> mx.array:
    return mx.where(dropped, -mx.inf, scores)


def _column(values: Sequence[float]) -> mx.array:
    return mx.array([[value] for value in values], mx.float32)
