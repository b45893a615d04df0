"""Projections of one input run as one product, on weights that are still held once."""

import gc

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx_lm.models.cache import make_prompt_cache

import mlxrt
from mlxrt.forward.optimise import fusion
from mlxrt.forward.packed import pack
from mlxrt.forward.segment import Segment
from tests import tiny
from tests.forward.harness import cache_free, compare, distance, feed, ops

PRODUCTS = ("QuantizedMatmul", "GatherQMM")


def products_saved(model, tokens):
    packed = pack(model, fingerprint=None)
    output = packed.run([Segment(packed.store.new(), tokens, tokens)], mx.array([5] * tokens))
    ours = ops(output.logits)
    theirs = ops(model(mx.array([[5] * tokens]), cache=make_prompt_cache(model)))
    return [(theirs[kind] - ours[kind]) / len(model.layers) for kind in PRODUCTS]


@pytest.mark.parametrize(
    ("architecture", "tokens", "saved"),
    [
        ("llama", 1, [3, 0]),
        ("llama", 40, [0, 0]),
        ("qwen3_moe", 1, [2, 1]),
        ("qwen3_moe", 40, [0, 0]),
        ("gpt_oss", 3, [2, 1]),
    ],
)
def test_few_tokens_take_fewer_products(architecture, tokens, saved):
    assert products_saved(tiny.build_model(architecture, bits=4), tokens) == saved


@pytest.mark.parametrize("architecture", ["qwen3_moe", "gpt_oss"])
def test_experts_that_are_sorted_but_not_filled_give_mlx_lms_logits(architecture):
    experts = {"num_experts": 32, "num_local_experts": 32, "num_experts_per_tok": 4}
    model, stock = (tiny.build_model(architecture, bits=4, **experts) for _ in range(2))
    packed, tokens = pack(model, fingerprint=None), range(5, 25)
    logits = feed(packed, {packed.store.new(): tokens}, logits=len(tokens))
    assert distance(logits, cache_free(stock, tokens)) < 1e-3


def test_projections_of_unlike_bits_stay_apart():
    model = tiny.build_model()

    def bits(path, module):
        eight = path.endswith(("v_proj", "up_proj"))
        return hasattr(module, "to_quantized") and {"group_size": 32, "bits": 8 if eight else 4}

    nn.quantize(model, class_predicate=bits)
    assert products_saved(model, 1) == [1, 0]
    assert compare(model, pack(model, fingerprint=None))[0] < 1e-3


@pytest.mark.parametrize("architecture", ["llama", "qwen3_moe"])
def test_weights_are_held_once_and_keep_their_values(architecture):
    sizes = {"intermediate_size": 2048, "moe_intermediate_size": 512}
    model = tiny.build_model(architecture, **sizes)
    logits = cache_free(model, [5, 6, 7])
    weights = sum(array.nbytes for _, array in nn.utils.tree_flatten(model.parameters()))
    mx.synchronize()
    before = mx.get_active_memory()
    both = [pack(model, fingerprint=None) for _ in range(2)]
    mx.synchronize()
    assert mx.get_active_memory() - before < weights / 10
    assert distance(cache_free(model, [5, 6, 7]), logits) == 0
    assert all(compare(model, packed)[0] < 1e-4 for packed in both)


def test_weights_that_were_replaced_are_stacked_anew():
    model = tiny.build_model()
    pack(model, fingerprint=None)
    model.layers[0].mlp.up_proj.weight = model.layers[0].mlp.up_proj.weight * 3
    packed = pack(model, fingerprint=None)
    assert packed.tier == "routed"
    assert compare(model, packed)[0] < 1e-4


def test_a_load_stacks_weights_as_it_reads_them(checkpoint, monkeypatch):
    folder = checkpoint(intermediate_size=2048, num_hidden_layers=8)
    gc.collect()
    before, read = mx.get_active_memory(), []
    monkeypatch.setattr(fusion, "give_way", lambda: read.append(mx.get_active_memory() - before))
    with mlxrt.load(folder) as model:
        weights = model.info.weight_bytes
    assert len(read) == 2 * 8  # one stack for attention and one for the MLP, and none made twice
    assert read[0] < weights / 4 and read[-1] < weights


class EitherNorm(nn.Module):
    def __init__(self, norm, offset):
        super().__init__()
        self.weight, self.eps, self.offset = norm.weight, norm.eps, offset

    def __call__(self, x):
        return mx.fast.rms_norm(x, self.offset + self.weight, self.eps)


def test_two_norms_of_one_class_are_judged_each_by_itself():
    model = tiny.build_model()
    for layer in model.layers:
        layer.input_layernorm = EitherNorm(layer.input_layernorm, 1.0)
        layer.post_attention_layernorm = EitherNorm(layer.post_attention_layernorm, 0.0)
    packed = pack(model, fingerprint=None)
    assert packed.tier == "routed"
    assert compare(model, packed)[0] < 1e-4
