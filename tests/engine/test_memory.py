import gc
import io

import mlx.core as mx
import pytest

import mlxrt
from mlxrt.speculation.certificate import invariant
from tests.engine.support import (
    GREEDY,
    KINDS,
    around_passes,
    engine_of,
    greedy,
    held_engine,
    ids,
    settled,
    solo,
)


@pytest.fixture
def tight(load):
    """A model whose budget holds about `count` sessions of `length` tokens, and their steps."""

    def load_tight(folder, count, length, **options):
        with load(folder) as roomy:
            ledger = engine_of(roomy).ledger
            limit = ledger.weights + count * ledger.sequence_bytes(length)
            limit += ledger.step_bytes(16 + count, count, [length] * count)
            del ledger  # or the weights would outlive their model
        return load(folder, memory_limit=limit, **options)

    return load_tight


@pytest.mark.parametrize("architecture", KINDS)
def test_ten_times_more_requests_than_fit_give_their_solo_tokens(tight, checkpoint, architecture):
    folder = checkpoint(architecture)
    prompts = [ids(seed, 20 + 3 * seed) for seed in range(30)]
    expected = [solo(folder, prompt, 12) for prompt in prompts]
    gc.collect()
    others = mx.get_active_memory()
    model = tight(folder, 3, 128)
    mx.reset_peak_memory()
    replies = model.generate_many(prompts, **greedy(12))
    stats = settled(model)
    assert mx.get_peak_memory() - others <= stats.memory_limit
    assert [reply.tokens for reply in replies] == expected
    assert 2 <= max(step.decode_rows for step in stats.recent) <= 3
    assert (stats.kv_bytes, stats.faults) == (0, 0)


def test_the_lowest_priority_is_preempted_and_resumes_with_the_same_tokens(
    tight, model, checkpoint
):
    small = tight(checkpoint(), 2, 384)
    options = {"max_tokens": 400, "seed": 2, "ignore_eos": True, "frequency_penalty": 0.1}
    with held_engine():
        batch = small.stream(ids(1, 20), priority="batch", **options)
        urgent = small.stream(ids(2, 20), priority="interactive", **options)
    replies = [batch.result(), urgent.result()]
    assert small.stats().preemptions >= 1
    assert replies[1].timing.total < replies[0].timing.total
    for seed, reply in enumerate(replies, 1):
        assert reply.tokens == model.generate(ids(seed, 20), **options).tokens


def test_an_interactive_request_does_not_wait_for_batch_work(tight, checkpoint):
    model = tight(checkpoint(), 1, 1024)
    batch = model.stream(ids(1, 800), **greedy(150, priority="batch"))
    next(batch)
    model.generate(ids(2, 800), **greedy(2, priority="interactive"))
    assert model.stats().preemptions == 1
    assert batch.result().tokens == solo(checkpoint(), ids(1, 800), 150)


def test_admission_does_not_reserve_max_tokens(tight, checkpoint):
    model = tight(checkpoint(), 3, 128)
    with held_engine():
        streams = [model.stream(ids(seed, 9), **greedy(4000)) for seed in range(3)]
    for stream in streams:
        next(stream), next(stream)
    assert max(step.decode_rows for step in settled(model).recent) == 3


def test_a_prompt_that_can_never_fit_is_refused_with_the_numbers(tight, checkpoint):
    model = tight(checkpoint(), 1, 128)
    with pytest.raises(mlxrt.OutOfMemory, match=r"3000 tokens > \d+ .* --memory-limit") as error:
        model.stream(ids(1, 3000))
    assert error.value.needed > error.value.available
    assert isinstance(error.value, mlxrt.ContextOverflow)
    assert 128 <= error.value.limit == model.context_length < 256
    longest = ids(1, model.context_length - 1)
    assert model.generate(longest, **greedy(1)).tokens == solo(checkpoint(), longest, 1)


def test_a_lone_reply_that_fills_the_budget_ends_with_length(tight, checkpoint):
    reply = tight(checkpoint(), 1, 256).generate(ids(1, 100), **greedy(None))
    assert reply.finish_reason == "length"
    assert 150 <= len(reply.tokens) <= 260
    assert reply.tokens == solo(checkpoint(), ids(1, 100), len(reply.tokens))


