import io
import re

import mlx.core as mx
import numpy as np
import pytest
from scipy.special import log_softmax

from mlxrt.api.sampling import Sampling
from mlxrt.sampling.draw import SampleRow, draw, score, scratch_bytes
from mlxrt.sampling.host import Mirostat, identity
from mlxrt.sampling.pool import CAPACITY, SamplerPool
from mlxrt.sampling.sampler import Sampler

LOGITS = np.random.default_rng(0).normal(0, 2, (8, 200)).astype(np.float32)


def rows_of(*settings):
    return [SampleRow(Sampler(Sampling(**each))) for each in settings]


def operations(*arrays):
    graph = io.StringIO()
    mx.export_to_dot(graph, *arrays)
    return re.findall(r'label ="(\w+)", shape=rectangle', graph.getvalue())


def run(sampler, count=20, logits=LOGITS[:1]):
    tokens = []
    for _ in range(count):
        (drawn,) = draw(mx.array(logits), [SampleRow(sampler)]).read()
        assert drawn.error is None
        sampler.commit(drawn.token)
        tokens.append(drawn.token)
    return tokens


def test_a_greedy_batch_costs_about_what_mlx_lm_pays():
    logits = mx.array(LOGITS)
    ours = draw(logits, rows_of(*[{"temperature": 0, "top_p": 0.9}] * 8)).arrays
    theirs = mx.argmax(logits - mx.logsumexp(logits, axis=-1, keepdims=True), axis=-1)
    assert 0 < len(operations(*ours)) <= len(operations(theirs)) + 1


def test_the_graph_holds_only_the_stages_in_use_and_does_not_grow_with_rows():
    def graph(count, **settings):
        rows = rows_of(*[{"temperature": 0.5 + i / 10, **settings} for i in range(count)])
        return operations(*draw(mx.array(LOGITS[:count]), rows).arrays)

    assert not {"Sort", "Partition", "ArgSort", "Softmax", "Select"} & set(graph(8, top_p=1))
    assert len(graph(8, top_p=0.9)) == len(graph(2, top_p=0.9)) > len(graph(2))


def test_top_p_sorts_only_the_top_k(monkeypatch):
    sorted_shapes, sort = [], mx.sort
    monkeypatch.setattr(mx, "sort", lambda x, axis: sorted_shapes.append(x.shape) or sort(x, axis))
    draw(mx.array(LOGITS[:3]), rows_of({"top_k": 9, "top_p": 0.9}, {"top_p": 0.9}, {})).read()
    assert sorted_shapes == [(1, 9), (1, 200)]


def test_a_draw_fits_its_memory_estimate():
    every = {"top_p": 0.9, "min_p": 0.01, "typical_p": 0.9, "xtc_probability": 1}
    rows = rows_of(*[every | {"repetition_penalty": 1.1, "presence_penalty": 1}] * 3, {})
    rows[0].sampler.logprobs = 5
    logits = mx.random.normal((4, 30_000)).astype(mx.bfloat16)
    mx.eval(logits)
    for scoring in (False, True):
        mx.synchronize()
        before = mx.get_active_memory()
        mx.reset_peak_memory()
        score(logits, range(4), 20) if scoring else draw(logits, rows).read()
        assert 0 < mx.get_peak_memory() - before <= scratch_bytes(4, 30_000, scoring=scoring)


@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0},
        {"top_k": 3, "top_p": 0.5},
        {"top_p": 0.5, "typical_p": 0.5, "xtc_probability": 1},
        {"logit_bias": {77: -np.inf}},
        {"sampler": Mirostat()},
    ],
)
def test_bad_logits_fail_only_their_row_and_leave_a_token_safe_to_feed(poison, settings):
    logits, rows = LOGITS[:2].copy(), rows_of(*[settings | {"seed": 1}] * 2)
    clean = draw(mx.array(logits), rows).read()
    logits[0, 77] = poison
    draws = draw(mx.array(logits), rows)
    bad, good = draws.read()
    assert "NaN or infinite" in str(bad.error)
    assert good == clean[1]
    assert 0 <= draws.tokens[0].item() < 200


def test_banning_every_token_is_an_error():
    rows = rows_of({"logit_bias": dict.fromkeys(range(200), -np.inf)})
    assert "no token" in str(draw(mx.array(LOGITS[:1]), rows).read()[0].error)


def test_extreme_temperatures():
    rows = rows_of(*[{"temperature": t} for t in (5e-324, 1e-40, 1e-6, 1e30)])
    drawn = draw(mx.array(LOGITS[:4]), rows).read()
    assert [each.token for each in drawn[:3]] == LOGITS[:3].argmax(1).tolist()
    assert [each.error for each in drawn] == [None] * 4


