"""Trained drafters in the engine: their logits are mlx-vlm's, whatever befell the cache."""

import mlx.core as mx
import numpy as np
import pytest

import mlxrt
from mlxrt.engine.thread import engine_thread
from mlxrt.forward.heads.base import UNLIKELY
from mlxrt.sampling import draw
from mlxrt.speculation.strategy import sampler_of
from mlxrt.speculation.trained import Trained
from tests.engine.support import engine_of, greedy, held_engine, ids, settled, solo
from tests.forward.harness import feed
from tests.speculation.heads import KINDS, PAIRS, load
from tests.speculation.strategies import Oracle
from tests.vision import seeing

# Its fixed text makes even a random head right at times, and so moves the cache by several tokens.
REGEX = "[a-f]{2}ABCD[a-z]{2}EFG[a-z]{30}"


@pytest.fixture
def drafts(monkeypatch, caplog):
    """For each call of the head, and each of its rows: the tokens, the draft and its logits."""
    calls, logits = [], {}
    propose, guess = Trained.propose, draw.guess

    def guessing(rows_of_logits, rows):
        for row, own in zip(rows, np.array(rows_of_logits.astype(mx.float32)), strict=True):
            logits.setdefault(row.sampler, []).append(own)
        return guess(rows_of_logits, rows)

    def proposing(self, rows):
        answers = propose(self, rows)
        found = [np.array(logits.pop(sampler_of(row))) for row in rows]
        calls.append(
            [(list(r.tokens), *rest) for r, *rest in zip(rows, answers, found, strict=True)]
        )
        return answers

    monkeypatch.setattr(draw, "guess", guessing)
    monkeypatch.setattr(Trained, "propose", proposing)
    yield calls
    assert not [record.exc_info for record in caplog.get_records("call") if record.exc_info]


def check(pair, calls, tolerance=2e-3):
    assert calls
    for tokens, draft, logits in (row for call in calls for row in call):
        expected = np.maximum(pair.expected(tokens, draft), UNLIKELY)
        np.testing.assert_allclose(logits, expected, atol=tolerance)


@pytest.mark.parametrize("name", PAIRS)
def test_a_mixed_batch_keeps_its_tokens_and_gets_the_reference_logits(pairs, drafts, name):
    pair, shared = pairs(name), ids(0, 70)
    requests = [
        ([*shared, 5, 6], greedy(9, repetition_penalty=1.2)),
        (ids(1, 3), {"max_tokens": 7, "temperature": 0.9, "seed": 1, "ignore_eos": True}),
        (ids(2, 20), {"max_tokens": 12, "temperature": 1, "seed": 2, "regex": REGEX}),
    ]
    with load(pair, prefill_chunk=48) as model:
        model.generate(shared, **greedy(1))
        with held_engine():
            streams = [model.stream(p, speculation="trained", **o) for p, o in requests]
        replies = [stream.result() for stream in streams]
        plain = [model.stream(prompt, speculation="off", **options) for prompt, options in requests]
        assert [reply.tokens for reply in replies] == [stream.result().tokens for stream in plain]
        assert settled(model).faults == 0
    assert replies[0].usage.cached_tokens >= len(shared) - 1
    assert all(reply.speculation.proposed for reply in replies) and replies[2].speculation.accepted
    assert max(map(len, drafts)) == len(requests)
    check(pair, [drafts[0], drafts[3], drafts[-1]])


@pytest.mark.parametrize("name", KINDS)
def test_drafts_after_a_hit_in_memory_or_on_disk_are_a_cold_runs(pairs, drafts, name, tmp_path):
    """The prefix was made by plain steps of two rows, and the hit cuts into it where it can."""
    pair, options = pairs(name), greedy(4, speculation="trained")
    with load(pair, cache_dir=tmp_path) as model:
        first, _ = model.generate_many([ids(3, 300), ids(4, 290)], **greedy(5, speculation="off"))
        prompts = [[*ids(3, 300), *first.tokens[: 4 if "mtp" in name else 2], x, 9] for x in (7, 8)]
        assert model.generate(prompts[0], **options).usage.cached_tokens > 300
        model.generate(prompts[1], **greedy(1))
    with load(pair, cache_dir=tmp_path) as model:
        assert model.generate(prompts[0], **options).usage.cached_tokens >= 299
        hits = len(drafts)
        assert model.generate(prompts[0], prompt_logprobs=True, **options).usage.cached_tokens == 0
    cold = drafts[hits:]
    for [(_, draft, logits)], [(_, cold_draft, cold_logits)] in zip(
        drafts[:hits], cold * 2, strict=True
    ):
        assert draft == cold_draft
        np.testing.assert_allclose(logits, cold_logits, atol=2e-3)


