"""`auto`, against made-up cost curves: nothing here depends on a clock."""

import random
from itertools import pairwise

import pytest

from mlxrt.speculation.controller import STALE, Controller, Offer
from tests.speculation import simulation
from tests.speculation.simulation import ScriptedRow, cpu, linear, nearly_free, run, speed_up
from tests.speculation.strategies import strategy


def prose(seed, length=100):
    """Fresh tokens, with phrases of two to six repeated now and then."""
    rng = random.Random(seed)
    tokens = rng.sample(range(512), 30)
    while len(tokens) < 30 + length:
        start = rng.randrange(len(tokens) - 6)
        tokens += tokens[start : start + rng.randint(2, 6)] + rng.sample(range(512), 8)
    return tokens[:30], tokens[30 : 30 + length]


def edit(seed):
    """A copy of the prompt with every twentieth token changed."""
    prompt = random.Random(seed).sample(range(500), 120)
    return prompt, [500 + i // 20 if i % 20 == 0 else token for i, token in enumerate(prompt)]


def measured(cost, sizes):
    controller = Controller()
    for size in [*sizes] * 3:
        controller.record_pass(size, cost(size))
    return controller


@pytest.mark.parametrize("cost", [cpu, nearly_free])
def test_a_copy_is_much_faster(cost):
    assert speed_up([edit(0)], cost) > 1.8


@pytest.mark.parametrize("cost", [cpu, nearly_free, linear])
def test_prose_loses_next_to_nothing_alone_or_on_eight_rows(cost):
    assert min(speed_up([prose(seed)], cost) for seed in range(6)) >= 0.97
    assert speed_up([prose(seed) for seed in range(8)], cost) >= 0.97


def test_lengths_follow_the_shape_of_the_cost():
    on_cpu, cheap = measured(cpu, range(1, 17)), measured(nearly_free, range(1, 17))
    assert on_cpu.plan([Offer(0, 0.45, 7)], rows=1) == [0]
    assert on_cpu.plan([Offer(0, 0.9, 7)], rows=1) == [7]  # though one token alone would lose
    assert on_cpu.plan([Offer(0, 0.85, 1)], rows=1) == [0]
    assert 0 < cheap.plan([Offer(0, 0.45, 7)], rows=1)[0] < 4
    assert cheap.plan([Offer(0, 0.99, 15)], rows=1) == [7]
    assert measured(linear, range(1, 17)).plan([Offer(0, 0.99, 7)], rows=1) == [0]
    sure, unsure = on_cpu.plan([Offer(0, 0.95, 7), Offer(0, 0.3, 7)], rows=2)
    assert sure == 7 and unsure < 2


def test_drafts_pass_the_fast_attention_bound_only_while_that_measures_better():
    lengths = {}
    for cost in (cpu, nearly_free):
        owner = simulation.speculator()
        row = ScriptedRow(owner, range(300), range(300))
        lengths[cost] = [length for _, length in run(owner, [row], cost).drafts]
    assert lengths[cpu][0] <= 7 and lengths[cpu].count(15) > 10
    assert max(lengths[nearly_free][-20:]) == 7


def test_one_slow_pass_does_not_end_drafting():
    controller = measured(cpu, [1])
    controller.record_pass(8, 100.0)
    assert controller.plan([Offer(0, 0.9, 7)], rows=1) > [0]


def test_the_time_spent_drafting_counts_until_it_is_stale():
    controller, offer = measured(cpu, range(1, 9)), [Offer(0, 0.8, 7)]
    for _ in range(3):
        assert controller.plan(offer, rows=1) == [7]
        controller.record_drafting(0, 0.6)
    assert controller.plan(offer, rows=1) == [0]
    for _ in range(STALE + 1):
        controller.record_pass(1, 1.0)
    assert controller.plan(offer, rows=1) > [0]


def test_a_useless_strategy_is_retried_ever_more_rarely_unless_it_is_named():
    owner = simulation.speculator()
    owner.register(strategy(propose=lambda row: [0] * row.limit))
    result = run(
        owner, [ScriptedRow(owner, [1], random.Random(0).choices(range(1, 512), k=1000))], cpu
    )
    pauses = [b - a for (a, _), (b, _) in pairwise(result.drafts) if b > a + 1]
    assert len(result.drafts) < 16 and len(pauses) >= 3 and pauses[-1] > 2 * pauses[0]
    assert 1000 / result.cost >= 0.98
    named = ScriptedRow(owner, [1], range(2, 22), speculation="mine")
    assert len(run(owner, [named], cpu).drafts) == 18  # the last two have no room


def test_a_strategy_that_becomes_useful_is_found_again():
    def late(row):
        return [0] if len(row.tokens) < 60 else list(range(len(row.tokens), 500))

    owner = simulation.speculator()
    owner.register(strategy(propose=late))
    row = ScriptedRow(owner, [0], range(1, 400))
    run(owner, [row], cpu)
    assert row.drafting.report().strategy == "mine" and row.drafting.report().accepted > 100


@pytest.mark.parametrize("cost", [cpu, nearly_free])
def test_a_strategy_that_is_always_wrong_is_turned_off_and_the_report_says_so(cost):
    owner, reply = simulation.speculator(), random.Random(0).sample(range(500), 300)
    owner.register(strategy(propose=lambda row: [511] * row.limit))
    row = ScriptedRow(owner, [510], reply)
    late = [length for step, length in run(owner, [row], cost).drafts if step >= 200]
    assert sum(cost(1 + length) - 1 + simulation.EARLY_READ for length in late) < 0.03 * 100
    assert row.drafting.report().turned_off == ("mine",)