def test_logprobs_are_the_models_own_for_the_token_drawn():
    rows = rows_of(*[{"temperature": 1.5, "seed": s, "logit_bias": {0: 3}} for s in range(4)])
    for row, count in zip(rows, (3, None, 0, 20), strict=True):
        row.sampler.begin([1], logprobs=count)
    drawn, expected = draw(mx.array(LOGITS[:4]), rows).read(), log_softmax(LOGITS, axis=1)
    assert drawn[1].logprobs is None
    for index, count in ((0, 3), (2, 0), (3, 20)):
        got, best = drawn[index].logprobs, np.argsort(-expected[index])[:count]
        assert got.logprob == pytest.approx(expected[index, drawn[index].token], abs=1e-5)
        assert [token for token, _ in got.top] == best.tolist()
        assert [value for _, value in got.top] == pytest.approx(expected[index, best], abs=1e-5)
    scored = score(mx.array(LOGITS), range(8), 1)
    assert [each.logprob for each in scored] == pytest.approx(expected.diagonal(), abs=1e-5)
    assert [each.top[0][0] for each in scored] == LOGITS.argmax(1).tolist()


def test_a_host_sampler_gets_its_own_adjusted_float32_row_and_the_tokens_so_far():
    seen = []

    def spy(logits, tokens):
        seen.append((logits, tokens))
        return np.int64(9)

    rows = rows_of({"temperature": 0}, {"sampler": spy, "logit_bias": {4: 10}})
    rows += rows_of({"sampler": spy, "top_k": 3})
    rows[1].sampler.begin([5, 6, 7], generated=1)
    logits = mx.array(LOGITS[:3]).astype(mx.float16)
    assert draw(logits, rows).tokens.tolist() == [LOGITS[0].argmax(), 9, 9]
    (biased, tokens), (cut, _) = seen
    assert (biased.dtype, tokens) == (np.float32, [5, 6, 7])
    np.testing.assert_allclose(biased, LOGITS[1] + 10 * (np.arange(200) == 4), atol=0.01)
    assert np.isfinite(cut).sum() == 3


@pytest.mark.parametrize("result", [-1, 200, 1.0, True, None, "7", KeyError("x"), SystemExit()])
def test_a_faulty_host_sampler_fails_only_its_row(result):
    def faulty(logits, tokens):
        if isinstance(result, BaseException):
            raise result
        return result

    rows = rows_of({"sampler": faulty}, {"temperature": 0})
    bad, good = draw(mx.array(LOGITS[:2]), rows).read()
    assert "host sampler" in str(bad.error)
    assert (good.token, good.error) == (LOGITS[1].argmax(), None)


@pytest.mark.parametrize("tau", [2, 5])
def test_mirostat_steers_surprise_to_tau(tau):
    logits = -1.05 * np.log(np.arange(1, 3001, dtype=np.float32))
    mirostat, limit, surprises = Mirostat(tau).seeded(1), 2 * tau, []
    bits = -log_softmax(logits) / np.log(2)
    for position in range(600):
        token = mirostat(logits, [0] * position)
        mirostat.commit(token)
        kept = bits <= max(limit, bits.min())
        assert kept[token]
        surprises.append(bits[token] + np.log2((2 ** -bits[kept]).sum()))
        limit -= 0.1 * (surprises[-1] - tau)
    assert np.mean(surprises) == pytest.approx(tau, abs=0.15)


def test_a_stateful_host_sampler_is_copied_seeded_and_advanced_only_by_commits():
    shared = Mirostat(3, 0.5)
    first, second, other = (Sampler(Sampling(sampler=shared, seed=s)) for s in (1, 1, 2))
    expected = run(first)
    for _ in range(5):
        draw(mx.array(LOGITS[1:2]), [SampleRow(second)]).read()
    assert run(second) == expected != run(other)
    assert identity(shared) == identity(Mirostat(3.0, 0.5)) != identity(Mirostat())


STATEFUL = [
    {"repetition_penalty": 1.5, "frequency_penalty": 1, "logit_bias": {3: 2}},
    {"sampler": Mirostat(3, 0.5)},
]


@pytest.mark.parametrize("settings", STATEFUL)
def test_a_reused_sampler_gives_what_a_new_one_gives(settings):
    pool = SamplerPool()
    used = pool.take(Sampling(seed=1, **settings))
    used.begin([8, 9])
    run(used)
    pool.give_back(used)
    assert pool.take(Sampling(seed=2, temperature=0.5)) is not used
    assert pool.take(Sampling(seed=2, **settings)) is used
    assert run(used) == run(Sampler(Sampling(seed=2, **settings)))


@pytest.mark.parametrize("settings", STATEFUL)
def test_a_fork_continues_alike_if_seeded_and_apart_if_not(settings):
    for seed in (1, None):
        parent = Sampler(Sampling(seed=seed, **settings))
        run(parent)
        fork = parent.fork()
        assert (run(fork, 40) == run(parent, 40)) == (seed is not None)


def test_the_pool_is_bounded_lends_a_sampler_once_and_reseeds_it():
    pool = SamplerPool()
    samplers = [pool.take(Sampling()) for _ in range(CAPACITY + 5)]
    entropies = {sampler.entropy() for sampler in samplers}
    for sampler in [*samplers, samplers[-1]]:
        pool.give_back(sampler)
    again = [pool.take(Sampling()) for _ in samplers]
    assert len(set(again)) == len(again)
    assert len(set(again) & set(samplers)) == CAPACITY
    assert not entropies & {sampler.entropy() for sampler in again}
