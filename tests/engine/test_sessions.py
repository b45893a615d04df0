import gc
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import numpy as np
import pytest

import mlxrt
from mlxrt import DecodeInput
from tests.engine.support import (
    FULL,
    GREEDY,
    KINDS,
    RECURRENT,
    around_passes,
    ids,
    settled,
    solo,
    steps_since,
    stock,
    stock_logits,
)
from tests.polling import until


def rows(*sessions, sampling=GREEDY):
    return [DecodeInput(session, session.pending.token, sampling) for session in sessions]


def prefilled(model, *prompts):
    sessions = [model.session() for _ in prompts]
    model.prefill(dict(zip(sessions, prompts, strict=True)))
    return sessions


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        *((kind, {}) for kind in KINDS),
        ("gpt_bigcode", {}),
        (FULL, {"dtype": "bfloat16"}),
        (FULL, {"dtype": "bfloat16", "bits": 4}),
    ],
)
def test_random_operations_match_a_cache_free_forward(load, checkpoint, architecture, options):
    folder = checkpoint(architecture, **options)
    model = load(folder, dtype=options.get("dtype"))
    rng, expected = random.Random(7), {}
    for turn in range(60):
        live = list(expected)
        batch = rng.sample(live, rng.randint(0, len(live)))
        operation = rng.choice(
            ["prefill", "prefill", "decode", "decode", "fork", "rewind", "close"]
        )
        if operation == "prefill" or not batch:
            batch += [model.session()] * (len(live) < 5)
            chunks = {session: ids(rng.randrange(999), rng.randint(1, 24)) for session in batch}
            if chunks:
                model.prefill(chunks)
            expected |= {session: expected.get(session, []) + chunks[session] for session in batch}
        elif operation == "decode":
            batch = [session for session in batch if expected[session]]
            for _ in range(rng.randint(1, 4) if batch else 0):
                tokens = model.decode(rows(*batch, sampling=mlxrt.Sampling(seed=turn)))
                expected |= {s: [*expected[s], t] for s, t in zip(batch, tokens, strict=True)}
        elif operation == "fork":
            batch = [batch[0], batch[0].fork()]
            expected[batch[1]] = expected[batch[0]]
        elif operation == "rewind":
            keep = rng.randint(0, len(expected[batch[0]]))
            batch[0].rewind(len(expected[batch[0]]) - keep)
            expected[batch[0]] = expected[batch[0]][:keep]
        else:
            batch[0].close()
            del expected[batch.pop(0)]
        for session in batch[:3]:
            tokens = expected[session]
            assert session.tokens == tokens
            if not tokens:
                assert session.pending is None
                continue
            assert session.pending.token == tokens[-1]
            reference = stock_logits(folder, tokens)
            error = np.abs(session.pending.logits - reference).max()
            # Rounding in bf16 is judged against what a wrong context does.
            wrong = np.abs(stock_logits(folder, ids(1, 9) + tokens[-1:]) - reference).max()
            assert error < (wrong / 5 if options else 2e-4)


def test_a_step_is_one_model_call_and_one_host_read(model, checkpoint, monkeypatch):
    prompts = [ids(seed, 5 + 9 * seed) for seed in range(4)]
    calls, reads = [], []
    model_class = type(stock(checkpoint()))
    forward = model_class.__call__
    monkeypatch.setattr(
        model_class, "__call__", lambda *a, **k: calls.append(1) or forward(*a, **k)
    )
    sessions = prefilled(model, *prompts)
    assert len(calls) == 1

    for name in ("tolist", "item"):
        read = getattr(mx.array, name)
        monkeypatch.setattr(mx.array, name, lambda x, read=read: reads.append(1) or read(x))
    steps = [model.decode(rows(*sessions)) for _ in range(5)]
    assert (len(calls), len(reads)) == (6, 5)

    calls.clear(), reads.clear()
    model.generate_many([ids(seed, 9) for seed in range(9, 13)], max_tokens=6, ignore_eos=True)
    assert (len(calls), len(reads)) == (6, 6)  # a prefill, and the last token is never fed
    monkeypatch.undo()
    assert np.transpose(steps).tolist() == [solo(checkpoint(), p, 5) for p in prompts]


def test_prefill_computes_logits_for_final_rows_only(model, monkeypatch):
    shapes = []

    def record(run, *arguments):
        output = run(*arguments)
        shapes.append(output.logits.shape)
        return output

    around_passes(model, monkeypatch, record)
    prefilled(model, ids(1, 30), ids(2, 7), ids(3, 1))
    assert shapes == [(3, model.info.vocab_size)]


