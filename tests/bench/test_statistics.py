"""Figures and ratios, from runs whose times are made up."""

from unittest.mock import MagicMock

import pytest

from mlxrt.bench import figures, measure
from mlxrt.bench.jobs import BenchRequest, Round, Run, Trace
from mlxrt.bench.workloads import Workload


def run_of(*rows, sent=0):
    run = Run([BenchRequest([1], len(times)) for times in rows])
    run.traces = {index: Trace([1], sent, times=list(times)) for index, times in enumerate(rows)}
    return run


def test_decode_rate_covers_only_the_time_when_every_row_decodes():
    early, late = [0, 5, 10, 10.5, 11, 11.5, 11.6], [10, 10.5, 11, 11.5, 12, 12.1, 12.2]
    assert figures.DECODE.read(run_of(early, late)) == 4


def test_decode_rate_counts_tokens_that_arrive_together():
    assert figures.DECODE.read(run_of([1, 1, 2, 2, 2, 3, 3, 3, 3.1])) == 3


def test_latencies():
    run = run_of([2, 3, 7, 7.5, 8, 8.5, 8.6], [4, 6], sent=1)
    assert figures.TOTAL.read(run) == 7.6
    assert figures.FIRST_TOKEN.read(run) == 3
    assert figures.PAUSE.read(run) == 4
    assert figures.ALONE.read(run) == 2


def test_step_costs_leave_out_partial_batches_and_the_ends():
    run, edge = run_of([1], [1]), [Round(2, 900, 9)] * 2
    run.steps = [Round(1, 5, 5), *edge, Round(2, 70, 0.001), Round(2, 70, 0.003), *edge]
    assert (figures.OPS.read(run), figures.PYTHON.read(run)) == (70, pytest.approx(2))


def test_the_ratio_is_the_median_of_pairs_and_above_one_when_we_do_better():
    ours, theirs = [10, 40, 30], [5, 10, 60]  # the ratio of the medians would be 3
    rates = figures.DECODE.summarise(ours, theirs)
    times = figures.TOTAL.summarise(ours, theirs)
    assert (rates["ratio"], rates["spread"]) == (2, [0.5, 4])
    assert (times["ratio"], times["spread"]) == (0.5, [0.25, 2])


def test_rounds_alternate_share_their_jobs_and_drop_the_warm_up():
    calls, prompts = [], iter(range(9))

    def side(label, seconds):
        def serve(run):
            ((job, trace),) = run.due()
            calls.append(f"{label}{job.prompt[0]}")
            trace.sent, trace.times = 0, [seconds[job.prompt[0]]]

        return serve

    sides = {"a": side("a", [99, 1, 2, 4]), "b": side("b", [1, 3, 4, 4])}
    workload = Workload(
        "toy", "", lambda _: [BenchRequest([next(prompts)], 1)], lambda _: sides, (figures.TOTAL,)
    )
    (row,) = measure.compare(MagicMock(), workload, 3, lambda _: None)
    assert calls == ["a0", "b0", "b1", "a1", "a2", "b2", "b3", "a3"]
    assert (row["subject_samples"], row["baseline_samples"]) == ([1, 2, 4], [3, 4, 4])
    assert (row["ratio"], row["spread"]) == (2, [1, 3])
