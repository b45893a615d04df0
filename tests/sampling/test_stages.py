"""Each device stage against a NumPy reference written the slow, obvious way."""

import mlx.core as mx
import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import chisquare

from mlxrt.api.sampling import Sampling
from mlxrt.sampling.draw import SampleRow, draw, guess
from mlxrt.sampling.sampler import Sampler
from mlxrt.sampling.stages import adjust, shape

VARIANTS = [
    {},
    {"temperature": 0.3},
    {"temperature": 1.5, "top_k": 7},
    {"top_k": 1},
    {"top_k": 10**9},
    {"top_p": 0.0},
    {"top_p": 0.83},
    {"temperature": 3, "top_p": 0.999},
    {"top_k": 5, "top_p": 0.71},
    {"top_k": 60, "top_p": 0.93, "temperature": 2},
    {"min_p": 0.07},
    {"min_p": 1.0},
    {"typical_p": 0.61},
    {"xtc_probability": 1},
    {"xtc_probability": 1, "xtc_threshold": 0.02, "temperature": 1.3},
    {"top_k": 40, "top_p": 0.97, "min_p": 0.01, "typical_p": 0.9, "xtc_probability": 1},
]


def row(prompt=(1,), generated=0, ends=(), choice=0, **settings):
    sampler = Sampler(Sampling(**settings), frozenset(ends))
    sampler.begin(prompt, generated=generated, choice=choice)
    return SampleRow(sampler)


def tokens(logits, rows):
    return [drawn.token for drawn in draw(logits, rows).read()]


def random_logits(seed, count, width, tied=False):
    logits = np.random.default_rng(seed).normal(0, 2.5, (count, width)).astype(np.float32)
    if tied:
        logits = np.round(logits)
        logits[:, 30:] = -np.inf
    return logits


def reference(logits, temperature=1, top_k=0, top_p=1, min_p=0, typical_p=1, **xtc):
    p = softmax(logits.astype(np.float64) / temperature)

    def keep(test):
        kept = p * [chance > 0 and test(index) for index, chance in enumerate(p)]
        return kept / kept.sum()

    p = keep(lambda i: not top_k or (p > p[i]).sum() < top_k)
    p = keep(lambda i: top_p == 1 or p[i] == p.max() or p[p > p[i]].sum() < top_p)
    p = keep(lambda i: p[i] >= min_p * p.max())
    surprise = -np.log(p + 1e-300)
    distance = abs(surprise - (p * surprise).sum())
    p = keep(lambda i: typical_p == 1 or p[distance < distance[i]].sum() < typical_p)
    if xtc and len(likely := p[p >= xtc.get("xtc_threshold", 0.1)]):
        p = keep(lambda i: p[i] <= likely.min())
    return p


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_shaping_matches_the_reference_with_all_variants_in_one_batch(seed, tied):
    logits = random_logits(seed, len(VARIANTS), 300, tied)
    centred = mx.array(logits - logits.max(1, keepdims=True))
    shaped = np.array(shape(centred, [row(**settings) for settings in VARIANTS]))
    for got, given, settings in zip(shaped, logits, VARIANTS, strict=True):
        expected = reference(given, **settings)
        assert (np.isfinite(got) == (expected > 0)).all(), settings
        np.testing.assert_allclose(softmax(got), expected, atol=1e-5)


