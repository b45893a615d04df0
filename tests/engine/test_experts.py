"""A model whose experts stay on disk gives a resident model's logits, within its memory limit."""

import logging
import os
import shutil

import mlx.core as mx
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import mlxrt
from mlxrt.checkpoints.finding import locate
from mlxrt.experts import lookahead, sources
from mlxrt.loading.weights import load_weights
from mlxrt.memory import yielding
from mlxrt.system.pressure import Pressure, Reading
from tests.engine.support import engine_of, greedy, held_engine, ids, settled
from tests.engine.test_adapters import write_peft
from tests.loading import recorded
from tests.vision import seeing

RECORDS = recorded.read()
MANY = {"num_hidden_layers": 8, "num_experts": 64, "moe_intermediate_size": 128}
FAMILIES = {
    "qwen3_moe": MANY,
    "gpt_oss": {
        "num_hidden_layers": 8,
        "num_local_experts": 64,
        "layer_types": ["sliding_attention", "full_attention"] * 4,
    },
    "qwen3_5_moe": MANY,
}


@pytest.fixture(scope="module")
def qwen(checkpoint):
    return checkpoint("qwen3_moe", **MANY)


@pytest.fixture(scope="module")
def qwen4(tmp_path_factory):
    return seeing.write_checkpoint(tmp_path_factory.mktemp("qwen4"), "qwen4_moe", **MANY)


def third_of(folder):
    return locate(folder).weight_bytes("float32") // 3


def mixed_batch(model):
    """A prefix hit, a prompt that drafts, a long one and a sampled one."""
    model.generate(ids(0, 50), max_tokens=1)
    prompts = [ids(0, 50) + ids(1, 9), ids(2, 6) * 5, ids(3, 150), ids(4, 5)]
    options = [greedy(6), greedy(8, speculation="draft-model"), greedy(3), {"seed": 1}]
    with held_engine():
        streams = [
            model.stream(prompt, logprobs=5, **{"max_tokens": 5, "speculation": "off"} | own)
            for prompt, own in zip(prompts, options, strict=True)
        ]
    return [stream.result() for stream in streams]


@pytest.mark.parametrize("family", [*FAMILIES, "qwen4_moe"])
def test_a_third_of_the_memory_gives_the_same_replies(
    checkpoint, qwen4, family, device_settings, caplog
):
    folder = qwen4 if family == "qwen4_moe" else checkpoint(family, **FAMILIES[family])
    drafter = folder.with_name(f"drafter of {folder.name}")
    if not drafter.exists():
        shutil.copytree(checkpoint(), drafter)
        shutil.copy(folder / "tokenizer.json", drafter)
    with mlxrt.load(folder, draft_model=drafter) as model:
        assert not model.info.streamed_bytes
        expected = mixed_batch(model)

    limit = third_of(folder)
    mx.synchronize()
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    with (
        caplog.at_level(logging.WARNING),
        mlxrt.load(folder, draft_model=drafter, memory_limit=limit) as model,
    ):
        replies = mixed_batch(model)
        stats = settled(model)
        assert engine_of(model).packed.compiles
    assert mx.get_peak_memory() - before <= limit
    assert "read from disk as they are needed" in caplog.text
    assert stats.proposed and stats.expert_hits and stats.expert_misses and not stats.faults
    assert replies[0].usage.cached_tokens >= 49
    for reply, resident in zip(replies, expected, strict=True):
        assert reply.tokens == resident.tokens
        found, wanted = ([x.logprob for x in each.logprobs] for each in (reply, resident))
        assert_allclose(found, wanted, atol=1e-4)


