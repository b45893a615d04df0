"""Checkpoints as people publish them, against transformers or against their plain spelling."""

import json
import shutil

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
from mlx_lm.models.cache import make_prompt_cache

import mlxrt
from mlxrt.checkpoints import files
from mlxrt.checkpoints.finding import locate
from mlxrt.errors import LoadError
from mlxrt.loading import assembly
from mlxrt.loading.tokenizer import load_tokenizer
from mlxrt.loading.weights import load_weights
from tests import tiny
from tests.loading import recorded

RECORDS = recorded.read()
GEMMA3_OUT_OF_STEP = RECORDS["gemma3/linear"]["config"]["text_config"] | {
    "layer_types": ["sliding_attention", *["full_attention"] * 3]
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}


def load(folder):
    return load_weights(locate(folder), dtype="float32")


def logits(model):
    return np.array(model(mx.array([recorded.TOKENS]), cache=make_prompt_cache(model))[0, -1])


def assert_same(folder, plain):
    expected = logits(mlx_lm.utils.load_model(plain)[0])
    np.testing.assert_array_equal(logits(load(folder).module), expected)


def rewrite(folder, without=(), **keys):
    config = json.loads((folder / "config.json").read_text())
    kept = {key: value for key, value in config.items() if key not in without}
    (folder / "config.json").write_text(json.dumps(kept | keys))


def read_weights(folder):
    weights = mx.load(str(folder / "model.safetensors"))
    mx.eval(weights)
    return weights


def save(folder, name, weights):
    mx.save_safetensors(str(folder / name), weights)
    return dict.fromkeys(weights, name)


def refusal(folder):
    with pytest.raises(LoadError) as caught:
        load(folder)
    assert "fetch" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize("case", recorded.CASES)
def test_the_logits_of_transformers(tmp_path, case):
    expected = RECORDS[case]["logits"]
    ours = logits(load(recorded.write_checkpoint(tmp_path, RECORDS[case])).module)
    np.testing.assert_allclose(ours[: len(expected)], expected, atol=1e-4)


@pytest.mark.parametrize(
    ("case", "tier"),
    [("mistral/saved", "routed"), ("qwen2/window", "routed"), ("gemma2/saved", "split")],
)
def test_a_window_that_mlx_lm_lacks_holds_in_the_engine(tmp_path, case, tier):
    expected, tokens = RECORDS[case]["logits"], recorded.TOKENS
    with mlxrt.load(recorded.write_checkpoint(tmp_path, RECORDS[case])) as model:
        session, other = model.session(), model.session()
        for start, end in ((0, 50), (50, 95), (95, 96)):
            model.prefill({session: tokens[start:end], other: tokens[:1]})
        assert model.info.tier == tier
        np.testing.assert_allclose(session.pending.logits[: len(expected)], expected, atol=1e-4)


@pytest.mark.parametrize("architecture", ["llama", "qwen2", "internlm2"])
def test_both_spellings_of_rope_are_one_model(checkpoint, tmp_path, architecture):
    scaling = {"type": "linear", "factor": 4.0}
    plain = checkpoint(architecture, rope_theta=300.0, rope_scaling=scaling)
    folder = shutil.copytree(plain, tmp_path / "model")
    rope = {"rope_type": "linear", "factor": 4.0, "rope_theta": 300.0}
    rewrite(folder, ("rope_theta", "rope_scaling"), rope_parameters=rope)
    assert_same(folder, plain)


def test_scaling_added_by_hand_keeps_the_saved_base(checkpoint, folder):
    rope = {"rope_type": "default", "rope_theta": 300.0}
    rewrite(folder, ["rope_theta"], rope_parameters=rope, rope_scaling=YARN)
    assert_same(folder, checkpoint(rope_theta=300.0, rope_scaling=YARN))


@pytest.mark.parametrize("unreadable", [{}, {"use_cache": "yes"}])
def test_an_absent_key_has_the_default_of_transformers(checkpoint, tmp_path, unreadable):
    plain = checkpoint("qwen2", rope_theta=10000.0, rms_norm_eps=1e-6)
    folder = shutil.copytree(plain, tmp_path / "model")
    rewrite(folder, ("rope_theta", "rms_norm_eps"), **unreadable)
    assert_same(folder, plain)


def test_weights_that_fit_only_the_defaults_of_mlx_lm_load(checkpoint, tmp_path):
    plain = checkpoint(num_key_value_heads=4, head_dim=16)
    folder = shutil.copytree(plain, tmp_path / "model")
    rewrite(folder, ["num_key_value_heads"], model_type="mistral")  # transformers would say 8.
    assert_same(folder, plain)


def test_stored_kv_is_void_once_models_are_built_differently(checkpoint, monkeypatch):
    before = load(checkpoint()).fingerprint
    monkeypatch.setattr(assembly, "VERSION", assembly.VERSION + 1)
    assert load(checkpoint()).fingerprint != before