def test_another_strategys_trees_keep_the_head_up_to_date(pairs, drafts):
    pair, prompt, oracle = pairs("eagle"), ids(5, 9), Oracle()
    with load(pair) as model:
        model.register_strategy(oracle)
        oracle.kind = "tree"
        oracle.replies[tuple(prompt)] = plain = solo(pair.target, prompt, 12)
        assert model.generate(prompt, **greedy(12, speculation="oracle")).speculation.accepted > 4
        reply = model.generate([*prompt, *plain, 4], **greedy(3, speculation="trained"))
    assert reply.usage.cached_tokens > len(prompt) + 8
    check(pair, drafts)


def test_forks_of_a_long_prompt_draft_together(pairs, drafts):
    with load(pairs("eagle"), share_prefixes=True, speculation="trained") as model:
        prompts = [[*ids(6, 1024), last] for last in (5, 6)]
        assert model.generate_many(prompts, **greedy(8))[1].usage.cached_tokens == 1024
    check(pairs("eagle"), [next(call for call in drafts if len(call) == 2)[1:]])


@pytest.mark.parametrize("name", ["assistant", "eagle"])
def test_a_cache_that_is_shared_to_its_last_token_drafts_as_before(pairs, name):
    def before_and_after(packed):
        cache, logits = packed.store.new(), []
        feed(packed, {cache: ids(1, 64)})
        for shared in (0, 64):
            if shared:
                packed.store.share(cache, shared)
            assert cache.prefix.length == shared
            packed._head.chain([cache], [5], [2], lambda _, row: [logits.append(row.tolist()) or 7])
        return logits[:2], logits[2:]

    with load(pairs(name)) as model:
        both = engine_thread().call(lambda: before_and_after(engine_of(model).packed))
    np.testing.assert_allclose(*both, atol=2e-3)


def test_a_preempted_request_drafts_as_before(pairs, drafts):
    pair = pairs("eagle")
    with load(pair) as roomy:
        engine = engine_of(roomy)
        memory = engine.ledger
        limit = memory.weights + memory.sequence_bytes(384) * 3 // 2
        limit += memory.step_bytes(17, 9, [384])
    with load(pair, memory_limit=limit, speculation="trained") as model:
        slow = model.stream(ids(6, 300), **greedy(30, priority="batch"))
        next(slow)
        model.generate(ids(7, 300), **greedy(1, priority="interactive"))
        assert slow.result().speculation.proposed and model.stats().preemptions == 1
    check(pair, drafts[-1:])


def test_a_hit_on_a_prompt_with_an_image_drafts_as_a_cold_run(pairs, drafts, tmp_path):
    target = seeing.write_checkpoint(tmp_path / "seeing", "qwen3_5")
    messages = [seeing.asking("what is", seeing.picture(0), "in the sky")]
    with mlxrt.load(target, draft_model=pairs("mtp 4-bit folder").draft_model) as model:
        cold, warm = (model.generate(messages, **greedy(4, speculation="trained")) for _ in "ab")
        assert model.generate(messages, **greedy(4, speculation="off")).tokens == cold.tokens
    assert warm.usage.cached_tokens > 8 > cold.usage.cached_tokens
    np.testing.assert_allclose(drafts[0][0][2], drafts[len(drafts) // 2][0][2], atol=2e-3)


@pytest.mark.parametrize("name", ["mtp 4-bit folder", "dflash"])
def test_a_macs_types_give_the_same_logits_within_their_rounding(pairs, drafts, name):
    with load(pairs(name), dtype="bfloat16", kv_bits=8) as model:
        model.generate(ids(8, 6), **greedy(3, speculation="trained"))
    check(pairs(name), drafts[:1], tolerance=0.4)


def test_auto_turns_a_random_head_off_and_says_so(pairs):
    with load(pairs("eagle")) as model:
        report = model.generate(ids(9, 5), **greedy(80, certificate="trained/1")).speculation
    assert report.turned_off == ("trained",)
