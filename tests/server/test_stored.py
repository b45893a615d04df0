"""Responses with state."""

import openai
import pytest

from mlxrt.server.stored import ResponseStore, StoredResponse
from tests.server import steering
from tests.server.clients import openai_client

GREEDY = {"model": "m", "temperature": 0, "max_output_tokens": 8}


@pytest.fixture(scope="module")
def client(server):
    return openai_client(server)


def test_chained_turns_equal_the_whole_history_and_hit_the_cache(client, stock):
    history, previous = [], None
    for turn in range(3):
        question = {"role": "user", "content": steering.words(40, f"chained {turn}")}
        request = GREEDY | {"input": [question], "previous_response_id": previous and previous.id}
        with client.responses.stream(
            **request | {"max_output_tokens": 30}, extra_body={"regex": "one two|red sky"}
        ) as stream:
            reply = stream.get_final_response()
        history.append(question)
        if previous:
            assert reply.usage.input_tokens_details.cached_tokens >= previous.usage.input_tokens
            assert reply.previous_response_id == previous.id
        chained, whole = (
            client.responses.create(**request),
            client.responses.create(**GREEDY, input=history),
        )
        assert chained.output_text == whole.output_text == stock(history, 8)
        history.append({"role": "assistant", "content": reply.output_text})
        previous = reply


def test_a_tool_loop_by_id_and_by_reference_without_the_old_instructions(client):
    tools, question = [{"type": "function", **steering.FEED}], {"role": "user", "content": "hi"}
    first = client.responses.create(
        **GREEDY | {"max_output_tokens": 99},
        input="hi",
        instructions="be brief",
        tools=tools,
        tool_choice="required",
        extra_body=steering.END_SOON,
    )
    (call,) = first.output
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "fed"}

    def answer(*items, **extra):
        reply = client.responses.create(**GREEDY, input=[*items, result], tools=tools, **extra)
        return reply.output_text, reply.usage.input_tokens

    assert answer(previous_response_id=first.id) == answer(question, call)
    assert answer(question, {"type": "item_reference", "id": call.id}) == answer(question, call)


def test_retrieving_deleting_and_unknown_ids(client):
    first = client.responses.create(**GREEDY, input="hello")
    second = client.responses.create(**GREEDY, input="why", previous_response_id=first.id)
    assert client.responses.retrieve(first.id) == first
    third = client.responses.create(**GREEDY, input="how", previous_response_id=second.id)
    client.responses.delete(first.id)
    again = client.responses.create(**GREEDY, input="how", previous_response_id=second.id)
    assert again.usage.input_tokens == third.usage.input_tokens
    for gone in (first, client.responses.create(**GREEDY, input="hello", store=False)):
        for call in (client.responses.retrieve, client.responses.delete):
            with pytest.raises(openai.NotFoundError, match=gone.id):
                call(gone.id)
        with pytest.raises(openai.NotFoundError, match=gone.output[0].id):
            client.responses.create(**GREEDY, input=[{"id": gone.output[0].id}])
        with pytest.raises(openai.BadRequestError) as refusal:
            client.responses.create(**GREEDY, input="a", previous_response_id=gone.id, stream=True)
        assert refusal.value.code == "previous_response_not_found"


def test_the_store_counts_each_turn_once_and_keeps_its_limit():
    def add(id, previous=None, size=9000):
        store.add(StoredResponse(id, store.get(previous), b"x" * size, b"", (f"item {id}",)))
        assert store.size <= 4 * turn

    turn = StoredResponse("", None, b"x" * 9000).size
    store = ResponseStore(4 * turn)
    add("a1"), add("a2", "a1"), add("b1"), add("a3", "a2")
    assert store.size == 4 * turn
    add("huge", size=4 * turn)
    assert not store.get("huge") and store.with_item("item a1")
    add("c1")  # a1 goes first, but frees nothing while later turns need it
    assert [id for id in ("a1", "b1", "a2", "a3", "c1") if store.get(id)] == ["a2", "a3", "c1"]
    assert [each.id for each in store.get("a3").conversation()] == ["a1", "a2", "a3"]
    assert not store.with_item("item b1")
    for id in ("a2", "c1", "a3"):
        store.remove(store.get(id))
    assert store.size == 0
