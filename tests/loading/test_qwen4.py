"""Qwen4 gives the logits of transformers and of mlx-vlm, with each feature of the engine."""

import copy
import json
import re
import shutil

import mlx.core as mx
import numpy as np
import pytest
from numpy.testing import assert_allclose

import mlxrt
from mlxrt.checkpoints import files
from mlxrt.checkpoints.checkpoint import NGRAM_TABLE
from mlxrt.checkpoints.finding import locate
from mlxrt.loading.weights import load_weights
from tests.engine.support import engine_of, greedy, held_engine, ids, settled
from tests.engine.test_adapters import write_peft
from tests.loading import recorded
from tests.loading.recorded import TOKENS
from tests.vision import seeing

RECORDS = recorded.read()
WITH_TABLE = "qwen4_moe_text/saved"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    record = copy.deepcopy(RECORDS[WITH_TABLE])
    record["config"]["max_position_embeddings"] = 1024
    return recorded.write_checkpoint(tmp_path_factory.mktemp("qwen4"), record)


def last_logits(model, tokens, **options):
    with model.session(**options) as session:
        model.prefill({session: tokens})
        return session.pending.logits


def assert_recorded(logits, case=WITH_TABLE, atol=1e-3):
    expected = RECORDS[case]["logits"]
    assert_allclose(logits[: len(expected)], expected, atol=atol)


@pytest.mark.parametrize("case", ["qwen4/saved", WITH_TABLE])
def test_ragged_sessions_in_shared_passes_past_the_sparse_budget(tmp_path, case, device_settings):
    with mlxrt.load(recorded.write_checkpoint(tmp_path, RECORDS[case])) as model:
        assert model.info.tier == "split"
        first, second, short = model.session(), model.session(), model.session()
        model.prefill({first: TOKENS[:37], second: TOKENS[:90], short: ids(0, 3)})
        model.prefill({first: TOKENS[37:93], second: TOKENS[90:91], short: ids(1, 60)})
        model.prefill({first: TOKENS[93:94], second: TOKENS[91:94], short: [5]})
        for token in TOKENS[94:]:
            model.prefill({first: [token], second: [token], short: [token]})
        assert engine_of(model).packed.compiles
        assert_recorded(first.pending.logits, case)
        assert_recorded(second.pending.logits, case)


def test_a_decode_step_reads_no_more_keys_in_a_longer_context(saved, monkeypatch):
    def attention(queries, keys, *rest, original=mx.fast.scaled_dot_product_attention, **how):
        read.add(keys.shape[2])
        return original(queries, keys, *rest, **how)

    read = set()
    with mlxrt.load(saved, compile=False) as model:
        short, long = model.session(), model.session()
        model.prefill({short: ids(0, 100), long: ids(1, 1000)})
        monkeypatch.setattr(mx.fast, "scaled_dot_product_attention", attention)
        model.prefill({short: [5], long: [5]})
    assert read == {16 + 4}  # the budget, and the block that is not yet whole


def test_in_4_bits_it_matches_mlx_vlm(tmp_path):
    folder = seeing.write_checkpoint(tmp_path, "qwen4_moe", bits=4)
    language = seeing.Reference(folder).model.language_model
    expected = language(mx.array([TOKENS]), cache=language.make_cache()).logits[0, -1]
    with mlxrt.load(folder) as model:
        assert model.info.quantization == "4-bit"
        assert_allclose(last_logits(model, TOKENS), expected, atol=1e-3)


def test_a_table_of_several_times_the_limit_stays_on_disk(tmp_path):
    limit = 24 << 20
    record = copy.deepcopy(RECORDS[WITH_TABLE])
    record["config"]["ngram_vocab_size_base"] = 100_000
    for name, shape in record["shapes"].items():
        if NGRAM_TABLE in name:
            shape[0] = 210_000
    for name in record.pop("integers"):  # they are made again from the config
        del record["shapes"][name]
    folder = recorded.write_checkpoint(tmp_path, record)
    assert (folder / "model.safetensors").stat().st_size > 4 * limit
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    with mlxrt.load(folder, memory_limit=limit) as model:
        assert len(model.generate(TOKENS, **greedy(8)).tokens) == 8
    assert mx.get_peak_memory() - before < limit


def test_a_table_that_is_cut_fails_the_request(saved, tmp_path):
    folder = shutil.copytree(saved, tmp_path / "model")
    with mlxrt.load(folder) as model:
        (folder / "model.safetensors").write_bytes(b"")
        with pytest.raises(mlxrt.MlxrtError, match=r"model\.safetensors"):
            model.generate(TOKENS, max_tokens=1)


