"""Samplers and grammars through the public interface."""

import json
import shutil
import threading

import jsonschema
import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
from scipy.special import log_softmax

import mlxrt
from mlxrt.errors import GenerationError, GrammarError, InvalidArgument
from tests.sampling.schemas import DIGIT, SCHEMAS, record, text
from tests.tiny import SMOL

PROMPT = list(range(40, 52))


@pytest.fixture(scope="module")
def model(checkpoint):
    with mlxrt.load(checkpoint(), speculation="off") as loaded:
        yield loaded


@pytest.fixture(scope="module")
def stock_logprobs(checkpoint):
    stock, _ = mlx_lm.load(str(checkpoint()))
    return lambda tokens: log_softmax(np.array(stock(mx.array([tokens]))[0]), axis=1)


def together(model, requests, prompt=PROMPT):
    """The replies to requests that all arrive between two steps, and the steps that followed."""
    held, submitted = threading.Event(), threading.Event()

    def hold_the_engine(logits, tokens):
        held.set()
        submitted.wait(60)
        return 50

    gate = model.stream(prompt, sampler=hold_the_engine, max_tokens=1)
    assert held.wait(60)
    first = model.stats().steps
    streams = [model.stream(prompt, **options) for options in requests]
    submitted.set()
    gate.result()
    replies = [stream.result() for stream in streams]
    return replies, [step for step in model.stats().recent if step.index >= first]


@pytest.mark.slow
def test_fifty_schemas_in_one_packed_run_on_a_real_model():
    requests = [
        {"schema": schema, "temperature": 1, "seed": seed, "max_tokens": 64 if bounded else 16}
        for seed, (schema, bounded) in enumerate(SCHEMAS)
    ]
    with mlxrt.load(SMOL, speculation="off") as model:
        replies, steps = together(model, requests, model.encode("JSON:\n"))
    assert len(replies) == 50
    assert len(steps) < sum(len(reply.tokens) for reply in replies) / 5
    for (schema, bounded), reply in zip(SCHEMAS, replies, strict=True):
        if bounded or reply.finish_reason != "length":
            assert reply.finish_reason == "stop", schema
            assert reply.parsed == json.loads(reply.text)
            jsonschema.validate(reply.parsed, schema)


def test_a_mixed_batch_gives_each_row_its_solo_tokens_in_one_pass_a_step(model):
    kinds = [
        {"temperature": 0},
        {"temperature": 0, "repetition_penalty": 1.5},
        {"temperature": 1.2, "top_p": 0.9, "seed": 1, "frequency_penalty": 0.5},
        {"top_k": 20, "xtc_probability": 0.5, "seed": 2},
        {"sampler": mlxrt.Mirostat(), "seed": 3},
        {"sampler": lambda logits, tokens: logits.argsort()[-1 - len(tokens) % 2]},
        {"schema": text(900, minLength=900), "temperature": 1, "seed": 4},
    ]
    requests = [{"max_tokens": 60, "logit_bias": {0: -99, 2: -99}, **kind} for kind in kinds]
    alone = [model.generate(PROMPT, **options).tokens for options in requests]
    replies, steps = together(model, requests)
    assert [reply.tokens for reply in replies] == alone
    assert len({tuple(tokens) for tokens in alone}) == len(kinds)
    assert max(step.decode_rows for step in steps) == len(kinds)
    assert len(steps) <= 60 + len(kinds)


def test_seeds_alone_and_under_load(model):
    common = {"max_tokens": 40, "temperature": 2, "ignore_eos": True}
    requests = [{"seed": seed, **common} for seed in (5, 5, 6, None, None)]
    alone = [tuple(model.generate(PROMPT, **options).tokens) for options in requests]
    replies, steps = together(model, requests)
    packed = [tuple(reply.tokens) for reply in replies]
    assert alone[0] == alone[1]
    assert packed[:3] == alone[:3]
    assert len({*alone, *packed}) == 6
    assert max(step.decode_rows for step in steps) == 5


