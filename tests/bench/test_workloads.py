"""Every workload runs, and its sides do the same work."""

import json
import math
from dataclasses import replace

import mlx.core as mx
import pytest
from mlx.utils import tree_flatten
from mlx_lm import utils

from mlxrt.bench import measure, stock
from mlxrt.bench.figures import KV, OPS
from mlxrt.bench.jobs import BenchRequest, Round, Run, Skipped, perform
from mlxrt.bench.probe import watching
from mlxrt.bench.rig import Rig
from mlxrt.bench.workloads import WORKLOADS
from mlxrt.errors import GenerationError

OTHER_TOKENS = {"adapters", "sampled", "schema", "speculate-extract"}
OTHER_PROCESSES = {"http", "server-seeded", "start"}
TESTED_APART = {"experts", "embed", "server", "growth", "long", "long-kv8", "fan-out", "agents"}
TESTED_APART |= {"server-stream", "server-8", "server-prefill"}
REUSING = {"shared-prefix", "speculate-8", "schema"}  # the last two share a template


def one_round(rig, name):
    workload = WORKLOADS[name]
    jobs = workload.jobs(rig.prompts)
    with rig:
        sides = workload.sides(rig).items()
        return {label: perform(label, side, jobs) for label, side in sides}


def traces(run):
    return [run.traces[index] for index in range(len(run.jobs))]


@pytest.mark.parametrize("name", [name for name in WORKLOADS if name not in TESTED_APART])
def test_the_sides_do_the_same_work(rig, name):
    runs = one_round(rig, name)
    rows = list(measure.rows(WORKLOADS[name], {label: [run] for label, run in runs.items()}))
    assert rows and all(0 < row["ratio"] < math.inf for row in rows)

    ours, *others = map(traces, runs.values())
    for theirs in others:
        assert [trace.prompt for trace in theirs] == [trace.prompt for trace in ours]
        assert [len(trace.times) for trace in theirs] == [len(trace.times) for trace in ours]
        if name not in OTHER_PROCESSES:
            same = [trace.tokens for trace in theirs] == [trace.tokens for trace in ours]
            assert same == (name not in OTHER_TOKENS)
    if name not in REUSING | OTHER_PROCESSES:
        assert not any(trace.cached for trace in ours)
    if name == "draft-model":
        # Whether `auto` drafts depends on timings, so the forced side is the subject here.
        forced = {label: [runs[label]] for label in ("mlxrt, always drafting", "mlx-lm")}
        (row,) = measure.rows(WORKLOADS[name], forced)
        assert 0 < row["accepted"] <= row["proposed"]


def test_branches_give_the_same_tokens_in_less_memory_when_they_share(rig):
    jobs = rig.prompts.fan_out(1024, 34)
    with rig:
        sides = WORKLOADS["fan-out"].sides(rig).items()
        shared, *others = (perform(label, side, jobs) for label, side in sides)
    for copied in others:
        assert [t.tokens for t in traces(copied)] == [t.tokens for t in traces(shared)]
        assert [trace.cached for trace in traces(copied)] == [0] + [1024] * 8
        assert 0 < KV.read(shared) < KV.read(copied) / 3


def test_growth_compares_late_steps_with_early_ones(rig):
    workload = WORKLOADS["growth"]
    (job,) = workload.jobs(rig.prompts)
    with rig:
        run = perform("mlxrt", workload.sides(rig)["mlxrt"], [replace(job, count=30)])
    assert [step.tokens for step in run.steps[:28]] == [1] * 28
    run.steps = [Round(1, 1, 0.001 if index < 400 else 0.004) for index in range(job.count - 2)]
    (row,) = measure.rows(workload, {"mlxrt": [run]})
    assert (row["baseline"], row["ratio"]) == ("token 400", pytest.approx(0.25))


def test_both_prompt_caches_work_within_a_round_and_never_across_rounds(rig):
    with rig:
        sides = WORKLOADS["busy"].sides(rig)
        for _ in range(2):
            jobs = rig.prompts.fan_out(256, 2)
            for label, side in sides.items():
                assert [t.cached for t in traces(perform(label, side, jobs))] == [0] + [256] * 8


def test_no_round_shares_a_first_token_with_another(rig):
    firsts = [job.prompt[0] for _ in range(4) for job in rig.prompts.even(32, 1)]
    assert len(set(firsts)) == len(firsts)
    assert len({json.dumps(rig.prompts.edit()[0].prompt) for _ in range(4)}) == 4


def test_the_probe_counts_each_op_once_however_a_step_is_submitted():
    run, produced, value = Run([BenchRequest([1], 1)]), 0, mx.array(1.0)
    with watching(run, lambda: produced):
        while produced < 8:
            mx.async_eval(value := mx.exp(value))
            mx.async_eval([value := mx.sin(mx.abs(value))], None, {})
            mx.eval(value)
            produced += 1
    assert [step.ops for step in run.steps] == [3] * 7
    assert OPS.read(run) == 3


def test_a_side_that_stops_short_is_not_measured(rig):
    with rig, pytest.raises(GenerationError, match="ours produced 2 tokens, not 5"):
        perform("ours", rig.ours(max_context=10).streams, rig.prompts.even(1, 5))


def test_mlx_lms_commands_get_our_dtype(folder, monkeypatch):
    monkeypatch.setattr(utils, "load_model", utils.load_model)
    stock.cast_on_load(mx.float32)
    model, _ = utils.load(folder)
    assert {array.dtype for _, array in tree_flatten(model.parameters())} == {mx.float32}


def test_the_embedding_sides_give_the_same_vectors(rig, monkeypatch):
    monkeypatch.setattr("mlxrt.bench.prompts._PASSAGES", 3)
    runs = one_round(rig, "embed")
    ours, *others = ([trace.tokens for trace in traces(run)] for run in runs.values())
    assert others == [ours, ours] and len(ours) == 3
    rows = measure.rows(WORKLOADS["embed"], {label: [run] for label, run in runs.items()})
    assert all(0 < row["ratio"] < math.inf for row in rows)


def test_experts_on_disk_give_the_resident_tokens(checkpoint, rig):
    with pytest.raises(Skipped, match="no routed experts"):
        rig.streamed()
    runs = one_round(Rig(str(checkpoint("qwen3_moe"))), "experts")
    on_disk, resident = ([trace.tokens for trace in traces(run)] for run in runs.values())
    assert on_disk == resident
