"""Loaded weights, against what mlx-lm makes of the same files."""

import json
import os
import shutil

import mlx.core as mx
import mlx.nn as nn
import mlx_lm
import numpy as np
import pytest
from mlx.utils import tree_flatten
from mlx_lm.tuner.utils import linear_to_lora_layers

from mlxrt.checkpoints import files
from mlxrt.checkpoints.finding import locate
from mlxrt.errors import LoadError
from mlxrt.loading.tokenizer import load_tokenizer
from mlxrt.loading.weights import load_weights
from tests import tiny


def load(folder, dtype="float32", **options):
    return load_weights(locate(folder), dtype=dtype, **options)


def logits(model):
    return np.array(model(mx.arange(40, 60)[None]).astype(mx.float32))


def stock(folder):
    return mlx_lm.utils.load_model(folder)[0]


def read_weights(folder):
    weights = mx.load(str(folder / "model.safetensors"))
    mx.eval(weights)
    return weights


def save_weights(folder, weights):
    mx.save_safetensors(str(folder / "model.safetensors"), weights)


def write_adapter(folder, model, kind="lora"):
    settings = {"rank": 4, "scale": 2.0, "dropout": 0.5}
    model.freeze()
    linear_to_lora_layers(model, 2, settings, use_dora=kind == "dora")
    trained = {name: array + 0.05 for name, array in tree_flatten(model.trainable_parameters())}
    folder.mkdir()
    mx.save_safetensors(str(folder / "adapters.safetensors"), trained)
    config = {"fine_tune_type": kind, "num_layers": 2, "lora_parameters": settings}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("bits", [None, 3, 4, 8])
def test_logits_and_sizes(checkpoint, dtype, bits):
    folder = checkpoint(dtype=dtype, bits=bits)
    weights = load(folder, dtype)
    np.testing.assert_array_equal(logits(weights.module), logits(stock(folder)))
    assert weights.parameters == sum(array.size for array in read_weights(checkpoint()).values())
    assert weights.nbytes == locate(folder).weight_bytes(dtype)
    assert load(folder).nbytes == locate(folder).weight_bytes("float32")


@pytest.mark.parametrize(
    ("mode", "group", "bits"), [("mxfp4", 32, 4), ("nvfp4", 16, 4), ("mxfp8", 32, 8)]
)
def test_floating_point_quantisation(folder, edit, mode, group, bits):
    model = tiny.build_model()
    nn.quantize(model, group, bits, mode=mode)
    save_weights(folder, dict(tree_flatten(model.parameters())))
    edit("config.json", quantization={"mode": mode, "group_size": group, "bits": bits})
    assert locate(folder).quantization == mode
    np.testing.assert_array_equal(logits(load(folder).module), logits(model))


