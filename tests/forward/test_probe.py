"""The probe turns down a tier that would be wrong, costs little, and is remembered."""

import os
from functools import partial
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import mlx_lm
import numpy as np
import pytest
from mlx.utils import tree_map

from mlxrt.errors import LoadError
from mlxrt.forward import probe
from mlxrt.forward.packed import pack
from tests import tiny
from tests.forward.harness import compare

FIXTURE = Path(__file__).parent.parent / "fixtures" / "probe-v3.json"


class FarRope(nn.Module):
    """Changes its base for all rows once any is far out: silently wrong in a batch."""

    def __init__(self, rope):
        super().__init__()
        self.near, self.far = rope, nn.RoPE(rope.dims, base=50.0)

    def __call__(self, x, offset=0):
        return mx.where(mx.array(offset).max() > 2000, self.far(x, offset), self.near(x, offset))


class Counted(nn.Module):
    def __init__(self, inner, sizes):
        super().__init__()
        self.inner, self.count = inner, sizes.append

    def __call__(self, x):
        self.count(x.shape[0] * x.shape[1])
        return self.inner(x)


def counted_model(sizes):
    model = tiny.build_model()
    model.layers[0].mlp = Counted(model.layers[0].mlp, sizes)
    return model


def test_dynamic_ntk_rope_is_not_routed():
    scaling = {"type": "dynamic", "factor": 4.0}
    model = tiny.build_model(rope_scaling=scaling, max_position_embeddings=32)
    packed = pack(model, fingerprint=None)
    assert packed.tier == "split"
    assert "not routed" in packed.reason
    assert compare(model, packed)[0] < 1e-4


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_fault_that_shows_only_at_large_positions_is_caught(dtype):
    model = tiny.build_model(dtype=dtype)
    assert pack(model, fingerprint=None).tier == "routed"
    for layer in model.layers:
        layer.self_attn.rope = FarRope(layer.self_attn.rope)
    packed = pack(model, fingerprint=None)
    assert packed.tier == "split"
    assert "logits are off" in packed.reason


@pytest.mark.skipif(mx.default_device() != mx.cpu, reason="only the CPU lacks 16-bit experts")
def test_a_model_that_cannot_run_here_is_refused_with_the_cure():
    with pytest.raises(LoadError, match='dtype="float32"'):
        pack(tiny.build_model("qwen3_moe", dtype="bfloat16"), fingerprint=None)


def test_the_probe_is_small_and_runs_once_a_checkpoint():
    sizes = []
    first = pack(counted_model(sizes), fingerprint="probed-once")
    assert 4 < len(sizes) <= 18
    assert max(sizes) <= 6
    sizes.clear()
    again = pack(counted_model(sizes), fingerprint="probed-once")
    assert len(sizes) == 1  # the call that finds its structure, which is never evaluated
    assert (again.tier, again.reason) == (first.tier, first.reason)


def test_a_verdict_reached_through_a_device_error_is_not_remembered(monkeypatch):
    def out_of_memory(*arguments, **options):
        raise RuntimeError("[metal::malloc] Resource limit (499000) exceeded.")

    with monkeypatch.context() as patch:
        patch.setattr("mlxrt.forward.patching.hooks.attend", out_of_memory)
        assert pack(tiny.build_model(), fingerprint="unlucky").tier == "split"
    assert pack(tiny.build_model(), fingerprint="unlucky").tier == "routed"


@pytest.mark.parametrize(
    ("text", "tier"),
    [
        (FIXTURE.read_text(), "split"),
        (FIXTURE.read_text().replace('"version": 3', '"version": 2'), "routed"),
        (FIXTURE.read_text().replace('"version": 3', '"version": 99'), "routed"),
        (FIXTURE.read_text().replace("split", "warp"), "routed"),
        ("[", "routed"),
    ],
    ids=["this version", "older", "newer", "unknown tier", "damaged"],
)
def test_only_a_sound_verdict_is_believed(text, tier):
    path = probe.verdict_path("stored")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    packed = pack(tiny.build_model(), fingerprint="stored")
    assert (packed.tier, packed.compiles) == (tier, tier == "routed")


def test_a_shift_of_whole_rows_is_no_error():
    logits = np.random.default_rng(0).normal(size=(3, 50))
    assert probe._distance(logits + np.array([[1], [-2], [3]]), logits) < 1e-12


@pytest.mark.parametrize(("excess", "is_saved"), [(1.5, False), (5, True)])
def test_a_fall_is_told_and_a_near_miss_is_not_saved(monkeypatch, caplog, excess, is_saved):
    distances = iter([1, 1, 1, 0.01 * excess, 0.01 * excess, 0])  # the controls, then the tiers
    monkeypatch.setattr(probe, "_distance", lambda *_: next(distances))
    assert pack(tiny.build_model(), fingerprint=f"off by {excess}").tier == "split"
    assert "slower tier" in caplog.text and "not routed" in caplog.text
    assert probe.verdict_path(f"off by {excess}").exists() == is_saved


@pytest.mark.slow
@pytest.mark.parametrize("bits", [None, 4])
def test_smollm2_is_routed_in_whatever_order_its_sums_come(bits):
    """As on Metal, which picks kernels by the number of rows."""
    orders = int(os.environ.get("MLXRT_TEST_ORDERS", 1))
    model = mlx_lm.load(tiny.SMOL)[0]
    if bits:
        nn.quantize(model, bits=bits)
    order = [0]
    model.update_modules(
        tree_map(partial(reordered, order), model.leaf_modules(), is_leaf=is_module)
    )
    for seed in range(1, orders + 1):
        order[0] = seed
        assert pack(model, fingerprint=None).tier == "routed"


def is_module(value):
    return isinstance(value, nn.Module)


def reordered(order, module):
    return (
        Reordered(module, order) if isinstance(module, nn.Linear | nn.QuantizedLinear) else module
    )


class Reordered(nn.Module):
    """A bfloat16 product whose float32 sums come in an order that depends on its input's shape."""

    def __init__(self, module, order):
        super().__init__()
        weight = module.weight
        if "scales" in module:
            weight = mx.dequantize(weight, module.scales, module.biases, bits=module.bits)
        self.columns = weight.T.astype(mx.float32)
        self.order = lambda: order[0]

    def __call__(self, x):
        random = np.random.default_rng([self.order(), *x.shape])
        cuts = sorted(random.choice(range(1, x.shape[-1]), 3, replace=False).tolist())
        parts = zip(mx.split(x, cuts, axis=-1), mx.split(self.columns, cuts), strict=True)
        products = [part.astype(mx.float32) @ columns for part, columns in parts]
        return sum(products).astype(x.dtype)
