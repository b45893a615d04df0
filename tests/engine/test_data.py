"""Scores, options and errors for each row, asyncio, and Python's own types."""

import asyncio
import dataclasses
import enum
import threading
from typing import Annotated, Literal

import jsonschema
import mlx.core as mx
import mlx.nn as nn
import pydantic
import pytest
from transformers import AutoTokenizer

import mlxrt
from mlxrt.api.options import Options
from mlxrt.engine import loop
from mlxrt.memory import prefix_cache
from tests.engine.support import KINDS, engine_of, greedy, ids, settled, steps_since, stock
from tests.polling import soon


@pytest.fixture(scope="module")
def model(checkpoint):
    with mlxrt.load(checkpoint(), speculation="off") as loaded:
        yield loaded


def stock_score(folder, prompt, continuation):
    logits = stock(folder)(mx.array([prompt + continuation]))[0, len(prompt) - 1 : -1]
    return -nn.losses.cross_entropy(logits, mx.array(continuation), reduction="sum").item()


@pytest.mark.parametrize("kind", KINDS)
def test_scores_match_mlx_lm_with_one_prefill_and_one_more_pass(load, checkpoint, kind):
    model = load(checkpoint(kind), prefill_chunk=64, prefix_cache_limit=0)
    options = [ids(1, 3), ids(1, 3)[:1], ids(2, 5), ids(1, 3)]
    for prompt, passes in ((ids(0, 90), [64, 25, 16]), (ids(3, 1), [16])):
        before = settled(model)
        expected = [stock_score(checkpoint(kind), prompt, option) for option in options]
        assert model.score(prompt, options) == pytest.approx(expected, abs=1e-3)
        assert [step.prefill_tokens for step in steps_since(model, before)] == passes


def test_a_text_continuation_starts_the_answer_and_the_prompt_is_cached(model, checkpoint):
    tokenizer = AutoTokenizer.from_pretrained(checkpoint())
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Sky?"}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert model.tokenize("Sky?", system="Be brief.") == model.tokenize(messages) == prompt
    options = ["a blue sky", "<|im_end|>"]
    spelt = [tokenizer.encode(option, split_special_tokens=True) for option in options]
    expected = pytest.approx([stock_score(checkpoint(), prompt, own) for own in spelt], abs=1e-3)
    assert model.score("Sky?", options, system="Be brief.") == expected
    before = settled(model)
    assert asyncio.run(model.ascore(messages, options)) == expected
    assert [s.prefill_tokens for s in steps_since(model, before)] == [sum(map(len, spelt)) + 2]


@pytest.mark.parametrize(
    ("continuations", "options", "cause"),
    [
        ("yes", {}, "list of continuations"),
        (["yes", ""], {}, "continuation 1 is empty"),
        ([[10**6]], {}, "token id"),
        ([[5] * 10**5], {}, "too long"),
        (["yes"], {"temperature": 0.5}, "no effect"),
    ],
)
def test_score_refuses(model, continuations, options, cause):
    with pytest.raises(mlxrt.InvalidArgument, match=cause):
        model.score("Hi", continuations, **options)


def test_each_row_has_its_own_options(model, capsys):
    rows = [{"seed": 1}, {"seed": 2}, {"choices": ["y"]}, {"seed": 1, "system": "Other."}]
    shared = {"regex": "[a-z]{6}", "temperature": 3, "system": "Be brief."}
    replies = model.generate_many(["Hi"] * 4, row_options=rows, progress=True, **shared)
    alone = [model.generate("Hi", **shared | rows[row]).text for row in (0, 1, 3)]
    assert [reply.text for reply in replies] == [*alone[:2], "y", alone[2]]
    assert alone[0] != alone[1]
    assert replies[3].usage.prompt_tokens == model.count_tokens("Hi", system="Other.")
    assert "100%" in capsys.readouterr().err


def test_a_failed_row_is_named_and_loses_no_other(model):
    rows, text = [{}, {"sampler": lambda *_: 1 / 0}, {}], model.generate("Hi", **greedy(3)).text
    with pytest.raises(mlxrt.GenerationError, match=r"^row 1: .*division") as failed:
        model.generate_many(["Hi"] * 3, row_options=rows, **greedy(3))
    assert failed.value.row == 1
    assert [reply.text for reply in failed.value.replies[::2]] == [text, text]

    prompts = ["Hi", "Hi", [5] * 10**5]
    with pytest.raises(mlxrt.ContextOverflow, match=r"^row 2: ") as refused:
        model.generate_many(prompts, **greedy(3))
    assert (refused.value.row, refused.value.tokens) == (2, 10**5)
    good, *bad = model.generate_many(prompts, row_options=rows, return_errors=True, **greedy(3))
    assert good.text == text
    assert [type(error) for error in bad] == [mlxrt.GenerationError, mlxrt.ContextOverflow]
    with pytest.raises(mlxrt.InvalidArgument, match="one for each prompt"):
        model.generate_many(["Hi"], row_options=rows)


