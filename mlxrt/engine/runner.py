"""Runs a plan: samples the decoding rows, and feeds them with all other segments in one pass."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import mlx.core as mx

from mlxrt.engine.job import Job
from mlxrt.engine.plan import Plan
from mlxrt.forward.packed import PackedModel
from mlxrt.forward.segment import Segment
from mlxrt.memory.logits import Logits, gather
from mlxrt.sampling.draw import Drawn, Draws, SampleRow, draw
from mlxrt.speculation.draft import Draft


@dataclass(frozen=True)
class StepResult:
    """The tokens drawn, and the pass, which may still be running."""

    drawn: dict[Job, Drawn]
    logits: mx.array | None = None
    taps: dict[int, mx.array] = field(default_factory=dict)
    rows: dict[Job, range] = field(default_factory=dict)  # each job's rows of `logits` and `taps`


class Runner:
    """Tells `report` each pass's decode rows, prefill tokens, draft tokens and seconds, and
    whether that time is typical of such a pass.
    """

    def __init__(
        self,
        packed: PackedModel,
        overlap: bool,
        report: Callable[[int, int, int, float, bool], None],
    ) -> None:
        self._packed = packed
        self._overlap = overlap
        self._report = report
        self._in_flight: tuple[tuple[int, int, int], mx.array | None] | None = None
        self._started = 0.0
        self._untimed = 0  # passes whose times will include a trace
        self.passes = 0

    def run(self, plan: Plan, taps: Sequence[int] = ()) -> StepResult:
        if not self._in_flight:
            self._started = time.perf_counter()

        # 1. Sample on the device. The tokens stay lazy.
        lazy = [job for job in plan.decoding if not job.has_next_token]
        sampled = [*lazy, *plan.sampling_only]
        draws = _sample(sampled) if sampled else None
        if not (plan.decoding or plan.chunks):
            drawn = _read(sampled, draws)
            self.wait_for_pass()
            return StepResult(drawn)

        # 2. Build one pass over them and the known tokens, while the last pass still runs.
        segments, known = _segments(plan, lazy)
        parts = [mx.array(known, mx.int32)] if known else []
        if draws and lazy:
            parts.insert(0, draws.tokens[: len(lazy)] if plan.sampling_only else draws.tokens)
        tokens = parts[0] if len(parts) == 1 else mx.concatenate(parts)
        output = self._packed.run(list(segments.values()), tokens, taps)
        if output.was_traced:
            self._untimed = 1 + bool(self._in_flight)

        # 3. Submit the tokens and the pass apart, so that the tokens arrive while it runs.
        if draws:
            mx.async_eval(draws.arrays)
        if not (self._overlap and draws and plan.overlaps):
            # On the CPU, a pass in flight makes the next one copy the KV. And submitting a long
            # pass blocks, so its time would be booked to the one before.
            self.wait_for_pass()
        mx.async_eval(output.logits, output.state, output.taps)
        drawn = _read(sampled, draws)
        self._record_last_pass()
        self._in_flight = (_load(plan), output.logits)
        self.passes += 1

        # 4. Store each sequence's new pending logits.
        rows = {}
        end = 0
        for job, segment in segments.items():
            rows[job] = range(end, end := end + segment.logits)
            job.sequence.logits = None
            if output.logits is not None and job.sequence.backlog <= 0 and not segment.tentative:
                job.sequence.logits = Logits(output.logits, end - 1)
        return StepResult(drawn, output.logits, output.taps, rows)

    def wait_for_pass(self) -> None:
        """Wait for the pass in flight. An error inside it is raised here."""
        if self._in_flight:
            mx.eval(self._in_flight[1])
            mx.synchronize()
            self._record_last_pass()

    def abandon(self) -> None:
        """Forget a pass that failed."""
        self._in_flight = None

    def _record_last_pass(self) -> None:
        if self._in_flight:
            now = time.perf_counter()
            self._report(*self._in_flight[0], now - self._started, not self._untimed)
            self._untimed = max(self._untimed - 1, 0)
            self._in_flight = None
            self._started = now


def _sample(jobs: Sequence[Job]) -> Draws:
    logits = [job.sequence.logits for job in jobs if job.sequence.logits]
    assert len(logits) == len(jobs)
    return draw(gather(logits), [SampleRow(job.sampler) for job in jobs])


def _read(jobs: Sequence[Job], draws: Draws | None) -> dict[Job, Drawn]:
    return dict(zip(jobs, draws.read(), strict=True)) if draws else {}


def _segments(plan: Plan, lazy: Sequence[Job]) -> tuple[dict[Job, Segment], list[int]]:
    """The pass's segments, those of one token first; and the tokens of all but `lazy`'s."""
    segments = {job: Segment(job.cache, 1) for job in lazy}
    tokens: list[int] = []
    known = [job for job in plan.decoding if job not in segments]
    for job in sorted(known, key=plan.drafts.__contains__):
        draft = plan.drafts.get(job)
        tokens += [job.tokens[-1], *(draft.tokens if draft else ())]
        segments[job] = _draft_segment(job, draft) if draft else Segment(job.cache, 1)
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
    spans = [job.spans[each.start] for each in job.inserts_in_chunk(length)]
    logits = length if job.scoring else int(length == job.sequence.backlog)
    return Segment(job.cache, length, logits, spans=spans)


def _load(plan: Plan) -> tuple[int, int, int]:
    return (
        len(plan.decoding),
        sum(length for _, length in plan.chunks),
        sum(len(draft.tokens) for draft in plan.drafts.values()),
    )
