import mlx.core as mx
import pytest

from mlxrt.bench.rig import Rig


@pytest.fixture(scope="module", autouse=True)
def uncompiled():
    """The C++ compiler would spend ten seconds on mlx-lm's samplers."""
    mx.disable_compile()
    yield
    mx.enable_compile()


@pytest.fixture(scope="session")
def folder(checkpoint):
    """Stored in a dtype that a CPU does not compute in, so every side must cast it."""
    return str(checkpoint(dtype="bfloat16", num_hidden_layers=1))


@pytest.fixture(scope="session")
def rig(folder):
    return Rig(folder, draft_model=folder)
