"""Each family packs, in the tier expected, and gives stock mlx-lm's logits."""

import mlx.core as mx
import numpy as np
import pytest
from mlx.utils import tree_flatten
from mlx_lm.models.cache import QuantizedKVCache
from mlx_lm.tuner.utils import linear_to_lora_layers

from mlxrt.errors import InvalidArgument, LoadError
from mlxrt.forward.packed import pack
from tests import tiny
from tests.forward.harness import cache_free, compare, distance, feed, to_numpy

FAMILIES = {
    "routed": "llama qwen2 qwen3 qwen3_moe gemma3_text gemma3n gemma4_text ministral3 phi3 gpt_oss "
    "glm4_moe gpt2 plamo3",
    "hybrid": "qwen3_5 qwen3_next lfm2 mamba2 granitemoehybrid nemotron_h falcon_h1",
    "split": "gemma2 deepseek_v3 kimi_linear minimax_m3_vl",
    "serial": "gpt_bigcode",
}


@pytest.mark.parametrize(
    ("architecture", "tier"), [(a, tier) for tier, names in FAMILIES.items() for a in names.split()]
)
def test_family_matches_its_solo_logits(architecture, tier):
    model = tiny.build_model(architecture)
    packed = pack(model, fingerprint=None)
    error, control = compare(model, packed)
    assert packed.tier == tier, packed.reason
    assert error < 1e-4
    assert control > 0.1


@pytest.mark.parametrize(("architecture", "bits"), [("qwen3_5", None), ("deepseek_v3", 4)])
def test_adapters_apply_to_hoisted_projections(architecture, bits):
    model = tiny.build_model(architecture, bits=bits)
    before = cache_free(model, [5, 6, 7])
    linear_to_lora_layers(model, 2, {"rank": 4, "scale": 2.0, "dropout": 0.0})
    random = np.random.default_rng(0)
    trained = [
        (name, mx.array(random.normal(0, 0.1, array.shape).astype(np.float32)))
        for name, array in tree_flatten(model.parameters())
        if name.endswith("lora_b")
    ]
    model.load_weights(trained, strict=False).eval()
    assert distance(before, cache_free(model, [5, 6, 7])) > 0.1
    packed = pack(model, fingerprint=None)
    assert packed.tier != "serial"
    assert compare(model, packed)[0] < 1e-4


def test_packing_leaves_the_model_as_it_was():
    model = tiny.build_model("qwen3_5")
    classes, before = [type(m) for m in model.modules()], cache_free(model, [5, 6, 7])
    packed = pack(model, fingerprint=None)
    feed(packed, {packed.store.new(): [5, 6]})
    assert [type(m) for m in model.modules()] == classes
    assert distance(before, cache_free(model, [5, 6, 7])) == 0


@pytest.mark.parametrize("bits", [8, 4])
def test_quantised_kv_matches_mlx_lms_quantised_cache(bits):
    model = tiny.build_model("llama", num_hidden_layers=1)  # so that both round the same keys
    packed = pack(model, fingerprint=None, kv_bits=bits)
    ours = [packed.store.new() for _ in range(2)]
    stock = [[QuantizedKVCache(32, bits)] for _ in range(2)]
    for step in ([range(5, 35), range(50, 55)], [[7], [8, 9]], [[10], [11]]):
        logits = feed(packed, dict(zip(ours, step, strict=True)))
        for row, cache, tokens in zip(logits, stock, step, strict=True):
            assert distance(row, to_numpy(model(mx.array([list(tokens)]), cache)[0, -1])) < 1e-2
    assert ours[0].slab is ours[1].slab


@pytest.mark.parametrize("architecture", ["gpt_oss", "gemma4_text", "qwen3_5", "gemma2"])
def test_quantised_kv_keeps_the_tier_with_sinks_shared_kv_and_mixers(architecture):
    model = tiny.build_model(architecture)
    packed = pack(model, fingerprint=None, kv_bits=8)
    error, control = compare(model, packed)
    assert packed.tier in (
        tier for tier, names in FAMILIES.items() if architecture in names.split()
    )
    assert 1e-4 < error < 0.25 * control


@pytest.mark.parametrize(
    ("architecture", "overrides", "cause"),
    [("mamba2", {}, "no plain keys"), ("llama", {"head_dim": 48}, r"head sizes, \[48\]")],
)
def test_loading_says_why_a_model_cannot_have_kv_bits(architecture, overrides, cause):
    with pytest.raises(LoadError, match=cause):
        pack(tiny.build_model(architecture, **overrides), fingerprint=None, kv_bits=8)


def test_other_bit_widths_are_refused():
    with pytest.raises(InvalidArgument, match="4 or 8"):
        pack(tiny.build_model(), fingerprint=None, kv_bits=5)
