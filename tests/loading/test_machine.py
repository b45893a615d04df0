"""The device's memory, and where files go."""

import mlx.core as mx
import psutil
import pytest

from mlxrt.system import device, paths, pressure


def test_the_budget_leaves_memory_for_others():
    assert 0 < device.memory_limit() < psutil.virtual_memory().total


@pytest.mark.skipif(device.is_metal(), reason="Metal has no containers")
def test_the_budget_heeds_a_container(tmp_path, monkeypatch):
    (tmp_path / "v2").write_text("max\n")
    (tmp_path / "v1").write_text("4000\n")
    (tmp_path / "memory.stat").write_text("anon 0\ntotal_rss 0\n")
    groups = [(tmp_path / "v2", "anon"), (tmp_path / "v1", "total_rss")]
    monkeypatch.setattr(pressure, "_CGROUPS", groups)
    assert device.memory_limit() == 3000


def test_the_free_pool_is_bounded(device_settings):
    original = mx.set_cache_limit(0)
    device.configure(8 << 30, wire=False, budget=16 << 30)
    assert mx.set_cache_limit(original) == (256 << 20 if device.has_cpu_settings() else 1 << 30)


@pytest.mark.parametrize(
    ("weights", "wire", "budget", "wired"),
    [(40, True, 95, 0), (70, True, 95, 70), (110, True, 500, 95), (70, False, 95, 0)],
)
def test_metal_wires_only_weights_that_would_be_paged(monkeypatch, weights, wire, budget, wired):
    calls = []
    monkeypatch.setattr(device, "is_metal", lambda: True)
    sizes = {"max_recommended_working_set_size": 100, "memory_size": 128}
    monkeypatch.setattr(mx, "device_info", lambda: sizes)
    for name in ("set_cache_limit", "clear_cache", "set_wired_limit", "set_memory_limit"):
        monkeypatch.setattr(mx, name, lambda *limit, name=name: calls.append((name, *limit)))
    device.configure(weights, wire=wire, budget=budget)
    assert device.memory_limit() == 95
    assert calls[1:] == [
        ("clear_cache",),
        ("set_wired_limit", wired),
        ("set_memory_limit", max(budget, 95)),
    ]


def test_one_variable_moves_every_file(tmp_path, monkeypatch):
    monkeypatch.setenv("MLXRT_HOME", str(tmp_path))
    assert (paths.cache_dir(), paths.data_dir()) == (tmp_path / "cache", tmp_path / "data")


def test_a_write_is_private_and_all_or_nothing(tmp_path):
    def fail(partial):
        partial.write_text("half")
        raise OSError("disk full")

    path = tmp_path / "new" / "state.safetensors"
    paths.write_atomically(
        path, lambda partial: mx.save_safetensors(str(partial), {"a": mx.ones(2)})
    )
    with pytest.raises(OSError, match="disk full"):
        paths.write_atomically(path, fail)
    assert mx.load(str(path))["a"].tolist() == [1, 1]
    assert path.stat().st_mode & 0o777 == 0o600
    assert list(path.parent.iterdir()) == [path]