@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 1.4, "presence_penalty": 1},
        {"sampler": mlxrt.Mirostat(2, 0.5)},
        {"regex": "[a-z]{5}[0-9]{5}"},
    ],
)
def test_a_reused_sampler_gives_what_it_gave_when_new(model, options):
    first = model.generate(PROMPT, max_tokens=20, seed=1, **options)
    other = model.generate(PROMPT[::-1], max_tokens=7, seed=2, **options)
    assert model.generate(PROMPT, max_tokens=20, seed=1, **options).tokens == first.tokens
    assert other.tokens != first.tokens[:7]


def test_logprobs_at_a_high_temperature_streamed_or_not(model, stock_logprobs):
    stream = model.stream(PROMPT, max_tokens=20, temperature=1.5, seed=1, logprobs=3)
    streamed = [entry for chunk in stream for entry in chunk.logprobs]
    reply = stream.result()
    assert streamed == list(reply.logprobs)
    assert [entry.token for entry in streamed] == list(reply.tokens)
    assert any(entry.token != entry.top[0].token for entry in streamed)
    assert b"".join(entry.bytes for entry in streamed).decode(errors="replace") == reply.text
    expected = stock_logprobs([*PROMPT, *reply.tokens])[len(PROMPT) - 1 : -1]
    for entry, row in zip(streamed, expected, strict=True):
        assert entry.logprob == pytest.approx(row[entry.token], abs=1e-3)
        assert [other.token for other in entry.top] == np.argsort(-row)[:3].tolist()
        assert entry.top[0].text == model.detokenize([entry.top[0].token])


def test_prompt_logprobs_match_mlx_lm_across_chunks_and_despite_the_cache(
    checkpoint, stock_logprobs
):
    with mlxrt.load(checkpoint(), prefill_chunk=5) as model:
        model.generate(PROMPT, max_tokens=1)
        first, *rest = model.generate(PROMPT, max_tokens=0, prompt_logprobs=1).prompt_logprobs
    assert first is None
    for entry, token, row in zip(rest, PROMPT[1:], stock_logprobs(PROMPT)[:-1], strict=True):
        assert (entry.token, entry.top[0].token) == (token, row.argmax())
        assert entry.logprob == pytest.approx(row[token], abs=1e-3)


def test_a_schema_starts_only_after_an_open_thinking_block(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint(), tmp_path / "thinker")
    (folder / "chat_template.jinja").write_text(
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n{% endif %}"
    )
    with mlxrt.load(folder) as model:
        script = model.encode("not { JSON</think>")

        def thinker(logits, tokens):
            return script.pop(0) if script else logits.argmax()

        reply = model.generate("Hi", schema=record(a=DIGIT), sampler=thinker, max_tokens=60)
    assert (reply.reasoning.strip(), reply.finish_reason) == ("not { JSON", "stop")
    jsonschema.validate(json.loads(reply.text), record(a=DIGIT))
    assert reply.parsed == json.loads(reply.text)


def test_bad_settings_are_refused_before_any_step(model):
    steps = model.stats().steps
    for options in ({"temperature": float("nan")}, {"logit_bias": {10**6: 1}}):
        with pytest.raises(InvalidArgument):
            model.stream(PROMPT, **options)
    with pytest.raises(GrammarError, match="uniqueItems"):
        model.stream(PROMPT, schema={"type": "array", "uniqueItems": True})
    assert model.stats().steps == steps


def test_a_huge_top_k_is_no_cut_off_and_a_denormal_temperature_is_greedy(model):
    def tokens(**options):
        return model.generate(PROMPT, max_tokens=12, seed=1, **options).tokens

    assert tokens(top_k=10**12) == tokens(top_k=0) != tokens(temperature=0)
    assert tokens(temperature=1e-320) == tokens(temperature=0)


def test_a_failing_host_sampler_harms_no_other_request(model):
    def failing(logits, tokens):
        return 50 if len(tokens) < len(PROMPT) + 3 else 1 // 0

    expected = model.generate(PROMPT, max_tokens=40, temperature=0).tokens
    good = model.stream(PROMPT, max_tokens=40, temperature=0)
    with pytest.raises(GenerationError, match="ZeroDivisionError"):
        model.generate(PROMPT, sampler=failing)
    assert good.result().tokens == expected
