from threading import Barrier

import pytest

from mlxrt.api.stats import StepRecord
from mlxrt.engine.chunk_size import MAX_CHUNK, TILE, ChunkSizer
from tests.engine.support import engine_of, greedy, held_engine, ids, steps_since


def prefill(length, seconds, decode_seconds=None, least=1):
    """The chunks of a prompt, beside a stream if there is one. `seconds(tokens, context)`."""
    sizer, chunks = ChunkSizer(least=least), []
    if decode_seconds:
        sizer.observe(StepRecord(0, 1, 0, 0, decode_seconds))
    while left := length - sum(chunks):
        chunk = min(sizer.streaming if decode_seconds else sizer.idle, left)
        sizer.observe(StepRecord(0, 0, chunk, 0, seconds(chunk, sum(chunks))))
        chunks.append(chunk)
    return chunks


def usual(chunks):
    return max(chunks, key=chunks.count)


def test_chunks_follow_measured_step_times():
    def sizes(decode_seconds, token_seconds):
        return [
            usual(prefill(20_000, lambda tokens, _: tokens * token_seconds, stream))
            for stream in (None, decode_seconds)
        ]

    assert sizes(2**-5, 2**-9) == [512, 128]
    assert sizes(2**-5, 2**-8) == [256, 64]
    assert sizes(0.001, 1e-6)[0] == MAX_CHUNK
    assert sizes(0.1, 10) == [TILE, TILE]


@pytest.mark.parametrize("fixed", [0.9, 1.2, 5])
@pytest.mark.parametrize("decode_seconds", [None, 0.02])
def test_a_fixed_cost_makes_chunks_larger(fixed, decode_seconds):
    assert len(prefill(6000, lambda tokens, _: fixed + tokens / 2000, decode_seconds)) <= 12


def test_a_cost_that_grows_with_the_context_does_not_spiral():
    def latent(tokens, context):
        return 0.03 + context / 25_000 + tokens / 400

    def total(chunks):
        return sum(latent(chunk, sum(chunks[:index])) for index, chunk in enumerate(chunks))

    assert total(prefill(60_000, latent)) <= 1.25 * total([2000] * 30)


def test_chunks_are_whole_tiles_and_enough_for_the_expert_kernel():
    chunks = prefill(9000, lambda tokens, _: 0.02 + tokens / 300, 0.02, least=205)[:-1]
    assert min(chunks) == 256
    assert not any(chunk % TILE for chunk in chunks)


def test_slow_prefill_passes_stay_few_and_let_a_short_request_in(load, checkpoint, monkeypatch):
    model = load(checkpoint(max_position_embeddings=8192))
    runner, prefills = engine_of(model)._runner, []
    report, arrived = runner._report, Barrier(2, timeout=60)

    def slowed(size, seconds, is_typical):
        rows, prefill, _ = size
        report(size, 0.01 + prefill / 2000 + 1.2 * bool(prefill), is_typical)
        if prefill:
            prefills.append(rows)
        if prefill and len(prefills) == 2:
            arrived.wait(), arrived.wait()

    monkeypatch.setattr(runner, "_report", slowed)
    long = model.stream(ids(1, 6000), **greedy(1))
    arrived.wait()
    with model.stream(ids(2, 20), **greedy(1000)):
        arrived.wait()
        long.result()
    assert len(prefills) <= 12
    assert prefills[:4] == [0, 0, 0, 1]  # it decodes in the second pass after it came


def test_a_stream_keeps_moving_and_a_short_prompt_passes_a_long_one(model):
    stream = model.stream("hello", **greedy(3000))
    next(stream)
    with held_engine():
        before = model.stats()
        long, short = (model.stream(ids(n, n), **greedy(1)) for n in (4000, 10))
    long.result()
    stream.close()
    steps = [step for step in steps_since(model, before) if step.prefill_tokens]
    assert short.result().timing.total < long.result().timing.total
    assert len(steps) >= 8
    assert all(step.decode_rows for step in steps)


@pytest.mark.parametrize("fixed_tokens", [140, 280])  # Metal's tiles, for 128 and for 256 experts
@pytest.mark.parametrize("tokens_a_second", [100, 200, 400, 700, 1500, 3000])
def test_a_lone_prompt_on_experts_keeps_up_with_mlx_lms_chunks(fixed_tokens, tokens_a_second):
    def seconds(tokens, _):
        return (fixed_tokens + tokens) / tokens_a_second

    ours = prefill(16_000, seconds, least=fixed_tokens // 140 * 64)
    assert (16_000 + 8 * fixed_tokens) / (16_000 + len(ours) * fixed_tokens) >= 0.95
