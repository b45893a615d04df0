"""Rows with two adapters and with none share a pass, and each gets stock mlx-lm's logits."""

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.models.cache import make_prompt_cache

from mlxrt.forward.packed import pack
from mlxrt.forward.segment import Segment
from mlxrt.loading import adapters
from tests import tiny
from tests.adapters import train
from tests.forward.harness import SCRIPT, distance, to_numpy


@pytest.mark.parametrize(
    ("architecture", "bits", "keys", "tier"),
    [
        ("llama", 4, ["self_attn.q_proj", "mlp.up_proj", "lm_head"], "routed"),
        ("qwen3_moe", None, None, "routed"),
        ("qwen3_5", None, None, "hybrid"),
        ("gemma2", None, None, "split"),
        ("gpt_bigcode", None, None, "serial"),
    ],
)
def test_each_row_gets_its_own_adapters_logits(tmp_path, architecture, bits, keys, tier):
    base, first, second = (tiny.build_model(architecture, bits=bits) for _ in range(3))
    train(first, tmp_path / "a", 4), train(second, tmp_path / "b", 8, keys, layers=1)
    a, b = (adapters.read(name, tmp_path / name, base, "tiny", "float32") for name in "ab")
    packed = pack(base, fingerprint=None)
    packed.adapt([a, b])
    assert packed.tier == tier
    models, chosen = [first, base, second, first], [a, None, b, a]
    ours, stock = [packed.store.new() for _ in models], [*map(make_prompt_cache, models)]
    random = np.random.default_rng(0)

    def run(tokens, **options):
        segments = [
            Segment(ours[s], len(ids), adapter=chosen[s], **options) for s, ids in tokens.items()
        ]
        output = packed.run(segments, mx.array([t for ids in tokens.values() for t in ids]))
        mx.eval(output.logits, output.state)
        return to_numpy(output.logits)

    def solo(session, ids):
        return to_numpy(models[session](mx.array([ids]), cache=list(stock[session]))[0, -1])

    for index, step in enumerate(SCRIPT):
        if index == 3:  # drafts that are partly taken back, which replays recurrent layers
            run({0: [5, 6, 7], 1: [8, 9, 10], 2: [11, 12, 13]}, tentative=True)
            for session, kept in enumerate(([5, 6], [8, 9], [11, 12])):
                packed.store.accept(ours[session], [0, 1])
                solo(session, kept)
        tokens = {s: random.integers(3, 90, count).tolist() for s, count in step.items()}
        assert distance(run(tokens), np.stack([solo(*row) for row in tokens.items()])) < 2e-3
    plain, *adapted = (to_numpy(model(mx.array([[5, 6]]))) for model in (base, first, second))
    assert min(distance(plain, each) for each in adapted) > 0.1


def test_rows_keep_their_adapters_around_an_empty_slot(tmp_path):
    base, adapted = (tiny.build_model("deepseek_v3") for _ in range(2))
    train(adapted, tmp_path, 4, ["self_attn.q_a_proj", "self_attn.o_proj"])
    adapter = adapters.read("a", tmp_path, base, "tiny", "float32")
    packed = pack(base, fingerprint=None)
    packed.adapt([adapter])
    rows = {packed.store.new(): each for each in (adapter, None, None, adapter, None)}

    def run(ids):
        segments = [Segment(cache, len(ids), adapter=each) for cache, each in rows.items()]
        return to_numpy(packed.run(segments, mx.array(ids * len(rows))).logits)

    run([5, 6, 7]), run([8])
    packed.store.release(gone := [*rows][2])
    del rows[gone]
    expected = [model(mx.array([[5, 6, 7, 8, 9]]))[0, -1] for model in (adapted, base)]
    assert distance(run([9]), to_numpy(mx.stack(expected * 2))) < 2e-3
    assert [cache.slot for cache in rows] == [0, 1, 3, 4]


def test_an_adapter_on_experts_runs_in_bfloat16(tmp_path):
    base = tiny.build_model("qwen3_moe", dtype="bfloat16", bits=8)
    adapted = train(tiny.build_model("qwen3_moe", bits=8), tmp_path, 4)
    adapter = adapters.read("a", tmp_path, base, "tiny", "bfloat16")
    packed = pack(base, fingerprint=None)
    packed.adapt([adapter])
    tokens = mx.array([5, 6, 7])
    output = packed.run([Segment(packed.store.new(), 3, adapter=adapter)], tokens)
    expected, plain = (to_numpy(model(tokens[None])[0, -1]) for model in (adapted, base))
    assert distance(to_numpy(output.logits)[0], expected) < distance(plain, expected) / 4
