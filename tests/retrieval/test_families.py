"""Every family gives what sentence-transformers gives, as published and as converted."""

import json
import shutil

import mlx.core as mx
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import logit

import mlxrt
from tests.retrieval import checkpoints
from tests.retrieval.checkpoints import QUERY, TEXTS, write_json


def vectors(folder, **options):
    with mlxrt.Embedder(folder, **options) as embedder:
        asked = embedder.embed([QUERY], prompt_name="query")
        return np.vstack([embedder.embed(TEXTS, truncate=True), asked])


def logits(folder):
    calls = [(QUERY, TEXTS), (TEXTS[-1], TEXTS[:1]), (TEXTS[-1][:600], TEXTS[-1:])]
    with mlxrt.Reranker(folder) as reranker:
        rankings = [reranker.rerank(*call, truncate=True) for call in calls]
    assert rankings[0] == sorted(rankings[0], key=lambda ranked: -ranked.score)
    return logit([score for ranking in rankings for _, score in sorted(ranking)])


def cosines(a, b):
    return (a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)


def convert(folder, renamed=lambda name: name, more=()):
    """As for a Mac: quantised, in one file, and without the folders."""
    arrays = {renamed(name): x for name, x in mx.load(str(folder / "model.safetensors")).items()}
    arrays |= more
    for name in [name for name in arrays if arrays[name].ndim == 2]:
        parts = (name.replace("weight", part) for part in ("weight", "scales", "biases"))
        arrays |= zip(parts, mx.quantize(arrays[name], 32, 8), strict=True)
    mx.eval(arrays)
    mx.save_safetensors(str(folder / "model.safetensors"), arrays)
    config = json.loads((folder / "config.json").read_text())
    write_json(folder / "config.json", config | {"quantization": {"group_size": 32, "bits": 8}})
    for module in list(folder.glob("*_*/")):
        shutil.rmtree(module)


@pytest.mark.parametrize("name", checkpoints.EMBEDDERS)
def test_vectors_match(name, tmp_path, reference):
    folder = checkpoints.write_embedder(tmp_path, name)
    assert_allclose(vectors(folder), reference[folder.name], atol=5e-5)
    if dtype := {"modernbert": "float16", "qwen3": "bfloat16"}.get(name):
        assert cosines(vectors(folder, dtype=dtype), reference[folder.name]).min() > 0.99


@pytest.mark.parametrize("name", checkpoints.RERANKERS)
def test_scores_match(name, tmp_path, reference):
    folder = checkpoints.write_reranker(tmp_path, name)
    assert_allclose(logits(folder), reference[folder.name], atol=1e-4)


def test_a_conversion_of_embeddinggemma(tmp_path, reference):
    folder = checkpoints.write_embedder(tmp_path, "gemma")
    files = sorted(folder.glob("*_Dense/model.safetensors"))
    dense = {f"dense.{i}.weight": mx.load(str(f))["linear.weight"] for i, f in enumerate(files)}
    convert(folder, "model.{}".format, dense)
    assert cosines(vectors(folder), reference[folder.name]).min() > 0.999


def test_a_conversion_of_qwen3s_reranker_which_is_a_language_model_too(tmp_path, reference):
    convert(folder := checkpoints.write_reranker(tmp_path, "qwen3"))
    assert_allclose(logits(folder), reference[folder.name], atol=0.1)
    with mlxrt.load(folder) as model:
        assert len(model.generate([5, 6], max_tokens=1, ignore_eos=True).tokens) == 1


@pytest.mark.parametrize(
    ("file", "change", "words"),
    [
        ("1_Pooling/config.json", {"pooling_mode_mean_tokens": True}, "mean . cls pooling"),
        ("1_Pooling/config.json", {"pooling_mode": "weightedmean"}, "weightedmean pooling"),
        ("1_Pooling/config.json", {"include_prompt": False}, "leaves out the prompt"),
        ("1_Pooling/config.json", None, "does not say how its vectors are pooled"),
        ("config.json", {"position_embedding_type": "alibi"}, "alibi position"),
        ("config.json", {"model_type": "mpnet"}, "'mpnet'.*only with these: bert"),
        ("config.json", {"num_hidden_layers": 4}, "config and weights may not match"),
        ("modules.json", [{"type": "x.SpladePooling", "path": ""}], "SpladePooling module"),
    ],
)
def test_a_variant_that_would_give_other_numbers_is_refused(folder, file, change, words):
    content = json.loads((folder / file).read_text())
    (folder / file).unlink()
    if change:
        write_json(
            folder / file, content + change if isinstance(change, list) else content | change
        )
    with pytest.raises(mlxrt.LoadError, match=words):
        mlxrt.Embedder(folder)


def test_a_model_for_another_task_is_refused(folder, checkpoint):
    with pytest.raises(mlxrt.LoadError, match=r"is an embedding model.*mlxrt\.Embedder"):
        mlxrt.load(folder)
    with pytest.raises(mlxrt.LoadError, match="is an embedding model, and this needs a reranker"):
        mlxrt.Reranker(folder)
    with pytest.raises(mlxrt.LoadError, match="is a language model, and this needs an embedding"):
        mlxrt.Embedder(checkpoint())


def test_without_the_extra_the_error_says_what_to_install(folder, monkeypatch):
    monkeypatch.setattr("mlxrt.retrieval.modules.find_spec", lambda name: None)
    with pytest.raises(mlxrt.LoadError, match=r"pip install .*'mlx-vlm"):
        mlxrt.Embedder(folder)