def test_awq(folder, edit):
    weights = read_weights(folder)
    name = "model.layers.0.mlp.up_proj"
    rows, columns = weights.pop(f"{name}.weight").shape
    packed = np.random.default_rng(0).integers(2**31, size=(columns, rows // 8), dtype=np.int32)
    weights[f"{name}.qweight"] = mx.array(packed)
    weights[f"{name}.scales"] = mx.full((columns // 32, rows), 0.02)
    save_weights(folder, weights)
    edit("config.json", quantization_config={"quant_method": "awq", "bits": 4, "group_size": 32})
    np.testing.assert_array_equal(logits(load(folder).module), logits(stock(folder)))


def test_casting_spares_what_the_model_protects(checkpoint):
    module = load(checkpoint("deepseek_v3"), "bfloat16").module
    parameters = tree_flatten(module.parameters())
    spared = [name for name, array in parameters if array.dtype != mx.bfloat16]
    assert spared == ["model.layers.1.mlp.gate.e_score_correction_bias"]


def test_casting_does_not_hold_both_copies(checkpoint):
    folder = checkpoint(num_hidden_layers=24)
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    weights = load(folder, "bfloat16")
    assert mx.get_peak_memory() - before < 1.3 * weights.nbytes


def test_prepare_comes_before_any_weight_is_read(checkpoint):
    folder, used = checkpoint(num_hidden_layers=24), []
    before = mx.get_active_memory()
    weights = load(folder, prepare=lambda module: used.append(mx.get_active_memory() - before))
    assert used[0] < weights.nbytes / 20


def test_weights_that_do_not_match_the_config(folder, edit):
    edit("config.json", num_hidden_layers=30)
    with pytest.raises(LoadError, match=r"^[^\n]{,500}may not match[^\n]*$"):
        load(folder)


@pytest.mark.parametrize(
    "prefix", ["model.text_model.", "language_model.", "language_model.model."]
)
def test_the_language_model_inside_an_unknown_vision_model(checkpoint, tmp_path, prefix):
    plain = checkpoint(tie_word_embeddings=False)
    weights = {name.replace("model.", prefix): array for name, array in read_weights(plain).items()}
    save_weights(tmp_path, {**weights, "model.vision_model.weight": mx.ones(4)})
    text = locate(plain).config
    del text["tie_word_embeddings"]
    config = {"model_type": "idefics3", "text_config": text, "vision_config": {"patch_size": 4}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    module = load(tmp_path).module
    assert locate(tmp_path).has_vision
    assert type(module) is type(stock(plain))
    np.testing.assert_array_equal(logits(module), logits(stock(plain)))


@pytest.mark.parametrize(("kind", "bits"), [("lora", None), ("lora", 4), ("dora", None)])
def test_an_adapter(checkpoint, tmp_path, kind, bits):
    folder = checkpoint(bits=bits)
    adapter = write_adapter(tmp_path / "adapter", stock(folder), kind)
    adapted, plain = load(folder, adapter=adapter), load(folder)
    expected = mlx_lm.load(folder, adapter_path=adapter)[0]
    np.testing.assert_array_equal(logits(adapted.module), logits(expected))
    assert np.abs(logits(adapted.module) - logits(plain.module)).max() > 0.1
    assert adapted.fingerprint != plain.fingerprint


def test_bad_adapters(folder, tmp_path):
    def refused(adapter, cause):
        with pytest.raises(LoadError, match=rf"^[^\n]*{cause}[^\n]*$"):
            load(folder, adapter=adapter)

    refused(tmp_path / "gone", "is not an adapter")
    adapter = write_adapter(tmp_path / "adapter", tiny.build_model(hidden_size=128))
    refused(adapter, "does not fit")
    os.truncate(adapter / "adapters.safetensors", 2000)
    refused(adapter, "cut off")
    (adapter / "adapters.safetensors").rename(adapter / "adapter_model.safetensors")
    refused(adapter, "PEFT")


def test_the_fingerprint_follows_content(checkpoint, folder, edit):
    original = load(checkpoint()).fingerprint
    assert load(folder).fingerprint == original
    prints = [original, load(folder, "float16").fingerprint]
    shutil.copy(checkpoint(seed=1) / "model.safetensors", folder)
    prints.append(load(folder).fingerprint)
    edit("config.json", rope_theta=500.0)
    prints.append(load(folder).fingerprint)
    assert len(set(prints)) == 4


def test_a_large_file_changed_anywhere_has_a_new_identity(tmp_path):
    path = tmp_path / "model.safetensors"
    path.touch()
    os.truncate(path, 1 << 26)
    os.utime(path, (0, 0))
    before = files.identity(path)
    with path.open("r+b") as file:
        file.seek(5 << 20)
        file.write(b"1")
    assert files.identity(path) != before


def test_real_gpt2():
    source = locate(tiny.GPT2)
    tokenizer, weights = load_tokenizer(source), load_weights(source, dtype="float32")
    prompt = mx.array([tokenizer.encode("One, two, three, four,")])
    assert tokenizer.decode([weights.module(prompt)[0, -1].argmax().item()]) == " five"
    assert (source.context_length, weights.parameters) == (1024, 124_439_808)