def test_a_batch_keeps_few_prefixes_and_costs_no_conversation_its_own(
    load, checkpoint, monkeypatch
):
    monkeypatch.setattr(prefix_cache, "MAX_BULK_PREFIXES", 3)
    model = load(checkpoint())
    model.generate(ids(0, 20), **greedy(1))
    model.generate_many([ids(row, 20) for row in range(1, 9)], **greedy(1, priority="batch"))
    settled(model)
    assert len(engine_of(model).prefix_cache) == 1 + 3
    assert model.generate(ids(0, 20), **greedy(1)).usage.cached_tokens == 19


def test_a_long_job_empties_the_pool_of_free_buffers(model, monkeypatch):
    monkeypatch.setattr(loop, "REQUESTS_PER_POOL", 2)
    model._backend.call(lambda _: (mx.eval(mx.arange(1 << 22)), mx.synchronize()))
    assert mx.get_cache_memory() >= 16 << 20
    model.generate_many(["Hi", "Bye"], **greedy(1))
    settled(model)
    assert mx.get_cache_memory() < 16 << 20


def test_awaited_calls_give_the_same_replies(model, load, checkpoint):
    async def main():
        async with load(checkpoint()) as own, own.stream("Hi", **greedy(3)) as stream:
            chat = own.chat(**greedy(3))
            replies = await asyncio.gather(
                stream, own.agenerate("Hi", **greedy(3)), chat.asend("Hi")
            )
            assert chat.messages[-1] == replies[2].message
        with pytest.raises(mlxrt.ModelClosed):
            await own.agenerate("Hi")
        return [reply.text for reply in replies]

    assert asyncio.run(main()) == [model.generate("Hi", **greedy(3)).text] * 3


@pytest.mark.parametrize("moment", ["while it starts", "while it runs"])
def test_cancelling_the_task_cancels_the_request(model, monkeypatch, moment):
    streams, stream = [], model.stream
    reached, resume = threading.Event(), threading.Event()

    def pause(*_):
        reached.set()
        resume.wait(60)
        return 5

    def start(*arguments, **options):
        if moment == "while it starts":
            pause()
        streams.append(stream(*arguments, **options))
        return streams[0]

    async def main():
        task = asyncio.create_task(model.agenerate("Hi", sampler=pause))
        await asyncio.to_thread(reached.wait, 60)
        task.cancel()
        await asyncio.wait([task])
        resume.set()
        await soon(lambda: streams)
        return await asyncio.to_thread(streams[0].result)

    monkeypatch.setattr(model, "stream", start)
    assert asyncio.run(main()).finish_reason == "cancelled"


class Colour(enum.Enum):
    RED = "red"


@dataclasses.dataclass
class Paint:
    colour: Colour


class Pot(pydantic.BaseModel):
    litres: Literal[2]


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        (Colour, Colour.RED),
        (Literal["a"], "a"),
        (Paint, Paint(Colour.RED)),
        (Annotated[list[Pot], pydantic.Field(min_length=1, max_length=1)], [Pot(litres=2)]),
    ],
)
def test_a_type_is_a_schema(model, schema, value):
    assert model.generate("Hi", schema=schema).parsed == value


def test_a_function_is_a_tool(model):
    def paint(colour: Colour, coats: Literal[1, 2] = 1):
        """Paint the wall."""

    [tool] = Options.of({"tools": [paint]}).tools
    assert tool["function"]["description"] == "Paint the wall."
    check = jsonschema.Draft202012Validator(tool["function"]["parameters"]).is_valid
    assert check({"colour": "red"}) and not check({"coats": 1}) and not check({"colour": "blue"})
    reply = model.generate("Hi", tools=[paint], tool_choice="required", parallel_tool_calls=False)
    assert [(call.name, call.arguments["colour"]) for call in reply.tool_calls] == [
        ("paint", "red")
    ]


def test_a_system_prompt_that_cannot_be_used_is_refused(model):
    for prompt, raw in (
        ([{"role": "system", "content": "Own."}], False),
        ("Hi", True),
        ([5], False),
    ):
        with pytest.raises(mlxrt.InvalidArgument, match="system"):
            model.generate(prompt, system="Be brief.", raw=raw)


def test_a_schema_is_shown_by_default_only_if_it_has_descriptions(model):
    class Pet(pydantic.BaseModel):
        name: str = pydantic.Field(description="What it answers to")

    bare = {"type": "object", "properties": {"description": {"type": "string"}}}
    assert "What it answers to" in model.detokenize(model.tokenize("Hi", schema=Pet))
    assert model.tokenize("Hi", schema=bare) == model.tokenize("Hi")
    assert model.tokenize("Hi", schema=Pet, show_schema=False) == model.tokenize("Hi")
    assert model.tokenize("Hi", schema=Pet, raw=True) == model.encode("Hi")


@pytest.mark.parametrize("cued", [True, False])
def test_a_prompt_that_has_been_through_the_template_is_refused(model, checkpoint, cued):
    messages = [{"role": "user", "content": "Sky?"}]
    tokenizer = AutoTokenizer.from_pretrained(checkpoint())
    text = tokenizer.apply_chat_template(messages, add_generation_prompt=cued, tokenize=False)
    with pytest.raises(mlxrt.InvalidArgument, match="raw=True"):
        model.generate(text)
    assert model.tokenize(text, raw=True) == tokenizer.encode(text)
    for quoted in (f"What is this? {text}", [{"role": "user", "content": text}]):
        assert model.tokenize(quoted).count(tokenizer.eos_token_id) == 1
