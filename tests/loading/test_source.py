"""Folders, and what is known of a checkpoint before it is loaded."""

import json
import os

import pytest

from mlxrt.checkpoints import config
from mlxrt.checkpoints.finding import locate
from mlxrt.errors import InvalidArgument, LoadError
from mlxrt.system import device


def refusal(model):
    with pytest.raises(LoadError) as caught:
        locate(model)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def test_a_folder_is_described(checkpoint):
    folder = checkpoint(bits=4, dtype="bfloat16")
    source = locate(folder)
    assert (source.name, source.architecture) == (str(folder), "llama")
    assert (source.quantization, source.stored_dtype) == ("4-bit", "bfloat16")
    assert (source.context_length, source.has_vision) == (4096, False)
    assert source.disk_bytes == sum(file.stat().st_size for file in folder.iterdir())


@pytest.mark.parametrize("name", ["./gone", "/no/such/place", "a/b/c", "~nobody-here/x", "a b"])
def test_a_missing_folder(name):
    assert "there is no folder" in refusal(name)


@pytest.mark.parametrize("model", ["", "  ", None, 3])
def test_what_is_not_a_name(model):
    with pytest.raises(InvalidArgument):
        locate(model)


def test_gguf_as_a_file_or_in_a_folder(tmp_path):
    file = tmp_path / "tiny.Q4_0.GGUF"
    file.write_bytes(b"GGUF")
    assert "mlxrt runs MLX builds" in refusal(file)
    assert "mlxrt runs MLX builds" in refusal(tmp_path)


def test_a_file_in_place_of_its_folder(folder):
    assert "give the folder" in refusal(folder / "model.safetensors")


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_missing_file(folder, name):
    (folder / name).unlink()
    assert name.rpartition(".")[2] in refusal(folder).partition("has no ")[2]


@pytest.mark.parametrize("length", [0, 4, 100, -1])
def test_truncated_weights(folder, length):
    weights = folder / "model.safetensors"
    os.truncate(weights, length % weights.stat().st_size)
    assert "model.safetensors is cut off or damaged; fetch it again" in refusal(folder)


def test_a_git_lfs_pointer_in_place_of_weights(folder):
    (folder / "model.safetensors").write_text("version 1\noid sha256:00\nsize 5\n")
    assert "git lfs pull" in refusal(folder)


@pytest.mark.parametrize("text", ['{"model_type": ', "[]"])
def test_a_damaged_config(folder, text):
    (folder / "config.json").write_text(text)
    assert "config.json" in refusal(folder)


@pytest.mark.parametrize("model_type", ["bert", "cache", "", None, ["llama"]])
def test_an_unknown_architecture(folder, edit, model_type):
    edit("config.json", model_type=model_type)
    assert f"architecture {model_type!r}" in refusal(folder)


def test_missing_shards_are_seen_and_a_stale_index_is_not_believed(folder):
    def write_index(*names):
        index = {"weight_map": dict(enumerate(names))}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))

    write_index("model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors")
    assert locate(folder).tensors
    write_index("model.safetensors", "model-extra.safetensors")
    assert "lacks some" in refusal(folder)
    write_index()
    (folder / "model.safetensors").rename(folder / "model-00001-of-00002.safetensors")
    assert "lacks some" in refusal(folder)


def scaled(length, kind, factor, original=None):
    rope = {"rope_type": kind, "factor": factor, "original_max_position_embeddings": original}
    return {"max_position_embeddings": length, "rope_scaling": rope}


@pytest.mark.parametrize(
    ("settings", "length"),
    [
        ({"n_positions": 1024}, 1024),
        ({"max_position_embeddings": None, "seq_length": 2048}, 2048),
        ({"max_position_embeddings": 512, "text_config": {"max_position_embeddings": 99}}, 99),
        ({"max_position_embeddings": 512, "text_config": {}}, 512),
        ({"text_config": {"model_type": "gemma3_text"}}, 131072),
        ({"model_type": "mamba2"}, 32768),
        (scaled(32768, "yarn", 4.0, 32768), 131072),
        (scaled(163840, "yarn", 40, 4096), 163840),
        (scaled(131072, "llama3", 32.0, 8192), 131072),
        (scaled(131072, "linear", 8.0), 131072),
        (scaled(4096, "dynamic", 2.0), 8192),
    ],
)
def test_context_length(settings, length):
    assert config.context_length(settings) == length


def test_a_cpu_computes_in_float32_where_that_fits(checkpoint):
    source = locate(checkpoint(dtype="bfloat16"))
    assert source.choose_dtype(None, 2**30) == ("float32" if device.is_cpu() else "bfloat16")
    assert source.choose_dtype(None, source.weight_bytes("float32")) == "bfloat16"
    assert source.choose_dtype("float16", 2**30) == "float16"
    with pytest.raises(InvalidArgument, match="bfloat16, not 'int8'"):
        source.choose_dtype("int8", 2**30)
