"""`mlxrt doctor` and `mlxrt models`."""

import json
import os
import re
import shutil
import subprocess
import sys

import mlx.core as mx


def facts(result):
    assert result.code == 0, result.err
    return dict(re.split(r"  +", line, maxsplit=1) for line in result.out.splitlines() if line)


def test_doctor_describes_the_machine(run, home):
    found = facts(run("doctor"))
    assert {"Device", "Memory", "BLAS"} <= found.keys()
    assert (found["mlx"], found["Data folder"]) == (mx.__version__, str(home / "data"))
    assert "need --model" in run("doctor", "--kv-bits", 8).err


def test_doctor_describes_a_model(run, checkpoint):
    config = json.loads((checkpoint() / "config.json").read_text())
    values = 2 * config["num_hidden_layers"] * config["num_key_value_heads"] * config["head_dim"]
    found = facts(run("doctor", "--model", checkpoint()))
    assert re.match(r"routed: \w", found["Tier"])
    assert found["Context length"] == "4,096 tokens"
    assert found["KV per token"] == f"{4 * values:,} bytes"
    assert found["Shared prefixes"] == "held once"
    latent = facts(run("doctor", "--model", checkpoint("deepseek_v3")))
    assert latent["Shared prefixes"].startswith("copied")
    quantised = facts(run("doctor", "--model", checkpoint(), "--kv-bits", 8))["KV per token"]
    assert values < int(re.sub(r"\D", "", quantised)) < 2 * values


def test_doctor_says_that_a_listed_head_is_absent(run, checkpoint):
    found = facts(run("doctor", "--model", checkpoint("qwen3_5", mtp_num_hidden_layers=1)))
    assert "lacks its tensors" in found["Trained drafter"]


def test_models_says_what_fits(checkpoint, tmp_path):
    folders = {"small": checkpoint(bits=4), "large": checkpoint(num_hidden_layers=8)}
    for name, folder in folders.items():
        repository = tmp_path / "hub" / f"models--example--{name}"
        shutil.copytree(folder, repository / "snapshots" / ("a" * 40))
        (repository / "refs").mkdir()
        (repository / "refs" / "main").write_text("a" * 40)
    limit = (folders["large"] / "model.safetensors").stat().st_size // 3
    output = subprocess.check_output(
        [sys.executable, "-m", "mlxrt", "models", "--memory-limit", str(limit)],
        env=os.environ | {"HF_HUB_CACHE": str(tmp_path / "hub"), "HOME": str(tmp_path)},
        text=True,
    )
    rows = [line.split() for line in output.splitlines()[1:]]
    assert [(row[0], row[-1]) for row in rows] == [
        ("example/large", "no"),
        ("example/small", "yes"),
    ]
