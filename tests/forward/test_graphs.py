"""The work in a pass, counted in graph ops, which is the proxy here for Metal's dispatches."""

import importlib

import mlx.core as mx
import pytest
from mlx_lm.models.cache import make_prompt_cache

from mlxrt.forward.packed import PackedModel, pack
from mlxrt.forward.patching.hooks import Packing
from mlxrt.forward.segment import Segment
from mlxrt.forward.structure import ModelStructure
from tests import tiny
from tests.architectures import config_for
from tests.forward.harness import feed, ops


def decode_ops(packed, caches):
    tokens = mx.array([5] * len(caches))
    output = packed.run([Segment(cache, 1) for cache in caches], tokens)
    return ops(output.logits, *output.state)


@pytest.mark.parametrize("architecture", ["llama", "gemma3_text", "qwen3_5", "deepseek_v3"])
@pytest.mark.parametrize("lengths", [[9], [9] * 8, [9] * 32, range(2, 10)], ids=len)
def test_a_decode_step_has_no_more_ops_than_mlx_lms(architecture, lengths):
    model = tiny.build_model(architecture)
    packed = pack(model, fingerprint=None)
    prompts = {packed.store.new(): [5] * length for length in lengths}
    feed(packed, prompts)
    stock = make_prompt_cache(model)
    mx.eval(model(mx.array([[5] * 9]), cache=stock))
    if len(prompts) > 1:
        stock = [cache.merge([cache] * len(prompts)) for cache in stock]
    tokens = mx.array([[5]] * len(prompts))
    for _ in range(2):
        ours, theirs = decode_ops(packed, prompts), ops(model(tokens, cache=stock).squeeze(1))
    assert ours.total() <= theirs.total() + 1  # we give the tokens their second axis


@pytest.mark.parametrize("architecture", ["qwen3_5", "deepseek_v3"])
def test_a_mixers_projections_run_once_however_many_segments_there_are(architecture):
    packed = pack(tiny.build_model(architecture, bits=4), fingerprint=None)

    def products(segments):
        caches = [packed.store.new() for _ in range(segments)]
        output = packed.run([Segment(c, 2) for c in caches], mx.array([5, 6] * segments))
        return ops(output.logits)["QuantizedMatmul"]

    # DeepSeek's second query projection and the two on its latent keys are not the mixer's ends.
    inner = 0 if architecture == "qwen3_5" else 3 * 2
    assert 0 < products(1) == products(4) - 3 * inner


def test_rows_without_logits_skip_the_head_and_the_last_mlp():
    model = tiny.build_model(vocab_size=50_000, intermediate_size=20_000, num_hidden_layers=1)
    packed = pack(model, fingerprint=None)
    mx.synchronize()
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    feed(packed, {packed.store.new(): [5] * 64, packed.store.new(): [6] * 64})
    assert mx.get_peak_memory() - before < 128 * 20_000 * 4 / 4


def test_work_that_a_model_ties_to_its_cache_is_evaluated_with_the_pass():
    model = tiny.build_model("qwen3_5")
    trunk = model.language_model.model

    class Sends(type(trunk)):
        def __call__(self, inputs, cache=None, input_embeddings=None):
            hidden = super().__call__(inputs, cache)
            cache[0][0] = mx.depends(cache[0][0], mx.arctan(hidden))
            cache[1].keys = mx.depends(cache[1].keys, mx.cosh(hidden))
            return hidden

    trunk.__class__ = Sends
    packed = pack(model, fingerprint=None)
    assert packed.tier == "hybrid"
    found = ops(*packed.run([Segment(packed.store.new(), 2, 0)], mx.array([5, 6])).state)
    assert found["ArcTan"] == found["Cosh"] == 1


@pytest.mark.parametrize(
    ("architecture", "overrides", "tokens"),
    [
        ("llama", {}, 1),
        ("qwen3_moe", {"num_experts": 512, "num_experts_per_tok": 10}, 205),
        ("gpt_oss", {"num_local_experts": 128, "num_experts_per_tok": 4}, 128),
    ],
)
def test_a_chunk_gives_each_expert_four_rows(architecture, overrides, tokens):
    module = importlib.import_module(f"mlx_lm.models.{architecture}")
    model = module.Model(module.ModelArgs.from_dict(config_for(architecture, **overrides)))
    assert PackedModel(ModelStructure(model), Packing("routed", True)).min_prefill_chunk == tokens
