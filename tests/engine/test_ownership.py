"""Who may move arrays and when, what is counted, and what a lowered target does."""

import sys
from collections import Counter

import mlx.core as mx
import pytest

import mlxrt
from mlxrt.engine import queue, reserver, scheduler
from mlxrt.engine.thread import engine_thread
from mlxrt.memory import budget, ledger, manager, sharing, write_back, yielding
from tests.engine.stress import stress
from tests.engine.support import around_passes, engine_of, greedy, held_engine, ids, settled, solo
from tests.polling import until

BOOKS = {module.__file__ for module in (scheduler, queue, reserver, ledger, budget)}
READINGS = {"get_active_memory", "get_peak_memory", "reset_peak_memory"}


@pytest.fixture
def ops_by_file(monkeypatch):
    """Counts each MLX call for every file on its stack, but for reading out an evicted prefix."""
    counts = Counter()

    def watched(function):
        def call(*arguments, **keywords):
            frame = sys._getframe(1)
            while frame and frame.f_code.co_filename != write_back.__file__:
                counts[frame.f_code.co_filename] += 1
                frame = frame.f_back
            return function(*arguments, **keywords)

        return call

    for name, value in list(vars(mx).items()):
        if isinstance(value, type(mx.eval)) and name not in READINGS:
            monkeypatch.setattr(mx, name, watched(value))
    for name in ("__getitem__", "__setitem__", "tolist", "item", "astype"):
        monkeypatch.setattr(mx.array, name, watched(getattr(mx.array, name)))
    return counts


@pytest.mark.parametrize("seed", [2, 6])
def test_scheduling_and_booking_run_no_mlx_op(checkpoint, tmp_path, ops_by_file, monkeypatch, seed):
    monkeypatch.setattr(sharing, "SHORTEST", 32)
    monkeypatch.setattr(sharing, "BLOCK", 8)
    stress(seed, checkpoint, tmp_path, requests=10)
    assert ops_by_file[manager.__file__] > 100
    assert not BOOKS & {file for file, count in ops_by_file.items() if count}


def test_padding_is_given_back_in_its_own_turn_before_another_model_takes_its_place(
    load, checkpoint, monkeypatch
):
    shared = mlxrt.MemoryBudget(1 << 30)
    lender, taker = (load(checkpoint(seed=n), memory_limit=shared) for n in range(2))
    engine, turns, padding = engine_of(lender), [], []
    sessions = [lender.session() for _ in range(3)]
    lender.prefill({each: ids(n, 300 + 100 * n) for n, each in enumerate(sessions)})
    lender.decode([mlxrt.DecodeInput(each, each.pending.token) for each in sessions])
    assert settled(lender) and engine.store.nbytes > engine.ledger.kv
    fit = engine.store.fit
    monkeypatch.setattr(engine.store, "fit", lambda: (turns.append(engine_thread()._last), fit()))

    def look(run, *arguments):
        padding.append(engine.store.nbytes - engine.ledger.kv - shared.free)
        return run(*arguments)

    around_passes(taker, monkeypatch, look)
    costs = engine_of(taker).ledger
    shared.ceiling = shared.used + costs.sequence_bytes(201) + costs.step_bytes(17, 1, [201])
    assert taker.generate(ids(9, 200), **greedy(1)).tokens == solo(
        checkpoint(seed=1), ids(9, 200), 1
    )
    assert set(turns) == {engine} and max(padding) <= 0


def test_draft_weights_and_traces_are_counted(load, checkpoint):
    plain, drafted = load(checkpoint()), load(checkpoint(), draft_model=checkpoint(seed=1))
    assert drafted.stats().weight_bytes == 2 * plain.stats().weight_bytes

    own = mlxrt.MemoryBudget(1 << 30)
    model = load(checkpoint(), memory_limit=own, prefix_cache_limit=0)
    model.generate_many([[5], [6], [7]], row_options=[greedy(n) for n in (3, 5, 7)])
    packed = engine_of(model).packed
    assert settled(model) and packed.trace_count == 3
    assert own.used == own.weights + 3 * packed.bytes_per_trace > own.weights
    model._backend.call(lambda _: own.make_room(own.obtainable))
    assert (packed.trace_count, own.used) == (0, own.weights)


def test_a_lowered_target_evicts_and_delays_but_refuses_and_cuts_nothing(
    load, checkpoint, monkeypatch
):
    monkeypatch.setattr(yielding, "follow", lambda *_: False)
    own = mlxrt.MemoryBudget(1 << 30)
    model = load(checkpoint(), memory_limit=own)
    model.generate(ids(1, 300), **greedy(1))
    assert settled(model).prefix_bytes
    model._backend.post(lambda _: setattr(own, "target", 1))
    until(lambda: own.used == own.weights)

    prompts = [ids(2, 100), ids(3, 100)]
    with held_engine():
        streams = [model.stream(prompt, **greedy(80)) for prompt in prompts]
    assert [each.result().tokens for each in streams] == [
        solo(checkpoint(), prompt, 80) for prompt in prompts
    ]
    stats = settled(model)
    assert max(step.decode_rows for step in stats.recent) == 1
    assert (stats.memory_limit, stats.preemptions, stats.prefix_bytes) == (1 << 30, 0, 0)

    own.target = own.ceiling
    model.generate(prompts[0], **greedy(1))
    assert model.generate(prompts[0], **greedy(1)).usage.cached_tokens == 99
