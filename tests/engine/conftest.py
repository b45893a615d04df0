from contextlib import ExitStack

import pytest

import mlxrt


@pytest.fixture
def load():
    """`mlxrt.load` with speculation off, closed when the test ends."""
    with ExitStack() as models:
        yield lambda folder, **options: models.enter_context(
            mlxrt.load(folder, **{"speculation": "off", "progress": False, **options})
        )


@pytest.fixture
def model(load, checkpoint):
    return load(checkpoint())
