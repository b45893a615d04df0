"""Trials of settings. The processes and tokens are real; the times that decide are made up."""

import math
import shutil
import subprocess

import mlx.core as mx
import pytest

from mlxrt.bench import trial, tuning
from mlxrt.bench.jobs import BenchRequest, Run, Trace
from mlxrt.bench.prompts import Prompts
from mlxrt.bench.rig import Rig
from mlxrt.cli import main, settings
from mlxrt.cli.options import LoadFlags
from mlxrt.errors import GenerationError
from mlxrt.system import device, paths


def timed(outcome, first, alone, rows):
    for run, step in zip(outcome.runs, (alone, rows), strict=True):
        for job, trace in zip(run.jobs, run.traces.values(), strict=True):
            trace.sent, trace.times = 0, [first + step * index for index in range(job.count)]
    return outcome


def made_up(first=1, alone=1, rows=1, peak=100):
    runs = [Run([BenchRequest([1], 4)]) for _ in range(2)]
    for run in runs:
        run.traces = {0: Trace([1])}
    return timed(trial.Outcome(runs, peak), first, alone, rows)


@pytest.fixture
def on_an_m1(monkeypatch):
    monkeypatch.setenv("MLXRT_METAL_SETTINGS", "1")
    monkeypatch.setattr(device, "name", lambda: "Apple M1 Pro")
    monkeypatch.setattr(
        "mlxrt.checkpoints.checkpoint.Checkpoint.choose_dtype", lambda *_: "bfloat16"
    )
    monkeypatch.setattr(tuning, "_ROUNDS", 1)
    monkeypatch.setattr(Prompts, "after_reading", lambda self, *_: self.prose(1, 12))


def test_what_won_is_printed_for_the_settings_file(on_an_m1, folder, tmp_path, monkeypatch, capsys):
    limits, attempt, run = [], trial.attempt, subprocess.run

    def rigged(folder, values, phases):
        is_quick = values["dtype"] == "float16" or "max_ops_per_buffer" in values
        return timed(attempt(folder, values, phases), 1, 0.5 if is_quick else 1, 1)

    def watched(command, **options):
        if trial.__name__ in command:
            limits.append([options["env"].get(name) for name in device.BUFFER_LIMITS.values()])
        return run(command, **options)

    monkeypatch.setattr(tuning, "_BUFFERS", tuning._BUFFERS[:1])
    monkeypatch.setattr(tuning, "_MOST_MEMORY", math.inf)  # a toy's peak is all noise
    monkeypatch.setattr(trial, "attempt", rigged)
    monkeypatch.setattr(subprocess, "run", watched)
    monkeypatch.setenv("MLX_MAX_MB_PER_BUFFER", "7")
    with pytest.raises(SystemExit) as ended:
        main(["bench", "-m", folder, "--only", "settings", "--runs", "1"])
    out = capsys.readouterr().out
    assert ended.value.code == 0 and "no clear gain" in out
    assert limits == [[None, None], [None, None], ["100", "200"], [None, None]]

    monkeypatch.setenv("MLXRT_HOME", str(tmp_path))
    paths.settings_path().write_text(out[out.index("# Add this") :])
    kept = settings.read()
    assert kept.buffer_limits == {"max_ops_per_buffer": 100, "max_mb_per_buffer": 200}
    assert kept.loading(LoadFlags(), folder) == LoadFlags(dtype="float16")
    assert kept.loading(LoadFlags(), "acme/other") == LoadFlags()


def test_float16_does_not_win_if_it_overflows(on_an_m1, folder, tmp_path, monkeypatch):
    file = shutil.copytree(folder, tmp_path / "large") / "model.safetensors"
    weights = mx.load(f"{folder}/{file.name}")
    weights["model.layers.0.mlp.down_proj.weight"] *= 1e5
    mx.save_safetensors(str(file), weights, {"format": "mlx"})
    attempt = trial.attempt

    def rigged(folder, values, phases):
        if values["dtype"] == "bfloat16":
            return made_up(peak=2**40)
        return timed(attempt(folder, values, phases), 0.5, 0.5, 0.5)

    monkeypatch.setattr(trial, "attempt", rigged)
    tried = tuning.tune(Rig(str(file.parent)), 1, print, math.inf)
    assert tried["trials"][-1]["result"] == "failed" and not tried["won"]


def test_a_candidate_that_fails_is_not_tried_again(on_an_m1, rig, monkeypatch):
    order = []

    def attempt(_, values, phases):
        order.append(values.get("max_ops_per_buffer", values.get("overlap")))
        if order[-1] == 400:
            raise GenerationError("out of memory")
        return made_up()

    monkeypatch.setattr(trial, "attempt", attempt)
    monkeypatch.setattr(device, "name", lambda: "Apple M12")
    tried = tuning.tune(rig, 2, print, math.inf)
    assert order == [None, False, 100, 400, 100, False, None]
    assert [row["result"] for row in tried["trials"]] == ["no clear gain"] * 2 + ["failed"]


@pytest.mark.parametrize(
    ("rounds", "result"),
    [
        ([{"alone": 0.8}, {"alone": 0.9}], "won"),
        ([{"alone": 0.8}, {"alone": 1.1}], "no clear gain"),  # each round is ahead of its pair
        ([{"first": 0.99}] * 2, "no clear gain"),
        ([{"first": 0.5, "rows": 1.1}] * 2, "mixed"),
        ([{"first": 0.5, "peak": 120}] * 2, "mixed"),
    ],
)
def test_a_winner_is_ahead_beyond_the_spread_and_costs_nothing(rounds, result):
    defaults = [made_up(), made_up(alone=1.2)]
    assert tuning.verdict([made_up(**each) for each in rounds], defaults)["result"] == result


def test_of_two_limits_that_won_the_faster_is_kept():
    rows = [
        {"settings": {"limit": limit}} | tuning.verdict([made_up(alone=step)], [made_up()])
        for limit, step in ((1, 0.8), (2, 0.5), (3, 0.9))
    ]
    assert tuning.winners(rows) == {"limit": 2}