@pytest.mark.parametrize(
    ("case", "keys", "cause"),
    [
        ("glm/saved", {"rope_scaling": {"rope_type": "unheard_of"}}, "unheard_of RoPE scaling"),
        ("deepseek_v2/saved", {"rope_scaling": {"type": "linear", "factor": 2.0}}, "linear RoPE"),
        ("gpt2/saved", {"scale_attn_by_inverse_layer_idx": True}, "inverse_layer_idx = True"),
        ("gemma3/linear", {"text_config": GEMMA3_OUT_OF_STEP}, "order of sliding and full layers"),
        ("llama/saved", {"hidden_act": "relu"}, "hidden_act = 'relu'"),
        (
            "gemma4_text/saved",
            {"hidden_activation": "silu"},
            "hidden_activation = 'silu'",
        ),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused(tmp_path, case, keys, cause):
    rewrite(recorded.write_checkpoint(tmp_path, RECORDS[case]), **keys)
    assert cause in refusal(tmp_path)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("model-00003-of-00003", "model-0000{}-of-00002"),
        ("model", "model-0000{}-of-00002"),
        ("model-00001-of-00001", "weights_{}"),
    ],
)
def test_only_what_the_index_names_is_read(checkpoint, folder, old, new):
    weights = list(read_weights(folder).items())
    (folder / "model.safetensors").unlink()
    stale = read_weights(checkpoint(seed=1))
    save(folder, f"{old}.safetensors", stale | {"left.over": mx.ones(1)})
    (folder / "model-cut-off.safetensors").write_bytes(b"\0")
    index = save(folder, f"{new.format(1)}.safetensors", dict(weights[:5]))
    second = f"{new.format(2)}.safetensors"
    save(folder, second, dict(weights[5:]) | {weights[0][0]: stale[weights[0][0]]})
    index |= dict.fromkeys(dict(weights[5:]), second)
    (folder / files.INDEX).write_text(json.dumps({"weight_map": index}))
    assert_same(folder, checkpoint())
    assert locate(folder).weight_bytes("float32") == locate(checkpoint()).weight_bytes("float32")


def test_two_saves_and_no_index(checkpoint, folder):
    stale = read_weights(checkpoint(seed=1))
    save(folder, "model-00002-of-00002.safetensors", stale)
    save(folder, "model_old.safetensors", stale)
    assert_same(folder, checkpoint())
    assert load(folder).fingerprint == load(checkpoint()).fingerprint
    (folder / "model.safetensors").unlink()
    assert "twice, in model-00002-of-00002.safetensors and model_old" in refusal(folder)


@pytest.mark.parametrize("bits", [None, 4])
@pytest.mark.parametrize("architecture", ["gemma2", "cohere", "lfm2", "phi3", "openelm"])
def test_a_tied_head_that_is_stored_as_well(checkpoint, tmp_path, architecture, bits):
    plain = checkpoint(architecture, bits=bits, tie_word_embeddings=True)
    folder = shutil.copytree(plain, tmp_path / "model")
    weights = read_weights(folder)
    for name in [name for name in weights if "embed_tokens" in name or "token_embed" in name]:
        weights[f"lm_head.{name.rpartition('.')[2]}"] = weights[name]
    save(folder, "model.safetensors", weights)
    assert_same(folder, plain)


def test_a_head_of_its_own_on_a_family_that_always_ties(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("gemma2"), tmp_path / "model")
    head = {"lm_head.weight": mx.ones((tiny.VOCAB_SIZE, 64))}
    save(folder, "model.safetensors", read_weights(folder) | head)
    assert "a head that differs from its embedding" in refusal(folder)


@pytest.mark.parametrize("method", ["gptq", "bitsandbytes", "awq", "fp8", "next_year"])
def test_a_quantised_layout_is_refused_by_name(folder, method):
    weights = read_weights(folder)
    name = "model.layers.0.mlp.up_proj"
    rows, columns = weights.pop(f"{name}.weight").shape
    weights[f"{name}.qweight"] = mx.zeros((columns // 8, rows), mx.int32)  # As GPTQ packs them.
    weights[f"{name}.qzeros"] = mx.zeros((columns // 32, rows // 8), mx.int32)
    weights[f"{name}.scales"] = mx.ones((columns // 32, rows))
    save(folder, "model.safetensors", weights)
    rewrite(folder, quantization_config={"quant_method": method, "bits": 4, "group_size": 32})
    assert f"quantised with {method}" in refusal(folder)


def test_a_merged_model_may_keep_the_label_of_its_quantised_base(checkpoint, folder):
    rewrite(folder, quantization_config={"quant_method": "bitsandbytes"})
    assert_same(folder, checkpoint())


def test_unknown_tensors_are_not_blamed_on_the_download(folder):
    save(folder, "model.safetensors", read_weights(folder) | {"v_head.weight": mx.ones(4)})
    assert "v_head.weight" in refusal(folder)


def test_a_whole_tokenizer_that_cannot_be_read_is_not_blamed_on_the_download(folder, edit):
    edit("tokenizer.json", model={"type": "NextYear"})
    with pytest.raises(LoadError, match=r"another conversion$"):
        load_tokenizer(locate(folder))
