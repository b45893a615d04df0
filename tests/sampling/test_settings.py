from math import inf, nan

import numpy as np
import pytest

from mlxrt.api.sampling import Sampling
from mlxrt.errors import InvalidArgument
from mlxrt.sampling.host import Mirostat

BAD = {
    "temperature": [nan, inf, -0.1, "1", True, 10**400],
    "top_k": [-2, 1.5, True],
    "top_p": [nan, -0.1, 1.1],
    "min_p": [2],
    "typical_p": [2],
    "xtc_probability": [2],
    "xtc_threshold": [-1],
    "repetition_penalty": [0, inf],
    "frequency_penalty": [nan],
    "presence_penalty": [inf],
    "logit_bias": [[1], {-1: 1}, {"1": 1}, {1: nan}, {1: inf}, {1: None}],
    "seed": [1.5, "1", False],
    "sampler": ["mirostat", Mirostat],
}


@pytest.mark.parametrize("name", BAD)
def test_bad_values_are_refused_by_name(name):
    for value in BAD[name]:
        with pytest.raises(InvalidArgument, match=name):
            Sampling(**{name: value})


def test_bias_ids_must_be_in_the_vocabulary():
    Sampling(logit_bias={99: 1}).check_vocab(100)
    with pytest.raises(InvalidArgument, match="token 100"):
        Sampling(logit_bias={100: 1}).check_vocab(100)


def test_settings_are_hashable_values_that_keep_their_own_copy():
    bias = {1: 2}
    settings = Sampling(logit_bias=bias, top_k=np.int64(3), temperature=np.float32(0.5))
    bias[1] = 9
    assert {settings} == {Sampling(logit_bias={1: 2.0}, top_k=3, temperature=0.5)}
    assert settings != Sampling(logit_bias=bias, top_k=3, temperature=0.5)


def in_use(config, **given):
    return Sampling(**given).completed(Sampling.from_generation_config(config))


def test_checkpoint_defaults():
    assert in_use({"temperature": None, "top_p": 7, "top_k": 20}) == Sampling(
        temperature=1, top_k=20
    )
    assert in_use({"do_sample": False, "temperature": 0.6}).greedy
    assert not in_use({"do_sample": False}, temperature=0.7).greedy


def test_sound_defaults_apply_only_if_nobody_shapes_anything():
    sound = {"temperature": 0.6, "top_p": 0.9, "min_p": 0.05}
    assert in_use({}) == in_use({"temperature": 1.0, "top_p": 1.0}) == Sampling(**sound)
    penalised = {"repetition_penalty": 1.1}
    assert in_use(penalised) == in_use({}, **penalised) == Sampling(**sound, **penalised)
    assert in_use({"temperature": 0.15}) == in_use({}, temperature=0.15) == Sampling(0.15)
    assert in_use({}, temperature=1) == Sampling(temperature=1)


def test_given_values_win_even_when_zero_and_host_samplers_inherit_no_shaping():
    defaults = Sampling(temperature=0.7, top_k=20, repetition_penalty=1.1)
    assert Sampling(top_k=0).completed(defaults) == Sampling(0.7, 0, repetition_penalty=1.1)
    host = Mirostat()
    assert Sampling(sampler=host).completed(defaults) == Sampling(
        sampler=host, repetition_penalty=1.1
    )
