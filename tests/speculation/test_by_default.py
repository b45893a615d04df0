"""Drafters that need no flag, and Qwen4's."""

import json
import shutil

import mlx.core as mx
import numpy as np
import pytest
from huggingface_hub import constants

import mlxrt
from mlxrt.checkpoints import drafters, hub
from mlxrt.cli import offers
from mlxrt.speculation.trained import Trained, _Guesses
from tests.engine.support import greedy, ids
from tests.speculation import heads
from tests.speculation.test_trained import drafts  # noqa: F401
from tests.vision import seeing


def put_in_cache(cache, name, folder):
    repository = cache / f"models--{name.replace('/', '--')}"
    shutil.copytree(folder, repository / "snapshots" / ("a" * 40))
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("a" * 40)


def test_the_best_drafter_on_disk_is_used_by_itself(pairs, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    put_in_cache(tmp_path, "builds/Tiny-1B-4bit", pairs("dflash").target)
    put_in_cache(tmp_path, "builds/Tiny-1B-Base", pairs("dflash").target)
    put_in_cache(tmp_path, "lab/Tiny-1B-DFlash-b16", pairs("dflash").draft_model)
    put_in_cache(tmp_path, "lab/tiny-1b-DSpark", pairs("dspark").draft_model)
    with mlxrt.load("builds/Tiny-1B-4bit") as model:
        assert model.info.drafter.startswith("DSpark")
    for name, options in (("Base", {}), ("4bit", {"speculation": "off"})):
        with mlxrt.load(f"builds/Tiny-1B-{name}", **options) as model:
            assert model.info.drafter is None


def test_a_chat_offers_the_known_drafter_once(tmp_path, monkeypatch):
    monkeypatch.setenv("MLXRT_HOME", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(hub, "download_bytes", lambda name: 1 << 30)
    monkeypatch.setattr(offers, "can_ask", lambda: True)
    questions = []
    monkeypatch.setattr(offers, "agrees", questions.append)
    for _ in range(2):
        offers.offer_drafter("mlx-community/Qwen3.5-4B-MLX-4bit", once=True)
    [question] = questions
    assert "z-lab/Qwen3.5-4B-DFlash (1.00 GiB)" in question
    assert drafters.to_offer_for("mlx-community/Qwen3.5-4B-Base-4bit") is None


@pytest.mark.parametrize("name", ["dflash2", "dspark"])
def test_a_block_is_drafted_with_one_wait(pairs, name, monkeypatch):
    events = []
    for owner, method in ((Trained, "propose"), (_Guesses, "read")):
        original = getattr(owner, method)

        def noting(*arguments, method=method, original=original):
            events.append(method)
            return original(*arguments)

        monkeypatch.setattr(owner, method, noting)
    with heads.load(pairs(name)) as model:
        reply = model.generate(ids(0, 9), max_tokens=8, seed=1, speculation="trained")
    assert reply.speculation.proposed > events.count("propose") == events.count("read") > 0


def test_qwen4s_own_head_has_mlx_vlms_logits(tmp_path, drafts):  # noqa: F811
    from mlx_vlm.speculative.drafters import qwen4_exp_mtp

    folder = seeing.write_checkpoint(tmp_path, "qwen4_moe", indexer_budget=64)
    text = json.loads((folder / "config.json").read_text())["text_config"]
    config = qwen4_exp_mtp.ModelConfig.from_dict({"text_config": text})
    head = qwen4_exp_mtp.Model(config)
    tensors = {f"mtp.{name}": array for name, array in heads.randomised(head).items()}
    mx.save_safetensors(str(folder / "mtp.safetensors"), tensors, {"format": "pt"})
    with mlxrt.load(folder) as model:
        reply = model.generate(ids(0, 20), speculation="trained", **greedy(8))
        assert reply.tokens == model.generate(ids(0, 20), speculation="off", **greedy(8)).tokens

    (folder / "mtp.safetensors").unlink()
    language = seeing.Reference(folder).model.language_model
    head.bind(language)
    [(tokens, draft, logits)] = drafts[0]
    output = language(mx.array([tokens[:-1]]), cache=language.make_cache(), capture_layer_ids=[])
    streams = output.hidden_states[-1]
    cache = head.make_cache()
    head._next_position = 1
    for fed, found in zip((tokens[1:], *([token] for token in draft[:-1])), logits, strict=True):
        embedded = language.model.embed_tokens(mx.array([fed]))
        mixed, streams = head._forward_hidden(embedded, streams, mx.array([fed]), cache)
        head._next_position += len(fed)
        streams = streams[:, -1:]
        np.testing.assert_allclose(found, language.lm_head(mixed)[0, -1], atol=2e-3)
