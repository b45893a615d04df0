"""Decode steps replay traces, and a model that a trace would get wrong is left uncompiled."""

import gc

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest

from mlxrt.forward.packed import pack
from mlxrt.forward.segment import Segment
from mlxrt.loading import adapters
from tests import tiny
from tests.adapters import train
from tests.forward.harness import cache_free, compare, distance, feed, ops, to_numpy


class Before(nn.Module):
    """Applies `change` to the input of a module."""

    def __init__(self, inner, change):
        super().__init__()
        self.inner, self.change = inner, change

    def __call__(self, x):
        return self.inner(self.change(x))


def decode(packed, caches, token=5, adapters=None):
    pairs = zip(caches, adapters or [None] * len(caches), strict=True)
    segments = [Segment(cache, 1, adapter=adapter) for cache, adapter in pairs]
    output = packed.run(segments, mx.array([token] * len(caches)))
    return output, ops(output.logits, *output.state)


def started(packed, count):
    prompts = {packed.store.new(): [5 + row] * 3 for row in range(count)}
    feed(packed, prompts)
    return [*prompts]


@pytest.mark.parametrize(
    "architecture", ["llama", "gemma4_text", "gpt_oss", "qwen3_5", "deepseek_v3"]
)
def test_one_trace_serves_every_length(architecture):
    model = tiny.build_model(architecture)
    packed = pack(model, fingerprint=None)
    (cache,) = started(packed, 1)
    tokens, traced = [5] * 3, []
    for more in (1, 1, 30, 1, 300, 1):
        tokens += (ids := [7 + len(tokens) % 80] * more)
        output = packed.run([Segment(cache, more)], mx.array(ids))
        mx.eval(output.logits, output.state)
        traced.append(output.was_traced)
    assert traced == [True] + [False] * 5
    assert packed.compiles
    assert distance(to_numpy(output.logits)[0], cache_free(model, tokens)[-1]) < 1e-3


@pytest.mark.parametrize("architecture", ["qwen3_5", "afmoe"])
def test_a_gate_that_is_needed_after_attention_makes_no_product_twice(architecture):
    """One's comes from the query projection, and the other's from a projection of its own."""
    model = tiny.build_model(architecture, bits=4)
    packed = pack(model, fingerprint=None)
    caches = started(packed, 1)
    compiled = decode(packed, caches)[1]
    output = packed.run([Segment(caches[0], 2)], mx.array([5, 6]))
    assert compiled["QuantizedMatmul"] == ops(output.logits)["QuantizedMatmul"] > 0


def test_a_model_that_passes_state_behind_a_layers_back_is_not_compiled():
    model, seen = tiny.build_model(tie_word_embeddings=False), {}

    def note(x):
        seen["tokens"] = x
        return x

    model.model.embed_tokens = Before(model.model.embed_tokens, note)
    layer = model.layers[0]
    layer.mlp = Before(layer.mlp, lambda x: x + seen["tokens"][..., None] / 50)
    packed = pack(model, fingerprint=None)
    assert (packed.tier, packed.compiles) == ("routed", False)
    assert compare(model, packed)[0] < 1e-4


def test_a_layer_that_reads_a_value_only_in_a_wide_pass_goes_on_uncompiled():
    def read(x):
        return x * (x.sum().item() != 0) if len(x) == 4 else x

    model = tiny.build_model()
    model.layers[0].mlp = Before(model.layers[0].mlp, read)
    packed = pack(model, fingerprint=None)
    assert packed.compiles
    assert compare(model, packed)[0] < 1e-4
    assert not packed.compiles


def test_a_layer_whose_input_grows_is_not_traced_at_every_step():
    model, widths = tiny.build_model(), iter(range(1, 1000))
    layer = model.layers[0]

    class Widened(type(layer)):
        def __call__(self, x, mask, cache, extra):
            return super().__call__(x, mask, cache)

    class Trunk(type(model.model)):
        def __call__(self, inputs, cache, *_):
            x = self.layers[0](self.embed_tokens(inputs), None, cache[0], mx.zeros(next(widths)))
            return self.norm(x)

    layer.__class__, model.model.__class__ = Widened, Trunk
    packed = pack(model, fingerprint=None)
    caches = started(packed, 1)
    assert [decode(packed, caches)[0].was_traced for _ in range(4)][2:] == [False, False]


def test_one_trace_serves_adapters_in_any_order_and_goes_with_their_stack(tmp_path):
    base = tiny.build_model()
    for name, rank in (("a", 4), ("b", 64), ("c", 2)):
        train(tiny.build_model(), tmp_path / name, rank)
    a, b, c = (adapters.read(name, tmp_path / name, base, "tiny", "float32") for name in "abc")
    packed = pack(base, fingerprint=None)
    packed.adapt([a, b, c])

    def first_step(chosen):
        caches = [packed.store.new() for _ in chosen]
        output, _ = decode(packed, caches, adapters=chosen)
        packed.store.discard(caches)
        return output.was_traced, to_numpy(output.logits)

    (traced, forwards), (again, backwards) = first_step([a, b, None]), first_step([None, b, a])
    assert (traced, again) == (True, False)
    assert [first_step(mix)[0] for mix in ([a, b], [a, b, None], [a, b])] == [True, False, False]
    assert distance(forwards, backwards[::-1]) < 1e-4 < 0.1 < np.ptp(forwards, axis=0).max()

    gc.collect()
    gc.disable()
    try:
        before = mx.get_active_memory()
        first_step([a, c, None])
        mx.synchronize()
        freed = before - mx.get_active_memory()
    finally:
        gc.enable()
    assert freed > 0.8 * sum(x.nbytes for pair in b.factors.values() for x in pair)


def test_a_weight_of_one_element_is_an_input_and_no_constant():
    """Or each of Gemma 4's layers would get kernels of its own."""
    model = tiny.build_model("gemma4_text")
    packed = pack(model, fingerprint=None)
    assert decode(packed, started(packed, 1))[0].was_traced
    model.layers[0].layer_scalar[...] = 0.25 * model.layers[0].layer_scalar
    output, _ = decode(packed, started(packed, 1))
    assert not output.was_traced
    assert distance(to_numpy(output.logits)[0], cache_free(model, [5] * 4)[-1]) < 1e-3