def test_a_tiny_prompt_passes_thirty_long_ones_in_a_small_budget(tight, checkpoint):
    model = tight(checkpoint(), 2, 384)
    long = [model.stream(ids(seed, 300), **greedy(8)) for seed in range(30)]
    assert model.generate([5, 6], **greedy(2)).tokens == solo(checkpoint(), [5, 6], 2)
    assert model.stats().waiting > 10
    assert all(len(stream.result().tokens) == 8 for stream in long)


def test_an_idle_session_gives_up_its_kv_and_goes_on(tight, checkpoint):
    model = tight(checkpoint(), 1, 1024)
    session = model.session()
    model.prefill({session: ids(1, 800)})
    model.generate(ids(2, 900), **greedy(2))
    assert settled(model).kv_bytes == 0
    row = mlxrt.DecodeInput(session, session.pending.token, GREEDY)
    assert model.decode([row]) == solo(checkpoint(), ids(1, 800), 1)
    with pytest.raises(mlxrt.OutOfMemory):
        model.prefill({session: ids(3, 3000)})
    assert len(session.tokens) == 801


def test_weights_that_do_not_fit_are_refused_before_loading(load, model, checkpoint):
    budget = mlxrt.MemoryBudget(model.info.weight_bytes * 3 // 2)
    first = load(checkpoint(), memory_limit=budget)
    with pytest.raises(mlxrt.OutOfMemory, match="memory_limit"):
        load(checkpoint(seed=1), memory_limit=budget)
    first.close()
    assert budget.used == 0
    load(checkpoint(seed=1), memory_limit=budget)


def test_models_on_one_budget_take_turns(load, model, checkpoint):
    ledger = engine_of(model).ledger
    limit = 2 * ledger.weights + ledger.sequence_bytes(640) + ledger.step_bytes(17, 1, [640])
    budget, folders = mlxrt.MemoryBudget(limit), [checkpoint(), checkpoint(seed=1)]
    models = [load(folder, memory_limit=budget) for folder in folders]
    streams = [[each.stream(ids(n, 450), **greedy(9)) for n in range(3)] for each in models]
    for folder, own in zip(folders, streams, strict=True):
        assert [s.result().tokens for s in own] == [solo(folder, ids(n, 450), 9) for n in range(3)]


@pytest.mark.slow
def test_memory_and_graph_size_stay_flat_over_15000_steps(load, checkpoint, monkeypatch):
    model = load(checkpoint(num_hidden_layers=1), prefix_cache_limit=2**19)
    graphs, peaks = [], []

    def measure(run, segments, *rest):
        output = run(segments, *rest)
        if not len(peaks) % 100 and output.logits is not None:
            text = io.StringIO()
            mx.export_to_dot(text, output.logits, *output.state)
            graphs.append(text.getvalue().count("shape=rectangle"))
        peaks.append(mx.get_active_memory())
        return output

    around_passes(model, monkeypatch, measure)
    while len(peaks) < 15_000:
        with held_engine():
            streams = [model.stream(ids(len(peaks) + n, 9), **greedy(n)) for n in (250, 60, 8)]
        streams[1].result()
        streams.append(model.stream(ids(len(peaks), 30), **greedy(20)))
        for stream in streams:
            stream.result()
    assert max(peaks[-3000:]) <= 1.1 * max(peaks[:3000])
    assert 0 < max(graphs[-50:]) <= 1.5 * max(graphs[:50])


def test_a_chat_that_outgrows_the_budget_drops_its_oldest_turns(tight, checkpoint):
    chat = tight(checkpoint(), 1, 256).chat(**greedy(20))
    for turn in range(8):
        assert len(chat.send(f"{turn} " * 20).tokens) == 20
    assert chat.dropped_turns


class Costly(mlxrt.Strategy):
    id = "costly"
    capabilities = ("linear", "host-compatible")
    certificates = invariant(id, "linear")

    def bytes_for(self, tokens):
        return 2**30 if tokens > 110 else 0

    def propose(self, rows):
        return [[5] for _ in rows]


@pytest.mark.parametrize("length", [20, 120])
def test_a_strategys_memory_never_cuts_a_reply_short(tight, checkpoint, length):
    model = tight(checkpoint(), 2, 256)
    model.register_strategy(Costly())
    reply = model.generate(ids(1, length), **greedy(100, speculation="auto"))
    assert reply.tokens == solo(checkpoint(), ids(1, length), 100)
    with pytest.raises(mlxrt.OutOfMemory):
        model.stream(ids(1, 120), speculation="costly")
