"""Hub ids, against a hub of our own on the loopback interface."""

import json
import os
import shutil
import subprocess
import sys

import huggingface_hub
import pytest
from huggingface_hub import constants
from numpy.testing import assert_allclose

import mlxrt
from mlxrt.checkpoints.finding import locate, on_disk
from mlxrt.errors import LoadError, OutOfMemory
from tests.loading import recorded
from tests.mock_hub import REPOSITORY
from tests.retrieval import checkpoints, variants
from tests.retrieval.test_families import logits, vectors


def refusal(name=REPOSITORY):
    with pytest.raises(LoadError) as caught:
        locate(name, progress=False)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def test_only_what_is_needed_is_downloaded_and_only_once(hub, capfd):
    needed = set(hub.files)
    extras = "README.md pytorch_model.bin consolidated.safetensors onnx/config.json"
    hub.files |= {name: name.encode() for name in [*extras.split(), "trainer_state.json"]}
    source = locate(REPOSITORY, progress=False)
    assert sorted(hub.served) == sorted(needed)
    assert (source.path / "model.safetensors").read_bytes() == hub.files["model.safetensors"]
    assert capfd.readouterr() == ("", "")

    hub.requests.clear()
    assert locate(REPOSITORY) == source
    assert on_disk() == [source]
    assert hub.requests == []


def test_progress_goes_to_stderr_and_the_download_then_works_offline(hub, tmp_path):
    script = f"""
from huggingface_hub import constants
from mlxrt.checkpoints import hub, hub_cache
folder = hub.download({REPOSITORY!r}, progress=True, budget=None, check=id)
constants.HF_HUB_OFFLINE = True
assert hub_cache.model({REPOSITORY!r}) == folder
"""
    environment = hub.environment | {"TQDM_POSITION": "-1"}
    result = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True
    )
    assert (result.returncode, result.stdout) == (0, ""), result.stderr
    bars = {line.partition(":")[0] for line in result.stderr.splitlines() if "%" in line}
    assert "100%" in result.stderr and bars == {REPOSITORY}


def test_an_unknown_repository(hub):
    assert "check the spelling" in refusal("acme/typo")


def test_a_gated_repository(hub):
    hub.refusal = 403, {"X-Error-Code": "GatedRepo"}
    assert f"gated: accept its terms at {hub.url}/{REPOSITORY}" in refusal()


def test_no_network(hub):
    hub.shutdown()
    hub.server_close()
    assert "check the network" in refusal()


def test_offline_mode_without_the_model(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "HF_HUB_OFFLINE" in refusal()


@pytest.mark.parametrize("name", ["model.safetensors", "chat_template.jinja"])
def test_a_cut_off_download_is_not_taken_for_a_model_and_can_be_finished(hub, name):
    hub.cut_off = name
    assert "try again" in refusal()
    assert on_disk() == []
    hub.cut_off = None
    assert (locate(REPOSITORY, progress=False).path / name).read_bytes() == hub.files[name]


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (["tiny-Q4_K_M.gguf", "config.json"], "GGUF"),
        (["pytorch_model.bin", "config.json"], "no model*.safetensors"),
        (["adapter_config.json", "adapters.safetensors"], "is an adapter"),
    ],
)
def test_other_formats_are_refused_before_any_download(hub, files, cause):
    hub.files = dict.fromkeys(files, b"{}")
    assert cause in refusal()
    assert hub.served == []


@pytest.mark.parametrize(
    ("config", "cause"),
    [({"model_type": "bert"}, "'bert'"), ({"model_file": "own.py"}, "--trust-remote-code")],
)
def test_a_model_that_will_not_run_is_refused_before_its_weights_come(hub, config, cause):
    hub.files["config.json"] = json.dumps(config).encode()
    assert cause in refusal()
    assert "model.safetensors" not in hub.served


def test_a_model_too_large_is_refused_before_any_download(hub):
    with pytest.raises(OutOfMemory, match="--memory-limit") as caught:
        locate(REPOSITORY, budget=1000)
    assert caught.value.needed == len(hub.files["model.safetensors"])
    assert hub.served == []


def test_a_table_that_stays_on_disk_need_not_fit_in_memory(hub, tmp_path):
    record = recorded.read()["qwen4_moe_text/saved"]
    folder = recorded.write_checkpoint(tmp_path, record)
    hub.files = {file.name: file.read_bytes() for file in folder.iterdir()}
    index = {"weight_map": dict.fromkeys(record["shapes"], "model.safetensors")}
    hub.files["model.safetensors.index.json"] = json.dumps(index).encode()
    assert locate(REPOSITORY, budget=len(hub.files["model.safetensors"]) - 400_000).tensors


