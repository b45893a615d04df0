"""Finding a trained drafter, counting it, and refusing one that does not fit."""

import json
import shutil

import mlx.core as mx
import pytest

import mlxrt
from tests.engine.support import engine_of, greedy
from tests.speculation.heads import load, read, save

EAGLE_LAYER = "layers.0.mlp.up_proj.weight"


@pytest.mark.parametrize(
    ("name", "settings", "tensors", "reason"),
    [
        ("eagle", {"target_hidden_size": 96}, {}, "hidden_size is 96, and this model's is 64"),
        ("eagle", {"eagle_aux_hidden_state_layer_ids": [1, 2, 9]}, {}, r"layers \[0, 1, 8\]"),
        ("eagle", {}, {EAGLE_LAYER: None}, "lacks the tensor midlayer.mlp.up_proj.weight"),
        ("eagle", {}, {"fc_norm.0.weight": [1.0]}, "has the tensor fc_norm.0.weight"),
        ("eagle", {}, {"norm.weight": [1.0]}, r"norm.weight has the shape \(1,\), not \(64,\)"),
        ("eagle", {}, {"d2t": [600] * 255}, "d2t does not map"),
        ("eagle", {"speculators_model_type": "peagle"}, {}, "is a Speculators peagle drafter"),
        ("dflash", {"vocab_size": 600}, {}, "vocab_size is 600, and this model's is 512"),
        ("dflash", {"num_target_layers": 36}, {}, "layer_count is 36"),
        ("dflash", {"dflash_config": {}}, {}, "'target_layer_ids' is missing"),
        ("dflash2", {"model_type": "gemma4"}, {}, "is a gemma4 DFlash2 drafter"),
        ("dspark", {"markov_head_type": "gated"}, {}, "markov_head_type is 'gated'"),
        ("assistant", {}, {}, "it is for Gemma 4, and this is llama"),
        ("mtp 4-bit folder", {}, {}, "it is for Qwen3.5 or Qwen3-Next, and this is llama"),
    ],
)
def test_a_head_that_does_not_fit_is_refused_with_the_mismatch(
    pairs, checkpoint, tmp_path, name, settings, tensors, reason
):
    config, own = read(pairs(name).draft_model)
    own = {key: mx.array(value) for key, value in (own | tensors).items() if value is not None}
    with pytest.raises(mlxrt.LoadError, match=reason):
        mlxrt.load(checkpoint(), draft_model=save(tmp_path, config | settings, own))


def test_a_head_is_no_model_and_no_draft_model(pairs, checkpoint):
    with pytest.raises(mlxrt.LoadError, match="is a trained drafter: load the model"):
        mlxrt.load(pairs("dflash").draft_model)
    with pytest.raises(mlxrt.InvalidArgument, match="use speculation 'trained'"):
        load(pairs("dflash"), speculation="draft-model")
    with pytest.raises(mlxrt.InvalidArgument, match="the model has none"):
        mlxrt.load(checkpoint(), speculation="trained")


def test_a_model_loads_without_a_head_that_is_absent_broken_or_not_wanted(pairs, tmp_path, caplog):
    folder = shutil.copytree(pairs("mtp beside experts").target, tmp_path / "model")
    with mlxrt.load(folder, speculation="off") as model:
        assert "speculation is off" in model.info.drafter

    mx.save_safetensors(folder / "mtp.safetensors", {"mtp.norm.weight": mx.ones(64)})
    with mlxrt.load(folder) as model:
        assert "lacks the tensor fc.weight" in model.info.drafter
    assert "going on without a trained drafter" in caplog.text
    with pytest.raises(mlxrt.LoadError, match=r"lacks the tensor fc\.weight"):
        mlxrt.load(folder, speculation="trained")

    (folder / "mtp.safetensors").unlink()
    config = json.loads((folder / "config.json").read_text())
    config["text_config"]["mtp_num_hidden_layers"] = 1
    (folder / "config.json").write_text(json.dumps(config))
    with mlxrt.load(folder) as model:
        assert "lists an MTP head, but the checkpoint lacks its tensors" in model.info.drafter
        with pytest.raises(mlxrt.InvalidArgument, match="needs a model loaded with"):
            model.generate("hello", speculation="trained")


def test_its_weights_and_state_are_charged_and_its_prefixes_are_its_own(pairs, tmp_path):
    pair, prompt = pairs("dflash"), list(range(3, 303))
    config, tensors = read(pair.draft_model)
    size = sum(array.nbytes for array in tensors.values())
    with load(pair, draft_model=None) as plain:
        per_token, used = plain.info.kv_bytes_per_token, engine_of(plain).ledger.used
    with load(pair, cache_dir=tmp_path / "cache") as model:
        assert model.info.kv_bytes_per_token - per_token == 2 * 2 * 2 * 32 * 4
        assert engine_of(model).ledger.used - used == size
        model.generate(prompt, **greedy(1))
    with pytest.raises(mlxrt.OutOfMemory, match="head"):
        load(pair, memory_limit=used + size - 1)
    other = save(tmp_path / "other", config, tensors | {"fc.weight": -tensors["fc.weight"]})
    with load(pair, draft_model=other, cache_dir=tmp_path / "cache") as model:
        assert model.generate(prompt, **greedy(1)).usage.cached_tokens == 0
