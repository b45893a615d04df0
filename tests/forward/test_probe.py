"""The probe turns down a tier that would be wrong, costs little, and is remembered."""

from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import pytest

from mlxrt.errors import LoadError
from mlxrt.forward import probe
from mlxrt.forward.packed import pack
from tests import tiny
from tests.forward.harness import compare

FIXTURE = Path(__file__).parent.parent / "fixtures" / "probe-v1.json"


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
        patch.setattr("mlxrt.forward.hooks.attend", out_of_memory)
        assert pack(tiny.build_model(), fingerprint="unlucky").tier == "split"
    assert pack(tiny.build_model(), fingerprint="unlucky").tier == "routed"


@pytest.mark.parametrize(
    ("text", "tier"),
    [
        (FIXTURE.read_text(), "split"),
        (FIXTURE.with_stem("probe-v2").read_text(), "split"),
        (FIXTURE.read_text().replace('"version": 1', '"version": 99'), "routed"),
        (FIXTURE.read_text().replace("split", "warp"), "routed"),
        ("[", "routed"),
    ],
    ids=["version 1", "version 2", "newer", "unknown tier", "damaged"],
)
def test_only_a_sound_verdict_is_believed(text, tier):
    path = probe.verdict_path("stored")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    packed = pack(tiny.build_model(), fingerprint="stored")
    assert packed.tier == tier
    assert packed.compiles == ('"compiles": false' not in text)
