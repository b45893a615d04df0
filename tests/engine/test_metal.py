"""The path that a Mac takes: what it copies, which kernels it asks for, and its host work."""

import statistics
import sys
import tracemalloc
from collections import Counter

import mlx.core as mx
import pytest

from mlxrt.forward.packed import PackedModel, pack
from mlxrt.system import device
from tests import tiny
from tests.engine.support import greedy, ids
from tests.forward.harness import cache_free, compare, distance, feed


@pytest.fixture(autouse=True)
def metal_settings(monkeypatch):
    monkeypatch.setenv("MLXRT_METAL_SETTINGS", "1")


@pytest.fixture
def use_fused_kernels(monkeypatch):
    """Once called, each fused kernel is one node that holds its inputs and copies none of them.

    That is how Metal runs them, where the CPU builds them of many ops. Values mean nothing then.
    """
    product = mx.quantized_matmul

    def attention(q, k, v, **options):
        return mx.depends(q, [k, v])

    def quantised_product(x, *weights, **options):
        shape = product(x, *weights, **options).shape
        return mx.depends(mx.broadcast_to(mx.array(1, x.dtype), shape), [x, *weights])

    def use():
        monkeypatch.setattr(mx.fast, "scaled_dot_product_attention", attention)
        monkeypatch.setattr(mx.fast, "rms_norm", lambda x, *_, **options: mx.sign(x))
        monkeypatch.setattr(mx.fast, "rope", lambda x, *_, **options: mx.negative(x))
        monkeypatch.setattr(mx, "quantized_matmul", quantised_product)
        monkeypatch.setattr(mx, "softmax", lambda x, **options: x)

    return use


def before_passes(monkeypatch, watch):
    run = PackedModel.run

    def watched(packed, segments, *rest):
        watch(segments)
        return run(packed, segments, *rest)

    monkeypatch.setattr(PackedModel, "run", watched)


@pytest.mark.parametrize(
    ("architecture", "overrides", "kv_bits"),
    [
        ("llama", {}, None),
        ("gemma3_text", {"sliding_window": 3900}, None),
        ("llama", {}, 8),
        ("lfm2", {"full_attn_idxs": [0, 2, 3, 5], "num_attention_heads": 1}, None),
    ],
    ids=["full", "sliding", "quantised", "hybrid"],
)
def test_overlapped_decoding_copies_no_keys(
    load, checkpoint, monkeypatch, use_fused_kernels, architecture, overrides, kv_bits
):
    # Enough layers that MLX cannot queue a whole pass, and a head that outlasts the next graph.
    shape = {"num_hidden_layers": 6, "num_attention_heads": 1, "num_key_value_heads": 1}
    shape |= {"head_dim": 128, "intermediate_size": 32, "hidden_size": 128}
    model = load(
        checkpoint(architecture, **shape | overrides), kv_bits=kv_bits, share_prefixes=False
    )
    use_fused_kernels()
    seen = []

    def watch(segments):
        if [segment.length for segment in segments] == [1] * rows:
            if len(seen) == 2:
                mx.synchronize()
                mx.reset_peak_memory()
            keys = sum(slab.arrays[0][0].nbytes for slab in {s.cache.slab for s in segments})
            seen.append((mx.get_active_memory(), mx.get_peak_memory(), keys))

    before_passes(monkeypatch, watch)
    for rows in (1, 8):
        seen.clear()
        model.generate_many([ids(0, 4000) + ids(n, n + 1) for n in range(rows)], **greedy(40))
        (floor, _, keys), (_, peak, _) = seen[2], seen[22]
        assert keys >= rows * 3900 * 128
        assert peak - floor < keys


def test_quantised_values_are_multiplied_a_row_at_a_time(monkeypatch):
    model = tiny.build_model("gpt_oss")
    packed, product, rows = pack(model, fingerprint=None, kv_bits=8), mx.quantized_matmul, set()

    def watched(x, *weights, transpose=True, **options):
        rows.update([] if transpose else [x.shape[-2]])
        return product(x, *weights, transpose=transpose, **options)

    monkeypatch.setattr(mx, "quantized_matmul", watched)
    on_metal = compare(model, packed)[0]
    assert rows == {1}
    monkeypatch.delenv("MLXRT_METAL_SETTINGS")
    assert on_metal == pytest.approx(compare(model, packed)[0], abs=1e-3)


def test_a_sliding_chunk_passes_its_window_and_no_mask(monkeypatch, device_settings):
    model = tiny.build_model("gemma3_text")
    packed, tokens = pack(model, fingerprint=None), ids(0, 300)
    expected, attention, calls = cache_free(model, tokens), mx.fast.scaled_dot_product_attention, []

    def watched(*arrays, mask, **options):
        calls.append((type(mask), options.get("window_size")))
        return attention(*arrays, mask=mask, **options)

    monkeypatch.setattr(mx.fast, "scaled_dot_product_attention", watched)
    cache = packed.store.new()
    for start in (0, 150):
        logits = feed(packed, {cache: tokens[start : start + 150]}, logits=150)
        assert distance(logits, expected[start : start + 150]) < 1e-4
    assert set(calls) == (set() if device.has_cpu_settings() else {(str, None), (str, 16)})


def test_host_work_a_step_does_not_grow_with_the_context(
    load, checkpoint, monkeypatch, use_fused_kernels
):
    """Lines of Python find loops, and the peak of allocations finds copies that C code makes."""
    folder = checkpoint("gemma3_text", max_position_embeddings=2**17, intermediate_size=32)
    model = load(folder, speculation="prompt-lookup", prefill_chunk=2048)
    use_fused_kernels()
    events, steps = Counter(), []

    def trace(frame, event, argument):
        events[event] += 1
        return trace

    def watch(segments):
        if segments[0].tentative:
            steps.append((events.pop("line", 0), tracemalloc.get_traced_memory()[1]))
        tracemalloc.stop()
        if measuring := segments[0].tentative and 15 < len(steps) < 27:
            tracemalloc.start()
        sys.settrace(trace if measuring else None)

    def work(context):
        steps.clear()
        options = greedy(260, regex="a{999}", repetition_penalty=1.1, frequency_penalty=0.1)
        model.generate(ids(context, context), **options | {"ignore_eos": False})
        return [statistics.median(column) for column in zip(*steps[17:26], strict=True)]

    before_passes(monkeypatch, watch)
    (lines, allocated), long = work(1000), work(30_000)
    assert lines > 1000
    assert long[0] <= 1.02 * lines
    assert long[1] <= allocated + 20_000
