"""With no sampling given, a list of answers gives the likeliest one."""

import json
import random

import pytest

import mlxrt
from tests import tiny
from tests.engine.support import KINDS, greedy, ids, settled, solo, steps_since
from tests.engine.test_data import stock_score
from tests.server.steering import words, write_thinker


def best_by_mlx_lm(model, folder, prompt, labels):
    return max(labels, key=lambda label: stock_score(folder, prompt, model.encode(label)))


def labels_for(seed):
    """Of one length, and alike enough that the best first token often leads to a worse label."""
    rng = random.Random(seed)
    return sorted({"".join(rng.choices("abcd", k=3)) for _ in range(6)})


@pytest.mark.parametrize("kind", KINDS)
def test_the_label_is_the_one_that_mlx_lm_scores_highest(load, checkpoint, kind, device_settings):
    folder = checkpoint(kind)
    model = load(folder)
    rows = [(ids(seed, 40), labels_for(seed)) for seed in range(12)]
    bystander = model.stream(rows[0][0], **greedy(30))
    replies = model.generate_many(
        [prompt for prompt, _ in rows], row_options=[{"choices": labels} for _, labels in rows]
    )
    expected = [best_by_mlx_lm(model, folder, *row) for row in rows]
    assert [reply.text for reply in replies] == expected
    assert {reply.finish_reason for reply in replies} == {"stop"}
    assert bystander.result().tokens == solo(folder, rows[0][0], 30)

    assert [model.generate(p, choices=c, temperature=0).text for p, c in rows] == expected
    token_by_token = [model.generate(p, regex="|".join(c), temperature=0).text for p, c in rows]
    assert token_by_token != expected
    # What the searches left in the prefix cache is the KV of its tokens.
    for (prompt, _), reply in zip(rows[:4], replies, strict=False):
        longer = prompt + reply.tokens + [5]
        assert model.generate(longer, **greedy(3)).tokens == solo(folder, longer, 3)


def test_labels_of_one_token_cost_no_pass_but_the_prompts(model):
    before = settled(model)
    model.generate(ids(0, 40), choices=["a", "b", "c"])
    assert [step.prefill_tokens for step in steps_since(model, before)] == [40]


def test_an_enum_is_ranked_too_and_has_its_logprobs(model, checkpoint):
    prompt, values = ids(3, 20), labels_for(3)
    reply = model.generate(prompt, schema={"enum": values}, logprobs=2)
    best = best_by_mlx_lm(model, checkpoint(), prompt, list(map(json.dumps, values)))
    assert reply.parsed == json.loads(best)
    total = sum(entry.logprob for entry in reply.logprobs)
    assert total == pytest.approx(stock_score(checkpoint(), prompt, reply.tokens), abs=1e-3)
    assert [len(entry.top) for entry in reply.logprobs] == [2] * len(reply.tokens)
    cut = model.generate(prompt, schema={"enum": values}, max_tokens=2)
    assert (len(cut.tokens), cut.finish_reason, cut.parsed) == (2, "length", None)


def test_a_label_does_not_win_just_by_being_the_start_of_another():
    with mlxrt.load(tiny.SMOL, progress=False) as model:
        numbers = [str(number) for number in range(1, 13)]
        assert model.generate("7, 8, 9, ", raw=True, choices=numbers).text == "10"
        assert model.generate("4, 3, 2, ", raw=True, choices=numbers).text == "1"


def test_a_caller_who_asks_for_chance_gets_it(model):
    draws = {
        model.generate(ids(0, 9), choices=list("abcd"), temperature=9, seed=s).text
        for s in range(12)
    }
    assert len(draws) > 1


@pytest.mark.parametrize("speculation", ["off", "grammar", "prompt-lookup"])
@pytest.mark.parametrize("kind", KINDS)
def test_after_a_thought_the_label_is_ranked_and_repeats(
    load, checkpoint, tmp_path, kind, speculation
):
    folder = write_thinker(checkpoint(kind), tmp_path / "thinker")
    model = load(folder, speculation=speculation)
    for seed in range(3):
        question, labels = words(8, seed), labels_for(seed)
        reply, again = (model.generate(question, choices=labels, reasoning_budget=6) for _ in "12")
        assert reply.reasoning
        assert reply.tokens == again.tokens
        thought = reply.tokens[: -len(model.encode(reply.text))]
        assert reply.text == best_by_mlx_lm(
            model, folder, model.tokenize(question) + thought, labels
        )
