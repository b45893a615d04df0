"""The CPU's own products and ops give NumPy's and MLX's numbers."""

import itertools

import mlx.core as mx
import numpy as np
import pytest
from numpy.testing import assert_allclose

import mlxrt
from mlxrt.forward.optimise import cpu
from mlxrt.system import device
from tests.engine.support import ids, stock_logits

pytestmark = pytest.mark.skipif(not device.is_cpu(), reason="a Mac never runs these")


@pytest.mark.parametrize("rows", [1, 2, 3, 5, 8, 32, 33])
@pytest.mark.parametrize(("inner", "columns"), [(1, 1), (7, 13), (64, 80), (577, 1031)])
def test_products_of_a_few_rows(rows, inner, columns):
    random = np.random.default_rng(rows)
    a, b, c = (
        random.standard_normal(shape, np.float32)
        for shape in ((rows, inner), (columns, inner), (rows, columns))
    )
    expected = a.astype(float) @ b.T
    for right in (mx.array(b).T, mx.array(b.T.copy())):
        assert_allclose(mx.array(a) @ right, expected, atol=2e-4)
        both = mx.addmm(mx.array(c), mx.array(a), right, alpha=2, beta=3)
        assert_allclose(both, 2 * expected + 3 * c, atol=5e-4)


def test_the_polynomial_is_exp():
    x = np.linspace(-10, 0, 10_001, dtype=np.float32)
    assert_allclose(cpu._exp(mx.array(x)), np.exp(x), rtol=5e-6)
    assert 0 <= cpu._exp(mx.array([-3e38, -64])).max() < 1e-27


def test_swiglu_holds_for_large_gates():
    gate = mx.linspace(-200, 200, 100_000)
    assert_allclose(cpu._swiglu(gate, mx.ones(1)), gate * mx.sigmoid(gate), rtol=2e-6, atol=2e-6)


@pytest.mark.parametrize("window", [None, 40, 512, 700])
@pytest.mark.parametrize("context", [150, 170, 660, 661, 1300])  # 661 - 150 is a block's last key
@pytest.mark.parametrize("has_sinks", [False, True])
def test_causal_attention_in_blocks(window, context, has_sinks):
    random = np.random.default_rng(0)
    shapes = ((1, 4, 150, 16), (1, 2, context, 16), (1, 2, context, 16), (4,))
    *arrays, sinks = (mx.array(random.standard_normal(shape, np.float32)) for shape in shapes)
    how = {"scale": 0.5, "mask": "causal", **({"window_size": window} if window else {})}
    how["sinks"] = sinks if has_sinks else None
    expected = mx.fast.scaled_dot_product_attention(*arrays, **how)
    assert_allclose(cpu._attention(*arrays, **how), expected, atol=1e-5)


def test_the_bias_is_left_out_only_where_it_hides_nothing():
    for first, window in itertools.product(range(12), range(1, 16)):
        asking, seen = range(8, 12), range(first, first + 3)
        visible = [[0 <= query - key < window for key in seen] for query in asking]
        bias = cpu._causal_bias(asking, seen, window)
        assert np.all(visible) if bias is None else (bias == 0).tolist() == visible


@pytest.mark.parametrize("architecture", ["llama", "qwen3_moe"])
def test_quantised_weights_are_expanded_where_they_fit(checkpoint, architecture, device_settings):
    folder = checkpoint(architecture, bits=4)
    sizes = []
    for options in ({}, {"dtype": "float32"}):
        with mlxrt.load(folder, **options) as model, model.session() as session:
            model.prefill({session: ids(0, 20)})
            assert_allclose(session.pending.logits, stock_logits(folder, ids(0, 20)), atol=1e-4)
            sizes.append(model.info.weight_bytes)
    assert (sizes[0] > 3 * sizes[1]) == device.has_cpu_settings()