@pytest.mark.parametrize("settings", VARIANTS)
def test_frequencies_pass_a_chi_square_test(settings):
    logits, count = random_logits(3, 1, 24)[0] / 2, 3000
    sampler = row(seed=1, **settings).sampler
    rows = [SampleRow(sampler, (0,) * position) for position in range(count // 30)]
    rows += [row(seed=seed, **settings) for seed in range(2, 2 + count - len(rows))]
    seen = np.bincount(tokens(mx.array(np.tile(logits, (count, 1))), rows), minlength=24)
    expected = reference(logits, **settings) * count
    assert not seen[expected == 0].any()
    common = expected >= 5
    if common.sum() > 1:
        scale = seen[common].sum() / expected[common].sum()
        assert chisquare(seen[common], expected[common] * scale).pvalue > 1e-3


def test_noise_is_independent_across_the_whole_vocabulary():
    drawn = np.array(tokens(mx.zeros((800, 2048)), [row(seed=seed) for seed in range(800)]))
    assert chisquare(np.bincount(drawn // 128, minlength=16)).pvalue > 1e-3


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16, mx.float16])
def test_a_token_does_not_depend_on_the_other_rows(dtype):
    variants = [*VARIANTS, {"temperature": 0}, {"logit_bias": {3: 2}, "repetition_penalty": 2}]
    for seed in range(6):
        logits = mx.array(random_logits(seed, len(variants), 300, tied=seed % 2)).astype(dtype)
        rows = [row(seed=seed, **settings) for settings in variants]
        alone = [tokens(logits[i : i + 1], [each])[0] for i, each in enumerate(rows)]
        assert tokens(logits, rows) == alone
        assert tokens(logits[::-1], rows[::-1]) == alone[::-1]
        assert guess(logits, rows).tolist() == alone


def test_a_loose_top_k_gives_the_tokens_of_top_p_alone():
    logits = mx.array(random_logits(0, 40, 300, tied=True))
    plain, limited = ([row(seed=s, top_p=0.8, top_k=k) for s in range(40)] for k in (0, 50))
    assert tokens(logits, plain) == tokens(logits, limited)


def test_bias_and_penalties_match_the_reference_for_committed_and_drafted_tokens():
    prompt, reply, bias = [3, 4, 4, 9], [4, 7, 7, 7, 11], {7: 1.5, 2: -np.inf, 15: -2}
    settings = {"repetition_penalty": 1.3, "frequency_penalty": 0.4, "presence_penalty": -0.2}
    logits = random_logits(1, 1, 16)[0]
    expected = logits.copy()
    for token in range(16):
        if token in prompt + reply:
            expected[token] *= 1.3 if logits[token] < 0 else 1 / 1.3
        expected[token] += bias.get(token, 0) - 0.4 * reply.count(token) + 0.2 * (token in reply)

    replayed = row(prompt + reply, len(reply), logit_bias=bias, **settings)
    stepped = row(prompt, logit_bias=bias, **settings).sampler
    for token in reply[:2]:
        stepped.commit(token)
    rows = [replayed, row(), SampleRow(stepped, tuple(reply[2:]))]
    batch = mx.array(np.tile(logits, (3, 1)))
    for _ in range(2):
        got = np.array(adjust(batch, rows, [None] * 3))
        np.testing.assert_allclose(got, [expected, logits, expected], atol=1e-5)


def test_xtc_fires_at_its_probability_and_leaves_a_likely_end_token_alone():
    logits = mx.tile(mx.log(mx.array([0.8, 0.2])), (2000, 1))

    def share_of_first(**more):
        rows = [row(seed=seed, xtc_probability=0.5, **more) for seed in range(2000)]
        assert tokens(logits, rows) == tokens(logits, rows)
        return tokens(logits, rows).count(0) / 2000

    assert share_of_first() == pytest.approx(0.4, abs=0.04)
    assert share_of_first(ends=[0]) == pytest.approx(0.8, abs=0.04)


def test_draws_are_keyed_by_seed_choice_and_position():
    flat = mx.zeros((1, 50_000))
    seeds = [0, 1, -1, 2**32, 2**64, 10**5000, None, None]
    rows = [row(seed=seed) for seed in seeds] + [row(seed=0, choice=1), row([1, 2], seed=0)]
    drawn = [tokens(flat, [each])[0] for each in rows]
    assert len(set(drawn[:6] + drawn[8:])) == 8
    assert rows[6].sampler.entropy() != rows[7].sampler.entropy()
    drafted = tokens(flat, [SampleRow(rows[0].sampler, (2,))])
    rows[0].sampler.commit(2)
    assert drafted == tokens(flat, rows[:1]) != drawn[:1]


def test_one_seed_draws_anew_for_each_prompt_and_each_image():
    coin = mx.zeros((40, 2))
    prompts = [row([5, number], seed=1) for number in range(40)]
    images = [row(seed=1) for _ in range(40)]
    for number, each in enumerate(images):
        each.sampler.begin([5, 5], images=[bytes([number])])
    for rows in (prompts, images):
        assert 10 <= sum(tokens(coin, rows)) <= 30  # a fair coin is outside once in 1,400 tries


def test_a_draft_model_of_another_width_gets_the_same_noise():
    logits = random_logits(0, 30, 700) / 4
    wider = np.pad(logits, ((0, 0), (0, 900)), constant_values=-np.inf)
    rows = [row([1500], seed=s, repetition_penalty=1.1, logit_bias={900: 1}) for s in range(30)]
    assert guess(mx.array(logits), rows).tolist() == tokens(mx.array(wider), rows)