def assert_bit_identical(folder, dtype="float32"):
    resident = load_weights(locate(folder), dtype=dtype)
    streamed = load_weights(locate(folder), dtype=dtype, streams_experts=True)
    assert streamed.nbytes < resident.nbytes
    streamed.experts.resize(streamed.experts.least_bytes // 2)
    for tokens in (ids(0, 3), [7], ids(1, 90), [9], ids(2, 3)):
        found, expected = (x.module(mx.array([tokens]) % 250) for x in (streamed, resident))
        assert_array_equal(found.astype(mx.float32), expected.astype(mx.float32))


@pytest.mark.parametrize(
    "case",
    [
        "mixtral/yarn",  # one by one, under other names
        "gpt_oss/yarn-tuned",  # fused, transposed and interleaved
        "granitemoehybrid/saved",  # fused in halves
        "qwen3_5_moe/saved",
        "qwen4_exp/yarn",
        "deepseek_v2/saved",
    ],
)
def test_the_layouts_of_transformers(tmp_path, case):
    assert_bit_identical(recorded.write_checkpoint(tmp_path, RECORDS[case]))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_quantised_experts_in_any_dtype(checkpoint, dtype):
    assert_bit_identical(checkpoint("qwen3_moe", bits=4, dtype="bfloat16"), dtype)


def test_mxfp4_as_gpt_oss_is_published(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("gpt_oss"), tmp_path / "model")
    tensors = mx.load(str(folder / "model.safetensors"))
    for name in [name for name in tensors if name.endswith("experts.down_proj.weight")]:
        experts = name.removesuffix("down_proj.weight")
        for part in ("weight", "bias"):
            pair = [tensors.pop(f"{experts}{each}_proj.{part}") for each in ("gate", "up")]
            tensors[f"{experts}gate_up_proj.{part}"] = mx.stack(pair, 2).flatten(1, 2)
        for projection in (f"{experts}gate_up_proj", f"{experts}down_proj"):
            blocks, scales = mx.quantize(tensors.pop(f"{projection}.weight"), mode="mxfp4")
            tensors[f"{projection}_blocks"] = blocks.view(mx.uint8).reshape(*scales.shape, 16)
            tensors[f"{projection}_scales"] = scales
            tensors[f"{projection}_bias"] = tensors.pop(f"{projection}.bias")
    mx.eval(tensors)
    mx.save_safetensors(str(folder / "model.safetensors"), tensors)
    config = (folder / "config.json").read_text()
    method = '{"quantization_config": {"quant_method": "mxfp4"},'
    (folder / "config.json").write_text(config.replace("{", method, 1))
    assert_bit_identical(folder)


@pytest.mark.parametrize("stored", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("wanted", ["float32", "float16", "bfloat16"])
def test_casts_round_as_mlx_does(stored, wanted):
    stored, wanted = getattr(mx, stored), getattr(mx, wanted)
    values = mx.random.normal((4096,), key=mx.random.key(0)).astype(stored)
    bits = np.array(values.view(mx.uint8)).view(f"u{stored.size}")
    found = sources._cast(bits, sources._FLOATS[stored], sources._FLOATS[wanted])
    assert_array_equal(found.view(np.uint8), values.astype(wanted).view(mx.uint8))


def test_a_chunk_reads_each_expert_once_and_rows_share_their_reads(qwen):
    with mlxrt.load(qwen, expert_pool=1, speculation="off") as model:
        before = settled(model).expert_bytes_read
        model.generate(ids(0, 600), max_tokens=1)
        assert 0 < settled(model).expert_bytes_read - before <= model.info.streamed_bytes

        sessions = [model.session() for _ in range(4)]
        before = settled(model)
        model.prefill({session: [5] for session in sessions})
        after = settled(model)
    uses = after.expert_hits + after.expert_misses - before.expert_hits - before.expert_misses
    assert uses == 8 * 2  # layers, and experts for a token


def test_reading_ahead_saves_misses_and_changes_nothing(qwen, monkeypatch):
    outcomes = []
    for is_on in (False, True):
        monkeypatch.setattr(
            lookahead.Lookahead, "begin_pass", lambda self, _, on=is_on: setattr(self, "is_on", on)
        )
        with mlxrt.load(qwen, expert_pool=1, speculation="off") as model:
            before = settled(model).expert_misses
            tokens = model.generate([5], **greedy(20)).tokens
            outcomes.append((tokens, settled(model).expert_misses - before))
    (plain, all_misses), (ahead, fewer_misses) = outcomes
    assert plain == ahead
    assert fewer_misses < 0.8 * all_misses


def test_the_slower_way_is_only_tried_now_and_then(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(lookahead.time, "perf_counter", lambda: now[0])
    for seconds_with, share in ((0.5, 60), (2.0, 5)):
        trial = lookahead.Lookahead()
        passes_with = 0
        for _ in range(64):
            trial.begin_pass(8)
            now[0] += seconds_with if trial.is_on else 1.0
            passes_with += trial.is_on
            trial.end_pass()
        assert abs(passes_with - share) <= 1


def test_the_pool_gives_way_to_a_long_context_and_to_pressure(qwen):
    with mlxrt.load(qwen, memory_limit=third_of(qwen), speculation="off") as model:
        expected = model.generate([5], **greedy(4)).tokens
        full = settled(model).expert_pool_bytes
        with model.session() as session:
            model.prefill({session: ids(0, model.context_length * 3 // 4)})
            assert settled(model).expert_pool_bytes < full

        def squeeze(engine):
            yielding.follow(engine.budget, Reading(Pressure.WARNING, 0))
            least = engine.ledger.expert_bytes
            yielding.follow(engine.budget, None)
            return least

        assert model._backend.call(squeeze) == 0
        assert model.generate([5], **greedy(4)).tokens == expected
        assert settled(model).expert_pool_bytes == full


def test_a_changed_file_fails_requests_and_a_replaced_one_does_not(qwen, checkpoint, tmp_path):
    folder = shutil.copytree(qwen, tmp_path / "model")
    file = folder / "model.safetensors"
    with mlxrt.load(folder, expert_pool=1, prefix_cache_limit=0) as model:
        expected = model.generate([5], **greedy(4)).tokens
        held = file.rename(tmp_path / "held")
        shutil.copy(checkpoint() / "model.safetensors", file)
        assert model.generate([5], **greedy(4)).tokens == expected
        os.truncate(held, held.stat().st_size // 2)
        for _ in range(2):
            with pytest.raises(mlxrt.GenerationError, match="was changed while in use"):
                model.generate(ids(0, 20), **greedy(4))


def test_images_and_an_adapter_on_attention(qwen4, tmp_path):
    path = "model.layers.3.self_attn.o_proj"
    a, b = mx.random.normal((4, 128), key=mx.random.key(0)), mx.full((64, 4), 0.1)
    linear = load_weights(locate(qwen4), dtype="float32").module.layers[3].self_attn.o_proj
    a = a[:, : linear.weight.shape[1]]
    adapter = write_peft(tmp_path, {f"{path}.lora_A.weight": a, f"{path}.lora_B.weight": b})
    replies = []
    for pool in (0, 1):
        with mlxrt.load(qwen4, expert_pool=pool, adapters={"a": adapter}) as model:
            assert bool(model.info.streamed_bytes) == bool(pool)
            reply = model.generate("What?", images=seeing.picture(0), adapter="a", **greedy(4))
            replies.append(reply.tokens)
    assert replies[0] == replies[1]


def test_what_cannot_stream_is_refused_by_name(qwen, checkpoint, tmp_path):
    with pytest.raises(mlxrt.OutOfMemory):
        mlxrt.load(qwen, memory_limit=third_of(qwen), expert_pool=0)
    with pytest.raises(mlxrt.OutOfMemory):
        mlxrt.load(qwen, memory_limit=third_of(qwen) // 8)
    with pytest.raises(mlxrt.LoadError, match="dbrx model has its own kind"):
        mlxrt.load(checkpoint("dbrx"), expert_pool=1)
    path = "model.layers.0.mlp.switch_mlp.up_proj"
    factors = {f"{path}.lora_{half}.weight": mx.ones((64, 4, 4)) for half in "AB"}
    with pytest.raises(mlxrt.LoadError, match="changes experts"):
        mlxrt.load(qwen, expert_pool=1, adapters={"a": write_peft(tmp_path, factors)})
