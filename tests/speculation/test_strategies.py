"""Users' strategies in a running engine: their faults, taps and memory."""

import mlx.core as mx
import numpy as np
import pytest

import mlxrt
from tests import tiny
from tests.speculation.strategies import strategy

PROMPT = list(range(40, 52))
OPTIONS = {"temperature": 0, "max_tokens": 12}


@pytest.fixture
def model(checkpoint):
    with mlxrt.load(checkpoint()) as model:
        yield model


def fail(*_):
    raise RuntimeError("a bug in a strategy")


def scribble(row):
    row.tokens[-1] = 0


FAULTS = [
    {"propose": fail},
    {"propose": scribble},
    *(
        {"propose": lambda row, draft=draft: draft}
        for draft in ([512], [-1], [1.5], [True], "abc", None, 7, [[1], 2], [[[1]]], [1, [2]])
    ),
    {"tap": fail, "taps": [0]},
    {"bytes_for": fail},
    {"release": fail},
]


def test_a_faulty_strategy_is_logged_and_harms_nobody(model, caplog):
    plain = model.generate(PROMPT, speculation="off", **OPTIONS).tokens
    for index, fault in enumerate(FAULTS):
        caplog.clear()
        name = f"faulty-{index}"
        trees = [mlxrt.Certificate(name, "approximate", shape="tree")]
        model.register_strategy(strategy(name, certificates=trees, **fault))
        streams = [model.stream(PROMPT, speculation=s, **OPTIONS) for s in (name, "prompt-lookup")]
        assert [stream.result().tokens for stream in streams] == [plain, plain]
        model.generate(PROMPT, max_tokens=1)  # by its end, the others have been released
        assert [name in record.getMessage() for record in caplog.records] == [True], fault
    assert model.stats().faults == 0


@pytest.mark.parametrize("forecast", [fail, lambda *_: (float("nan"), 3), lambda *_: 0.5])
def test_a_faulty_forecast_is_dropped_too(model, caplog, forecast):
    model.register_strategy(strategy(propose=lambda row: [1], forecast=forecast))
    reply = model.generate(PROMPT, certificate="mine/1", **OPTIONS)
    assert (len(reply.tokens), reply.speculation.proposed, len(caplog.records)) == (12, 0, 1)


def test_drafts_may_be_arrays_and_are_cut_to_their_limit(model):
    model.register_strategy(strategy("numpy", lambda row: np.full(1000, 511)))
    model.register_strategy(strategy("mlx", lambda row: mx.array([511] * 1000)))
    for name in ("numpy", "mlx"):
        reply = model.generate(PROMPT, speculation=name, **OPTIONS)
        assert reply.speculation.proposed == sum(min(7, room) for room in range(11))


def test_taps_are_the_layers_outputs_for_the_last_kept_token(model):
    plain = list(model.generate(PROMPT, speculation="off", **OPTIONS).tokens)
    whole, seen = PROMPT + plain, {}

    def two_right(row):
        return [*whole[len(row.tokens) :][:2], 511]

    def tap(self, row, position, hidden):
        seen[position] = np.array(hidden[0])
        assert list(hidden) == [0]

    model.register_strategy(strategy(propose=two_right, taps=[0], tap=tap))
    model.register_strategy(strategy("other", taps=[1]))
    model.generate(PROMPT, speculation="mine", **OPTIONS)
    stock = tiny.build_model().model
    expected = np.array(stock.layers[0](stock.embed_tokens(mx.array([whole])), "causal"))[0]
    assert list(seen)[:4] == [11, 14, 17, 20]
    for position, state in seen.items():
        np.testing.assert_allclose(state, expected[position], atol=1e-3)


def test_preempted_choices_resume_as_new_rows_with_the_same_replies(checkpoint):
    options, released = {"temperature": 1, "seed": 0, "max_tokens": 90}, []
    hungry = strategy(
        propose=lambda row: row.tokens[-1:],
        bytes_for=lambda self, tokens: tokens * 2**20,
        release=lambda self, row: released.append(row),
    )
    with mlxrt.load(checkpoint(), memory_limit=200 * 2**20, overlap=True) as model:
        model.register_strategy(hungry)
        plain, drafted = (
            [
                s.result().tokens
                for s in model.stream_choices(PROMPT, 2, speculation=name, **options)
            ]
            for name in ("off", "mine")
        )
        preemptions = model.stats().preemptions
    assert drafted == plain and plain[0] != plain[1]
    assert preemptions > 0 and len(set(released)) == 2 + preemptions


def test_a_forced_tool_call_is_mostly_drafted(model):
    fields = {"city": {"enum": ["Oslo"]}, "country": {"enum": ["Norway"]}}
    parameters = {"type": "object", "properties": fields, "required": list(fields)}
    tools = [{"type": "function", "function": {"name": "visit", "parameters": parameters}}]
    options = {"tools": tools, "tool_choice": "visit", "parallel_tool_calls": False}
    options |= {"temperature": 0, "logit_bias": {model.encode(" ")[0]: 100.0}}
    plain, reply = (model.generate("Go", speculation=s, **options) for s in ("off", "grammar"))
    assert reply.tokens == plain.tokens and reply.tool_calls[0].arguments["city"] == "Oslo"
    assert reply.speculation.accepted > 0.8 * len(reply.tokens)


def test_reserved_bytes_are_charged_to_the_budget(checkpoint):
    budget = mlxrt.MemoryBudget(200 * 2**20)
    with mlxrt.load(checkpoint(), memory_limit=budget) as model:
        before = budget.used
        model.register_strategy(strategy(reserved_bytes=2**20))
        with pytest.raises(mlxrt.OutOfMemory):
            model.register_strategy(strategy("greedy", reserved_bytes=2**30))
        assert budget.used == before + 2**20
        model.register_strategy(strategy("hungry", bytes_for=lambda self, tokens: 2**30))
        with pytest.raises(mlxrt.OutOfMemory):
            model.generate(PROMPT, speculation="hungry", **OPTIONS)
