"""Runs a plan: samples the decoding rows, and feeds them with all other segments in one pass."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import mlx.core as mx

from mlxrt.engine.job import Job
from mlxrt.engine.plan import Plan
from mlxrt.forward.packed import PackedModel
from mlxrt.forward.segment import Segment
from mlxrt.memory.logits import Logits, stack_rows
from mlxrt.sampling.draw import Sample, SampleRow, Samples, draw
from mlxrt.speculation.draft import Draft


@dataclass(frozen=True)
class StepResult:
    """The tokens drawn, and the pass, which may still be running."""

    samples: dict[Job, Sample]
    logits: mx.array | None = None
    taps: dict[int, mx.array] = field(default_factory=dict)
    rows: dict[Job, range] = field(default_factory=dict)  # each job's rows of `logits` and `taps`


class PassSize(NamedTuple):
    decode_rows: int
    prefill_tokens: int
    draft_tokens: int


class _InFlight(NamedTuple):
    size: PassSize
    logits: mx.array | None


class Runner:
    """Tells `report` each pass's size, its seconds, and whether they are typical of that size."""

    def __init__(
        self, packed: PackedModel, overlap: bool, report: Callable[[PassSize, float, bool], None]
    ) -> None:
        self._packed = packed
        self._overlap = overlap
        self._report = report
        self._in_flight: _InFlight | None = None
        self._started = 0.0
        self._untimed = 0  # passes whose times will include a trace
        self.passes = 0

    def run(self, plan: Plan, taps: Sequence[int] = ()) -> StepResult:
        if not self._in_flight:
            self._started = time.perf_counter()

        # 1. Sample on the device. The tokens stay lazy.
        lazy = [job for job in plan.decoding if not job.has_next_token]
        sampled = [*lazy, *plan.sampling_only]
        lazy_samples = _sample(sampled) if sampled else None
        if not (plan.decoding or plan.chunks):
            samples = _read(sampled, lazy_samples)
            self.wait_for_pass()
            return StepResult(samples)

        # 2. Build one pass over them and the known tokens, while the last pass still runs.
        segments, known = _segments(plan, lazy)
        output = self._packed.run(
            list(segments.values()), _tokens(lazy_samples, len(lazy), known), taps
        )
        if output.was_traced:
            self._untimed = 2 if self._in_flight else 1  # the trace held up that one too

        # 3. Submit the tokens and the pass apart, so that the tokens arrive while it runs.
        if lazy_samples:
            mx.async_eval(lazy_samples.arrays)
        if not (self._overlap and lazy_samples and plan.overlaps):
            # On the CPU, a pass in flight makes the next one copy the KV. And submitting a long
            # pass blocks, so its time would be booked to the one before.
            self.wait_for_pass()
        mx.async_eval(output.logits, output.state, output.taps)
        samples = _read(sampled, lazy_samples)
        self._record_last_pass()
        self._in_flight = _InFlight(_size_of(plan), output.logits)
        self.passes += 1

        # 4. Store each sequence's new pending logits.
        rows = {}
        end = 0
        for job, segment in segments.items():
            rows[job] = range(end, end + segment.logits)
            end += segment.logits
            job.sequence.logits = None
            if output.logits is not None and job.sequence.backlog <= 0 and not segment.tentative:
                job.sequence.logits = Logits(output.logits, end - 1)
        return StepResult(samples, output.logits, output.taps, rows)

    def wait_for_pass(self) -> None:
        """Wait for the pass in flight. An error inside it is raised here."""
        if self._in_flight:
            mx.eval(self._in_flight.logits)
            mx.synchronize()
            self._record_last_pass()

    def abandon(self) -> None:
        """Forget a pass that failed."""
        self._in_flight = None

    def _record_last_pass(self) -> None:
        if self._in_flight:
            now = time.perf_counter()
            self._report(self._in_flight.size, now - self._started, not self._untimed)
            self._untimed = max(self._untimed - 1, 0)
            self._in_flight = None
            self._started = now


def _sample(jobs: Sequence[Job]) -> Samples:
    logits = [job.sequence.logits for job in jobs if job.sequence.logits]
    assert len(logits) == len(jobs)
    return draw(stack_rows(logits), [SampleRow(job.sampler) for job in jobs])


def _read(jobs: Sequence[Job], lazy_samples: Samples | None) -> dict[Job, Sample]:
    return dict(zip(jobs, lazy_samples.read(), strict=True)) if lazy_samples else {}


def _tokens(lazy_samples: Samples | None, lazy_rows: int, known: list[int]) -> mx.array:
    """A pass's input: the tokens that are still on the device, then the known ones."""
    parts = []
    if lazy_samples and lazy_rows:
        is_all = lazy_rows == len(lazy_samples.tokens)
        parts.append(lazy_samples.tokens if is_all else lazy_samples.tokens[:lazy_rows])
    if known:
        parts.append(mx.array(known, mx.int32))
    return parts[0] if len(parts) == 1 else mx.concatenate(parts)


def _segments(plan: Plan, lazy: Sequence[Job]) -> tuple[dict[Job, Segment], list[int]]:
    """The pass's segments, those of one token first; and the tokens of all but `lazy`'s."""
    segments = {job: Segment(job.cache, 1) for job in lazy}
    tokens: list[int] = []
    known = [job for job in plan.decoding if job not in segments]
    for job in sorted(known, key=plan.drafts.__contains__):
        draft = plan.drafts.get(job)
        tokens.append(job.tokens[-1])
        if draft:
            tokens += draft.tokens
            segments[job] = _draft_segment(job, draft)
        else:
            segments[job] = Segment(job.cache, 1)
    for job, length in plan.chunks:
        tokens += job.tokens[job.num_computed : job.num_computed + length]
        segments[job] = _chunk_segment(job, length)
    for job, segment in segments.items():
        segment.adapter = job.sequence.adapter
    return segments, tokens


def _draft_segment(job: Job, draft: Draft) -> Segment:
    length = 1 + len(draft.tokens)
    return Segment(job.cache, length, length, tentative=True, parents=draft.parents)


def _chunk_segment(job: Job, length: int) -> Segment:
    spans = [job.spans[each.start] for each in job.mm_items_in_chunk(length)]
    logits = 0
    if job.scoring:
        logits = length
    elif length == job.sequence.backlog:  # its last chunk
        logits = 1
    return Segment(job.cache, length, logits, spans=spans)


def _size_of(plan: Plan) -> PassSize:
    draft_tokens = sum(len(draft.tokens) for draft in plan.drafts.values())
    return PassSize(len(plan.decoding), plan.prefill_tokens, draft_tokens)
