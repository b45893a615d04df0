import asyncio
import gc
import math
import threading
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import numpy as np
import pytest

import mlxrt
from mlxrt.engine.thread import engine_thread
from tests import tiny
from tests.engine.support import (
    KINDS,
    greedy,
    held_engine,
    ids,
    settled,
    solo,
    steps_since,
)


@pytest.mark.usefixtures("device_settings")
@pytest.mark.parametrize("architecture", KINDS)
def test_ragged_prompts_give_their_solo_tokens(load, checkpoint, architecture):
    folder = checkpoint(architecture)
    model = load(folder, prefill_chunk=24)
    prompts = [ids(length, length) for length in (70, 1, 33, 5, 150)]
    replies = model.generate_many(prompts, **greedy(20))
    assert [reply.tokens for reply in replies] == [solo(folder, prompt, 20) for prompt in prompts]
    assert any(step.decode_rows and step.prefill_tokens for step in model.stats().recent)


def test_chunks_join_to_the_reply(model):
    chunks = list(model.stream("hello", max_tokens=12, seed=4))
    reply = chunks[-1].reply
    assert [chunk.reply for chunk in chunks[:-1]] == [None] * 12
    assert "".join(chunk.text for chunk in chunks) == reply.text == model.detokenize(reply.tokens)
    assert (reply.finish_reason, reply.usage.completion_tokens) == ("length", 12)
    assert reply.usage.prompt_tokens == model.count_tokens("hello")
    assert model.generate("hello", max_tokens=12, seed=4).tokens == reply.tokens


def test_a_stream_can_be_read_from_asyncio(model):
    async def read():
        return [token async for chunk in model.stream("hi", **greedy(9)) for token in chunk.tokens]

    assert asyncio.run(read()) == model.generate("hi", **greedy(9)).tokens


def test_a_stop_string_ends_the_reply_inside_a_token(model):
    text = model.generate("hello", **greedy(30)).text
    stop = text[20:23]
    reply = model.generate("hello", **greedy(30, stop=stop))
    assert (reply.text, reply.stop_sequence) == (text[: text.index(stop)], stop)
    assert reply.finish_reason == "stop"


def test_an_end_token_stops_the_reply_unless_ignored(model):
    bias = {tiny.TURN_END: 100}
    reply = model.generate("hello", logit_bias=bias)
    assert (reply.text, reply.tokens, reply.finish_reason) == ("", [], "stop")
    assert model.generate("hello", **greedy(3, logit_bias=bias)).tokens == [tiny.TURN_END] * 3


def test_a_reply_runs_to_the_end_of_the_context(load, checkpoint):
    model = load(checkpoint(), max_context=30)
    for limit in (None, 32000):
        reply = model.generate(ids(1, 21), **greedy(limit))
        assert (len(reply.tokens), reply.finish_reason) == (9, "length")
    assert model.generate(ids(1, 30), max_tokens=0).finish_reason == "length"
    with pytest.raises(mlxrt.ContextOverflow, match="30 tokens > 29"):
        model.generate(ids(1, 30))
    with pytest.raises(mlxrt.ContextOverflow, match="31 tokens > 30"):
        model.generate(ids(1, 31))


def test_four_threads_share_passes(load, checkpoint):
    with ThreadPoolExecutor(4) as threads:
        model = threads.submit(load, checkpoint()).result()
        ready = threading.Barrier(5)

        def generate(seed):
            stream = model.stream(ids(seed, 9), **greedy(10))
            ready.wait()
            return stream.result().tokens

        with held_engine():
            replies = threads.map(generate, range(4))
            ready.wait()
        assert list(replies) == [solo(checkpoint(), ids(seed, 9), 10) for seed in range(4)]
    assert {step.decode_rows for step in model.stats().recent} == {0, 4}


def test_leaving_the_loop_cancels(model):
    stream = model.stream("hello", **greedy(4000))
    for _ in stream:
        break
    assert stream.result().finish_reason == "cancelled"
    assert settled(model).running == 0


def test_cancellation_takes_effect_within_a_step(model):
    stream = model.stream("hello", **greedy(4000))
    next(stream)
    with held_engine():
        before = model.stats()
        stream.close()
    stream.result()
    assert len(steps_since(model, before)) <= 2  # the pass in flight, and at most one more


@pytest.mark.parametrize(
    ("prompt", "options", "cause"),
    [
        ("", {"raw": True}, "empty"),
        ([], {}, "empty"),
        ([5, 10**6], {}, "token id"),
        ([-1], {}, "token id"),
        ("a\ud800", {}, "surrogate"),
        ("a", {"temperature": math.nan}, "temperature"),
        ("a", {"logit_bias": {10**6: 1}}, "logit_bias"),
        ("a", {"max_tokens": True}, "max_tokens"),
        ("a", {"max_tokens": -1}, "max_tokens"),
        ("a", {"stop": [None]}, "stop"),
        ("a", {"priority": "urgent"}, "priority"),
        ("a", {"tool_choice": np.array(["auto", "none"])}, "tool_choice"),
        ("a", {"logprobs": 21}, "logprobs"),
        ("a", {"ignore_eos": "no"}, "ignore_eos"),
        ("a", {"temprature": 1}, "did you mean temperature"),
        ("a", {"images": [b"x"]}, "text model"),
    ],
)
def test_bad_requests_are_refused_before_the_engine_sees_them(model, prompt, options, cause):
    with pytest.raises(mlxrt.InvalidArgument, match=cause):
        model.generate_many(["fine", prompt], **options)
    assert settled(model).steps == 0


@pytest.mark.parametrize(
    "options",
    [
        {"kv_bits": 5},
        {"max_context": 0},
        {"max_context": 10**9},
        {"memory_limit": "8GB"},
        {"cache_dir_limit": 5},
        {"speculation": "draft-model"},
    ],
)
def test_bad_load_options_are_refused(checkpoint, options):
    with pytest.raises(mlxrt.InvalidArgument, match=next(iter(options))):
        mlxrt.load(checkpoint(), **options)


def test_a_sampler_that_calls_the_model_fails_instead_of_hanging(model):
    with pytest.raises(mlxrt.GenerationError, match="wait for itself"):
        model.generate("a", sampler=lambda *_: model.generate("b"))


def test_closing_ends_requests_and_frees_memory(checkpoint):
    folder = checkpoint()
    gc.collect()
    before = mx.get_active_memory()
    with mlxrt.load(folder) as model:
        session, stream = model.session(), model.stream("hello", **greedy(4000))
        model.prefill({session: [5, 6]})
        next(stream)
    with pytest.raises(mlxrt.ModelClosed):
        stream.result()
    for use in (lambda: model.generate("a"), model.session, session.fork):
        with pytest.raises(mlxrt.ModelClosed):
            use()
    assert mx.get_active_memory() - before < model.info.weight_bytes / 10


def test_a_chat_keeps_its_model_alive_and_a_forgotten_model_closes(checkpoint):
    engines = len(engine_thread().call(lambda: engine_thread().engines))
    chat = mlxrt.load(checkpoint()).chat()
    gc.collect()
    assert chat.send("hello", max_tokens=2).tokens
    del chat
    engine_thread().call(gc.collect)
    assert len(engine_thread().call(lambda: engine_thread().engines)) == engines
