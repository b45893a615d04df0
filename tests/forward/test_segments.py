"""Trees, taps, spans and refusals, against stock layers that are driven by hand."""

import mlx.core as mx
import numpy as np
import pytest

from mlxrt.errors import InvalidArgument
from mlxrt.forward.packed import pack
from mlxrt.forward.segment import EmbeddedSpan, Segment
from tests import tiny
from tests.forward.harness import cache_free, distance, feed, to_numpy
from tests.kv.support import exported

TOKENS = list(range(10, 70))


def packed_model(architecture="llama"):
    model = tiny.build_model(architecture)
    return model, pack(model, fingerprint=None)


def noise(rows, width, seed=0):
    return mx.array(np.random.default_rng(seed).normal(0, 0.3, (rows, width)).astype(np.float32))


def run_in_chunks(packed, ends, spans):
    """Logits for TOKENS, each chunk sharing its pass with another session's token."""
    cache, other, rows = packed.store.new(), packed.store.new(), []
    feed(packed, {other: [5, 6]})
    for end in ends:
        start = cache.length
        own = [span for span in spans if span.start < end and start < span.end]
        segments = [Segment(other, 1), Segment(cache, end - start, end - start, spans=own)]
        logits = to_numpy(packed.run(segments, mx.array([7, *TOKENS[start:end]])).logits)
        rows.append(logits[1:])
    return np.concatenate(rows), logits[0], cache


@pytest.mark.parametrize("architecture", ["llama", "gpt_oss"])
def test_chunks_of_several_query_blocks_give_every_rows_logits(architecture):
    model, packed = packed_model(architecture)
    cache, tokens = packed.store.new(), list(range(10, 310))
    rows = [feed(packed, {cache: part}, logits=len(part)) for part in (tokens[:129], tokens[129:])]
    assert distance(np.concatenate(rows), cache_free(model, tokens)) < 1e-4


def test_a_tree_gives_each_branch_its_own_logits_and_any_path_can_be_kept():
    model, packed = packed_model()
    cache, other = packed.store.new(), packed.store.new()
    feed(packed, {cache: [5, 6, 7], other: [8, 9]})
    feed(packed, {cache: [10], other: [11]})
    paths = [[0], [0, 1], [0, 2], [0, 1, 3], [0, 2, 4], [0, 2, 4, 5]]
    tree = Segment(cache, 6, 6, tentative=True, parents=(-1, 0, 0, 1, 2, 4))
    logits = to_numpy(packed.run([Segment(other, 1), tree], mx.array([12, *range(20, 26)])).logits)
    assert distance(logits[0], cache_free(model, [8, 9, 11, 12])[-1]) < 1e-4
    for row, path in zip(logits[1:], paths, strict=True):
        assert distance(row, cache_free(model, [5, 6, 7, 10, *(20 + i for i in path)])[-1]) < 1e-4
    packed.store.accept(cache, [0, 2, 4])
    expected = cache_free(model, [5, 6, 7, 10, 20, 22, 24, 30])[-1]
    assert distance(feed(packed, {cache: [30], other: [13]})[0], expected) < 1e-4


@pytest.mark.parametrize("architecture", ["gemma3_text", "qwen3_5", "deepseek_v3"])
def test_trees_need_routed_full_attention(architecture):
    _, packed = packed_model(architecture)
    tree = Segment(packed.store.new(), 3, 3, tentative=True, parents=(-1, 0, 0))
    assert not packed.verifies_trees
    with pytest.raises(InvalidArgument, match="verifies trees"):
        packed.run([tree], mx.array([5, 6, 7]))


@pytest.mark.parametrize("architecture", ["llama", "gpt_bigcode"])
def test_the_last_layers_tap_leads_to_the_logits(architecture):
    model, packed = packed_model(architecture)
    a, b, c = (packed.store.new() for _ in range(3))
    feed(packed, {c: [5, 6]})
    segments = [Segment(a, 4, logits=2), Segment(b, 3, logits=0), Segment(c, 1)]
    output = packed.run(segments, mx.array(TOKENS[:8]), taps=[0, 1])
    if architecture == "llama":
        norm, embedding = model.model.norm, model.model.embed_tokens
        first = model.layers[0](embedding(mx.array([TOKENS[:4]])), "causal")[0, 2:]
        assert distance(to_numpy(output.taps[0][:2]), to_numpy(first)) < 1e-4
    else:
        norm, embedding = model.transformer.ln_f, model.transformer.wte
    head = model.get("lm_head") or embedding.as_linear
    expected = [*cache_free(model, TOKENS[:4])[2:], cache_free(model, [5, 6, TOKENS[7]])[-1]]
    assert distance(to_numpy(head(norm(output.taps[1]))), np.stack(expected)) < 1e-4
    assert distance(to_numpy(output.logits), np.stack(expected)) < 1e-4


@pytest.mark.parametrize("architecture", ["gemma3_text", "qwen3_5", "deepseek_v3", "gpt_bigcode"])
def test_a_span_of_other_tokens_embeddings_acts_as_those_tokens(architecture):
    model, packed = packed_model(architecture)
    table = next(m for name, m in model.named_modules() if name.endswith(("embed_tokens", "wte")))
    others = list(range(200, 220))
    span = EmbeddedSpan(5, 25, table(mx.array(others)))
    logits, neighbour, _ = run_in_chunks(packed, [12, 13, 30], [span])
    assert distance(logits, cache_free(model, TOKENS[:5] + others + TOKENS[25:30])) < 1e-4
    assert distance(neighbour, cache_free(model, [5, 6, 7, 7, 7])[-1]) < 1e-4


