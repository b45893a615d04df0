"""Registration, and the choice of a certificate at admission."""

import subprocess
import sys

import pytest

from mlxrt import Certificate, Exactness, InvalidArgument, Mirostat, Sampling
from mlxrt.speculation.registry import check_default
from tests.speculation.simulation import GREEDY, speculator
from tests.speculation.strategies import strategy

APPROXIMATE, DISTRIBUTION, INVARIANT = Exactness
WARM = Sampling(temperature=0.7)


def admitted(owner, settings=GREEDY, constrained=False, **options):
    drafting = owner.admit(settings, constrained=constrained, **options)
    return drafting and [state.certificate.id for state in drafting.states]


@pytest.mark.parametrize(
    ("attributes", "reason"),
    [
        ({"capabilities": ["linear", "psychic"]}, "unknown capability 'psychic'"),
        ({"capabilities": "linear"}, "list of capability"),
        ({"capabilities": ["block"]}, "needs the capability 'linear'"),
        ({"taps": [2]}, "taps layer 2, but the layers are 0 to 1"),
        ({"taps": [-1]}, "taps layer -1"),
        ({"architectures": ["qwen3"]}, "qwen3, not llama"),
        ({"reserved_bytes": -1}, "reserved_bytes"),
        ({"id": "auto"}, "id must be"),
        ({"id": "grammar"}, "taken by another implementation"),
        ({"certificates": ["exact"]}, "not an mlxrt.Certificate"),
        ({"certificates": [Certificate("grammar/1", INVARIANT)]}, "'grammar/1' is taken"),
        (
            {
                "certificates": [Certificate("c", INVARIANT, modes=["host"])],
                "capabilities": ["linear"],
            },
            "host-compatible",
        ),
    ],
)
def test_registration_is_refused_with_the_reason(attributes, reason):
    owner = speculator()
    with pytest.raises(InvalidArgument, match=reason):
        owner.register(strategy(**attributes))
    assert admitted(owner) == ["prompt-lookup/1"]


def test_a_registered_strategy_brings_its_taps_and_bytes():
    owner, mine = speculator(), strategy(taps=[1, 0], reserved_bytes=9, architectures=["llama"])
    owner.register(mine)
    assert (owner.taps, owner.reserved_bytes) == ((0, 1), 9)
    with pytest.raises(InvalidArgument, match="registered already"):
        owner.register(mine)
    before = mine.config_hash
    mine.config = {"depth": 3}
    assert mine.config_hash != before
    assert mine.implementation_hash != strategy().implementation_hash
    owner.unregister(mine)
    assert (owner.taps, owner.reserved_bytes) == ((), 0)


@pytest.mark.parametrize(
    "fields",
    [{"modes": ["gpu"]}, {"domain": "all"}, {"shape": "ring"}, {"grammar": "no"}, {"exactness": 3}],
)
def test_a_malformed_certificate_is_refused(fields):
    with pytest.raises(InvalidArgument):
        Certificate(**{"id": "c", "exactness": INVARIANT, **fields})


def pick(logits, tokens):
    return 0


HOSTED = {"modes": ["host"], "host_samplers": [Mirostat(3).identity]}
PENALISED = Sampling(temperature=0, presence_penalty=1)


@pytest.mark.parametrize(
    ("fields", "fits", "does_not", "reason"),
    [
        ({"modes": ["device-greedy"]}, GREEDY, WARM, "device-gumbel"),
        ({"modes": ["device-gumbel"]}, WARM, GREEDY, "device-greedy"),
        ({}, WARM, Sampling(temperature=0, sampler=pick), "host sampling"),
        (HOSTED, Sampling(sampler=Mirostat(3)), Sampling(sampler=Mirostat(4)), "host sampler"),
        (HOSTED, Sampling(sampler=Mirostat(3)), Sampling(sampler=pick), "host sampler"),
        ({"logit_bias": False}, WARM, Sampling(logit_bias={1: 1}), "logit_bias"),
        ({"domain": "greedy-only"}, GREEDY, WARM, "not greedy"),
        ({"domain": "greedy-only"}, GREEDY, PENALISED, "penalties"),
        ({"domain": "penalty-free"}, WARM, Sampling(repetition_penalty=1.1), "penalties"),
    ],
)
def test_each_limit_of_a_certificate_is_kept(fields, fits, does_not, reason):
    owner = speculator()
    owner.register(strategy(certificates=[Certificate("c", INVARIANT, **fields)]))
    assert admitted(owner, fits, speculation="mine") == ["c"]
    assert admitted(owner, does_not, certificate="c") is None
    with pytest.raises(InvalidArgument, match=reason):
        admitted(owner, does_not, speculation="mine")


def test_the_most_exact_certificate_that_fits_wins():
    owner = speculator()
    certificates = [
        Certificate("rough", APPROXIMATE),
        Certificate("exact", INVARIANT, domain="greedy-only", grammar=False),
        Certificate("fair", DISTRIBUTION, domain="penalty-free"),
    ]
    owner.register(strategy(certificates=certificates))
    mine = {"speculation": "mine"}
    assert admitted(owner, **mine) == ["exact"]
    assert admitted(owner, WARM, **mine) == admitted(owner, GREEDY, True, **mine) == ["fair"]
    assert admitted(owner, PENALISED, **mine) == admitted(owner, certificate="rough") == ["rough"]
    assert admitted(owner) == ["prompt-lookup/1", "exact"]
    assert admitted(owner, WARM, True) == ["grammar/1", "prompt-lookup/1"]
    assert admitted(owner, certificate="rough", min_exactness=DISTRIBUTION) is None
    with pytest.raises(InvalidArgument, match="fair is DISTRIBUTION_EXACT, below SEED_PATH"):
        admitted(owner, WARM, min_exactness="seed_path_invariant", **mine)


def test_a_strategy_with_no_certificate_is_never_used():
    owner = speculator()
    owner.register(strategy(certificates=[], taps=[0]))
    assert admitted(owner) == ["prompt-lookup/1"] and owner.taps == ()
    with pytest.raises(InvalidArgument, match="no certificate"):
        admitted(owner, speculation="mine")


def test_only_a_requests_own_choice_is_a_demand():
    owner = speculator(default="grammar")
    assert admitted(owner) is None and admitted(owner, GREEDY, True) == ["grammar/1"]
    assert admitted(owner, GREEDY, True, speculation="off") is None
    with pytest.raises(InvalidArgument, match="has no grammar"):
        admitted(owner, speculation="grammar")


@pytest.mark.parametrize(
    ("options", "cure"),
    [
        ({"speculation": "lookup"}, "auto, off, grammar, prompt-lookup"),
        ({"speculation": True}, "auto, off"),
        ({"speculation": "draft-model"}, "draft_model="),
        ({"certificate": "gold"}, "prompt-lookup/1"),
        ({"min_exactness": "very"}, "SEED_PATH_INVARIANT"),
    ],
)
def test_unknown_names_are_refused(options, cure):
    with pytest.raises(InvalidArgument, match=cure):
        admitted(speculator(), **options)


def test_the_default_is_checked_at_load():
    check_default("draft-model", True)
    for name in ("draft-model", "on", None):
        with pytest.raises(InvalidArgument):
            check_default(name, False)


def test_a_strategy_can_be_written_without_importing_mlx():
    code = (
        "import sys; from mlxrt import Certificate, Strategy; sys.exit('mlx.core' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
