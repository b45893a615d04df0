"""What people who write their own decoding use: force, top, hidden, processors and generate."""

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.generate import generate_step
from mlx_lm.sample_utils import make_sampler
from numpy.testing import assert_allclose
from scipy.special import log_softmax

import mlxrt
from mlxrt.sampling import draw
from tests import tiny
from tests.engine.support import greedy, held_engine, ids, settled, solo, stock, stock_logits

GREEDY = mlxrt.Sampling(temperature=0)


@pytest.fixture(scope="module", params=["llama", "qwen3_5"])
def folder(checkpoint, request):
    return checkpoint(request.param)


@pytest.fixture(scope="module")
def model(folder):
    with mlxrt.load(folder) as loaded:
        yield loaded


def started(model, *prompts, **options):
    sessions = [model.session(**options) for _ in prompts]
    model.prefill(dict(zip(sessions, prompts, strict=True)))
    return sessions


def step(session, force=None):
    return mlxrt.DecodeInput(session, session.pending.token, GREEDY, force)


def test_a_forced_token_shares_the_pass_of_a_sampled_one(model, folder):
    a, b = started(model, ids(0, 9), ids(1, 5))
    before = settled(model).steps
    assert model.decode([step(a, force=17), step(b)]) == [17, *solo(folder, ids(1, 5), 1)]
    assert settled(model).steps == before + 1
    assert_allclose(a.pending.logits, stock_logits(folder, [*ids(0, 9), 17]), atol=1e-4)


def test_a_forced_token_moves_the_grammar_on_or_is_refused(model):
    a, b = started(model, ids(0, 9), ids(1, 5))
    b.constrain(regex="[xy]q")
    [x], [q] = model.encode("x"), model.encode("q")
    assert {each.text for each in b.pending.top(5)} == {"x", "y"}
    with pytest.raises(mlxrt.InvalidDecodeBatch, match="grammar does not allow"):
        model.decode([step(a, force=17), step(b, force=q)])
    with pytest.raises(mlxrt.PendingTokenMismatch):
        model.decode([mlxrt.DecodeInput(b, 1, force=x)])
    assert (a.tokens, b.tokens) == (ids(0, 9), ids(1, 5))
    model.decode([step(b, force=x)])
    assert model.decode([step(b)]) == [q]
    assert {each.token for each in b.pending.top(5)} <= set(model.info.end_tokens)


def test_top_for_a_whole_batch_is_one_read(model, folder, monkeypatch):
    prompts = [ids(seed, 4 + seed) for seed in range(3)]
    sessions = started(model, *prompts)
    reads = []
    monkeypatch.setattr(draw, "_read", lambda table: reads.append(1) or table.tolist())
    for session, prompt in zip(sessions, prompts, strict=True):
        expected = log_softmax(stock_logits(folder, prompt))
        top = session.pending.top(3)
        assert [each.token for each in top] == np.argsort(-expected)[:3].tolist()
        assert_allclose([each.logprob for each in top], np.sort(expected)[::-1][:3], atol=1e-4)
    assert len(reads) == 1
    stale = sessions[0].pending
    model.decode([step(sessions[0])])
    with pytest.raises(mlxrt.NoPendingDecode):
        stale.top(1)


def test_hidden_is_the_layers_output(model, folder):
    [session] = started(model, ids(0, 9), taps=(len(stock(folder).layers) - 1,))
    model.decode([step(session, force=17)])
    [hidden] = session.fork().pending.hidden.values()
    trunk = getattr(stock(folder), "language_model", stock(folder)).model
    expected = trunk(mx.array([[*ids(0, 9), 17]]))[0, -1]
    assert_allclose(trunk.norm(mx.array(hidden)), expected, atol=1e-4)
    with pytest.raises(mlxrt.InvalidArgument, match="a tap"):
        model.session(taps=(99,))


def test_a_session_generates_and_keeps_the_reply(model, folder):
    prompt = ids(5, 40)
    [session] = started(model, prompt)
    expected = solo(folder, prompt, 47)
    assert session.generate(**greedy(40)).tokens == expected[:40]
    assert session.tokens == prompt + expected[:40]
    stream = session.stream(**greedy(6))
    assert model.decode([step(session)]) == expected[46:]  # it has waited for the reply
    assert stream.result().tokens == expected[40:46]
    assert repr(session) == "<mlxrt.Session of 87 tokens>"


def test_a_sessions_reply_goes_on_under_its_grammar(model):
    [session] = started(model, ids(0, 5))
    session.constrain(regex="x[0-9]{3}")
    model.decode([step(session)])
    session.generate(max_tokens=9)
    assert model.detokenize(session.tokens[5:])[1:].isdigit()
    assert len(model.detokenize(session.tokens[5:])) == 4


def no_repeats(tokens, logits):
    logits[:, tokens] = -mx.inf
    logits[:, (tokens[-1:] + 1) % 400] += 9
    return logits


def test_a_processor_gives_mlx_lms_tokens_beside_other_rows(model, folder):
    def broken(tokens, logits):
        raise KeyError("oops")

    prompt = ids(2, 6) * 3
    steps = generate_step(
        mx.array(prompt), stock(folder), max_tokens=12, logits_processors=[no_repeats]
    )
    expected = [token for token, _ in steps]
    with held_engine():
        processed = model.stream(prompt, logits_processors=[no_repeats], **greedy(12))
        drafting = model.stream(prompt, speculation="prompt-lookup", **greedy(12))
        both = model.stream(
            prompt, logits_processors=[no_repeats], speculation="prompt-lookup", **greedy(12)
        )
        constrained = model.stream(ids(3, 4), regex="[a-z]{30}", max_tokens=12)
        failing = model.stream(ids(4, 4), logits_processors=[broken])
    assert processed.result().tokens == both.result().tokens == expected
    assert drafting.result().tokens == solo(folder, prompt, 12) != expected
    assert constrained.result().text.isalpha()
    with pytest.raises(mlxrt.GenerationError, match=r"logits processor raised.*oops"):
        failing.result()
    assert max(each.decode_rows for each in settled(model).recent) >= 4


def test_mlx_lms_keywords_name_ours(model, folder):
    for keywords, ours in (
        ({"n": 2}, "stream_choices"),
        ({"max_kv_size": 9}, "max_context="),
        ({"sampler": make_sampler(temp=0.7)}, "temperature="),
    ):
        with pytest.raises(mlxrt.InvalidArgument, match=ours):
            model.generate("a", **keywords)
    with pytest.raises(mlxrt.InvalidArgument, match="adapter="):
        mlxrt.load(folder, adapter_path="x")
    assert model.tokenizer.encode("the sky") == model.encode("the sky")
    assert tiny.TURN_END in model.info.end_tokens


def test_each_choice_has_its_probability_among_them(model):
    choices = ["the sky", "the road", "a", "blue water"]
    for seed in range(4):
        prompt = ids(seed, 7)
        reply = model.generate(prompt, choices=choices)
        scores = model.score(prompt, [model.encode(choice) for choice in choices])
        assert list(reply.probabilities) == choices
        assert_allclose(list(reply.probabilities.values()), np.exp(log_softmax(scores)), atol=0.01)
        assert reply.text == choices[np.argmax(scores)]