@pytest.mark.parametrize("causal_in_full_layers", [False, True])
@pytest.mark.parametrize("ends", [[60], [20, 60], [30, 55, 60]])
def test_bidirectional_spans_and_additions(ends, causal_in_full_layers):
    model = tiny.build_model(layer_types=["sliding_attention", "full_attention"], sliding_window=16)
    packed = pack(model, fingerprint=None)
    embeddings, addition = noise(22, packed.hidden_size), noise(22, packed.hidden_size, seed=1)
    span = EmbeddedSpan(
        32,
        54,
        embeddings,
        True,
        additions={0: addition},
        causal_in_full_layers=causal_in_full_layers,
    )
    query, key = np.indices((60, 60))
    causal = key <= query
    both_ways = causal | ((query >= 32) & (key < 54))
    hidden = model.model.embed_tokens(mx.array([TOKENS]))
    hidden[0, 32:54] = embeddings
    hidden = model.layers[0](hidden, mx.array(both_ways & (key > query - 16)))
    hidden[0, 32:54] += addition
    hidden = model.layers[1](hidden, mx.array(causal if causal_in_full_layers else both_ways))
    head = model.get("lm_head") or model.model.embed_tokens.as_linear
    expected = to_numpy(head(model.model.norm(hidden))[0])
    assert distance(run_in_chunks(packed, ends, [span])[0], expected) < 1e-4


def test_positions_on_several_axes_shift_the_text_after_them():
    model, packed = packed_model()
    grid = np.array([[0] * 6, [0, 0, 0, 1, 1, 1], [0, 1, 2, 0, 1, 2]])
    axes = tuple(frequency % 3 for frequency in range(16))
    embeddings = model.model.embed_tokens(mx.array(TOKENS[4:10]))
    span = EmbeddedSpan(4, 10, embeddings, positions=mx.array(grid), axes=axes)
    logits, _, cache = run_in_chunks(packed, [7, 12, 13], [span])
    forked = packed.store.fork(cache, 11)
    restored = packed.store.restore(*exported(packed.store, cache))
    packed.store.cut(cache, 4)
    later = feed(packed, {forked: TOKENS[11:14], restored: TOKENS[13:14], cache: TOKENS[4:14]})
    assert distance(later[2], cache_free(model, TOKENS[:14])[-1]) < 1e-4

    text = np.tile(np.arange(11), (3, 1))
    positions = np.concatenate([text[:, :4], 4 + grid, text[:, 7:]], axis=1)
    angles = positions[list(axes)].T * model.args.rope_theta ** -(np.arange(16) / 16)
    cos, sin = (mx.array(f(angles).astype(np.float32)) for f in (np.cos, np.sin))

    def rotate(x):
        a, b = x[..., :16], x[..., 16:]
        return mx.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)

    for layer in model.layers:
        layer.self_attn.rope = rotate
    expected = cache_free(model, TOKENS[:14])
    assert distance(logits, expected[:13]) < 1e-4
    assert distance(later[:2], expected[13]) < 1e-4


@pytest.mark.parametrize(
    ("options", "span", "message"),
    [
        ({"logits": 5}, None, "cannot give 5"),
        ({"tentative": True, "parents": (-1, 2, 0, 0)}, None, "not a tree"),
        ({}, {"embeddings": (3, 64)}, r"embeddings are \(3, 64\)"),
        ({}, {"additions": {2: (2, 64)}}, "layer 2 of 2"),
        ({}, {"additions": {0: (2, 8)}}, "additions for layer 0"),
        ({}, {"positions": (3, 2)}, "positions are"),
        ({}, {"positions": (1, 2)}, "not integers"),
        ({}, {"positions": (1, 2), "axes": [0] * 17}, "rotary frequencies"),
        ({}, {"start": 5, "end": 7, "bidirectional": True}, "within one segment"),
        ({}, {"start": 0, "end": 2}, "must overlap"),
    ],
)
def test_a_refused_pass_changes_nothing(options, span, message):
    model, packed = packed_model()
    a, b = packed.store.new(), packed.store.new()
    feed(packed, {a: [5, 6], b: [7, 8]})
    if span is not None:
        fields = {"start": 3, "end": 5, "embeddings": (2, 64), **span}
        fields = {k: mx.zeros(v) if isinstance(v, tuple) else v for k, v in fields.items()}
        fields["additions"] = {i: mx.zeros(v) for i, v in span.get("additions", {}).items()}
        options = {"spans": [EmbeddedSpan(**fields)]}
    with pytest.raises(InvalidArgument, match=message):
        packed.run([Segment(a, 1), Segment(b, 4, **options)], mx.array(TOKENS[:5]))
    expected = np.stack([cache_free(model, ids)[-1] for ids in ([5, 6, 9], [7, 8, 9])])
    assert distance(feed(packed, {a: [9], b: [9]}), expected) < 1e-4
