import pytest

from tests.engine.stress import stress


@pytest.mark.parametrize("seed", [0, 1, 8])
def test_every_feature_at_once_gives_solo_replies_within_the_budget(checkpoint, tmp_path, seed):
    stress(seed, checkpoint, tmp_path, requests=10)