def test_a_refused_batch_leaves_every_session_as_it_was(load, checkpoint):
    model, other = load(checkpoint(), max_context=20), load(checkpoint())
    a, b, closed, full = prefilled(model, ids(1, 6), ids(2, 9), ids(3, 2), ids(4, 20))
    [foreign], empty = prefilled(other, ids(5, 3)), model.session()
    closed_row = rows(closed)
    closed.close()
    before = [(session.tokens, session.pending.logits) for session in (a, b)]
    biased = mlxrt.Sampling(logit_bias={10**6: 1})
    refusals = [
        (mlxrt.PendingTokenMismatch, [*rows(a), DecodeInput(b, b.pending.token + 1, GREEDY)]),
        (mlxrt.NoPendingDecode, [*rows(a, b), DecodeInput(empty, 0, GREEDY)]),
        (mlxrt.InvalidDecodeBatch, []),
        (mlxrt.InvalidDecodeBatch, rows(a, b, a)),
        (mlxrt.InvalidDecodeBatch, rows(a, foreign)),
        (mlxrt.InvalidDecodeBatch, [*rows(a), b]),
        (mlxrt.SessionClosed, rows(a, b) + closed_row),
        (mlxrt.ContextOverflow, rows(a, full)),
        (mlxrt.InvalidArgument, rows(a) + rows(b, sampling=biased)),
    ]
    for error, batch in refusals:
        with pytest.raises(error) as raised:
            model.decode(batch)
        assert isinstance(raised.value, ValueError)
    for chunk in ([], [10**6], [-1], "text", [1.5], ids(6, 12)):
        with pytest.raises(mlxrt.InvalidArgument):
            model.prefill({a: [5], b: chunk})
    for count in (-1, 7, 1.0):
        with pytest.raises(mlxrt.InvalidArgument):
            a.rewind(count)

    for session, (tokens, logits) in zip((a, b), before, strict=True):
        assert session.tokens == tokens
        assert np.array_equal(session.pending.logits, logits)
    assert model.decode(rows(a, b)) == [solo(checkpoint(), t, 1)[0] for t, _ in before]


def test_a_mismatch_names_both_tokens(model):
    [session] = prefilled(model, [7, 8])
    with pytest.raises(mlxrt.PendingTokenMismatch) as raised:
        model.decode([DecodeInput(session, 9, GREEDY)])
    assert (raised.value.expected, raised.value.actual) == (8, 9)


