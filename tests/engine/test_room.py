"""Memory that is only lent, to a step, a neighbour or a fork, is there for whoever needs it."""

import numpy as np
import pytest

import mlxrt
from mlxrt.memory import sharing
from tests.engine.support import (
    GREEDY,
    KINDS,
    RECURRENT,
    SLIDING,
    engine_of,
    greedy,
    ids,
    settled,
    steps_since,
    stock_logits,
)


def decode(model, *sessions):
    return model.decode([mlxrt.DecodeInput(s, s.pending.token, GREEDY) for s in sessions])


def leave_room(model, nbytes):
    engine = engine_of(model)
    engine.budget.ceiling = engine.ledger.weights + nbytes


def alone(model, length):
    ledger = engine_of(model).ledger
    return ledger.sequence_bytes(length) + ledger.step_bytes(17, 1, [length])


def assert_stock_logits(folder, *sessions):
    for each in sessions:
        np.testing.assert_allclose(
            each.pending.logits, stock_logits(folder, each.tokens), atol=1e-3
        )


@pytest.fixture
def roomy(load):
    return lambda folder, **options: load(folder, memory_limit=1 << 30, **options)


@pytest.mark.parametrize(("added", "room"), [(700, 1024), (1, 384)])
def test_an_idle_neighbour_in_its_slab_does_not_make_a_session_too_large(
    roomy, checkpoint, added, room
):
    model = roomy(checkpoint())
    first, second = model.session(), model.session()
    model.prefill({first: ids(1, 300), second: ids(2, 300)})
    decode(model, first, second)
    leave_room(model, alone(model, room))
    model.prefill({first: ids(3, added)})
    assert_stock_logits(checkpoint(), first, second)


def test_a_rewound_fork_lets_go_of_a_prefix_that_it_hardly_uses(roomy, checkpoint):
    model = roomy(checkpoint())
    parent = model.session()
    model.prefill({parent: ids(1, 1100)})
    fork = parent.fork()
    fork.rewind(1000)
    leave_room(model, alone(model, 1280))
    model.prefill({fork: ids(2, 1100)})
    assert_stock_logits(checkpoint(), fork)


@pytest.mark.parametrize("architecture", [SLIDING, RECURRENT])
def test_a_chunk_leaves_its_scratch_to_the_snapshot_after_it(roomy, checkpoint, architecture):
    model = roomy(checkpoint(architecture))
    ledger, prompt = engine_of(model).ledger, ids(1, 257)
    leave_room(model, ledger.sequence_bytes(257 + 40) + ledger.step_bytes(257, 1, [257 + 40]))
    model.generate(prompt, **greedy(40))
    assert model.generate(prompt, **greedy(1)).usage.cached_tokens == 256


@pytest.mark.parametrize("architecture", KINDS)
def test_evicted_forks_compute_and_hold_their_prefix_once_again(
    roomy, checkpoint, monkeypatch, architecture
):
    monkeypatch.setattr(sharing, "SHORTEST", 64)
    monkeypatch.setattr(sharing, "BLOCK", 8)
    model = roomy(folder := checkpoint(architecture))
    parent, stranger = model.session(), model.session()
    model.prefill({parent: ids(1, 200), stranger: ids(2, 70)})
    forks = [parent.fork() for _ in range(3)]
    model.prefill({fork: ids(seed, 5) for seed, fork in enumerate(forks, 3)})
    budget = engine_of(model).budget
    model._backend.call(lambda _: budget.make_room(budget.obtainable))
    before = settled(model)
    assert before.kv_bytes == 0

    decode(model, *forks, stranger)
    assert sum(step.prefill_tokens for step in steps_since(model, before)) == 200 + 3 * 5 + 70
    assert [fork._state.cache.prefix.length for fork in forks] == [200] * 3
    assert_stock_logits(folder, *forks, stranger)