def test_a_damaged_cache_says_what_to_delete(hub, tmp_path):
    weights = (locate(REPOSITORY, progress=False).path / "model.safetensors").resolve()
    weights.chmod(0o600)
    os.truncate(weights, 5000)
    folder = tmp_path / "hub" / "models--acme--tiny"
    assert f"delete {folder} " in refusal()
    assert on_disk() == []
    shutil.rmtree(folder)
    assert locate(REPOSITORY, progress=False).architecture == "llama"


def test_only_language_models_are_listed(hub):
    config = locate(REPOSITORY, progress=False).path / "config.json"
    config.unlink()
    config.write_text('{"model_type": "bert"}')
    assert on_disk() == []


def test_the_index_says_which_weights_to_download(hub):
    hub.files["weights.safetensors"] = hub.files["model.safetensors"]
    index = {"weight_map": {"model.norm.weight": "weights.safetensors"}}
    hub.files["model.safetensors.index.json"] = json.dumps(index).encode()
    assert locate(REPOSITORY, progress=False).tensors
    assert [name for name in hub.served if name.endswith("safetensors")] == ["weights.safetensors"]


def test_gptq_is_refused_before_its_weights_are_downloaded(hub):
    config = json.loads(hub.files["config.json"]) | {
        "quantization_config": {"quant_method": "gptq"}
    }
    hub.files["config.json"] = json.dumps(config).encode()
    assert "quantised with gptq" in refusal()
    assert "model.safetensors" not in hub.served


def test_a_head_beside_the_weights_is_downloaded_with_them(hub):
    hub.files["mtp.safetensors"] = b"a head"
    assert (locate(REPOSITORY, progress=False).path / "mtp.safetensors").read_bytes() == b"a head"


def test_a_trained_drafter_needs_no_tokenizer_and_is_listed_as_no_model(hub):
    config = {"model_type": "laguna", "architectures": ["DFlash2DraftModel"]}
    hub.files = {"model.safetensors": hub.files["model.safetensors"]}
    hub.files["config.json"] = json.dumps(config).encode()
    assert "DFlash2" in refusal() and hub.served == ["config.json"]

    shutil.rmtree(constants.HF_HUB_CACHE)
    hub.files["config.json"] = hub.files["config.json"].replace(b"laguna", b"qwen3")
    source = locate(REPOSITORY, progress=False, drafter=True)
    hub.requests.clear()
    assert locate(REPOSITORY, drafter=True) == source
    assert hub.requests == on_disk() == []


def cache_as_transformers_does(hub):
    """It asks for its own files one by one, so the cache has no listing of the others."""
    for name in hub.files:
        if name in ("config.json", "model.safetensors") or name.startswith(("token", "chat")):
            huggingface_hub.hf_hub_download(REPOSITORY, name)
    hub.requests.clear()


def test_an_embedder_comes_with_its_modules_even_if_it_was_cached_without(hub, tmp_path):
    hub.publish(checkpoints.write_embedder(tmp_path, "xlm-roberta"))
    found = locate(REPOSITORY, progress=False, retrieval=True)
    assert all((found.path / name).is_file() for name in hub.files)
    assert [(each.task, each.context_length) for each in on_disk()] == [("embed", 64)]
    (found.path / "1_Pooling/config.json").unlink()
    assert (
        locate(REPOSITORY, progress=False, retrieval=True).path / "1_Pooling/config.json"
    ).exists()


def test_embeddinggemma_cached_without_its_dense_layers_gets_them(hub, tmp_path, monkeypatch):
    folder = checkpoints.write_embedder(tmp_path, "gemma")
    hub.publish(folder)
    cache_as_transformers_does(hub)
    assert on_disk() == []
    with monkeypatch.context() as patch:
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        with pytest.raises(LoadError, match="not fully downloaded"):
            mlxrt.Embedder(REPOSITORY)
    assert_allclose(vectors(REPOSITORY), vectors(folder), atol=1e-6)

    (locate(REPOSITORY, retrieval=True).path / "3_Dense/model.safetensors").unlink()
    assert_allclose(vectors(REPOSITORY), vectors(folder), atol=1e-6)


def test_a_reranker_cached_without_its_settings_gets_them_once(hub, tmp_path):
    folder = variants.write(tmp_path, "own-prompt-and-tokens")
    hub.publish(folder)
    cache_as_transformers_does(hub)
    assert_allclose(logits(REPOSITORY), logits(folder), atol=1e-6)
    hub.requests.clear()
    mlxrt.Reranker(REPOSITORY).close()
    assert hub.requests == []


def test_a_cached_reranker_that_has_no_settings_needs_no_hub(hub, tmp_path, monkeypatch):
    folder = checkpoints.write_reranker(tmp_path, "bert")
    hub.publish(folder)
    cache_as_transformers_does(hub)
    with monkeypatch.context() as patch:
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        assert_allclose(logits(REPOSITORY), logits(folder), atol=1e-6)
    assert hub.requests == []

    mlxrt.Reranker(REPOSITORY).close()
    hub.requests.clear()
    mlxrt.Reranker(REPOSITORY).close()
    assert hub.requests == []