def test_prefix_hits_drafts_and_grammars_change_no_token(saved):
    prompts = [TOKENS, [*TOKENS[:40], *TOKENS[:30]], ids(3, 21)]
    options = [greedy(12), greedy(12), {"max_tokens": 8, "seed": 1, "regex": "[a-z]{40}"}]
    with mlxrt.load(saved, speculation="off", prefix_cache_limit=0) as model:
        expected = [model.generate(p, **o).tokens for p, o in zip(prompts, options, strict=True)]
    with mlxrt.load(saved, draft_model=saved, speculation="draft-model") as model:
        model.generate(TOKENS[:60], max_tokens=1)
        with held_engine():
            streams = [model.stream(p, **o) for p, o in zip(prompts, options, strict=True)]
        replies = [stream.result() for stream in streams]
        assert any(step.draft_tokens for step in settled(model).recent)
    assert [reply.tokens for reply in replies] == expected
    assert replies[0].usage.cached_tokens >= 56


def test_a_saved_session_and_the_disk_cache_go_on(saved, tmp_path):
    with mlxrt.load(saved, cache_dir=tmp_path / "cache") as model:
        session = model.session()
        model.prefill({session: TOKENS[:71]})
        session.save(tmp_path / "session")
        expected = model.generate(TOKENS * 4, **greedy(4)).tokens
    with mlxrt.load(saved, cache_dir=tmp_path / "cache") as model:
        session = model.load_session(tmp_path / "session")
        model.prefill({session: TOKENS[71:]})
        assert_recorded(session.pending.logits)
        reply = model.generate(TOKENS * 4, **greedy(4))
    assert reply.tokens == expected
    assert reply.usage.cached_tokens > 300


def test_quantised_kv_stays_near(tmp_path):
    folder = seeing.write_checkpoint(tmp_path, "qwen4_moe")  # its heads are wide enough
    with mlxrt.load(folder, kv_bits=8) as model:
        quantised = last_logits(model, TOKENS[:19])
        assert np.isfinite(last_logits(model, TOKENS)).all()
    with mlxrt.load(folder) as model:
        assert 0 < np.abs(quantised - last_logits(model, TOKENS[:19])).max() < 0.2


def test_an_adapter_matches_its_merged_weights(saved, tmp_path):
    merged = load_weights(locate(saved), dtype="float32").module
    linear = merged.layers[1].self_attn.q_proj
    outputs, inputs = linear.weight.shape
    random = np.random.default_rng(0)
    a, b = (mx.array(random.normal(0, 0.1, shape)) for shape in ((4, inputs), (outputs, 4)))
    linear.weight += 2 * b @ a
    path = "model.layers.1.self_attn.q_proj"
    adapter = write_peft(tmp_path, {f"{path}.lora_A.weight": a, f"{path}.lora_B.weight": b})
    with mlxrt.load(saved, adapters={"a": adapter}) as model:
        adapted = last_logits(model, TOKENS, adapter="a")
        assert_recorded(last_logits(model, TOKENS))
    assert_allclose(adapted, merged(mx.array([TOKENS]))[0, -1], atol=1e-3)


def test_the_layout_of_mlx_lms_forks(saved, tmp_path):
    """Their norms hold the one that transformers adds, and a mixer's two products are joined."""
    folder = shutil.copytree(saved, tmp_path / "model")
    tensors = mx.load(str(saved / "model.safetensors"))
    for name in list(tensors):
        if re.search(r"\.([qk]_(layer)?norm|hc_norm|norm_(key|query|conv))\.", name):
            tensors[name] += 1
        if "block_inject_weight" in name:
            down = name.replace("block_inject_weight", "input_mix_weight_down")
            tensors[down] = mx.concatenate([tensors[down], tensors.pop(name)])
    mx.save_safetensors(str(folder / "model.safetensors"), tensors)
    with mlxrt.load(folder) as model:
        assert_recorded(last_logits(model, TOKENS))


def test_a_template_that_is_kept_aside_is_found(saved, tmp_path):
    folder = shutil.copytree(saved, tmp_path / "model")
    aside = folder / files.TEMPLATE_ASIDE
    aside.parent.mkdir(exist_ok=True)
    (folder / "chat_template.jinja").rename(aside)
    with mlxrt.load(folder) as model, mlxrt.load(saved) as plain:
        assert model.count_tokens("hello") == plain.count_tokens("hello")


def test_a_setting_that_is_not_implemented_is_refused(saved, tmp_path):
    folder = shutil.copytree(saved, tmp_path / "model")
    config = RECORDS[WITH_TABLE]["config"] | {"indexer_kv_heads": 2}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(mlxrt.LoadError, match="indexer_kv_heads = 2"):
        mlxrt.load(folder)
