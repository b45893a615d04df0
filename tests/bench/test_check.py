"""The check of tokens passes what is right, allows a near tie, and fails what is wrong."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from mlxrt.bench import check, measure, sharing
from mlxrt.bench.jobs import Trace
from mlxrt.bench.rig import Rig
from mlxrt.kv.cache import Cache


def test_a_sliding_model_passes_and_skips_what_mlx_lm_cannot_do(checkpoint, monkeypatch):
    monkeypatch.setattr(check, "CASES", [check.CASES[1], check.CASES[-1]])
    rows, quantised = check.run_cases(Rig(str(checkpoint("gemma3_text"))))
    assert (rows["result"], rows["detail"]) == ("passed", "38 of 38 tokens are the same")
    assert quantised["result"] == "skipped" and "mlx-lm cannot quantise" in quantised["detail"]


def test_a_fault_that_the_probe_does_not_see_fails_the_check(rig, monkeypatch):
    monkeypatch.setattr(check, "CASES", check.CASES[:1])
    assert next(check.run_cases(rig))["result"] == "passed"
    monkeypatch.setattr(Cache, "position", lambda _, offset: offset + 3 * (offset > 10))
    report = measure.report(rig, [], 1, print, checked=True)
    assert report["check"][0]["result"] == "failed" and "wrong: " in report["failures"]["check"]


@pytest.mark.parametrize(
    ("dtype", "gap", "noise", "result"),
    [
        ("float32", 1e-4, 0, "passed"),
        ("float32", 0.125, 0, "failed"),
        ("float32", 0.125, 0.1, "passed"),
        ("bfloat16", 0.125, 0, "passed"),
        ("bfloat16", 1, 0.125, "failed"),
        ("bfloat16", np.nan, 0, "failed"),
    ],
)
def test_a_tie_is_as_wide_as_the_rounding(dtype, gap, noise, result):
    logits = np.array([[20, 20 - gap, *range(10)]])
    peer = SimpleNamespace(logits=lambda *_: (logits, logits + noise))
    summary = check._summary(list(check._judge(peer, Trace([1], tokens=[1]), dtype)))
    assert summary["result"] == result
    assert ("near ties: 1" in summary["detail"]) == (result == "passed")


def test_a_shared_report_names_no_folder_and_no_setting_that_is_text(monkeypatch):
    monkeypatch.setenv("HOME", "/Users/Ann Lee")
    folder = "/Volumes/Acme Ltd/models/tiny"
    report = {
        "machine": {"environment": {"MLX_MAX_OPS_PER_BUFFER": "50", "MLX_KEY": "secret"}},
        "model": folder,
        "draft_model": "mlx-community/Qwen3-0.6B-4bit",
        "results": [{"unit": "tok/s", "ratio": 1.5}],
        "failures": {"start": f"`/Users/Ann Lee/acme/bin/python -m {folder}`: '/srv/acme/x.py'"},
    }
    before = json.dumps(report)
    assert sharing.anonymous(report, [Path(folder)]) == report | {
        "machine": {"environment": {"MLX_MAX_OPS_PER_BUFFER": "50", "MLX_KEY": "(set)"}},
        "model": "tiny",
        "failures": {"start": "`python -m tiny`: 'x.py'"},
    }
    assert json.dumps(report) == before
