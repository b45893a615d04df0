"""One call of the model: the order of its rows, their groups and their positions."""

from collections.abc import Iterator, Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from mlxrt.forward.attention.groups import DecodeGroup, Group, Rows, SegmentGroup, ancestry
from mlxrt.forward.segment import EmbeddedSpan, Segment
from mlxrt.kv.cache import Cache
from mlxrt.loading.adapters import Adapter

# Attending to more empty slots in a row than this costs more than a second attention call.
_WIDEST_GAP = 2


class ForwardBatch:
    """Rows are `decoding`, in that order, then the other segments.

    A packed step is [T, 1] and a serial one, which has one segment, is [1, T].
    """

    def __init__(
        self, segments: Sequence[Segment], decoding: Sequence[Cache], tier: str, stacked: bool
    ) -> None:
        routed = tier in ("routed", "hybrid")
        self.axis = 1 if tier == "serial" else 0  # along which the tokens lie
        self.groups: list[Group] = []
        first = 0
        for caches in _neighbours(decoding, _WIDEST_GAP if routed else None):
            self.groups.append(DecodeGroup(first, caches, routed))
            first += len(caches)
        firsts = {cache: row for row, cache in enumerate(decoding)}
        self.runs: list[SegmentGroup] = []
        for segment in segments:
            if segment.cache not in firsts:
                firsts[segment.cache] = first
                self.runs.append(SegmentGroup(first, segment, routed))
                first += segment.length
        self.groups += self.runs
        self.size = first
        self.state_groups: Sequence[Rows] = self.groups
        if stacked and decoding:
            self.state_groups = [Rows(0, len(decoding), decoding), *self.runs]
        first_rows, *other_rows = self.state_groups
        # All rows decode, on recurrent state that is stacked and so has one shape at any length.
        self.is_one_state_batch = bool(first_rows.state) and not (other_rows or self.runs)

        self._rows: list[int] = []  # the row of each token, in the caller's order
        self.chosen: list[int] = []
        self.adapters: list[Adapter | None] = [None] * self.size
        for segment in segments:
            end = firsts[segment.cache] + segment.length
            self._rows += range(end - segment.length, end)
            self.chosen += range(end - segment.logits, end)
            if segment.adapter:
                self.adapters[end - segment.length : end] = [segment.adapter] * segment.length
        self.narrows = bool(self.chosen) and self.chosen != list(range(self.size))
        self.narrowed = False

        self.taps: dict[int, mx.array | None] = {}  # layers' outputs, for the rows with logits
        self.hidden: dict[int, Any] = {}  # and for all rows, in the step's own order
        self.spans = [(run, span) for run in self.runs for span in run.segment.spans]
        self.axes = next((span.axes for _, span in self.spans if span.axes), ())
        self.positions = [[cache.position(cache.length) for cache in decoding]]
        if self.runs:
            self.positions = self._positions(self.positions[0])
        first_axis = self.positions[0]
        self.offset = first_axis[0] if self.size == 1 or self.axis else mx.array(first_axis)
        self.kept: list[mx.array] = []  # what the model tied to its cache to have it evaluated
        self.was_traced = False
        self.fetched: dict[int, Any] = {}  # by attention cache

    def arrange(self, tokens: mx.array) -> mx.array:
        """The model's input, from tokens in the caller's order."""
        if self._rows != list(range(self.size)):
            tokens = tokens[mx.array(np.argsort(self._rows).astype(np.int32))]
        return mx.expand_dims(tokens, 1 - self.axis)

    def position_array(self) -> mx.array:
        """[axes, rows, tokens], for a model that takes its positions as an input."""
        return mx.expand_dims(mx.array(self.positions), 2 - self.axis)

    def _positions(self, decoding: list[int]) -> list[list[int]]:
        positions = np.empty((max(self.axes, default=0) + 1, self.size), np.int32)
        positions[:, : len(decoding)] = decoding
        for run in self.runs:
            _locate(run.segment, positions[:, run.first : run.first + run.count])
        return [axis.tolist() for axis in positions]

    def choose(self, x: mx.array) -> mx.array:
        """The rows of `x` that need logits, in the caller's order."""
        if not self.narrows:
            return x
        first = self.chosen[0]
        count = len(self.chosen)
        if self.chosen != list(range(first, first + count)):
            return mx.take(x, mx.array(self.chosen), self.axis)
        return x[:, first : first + count] if self.axis else x[first : first + count]

    def narrow(self, x: Any) -> Any:
        """`choose`, at the first place on the way to the logits where that is possible."""
        if self.narrowed or not self.narrows or not isinstance(x, mx.array):
            return x
        if x.ndim < 3 or (x.shape[self.axis], x.shape[1 - self.axis]) != (self.size, 1):
            return x
        self.narrowed = True
        return self.choose(x)

    def overlaps(self) -> Iterator[tuple[EmbeddedSpan, slice, slice]]:
        """Each span, the rows that it covers, and the same rows counted within the span."""
        for run, span in self.spans:
            rows, inside = _overlap(run.segment, span)
            yield span, slice(run.first + rows.start, run.first + rows.stop), inside


def _neighbours(caches: Sequence[Cache], widest_gap: int | None) -> list[list[Cache]]:
    groups: list[list[Cache]] = []
    for cache in caches:
        last = groups[-1][-1] if groups else None
        if (
            last is not None
            and last.slab is cache.slab
            and last.slot < cache.slot
            and (widest_gap is None or cache.slot - last.slot <= widest_gap + 1)
        ):
            groups[-1].append(cache)
        else:
            groups.append([cache])
    return groups


def _overlap(segment: Segment, span: EmbeddedSpan) -> tuple[slice, slice]:
    start = segment.cache.length
    first = max(span.start, start)
    last = min(span.end, start + segment.length)
    return slice(first - start, last - start), slice(first - span.start, last - span.start)


def _locate(segment: Segment, positions: np.ndarray) -> None:
    """Fill in [axes, rows], and note in the cache where a span shifts the text after it."""
    cache = segment.cache
    start = segment.cache.length
    depths = np.arange(segment.length)
    if segment.parents:
        depths = ancestry(segment.parents).sum(axis=1) - 1
    positions[:] = cache.position(start) + depths
    for span in sorted(segment.spans, key=lambda span: span.start):
        if span.positions is None:
            continue
        own = np.array(span.positions) + cache.position(span.start)
        rows, inside = _overlap(segment, span)
        positions[:, rows] = own[:, inside]
        if span.end <= start + segment.length:
            resume = int(own.max()) + 1
            positions[:, rows.stop :] = resume + np.arange(segment.length - rows.stop)
            cache.shifts = [*cache.shifts, (span.end, resume - span.end)]
