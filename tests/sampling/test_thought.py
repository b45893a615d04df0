"""A reasoning budget ends the thought, whatever shares the batch and however tokens are drawn."""

import jsonschema
import pytest

import mlxrt
from mlxrt.sampling.thought import ThoughtBudget, ThoughtMarkers
from mlxrt.text.formats.families import THINKING
from tests.engine.support import held_engine, settled, steps_since
from tests.server import steering
from tests.server.steering import PET, token
from tests.speculation.strategies import strategy

# Left alone, it thinks "aaa..." for ever.
ENDLESS = {"logit_bias": {token("a"): 60}, "temperature": 0, "max_tokens": 80}


@pytest.fixture(scope="module")
def thinker(checkpoint, tmp_path_factory):
    folder = steering.write_thinker(checkpoint(), tmp_path_factory.mktemp("thought") / "thinker")
    with mlxrt.load(folder, speculation="off", progress=False) as model:
        model.register_strategy(strategy("more", lambda row: [token("a")] * 6))
        yield model


def test_a_budget_holds_beside_other_rows_with_drafts_and_grammars(thinker):
    limited = ENDLESS | {"reasoning_budget": 20}
    requests = [
        ENDLESS,
        limited | {"schema": PET},
        limited | {"schema": PET, "speculation": "more"},
        limited | {"schema": PET, "sampler": lambda logits, _: int(logits.argmax())},
        limited | {"speculation": "more"},
        limited | {"tools": [steering.FEED], "tool_choice": "required", "reasoning_budget": 0},
    ]
    before = settled(thinker)
    with held_engine():
        streams = [thinker.stream("hello", **each) for each in requests]
    free, plain, drafted, hosted, prose, call = (stream.result() for stream in streams)
    assert (free.reasoning, free.text) == ("a" * 80, "")
    for reply in (plain, drafted, hosted):
        assert (reply.reasoning, reply.finish_reason) == ("a" * 20, "stop")
        assert reply.tokens == plain.tokens
        jsonschema.validate(reply.parsed, PET)
    assert drafted.speculation.accepted > 10
    assert (prose.reasoning, prose.text) == ("a" * 20, "a" * (60 - len("</think>")))
    assert call.reasoning == "" and len(call.tokens) > 20
    assert max(step.decode_rows for step in steps_since(thinker, before)) >= 5


def test_a_budget_that_is_not_reached_changes_nothing(thinker):
    options = {"temperature": 1, "seed": 3, "max_tokens": 24}
    reply = thinker.generate("hello", **options)
    assert reply.reasoning
    assert thinker.generate("hello", reasoning_budget=30, **options).tokens == reply.tokens
    off = thinker.generate("hello", reasoning=False, reasoning_budget=2, **ENDLESS)
    assert off.text == "a" * 80


@pytest.mark.parametrize("budget", range(3, 7))
def test_a_character_is_never_cut_in_two(thinker, budget):
    first, *rest = steering.tokenizer().encode("🙂").ids
    bias = {first: 60, rest[0]: 50, token("a"): 40}  # the grammar orders the bytes
    options = ENDLESS | {"logit_bias": bias, "schema": PET, "reasoning_budget": budget}
    reply = thinker.generate("hello", **options)
    assert len(reply.reasoning.encode()) == budget and reply.parsed
    assert ("a" in reply.reasoning) == (budget != 4)


def follow(thinking, wishes, budget):
    """What a model with a token for each byte writes, if it takes its wishes where it may."""
    markers = ThoughtMarkers(thinking, lambda text: list(text.encode()), lambda t: bytes([t]), 256)
    state, written, left = ThoughtBudget(markers, budget, "possible"), [], list(wishes.encode())
    while left:
        allowed = int.from_bytes(state.narrow(None) or b"\xff" * 32, "little")
        written.append(left.pop(0) if allowed >> left[0] & 1 else allowed.bit_length() - 1)
        state = state.after(written[-1])
    return bytes(written).decode()


@pytest.mark.parametrize("thinking", THINKING, ids=lambda each: each.close)
def test_each_familys_thought_is_counted_from_its_marker(thinking):
    start, end = thinking.open.strip(), thinking.close
    assert follow(thinking, f" {start}0123456789", 4) == f" {start}0123{end}456789"
    for whole in (f"{start}01{end}23456789", "0123456789"):  # the first begins to close in time
        assert follow(thinking, whole, 4) == whole
    again = follow(thinking, f"{start}0123{end}{start}45", 4).removeprefix(f"{start}0123{end}")
    assert again == start + (end + thinking.headers[0] if thinking.headers else "") + "45"
