"""`mlxrt pull --bits`, against mlx-lm's own converter."""

import json
import re
import shutil

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
from scipy.special import rel_entr, softmax

import mlxrt
from mlxrt.checkpoints import names
from mlxrt.checkpoints.finding import locate
from mlxrt.loading import quantising, tensors
from mlxrt.loading.quantisation_loss import TEXT
from tests import borrowed
from tests.loading import recorded
from tests.mock_hub import REPOSITORY
from tests.server.process import serve
from tests.tiny import write_tokenizer
from tests.vision import seeing

COPY = f"{REPOSITORY}-4bit"


@pytest.fixture(autouse=True)
def _only_our_models(hub, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))


def loss_in(result):
    assert result.code == 0, result.err
    found = re.search(r"original is (\S+), and the best token agrees (\d+)%", result.err)
    return float(found[1]), int(found[2])


def test_the_copy_is_mlx_lms_and_its_loss_is_told(run, checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(quantising, "SHARD_BYTES", 20_000)
    kl, agreement = loss_in(run("pull", REPOSITORY, "--bits", 4))
    mlx_lm.convert(str(checkpoint()), tmp_path / "stock", quantize=True, q_bits=4)
    ours, stock = (tensors.read(locate(each)) for each in (COPY, tmp_path / "stock"))
    assert ours.keys() == stock.keys() and len(locate(COPY).weight_files) > 1
    assert all(mx.array_equal(ours[name], stock[name]) for name in stock)

    def probabilities(folder):
        model, tokenizer = mlx_lm.load(str(folder))
        return softmax(np.array(model(mx.array([tokenizer.encode(TEXT)[:512]]))[0]), axis=-1)

    before, after = probabilities(checkpoint()), probabilities(locate(COPY).path)
    assert kl == pytest.approx(rel_entr(before, after).sum(-1).mean(), abs=1e-3) and kl > 0
    assert agreement == pytest.approx(100 * np.mean(before.argmax(-1) == after.argmax(-1)), abs=1)
    assert locate(COPY).parameters == locate(REPOSITORY).parameters


def test_the_copy_is_listed_found_served_and_removed(run, hub, home):
    run("pull", REPOSITORY, "--bits", 4)
    run("rm", REPOSITORY, "--yes")
    hub.requests.clear()
    [listed] = json.loads(run("list", "--json").out)
    assert (listed["name"], listed["precision"]) == (COPY, "4-bit")
    assert run("run", "4bit", "Hi", "--max-tokens", 1).code == run("pull", COPY).code == 0
    with mlxrt.load("tiny-4bit") as model:
        assert model.generate("Hi", max_tokens=1).tokens
    with serve("-m", COPY, data=home / "data") as server:
        body = {"model": "tiny-4bit", "prompt": "Hi", "max_tokens": 1}
        assert server.http.post("/v1/completions", json=body).json()["model"] == COPY
    assert "give its original" in run("pull", COPY, "--bits", 3).err
    assert f"Deleted {COPY}" in run("rm", COPY, "--yes").err
    assert names.downloaded() == {} and hub.requests == []


@pytest.mark.parametrize("architecture", ["qwen3_5", "qwen3_moe", "gemma3_text", "deepseek_v3"])
def test_a_folder_of_any_family_loses_little_at_eight_bits(run, checkpoint, architecture):
    kl, agreement = loss_in(run("pull", checkpoint(architecture), "--bits", 8))
    assert kl < 0.05 and agreement > 85
    assert locate(f"local/tiny-{architecture}-8bit").quantization == "8-bit"


@pytest.mark.parametrize("architecture", ["qwen3_5", "gemma3", "qwen4_moe"])
def test_the_copy_of_a_model_that_sees_still_does(run, tmp_path, architecture):
    folder = seeing.write_checkpoint(tmp_path / "seer", architecture)
    assert loss_in(run("pull", folder, "--bits", 8))[0] < 0.05

    def first_token(name):
        with mlxrt.load(name) as model:
            options = {"max_tokens": 1, "temperature": 0, "logprobs": 0}
            return model.generate("What?", images=[seeing.picture(0)], **options).logprobs[0]

    assert first_token("seer-8bit").logprob == pytest.approx(first_token(folder).logprob, abs=0.1)


def test_qwen4_keeps_its_table_and_mlx_vlms_families_convert(run, tmp_path):
    (tmp_path / "qwen4").mkdir()
    qwen4 = recorded.write_checkpoint(tmp_path / "qwen4", recorded.read()["qwen4_moe_text/saved"])
    write_tokenizer(qwen4)
    for folder in (qwen4, borrowed.write_checkpoint(tmp_path / "other", "lfm3")):
        assert loss_in(run("pull", folder, "--bits", 8))[0] < 0.05


def test_a_failure_leaves_the_earlier_copy_and_nothing_else(run, checkpoint, tmp_path, monkeypatch):
    folder = shutil.copytree(checkpoint(), tmp_path / "My model (new)")
    run("pull", folder, "--bits", 4)

    def full_disk(*arguments, **options):
        raise RuntimeError("no space left")

    monkeypatch.setattr(mx, "save_safetensors", full_disk)
    assert "no space left" in run("pull", folder, "--bits", 4).err
    assert [each.name for each in (names.copies_dir() / "local").iterdir()] == ["My-model-new-4bit"]
    assert locate("local/My-model-new-4bit").tensors


def test_a_model_that_is_too_large_is_told_of_a_copy_that_would_fit(run, hub, checkpoint):
    parameters = locate(checkpoint()).parameters
    hub.info = {"safetensors": {"parameters": {"F32": parameters}, "total": parameters}}
    for name in (REPOSITORY, checkpoint()):
        flags = ("generate", "Hi", "-m", name, "--memory-limit")
        assert f"`mlxrt pull {name} --bits 4`" in run(*flags, parameters * 3 // 4).err
        assert "--bits" not in run(*flags, parameters // 4).err
    assert "--bits 8" in run("pull", REPOSITORY, "--memory-limit", parameters * 2).err
