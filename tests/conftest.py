"""Fixtures for every test."""

import contextlib
import gc
import os
import tempfile

import pytest

# Set before mlxrt is imported, which compiles the BLAS bridge into this folder.
_home = tempfile.TemporaryDirectory(prefix="mlxrt-test-")
os.environ["MLXRT_HOME"] = _home.name
# On an M5 it is on, and float32 products then err by more than the tests allow.
os.environ["MLX_ENABLE_TF32"] = "0"

# Tiny models wake MLX's worker thread for every op. Under this Linux policy it waits its turn,
# instead of preempting the thread that feeds it, which saves a fifth of the suite's time.
with contextlib.suppress(AttributeError, OSError):
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

from mlxrt.system import blas, pressure  # noqa: E402

blas.bind()  # Before anything imports MLX.

from tests import kernels, tiny  # noqa: E402
from tests.mock_hub import hub  # noqa: E402, F401

kernels.precompile_header()


def pytest_configure(config):
    config.addinivalue_line(
        "markers", "slow: runs first, so that no worker waits for it at the end"
    )


def pytest_collection():
    gc.disable()  # imports make many objects and little garbage


def pytest_collection_modifyitems(items):
    gc.enable()
    items.sort(key=lambda item: not item.get_closest_marker("slow"))


def pytest_unconfigure():
    _home.cleanup()


@pytest.fixture(scope="module", autouse=True)
def _quick_collections():
    """Closing a model collects garbage, which need not scan all that earlier files imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _calm_system(monkeypatch):
    """What else runs on this machine must not evict a test's caches."""
    monkeypatch.setattr(pressure, "read", lambda: None)


@pytest.fixture(autouse=True)
def _no_warming(monkeypatch):
    """It starts on a timer, so the passes and prefixes that a test counts would depend on time."""
    monkeypatch.setattr("mlxrt.runtime.warming.after_a_pause", lambda *arguments: None)


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """`tiny.write_checkpoint`, once for each set of arguments. Copy a folder to change it."""
    folders = {}

    def write(architecture="llama", **options):
        key = repr((architecture, sorted(options.items())))
        if key not in folders:
            folder = tmp_path_factory.mktemp("checkpoint") / f"tiny-{architecture}"
            folders[key] = tiny.write_checkpoint(folder, architecture, **options)
        return folders[key]

    return write


@pytest.fixture(params=["cpu", "metal"])
def device_settings(request, monkeypatch):
    """Runs a test with the CPU's settings, and again with those that a Mac uses."""
    monkeypatch.setenv("MLXRT_METAL_SETTINGS", str(int(request.param == "metal")))
    return request.param