@pytest.mark.parametrize("architecture", KINDS)
def test_a_failing_host_sampler_undoes_the_whole_step(load, checkpoint, architecture):
    folder = checkpoint(architecture)
    model = load(folder)
    a, b = prefilled(model, ids(1, 30), ids(2, 9))
    with pytest.raises(mlxrt.GenerationError, match="ZeroDivision"):
        model.decode(rows(a) + rows(b, sampling=mlxrt.Sampling(sampler=lambda *_: 1 // 0)))
    assert (a.tokens, b.tokens) == (ids(1, 30), ids(2, 9))
    steps = [model.decode(rows(a, b)) for _ in range(3)]
    assert np.transpose(steps).tolist() == [solo(folder, p, 3) for p in (ids(1, 30), ids(2, 9))]


def test_a_pending_pair_keeps_its_own_logits(model, checkpoint):
    [session] = prefilled(model, ids(1, 5))
    pending = session.pending
    model.decode(rows(session))
    assert pending.logits.dtype == np.float32
    assert np.allclose(pending.logits, stock_logits(checkpoint(), ids(1, 5)), atol=1e-4)


def test_a_seeded_session_gives_what_a_seeded_request_gives(model):
    sampling = mlxrt.Sampling(temperature=1.5, seed=3, frequency_penalty=0.8)
    [session] = prefilled(model, ids(1, 9))
    tokens = [model.decode(rows(session, sampling=sampling))[0] for _ in range(12)]
    reply = model.generate(ids(1, 9), sampling=sampling, max_tokens=12, ignore_eos=True)
    assert tokens == reply.tokens


def test_unseeded_forks_diverge(model):
    hot = mlxrt.Sampling(temperature=5)
    [parent] = prefilled(model, ids(1, 9))
    model.decode(rows(parent, sampling=hot))
    child = parent.fork()
    for _ in range(8):
        model.decode(rows(parent, child, sampling=hot))
    assert parent.tokens != child.tokens


def test_a_matcher_is_cloned_by_fork_and_follows_rewind(model):
    def rest(session, count):
        return model.detokenize([model.decode(rows(session))[0] for _ in range(count)])

    [parent] = prefilled(model, ids(1, 9))
    parent.constrain(regex="123456")
    assert rest(parent, 2) == "12"
    child = parent.fork()
    assert (rest(parent, 4), rest(child, 3)) == ("3456", "345")
    assert rest(parent, 1) in ("<|im_end|>", "<|endoftext|>")
    child.rewind(4)
    assert rest(child, 2) == "23"
    model.prefill({child: [9]})
    assert rest(child, 1) == "1"


def test_spans_replace_embeddings_and_are_checked_first(model, checkpoint):
    prompt, swapped = ids(1, 12), ids(2, 4)
    table = np.array(stock(checkpoint()).model.embed_tokens.weight)
    [session] = prefilled(model, prompt[:3])
    for bad in (
        [mlxrt.Span(2, 6, table[:3])],
        [mlxrt.Span(2, 6, table[:4, :5])],
        [mlxrt.Span(7, 11, table[:4])],
        [mlxrt.Span(0, 4, table[:4]), mlxrt.Span(3, 7, table[:4])],
    ):
        with pytest.raises(mlxrt.InvalidArgument, match="span"):
            model.prefill({session: prompt[3:]}, spans={session: bad})
    model.prefill({session: prompt[3:]}, spans={session: [mlxrt.Span(2, 6, table[swapped])]})
    reference = stock_logits(checkpoint(), prompt[:5] + swapped + prompt[9:])
    assert np.allclose(session.pending.logits, reference, atol=1e-4)


def test_a_forgotten_session_gives_its_memory_back(model):
    sessions = prefilled(model, ids(1, 50))
    assert settled(model).kv_bytes > 0
    sessions.clear()
    gc.collect()
    assert (settled(model).sessions, settled(model).kv_bytes) == (0, 0)


def test_rewinds_of_a_long_recurrent_session_recompute_little(load, checkpoint):
    folder = checkpoint(RECURRENT)
    model = load(folder)
    session = model.session()

    def cost_of_rewinding(count):
        before = settled(model)
        session.rewind(count)
        return sum(step.prefill_tokens for step in steps_since(model, before))

    model.prefill({session: ids(1, 270)})
    session.rewind(100)
    assert cost_of_rewinding(20) <= 32
    for _ in range(140):
        model.decode(rows(session))
    assert cost_of_rewinding(30) <= 32
    expected = stock_logits(folder, session.tokens)
    np.testing.assert_allclose(session.pending.logits, expected, atol=1e-3)


def test_an_array_for_a_token_is_refused_and_costs_nobody_their_kv(model):
    session = model.session()
    model.prefill({session: [5, 6]})
    with pytest.raises(mlxrt.PendingTokenMismatch):
        model.decode([DecodeInput(session, np.array([5, 6]))])
    assert model.stats().faults == 0


def test_a_long_prefill_is_chunked_and_streams_move_meanwhile(load, checkpoint):
    model = load(checkpoint(), prefill_chunk=32)
    with model.stream([5, 6], max_tokens=3000, ignore_eos=True) as stream:
        next(stream)
        before = model.stats()
        [session] = prefilled(model, ids(1, 400))
    chunks = [step for step in steps_since(model, before) if step.prefill_tokens]
    assert [step.prefill_tokens for step in chunks] == [32] * 12 + [16]
    assert all(step.decode_rows for step in chunks)
    assert np.allclose(session.pending.logits, stock_logits(checkpoint(), ids(1, 400)), atol=1e-3)


def test_calls_from_several_threads_have_a_session_in_turn(load, checkpoint):
    model = load(checkpoint(), prefill_chunk=4)
    session = model.session()
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda token: model.prefill({session: [token] * 20}), range(5, 9)))
    assert sorted(session.tokens[::20]) == [5, 6, 7, 8]
    assert np.allclose(
        session.pending.logits, stock_logits(checkpoint(), session.tokens), atol=1e-3
    )


def test_closing_the_model_answers_a_call_that_is_under_way(load, checkpoint, monkeypatch):
    model, began = load(checkpoint(), prefill_chunk=1), threading.Event()
    around_passes(model, monkeypatch, lambda run, *rest: began.set() or run(*rest))
    with ThreadPoolExecutor(1) as threads:
        call = threads.submit(prefilled, model, ids(1, 4000))
        began.wait(60)
        model.close()
        assert isinstance(call.exception(60), mlxrt.ModelClosed)


def test_the_last_pass_is_timed_without_waiting_for_the_next_call(model):
    session = model.session()
    model.prefill({session: ids(1, 5)})
    before = settled(model).steps
    model.decode(rows(session))
    until(lambda: model.stats().steps > before)
    assert model.stats().steps == before + 1
