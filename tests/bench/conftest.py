import gc

import pytest

from mlxrt.bench.rig import Rig


@pytest.fixture(scope="module", autouse=True)
def quick_collections():
    """Every run collects garbage, and scanning all that is imported would take most of the time."""
    gc.collect()
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(scope="session")
def folder(checkpoint):
    """Stored in a dtype that a CPU does not compute in, so every side must cast it."""
    return str(checkpoint(dtype="bfloat16", num_hidden_layers=1))


@pytest.fixture(scope="session")
def rig(folder):
    return Rig(folder, draft_model=folder)
