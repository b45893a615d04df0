"""The benchmark fits the model, the memory and the time that it is given."""

import math

import mlx.core as mx
import pytest

from mlxrt.bench import measure
from mlxrt.bench import rig as rigs
from mlxrt.bench.jobs import Skipped, perform
from mlxrt.bench.rig import Rig
from mlxrt.bench.workloads import WORKLOADS
from mlxrt.system import device


def test_the_sides_share_one_copy_of_the_weights(checkpoint):
    rig = Rig(str(checkpoint(intermediate_size=8192, num_hidden_layers=1)))
    rig.peer()
    rig.tidy()
    before = mx.get_active_memory()
    with rig:
        rig.ours(), rig.ours()
        assert mx.get_active_memory() - before < rig.source.weight_bytes(rig.dtype) / 10


def test_a_model_that_fits_once_skips_only_the_servers(checkpoint, monkeypatch):
    folder = str(checkpoint(intermediate_size=8192, num_hidden_layers=1))
    weights = Rig(folder).source.weight_bytes("float32")
    monkeypatch.setattr(device, "memory_limit", lambda: int(1.9 * weights))
    report = measure.report(Rig(folder), [WORKLOADS["server"], WORKLOADS["stream"]], 1, print)
    assert [row["workload"] for row in report["results"]] == ["stream"]
    assert list(report["skipped"]) == ["server"] and not report["failures"]


@pytest.mark.parametrize(
    ("context", "memory", "seconds", "length"),
    [
        (40_960, 1e10, math.inf, 32_000),
        (32_768, 1e10, math.inf, 16_000),  # the turns need room too
        (40_960, 1e8, math.inf, 2_000),
        (40_960, 1e10, 1800, 8_000),
    ],
)
def test_the_long_context(checkpoint, monkeypatch, context, memory, seconds, length):
    monkeypatch.setattr(device, "memory_limit", lambda: int(memory))
    monkeypatch.setattr(device, "is_cpu", lambda: True)
    monkeypatch.setattr(Rig, "_prefill_rate", 100)
    folder = checkpoint(num_hidden_layers=1, max_position_embeddings=context)
    assert Rig(str(folder), seconds=seconds).long_context(None) == length


def test_no_long_context_fits_no_time(folder):
    with pytest.raises(Skipped, match="500 tokens is beyond"):
        Rig(folder, seconds=0).long_context(None)


@pytest.mark.parametrize("name", ["long", "long-kv8"])
def test_both_sides_prefill_the_long_context_once(rig, name, monkeypatch):
    monkeypatch.setattr(rigs, "_LONG_CONTEXTS", (300,))
    workload = WORKLOADS[name]
    with rig:
        sides = workload.sides(rig)
        assert list(sides) == ["mlxrt", "mlx-lm, at 300 tokens"]
        for turn in range(2):
            jobs = workload.jobs(rig.prompts)
            ours, theirs = (perform(*side, jobs).traces[0] for side in sides.items())
            assert (ours.prompt, ours.tokens) == (theirs.prompt, theirs.tokens)
            assert len(ours.prompt) == 364 + 112 * turn
            assert (ours.cached, theirs.cached) == [(0, 0), (411, 412)][turn]
