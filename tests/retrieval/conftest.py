import json

import numpy as np
import pytest

import mlxrt
from tests.retrieval import checkpoints


@pytest.fixture(scope="session")
def reference():
    return {name: np.array(x) for name, x in json.loads(checkpoints.REFERENCE.read_text()).items()}


@pytest.fixture
def folder(tmp_path):
    """A tiny BERT with CLS pooling, to change at will."""
    return checkpoints.write_embedder(tmp_path, "bert")


@pytest.fixture
def embedder(folder):
    with mlxrt.Embedder(folder) as loaded:
        yield loaded
