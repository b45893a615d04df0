from functools import cache

import pytest


@pytest.fixture(scope="session")
def pairs(checkpoint, tmp_path_factory):
    from tests.speculation.heads import PAIRS

    @cache
    def get(name):
        kind, architecture, options = PAIRS[name]
        target = checkpoint(architecture, **{"num_hidden_layers": 4} if "flat" in name else {})
        return kind(target, tmp_path_factory.mktemp("drafter") / "head", **options)

    return get
