"""At full width and context, a decode step gives Metal less to do than mlx-lm's does."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "tools/counts.py"
LAYERS = 6  # enough for each model to have every kind of layer


@pytest.fixture(scope="module")
def rows():
    """In another process, since compiled functions would keep the script's stand-ins."""
    done = subprocess.run([sys.executable, SCRIPT, "--quick", "--json"], capture_output=True)
    assert done.returncode == 0, (done.stdout + done.stderr).decode()
    return [json.loads(line) for line in done.stdout.splitlines()]


def test_one_row_takes_fewer_dispatches_than_mlx_lm(rows):
    alone = [row for row in rows if row["rows"] == 1]
    assert len({row["model"] for row in alone}) == 7
    for row in alone:
        share = {"decode": 0.85, "decode, 8-bit KV": 0.9}[row["pass"]]
        assert row["mlxrt"]["dispatches"] <= share * row["mlx-lm"]["dispatches"], row
        assert row["mlxrt"]["unfused"] <= row["mlx-lm"]["unfused"], row


def test_long_rows_of_a_latent_model_are_attended_to_together(rows):
    (row,) = (row for row in rows if row["rows"] == 2 and row["model"] == "Moonlight-16B-A3B")
    assert row["mlxrt"]["unfused"] == LAYERS
    assert row["mlxrt"]["dispatches"] <= row["mlx-lm"]["dispatches"]


def test_the_counts_are_those_of_the_models_source(rows):
    theirs = {(row["model"], row["pass"]): row["mlx-lm"] for row in rows if row["rows"] == 1}
    layer = {"linear": 7, "norm": 4, "rope": 2, "write": 2, "attention": 1, "swiglu": 1, "add": 2}
    ends = {"gather": 3, "dequantize": 1, "norm": 1, "head": 1}
    expected = LAYERS * sum(layer.values()) + sum(ends.values())
    assert theirs["Qwen3-8B", "decode"]["dispatches"] == expected
    assert theirs["Qwen3-8B", "decode"]["unfused"] == 0
    assert theirs["Qwen3-8B", "decode, 8-bit KV"]["unfused"] == LAYERS
    assert theirs["Moonlight-16B-A3B", "decode"]["unfused"] == LAYERS
