"""Sessions use the prefix cache, can be interrupted, and give way, as requests do."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import mlxrt
from tests.engine.support import (
    GREEDY,
    KINDS,
    around_passes,
    engine_of,
    greedy,
    ids,
    settled,
    solo,
    steps_since,
    stock,
    stock_logits,
    watch_tasks,
)
from tests.polling import until

DOCUMENT = ids(1, 1500)


def decode(model, session, sampling=GREEDY):
    return model.decode([mlxrt.DecodeInput(session, session.pending.token, sampling)])[0]


def prefilled(model, tokens):
    session = model.session()
    model.prefill({session: tokens})
    return session


def assert_stock_logits(folder, session):
    expected = stock_logits(folder, session.tokens)
    np.testing.assert_allclose(session.pending.logits, expected, atol=1e-3)


@pytest.mark.parametrize("architecture", KINDS)
@pytest.mark.parametrize("closed", [False, True])
def test_a_request_starts_from_a_session(load, checkpoint, architecture, closed):
    model = load(folder := checkpoint(architecture))
    session = prefilled(model, DOCUMENT)
    if closed:
        session.close()
    prompt = [*DOCUMENT, 7, 8]
    reply = model.generate(prompt, **greedy(4))
    assert (reply.usage.cached_tokens, reply.tokens) == (1500, solo(folder, prompt, 4))
    assert session.tokens == DOCUMENT
    if not closed:
        before = settled(model)
        decode(model, session)
        assert not any(step.prefill_tokens for step in steps_since(model, before))
        assert_stock_logits(folder, session)


@pytest.mark.parametrize("architecture", KINDS)
def test_a_session_starts_from_a_request(load, checkpoint, architecture):
    model = load(folder := checkpoint(architecture))
    model.generate(DOCUMENT, **greedy(4))
    before = settled(model)
    session = prefilled(model, DOCUMENT)
    assert sum(step.prefill_tokens for step in steps_since(model, before)) == 1
    assert_stock_logits(folder, session)


def test_a_session_offers_the_tokens_that_it_has_now(model, checkpoint):
    session = prefilled(model, ids(1, 200))
    assert model.generate(ids(1, 200), **greedy(1)).usage.cached_tokens == 199
    session.rewind(150)
    model.prefill({session: ids(2, 100)})
    tokens = [decode(model, session) for _ in range(5)]
    for prompt, cached in (([*ids(1, 50), *ids(2, 100), *tokens, 9], 155), (ids(1, 200), 199)):
        reply = model.generate(prompt, **greedy(3))
        assert (reply.usage.cached_tokens, reply.tokens) == (cached, solo(checkpoint(), prompt, 3))


def test_a_span_keeps_a_session_apart_from_the_same_token_ids(model, checkpoint):
    prompt, session = ids(1, 200), model.session()
    table = np.array(stock(checkpoint()).model.embed_tokens.weight)
    model.prefill({session: prompt}, spans={session: [mlxrt.Span(60, 64, table[:4])]})
    reply = model.generate(prompt, **greedy(3))
    assert (reply.usage.cached_tokens, reply.tokens) == (60, solo(checkpoint(), prompt, 3))


def test_the_closed_forks_of_a_search_do_not_fill_the_cache(model):
    parent = prefilled(model, ids(1, 100))
    for token in range(5, 25):
        with parent.fork() as fork:
            model.prefill({fork: [token]})
    assert settled(model).prefix_bytes == 0


@pytest.mark.parametrize("architecture", KINDS)
@pytest.mark.parametrize("call", ["prefill", "decode", "rewind"])
def test_ctrl_c_cancels_a_call_and_leaves_the_session_as_it_was(
    load, checkpoint, monkeypatch, architecture, call
):
    model = load(folder := checkpoint(architecture), prefill_chunk=16)
    hot = mlxrt.Sampling(temperature=1.5, seed=3, frequency_penalty=0.8)
    session, twin = (prefilled(model, ids(1, 40)) for _ in range(2))
    assert decode(model, session, hot) == decode(model, twin, hot)
    pending, passes = session.pending, []

    def interrupt(run, *arguments):
        passes.append(1)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        until(lambda: engine_of(model)._calls._calls[0].is_cancelled)
        return run(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        around_passes(model, patch, interrupt)
        match call:
            case "prefill":
                model.prefill({session: ids(2, 400)})
            case "decode":
                decode(model, session, hot)
            case "rewind":
                session.rewind(10)
    assert (session.tokens, len(passes)) == (twin.tokens, 1)
    np.testing.assert_allclose(pending.logits, stock_logits(folder, twin.tokens), atol=1e-3)
    for _ in range(4):
        assert decode(model, session, hot) == decode(model, twin, hot)
    assert (settled(model).faults, engine_of(model).ledger.scratch) == (0, 0)


def test_close_returns_when_it_has_closed(load, checkpoint, monkeypatch):
    model, began = load(checkpoint(), prefill_chunk=4), threading.Event()
    session = model.session()
    around_passes(model, monkeypatch, lambda run, *rest: began.set() or run(*rest))
    with ThreadPoolExecutor(1) as threads:
        threads.submit(model.prefill, {session: ids(1, 400)})
        began.wait(60)
        session.close()
        assert (model.stats().sessions, model.stats().kv_bytes) == (0, 0)
    model.close()
    session.close()


@pytest.mark.parametrize("kind", ["session", "chat"])
def test_streams_go_on_while_a_saved_file_is_read(load, checkpoint, tmp_path, monkeypatch, kind):
    writer, model = load(checkpoint()), load(checkpoint())
    if kind == "session":
        prefilled(writer, ids(1, 90)).save(tmp_path / "saved")
    else:
        chat = writer.chat()
        chat.send("Hello.", **greedy(3))
        chat.save(tmp_path / "saved")
    with model.stream([5, 6], **greedy(3000)) as stream:
        next(stream)
        steps = watch_tasks(monkeypatch, lambda: model.stats().steps)
        getattr(model, f"load_{kind}")(tmp_path / "saved")
    assert len(set(steps)) > 2
