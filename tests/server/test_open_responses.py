"""Responses against the Open Responses specification, as openresponses-types has it."""

import base64

import openai
import openresponses_types as specification
import pytest
from pydantic import TypeAdapter

from tests.server import wire
from tests.server.clients import openai_client
from tests.server.steering import END_SOON, FEED, PET, spelling, words
from tests.server.test_openai import ASK
from tests.vision import seeing

EVENT = TypeAdapter(
    specification.ResponseCreatedStreamingEvent
    | specification.ResponseInProgressStreamingEvent
    | specification.ResponseCompletedStreamingEvent
    | specification.ResponseIncompleteStreamingEvent
    | specification.ResponseFailedStreamingEvent
    | specification.ResponseOutputItemAddedStreamingEvent
    | specification.ResponseOutputItemDoneStreamingEvent
    | specification.ResponseContentPartAddedStreamingEvent
    | specification.ResponseContentPartDoneStreamingEvent
    | specification.ResponseOutputTextDeltaStreamingEvent
    | specification.ResponseOutputTextDoneStreamingEvent
    | specification.ResponseReasoningSummaryPartAddedStreamingEvent
    | specification.ResponseReasoningSummaryPartDoneStreamingEvent
    | specification.ResponseReasoningSummaryDeltaStreamingEvent
    | specification.ResponseReasoningSummaryDoneStreamingEvent
    | specification.ResponseFunctionCallArgumentsDeltaStreamingEvent
    | specification.ResponseFunctionCallArgumentsDoneStreamingEvent
)
THINKING = spelling("AB</think>CD")
PICTURE = f"data:image/png;base64,{base64.b64encode(seeing.picture(1)).decode()}"
CALLING = {"model": "tiny-llama", "tools": [{"type": "function", **FEED}], **END_SOON}
CALLING["max_output_tokens"] = 200


def said(role, content, **more):
    return {"type": "message", "role": role, "content": content, **more}


CASES = {
    "reasoning": THINKING,
    "sealed": {"store": False, "reasoning": {"effort": "low", "summary": "auto"}, **THINKING},
    "cut": {"model": "tiny-llama", "max_output_tokens": 3, "top_logprobs": 2},
    "system": {"input": [said("system", "be brief"), *ASK], "instructions": "be kind", **THINKING},
    "phases": {"input": [*ASK, said("assistant", "hm", phase="commentary"), *ASK], **THINKING},
    "image": {
        "model": "seer",
        "input": [said("user", [{"type": "input_image", "image_url": PICTURE}])],
        "max_output_tokens": 2,
    },
    "call": {"tool_choice": {"type": "function", "name": "feed"}, **CALLING},
    "allowed": {
        "tool_choice": {"type": "allowed_tools", "tools": [{"type": "function", "name": "feed"}]},
        **CALLING,
    },
    "object": {"text": {"format": {"type": "json_object"}}, "max_output_tokens": 2},
}


@pytest.mark.parametrize("case", CASES)
def test_responses_and_their_events_are_valid(several, case):
    request = {"input": ASK} | CASES[case]
    whole = several.http.post(wire.RESPONSES, json=request).raise_for_status()
    assert specification.ResponseResource.model_validate_json(whole.text, strict=True).output
    events = wire.events_of(several.http.post(wire.RESPONSES, json=request | {"stream": True}))
    assert [EVENT.validate_python(event).sequence_number for event in events][3] == 3
    assert events[-1]["type"] == f"response.{whole.json()['status']}"


def test_a_failure_is_valid(server):
    request = {"input": words(5000, "overflow"), "stream": True}
    events = wire.events_of(server.http.post(wire.RESPONSES, json=request))
    assert [*map(EVENT.validate_python, events)][-1].response.error.code


def test_a_response_tells_the_settings_that_it_got(server, several):
    def settings(target, **request):
        reply = openai_client(target).responses.create(input=ASK, max_output_tokens=1, **request)
        return reply.temperature, reply.top_p

    assert settings(server) == (0.6, 0.9)
    assert settings(server, temperature=1.5) == (1.5, 1)
    assert settings(several) == (0, 1)  # its flag
    # The specification's source allows any schema here, though its generated types do not.
    given = {"type": "json_schema", "name": "pet", "schema": PET, "strict": True}
    reply = server.http.post(wire.RESPONSES, json={"input": ASK, "text": {"format": given}})
    assert reply.json()["text"]["format"] == given | {"description": None}


def test_reasoning_streams_as_a_summary(several):
    with openai_client(several).responses.stream(input=ASK, model="m", extra_body=THINKING) as live:
        deltas = [each.delta for each in live if each.type.endswith("reasoning_summary_text.delta")]
        item = live.get_final_response().output[0]
    assert ("".join(deltas), item.summary[0].text, item.encrypted_content) == ("AB", "AB", None)


@pytest.mark.parametrize("asking", [{"include": ["reasoning.encrypted_content"]}, {"store": False}])
def test_sealed_reasoning_alone_brings_the_thoughts_back(several, asking):
    responses = openai_client(several).responses
    thought, answer = responses.create(input=ASK, model="m", extra_body=THINKING, **asking).output

    def count(*items):
        return responses.input_tokens.count(input=[*ASK, *items, answer, *ASK]).input_tokens

    sealed = {"type": "reasoning", "summary": [], "encrypted_content": thought.encrypted_content}
    assert count(sealed) == count(thought) > count()
    for foreign in ("gAAAA", "mlxrt1:/w==", "mlxrt1:é"):
        assert count(sealed | {"encrypted_content": foreign}) == count()


def test_the_first_version_of_sealed_reasoning_is_read(several):
    def count(**fields):
        items = [*ASK, {"type": "reasoning", **fields}, said("assistant", "so"), *ASK]
        return openai_client(several).responses.input_tokens.count(input=items).input_tokens

    assert count(encrypted_content="mlxrt1:b25lIHR3bw==") == count(content="one two") > count()


def test_input_tokens_are_counted_and_input_items_listed(server):
    responses = openai_client(server).responses
    call = {"type": "function_call", "call_id": "c", "name": "feed", "arguments": "{}"}
    result = {"type": "function_call_output", "call_id": "c", "output": "fed"}
    first = responses.create(input=[*ASK, call, result], max_output_tokens=2)
    request = {"input": "and then", "previous_response_id": first.id, "instructions": "be brief"}
    second = responses.create(max_output_tokens=2, **request)
    assert responses.input_tokens.count(**request).input_tokens == second.usage.input_tokens

    asked, called, fed, answer, last = responses.input_items.list(second.id, order="asc", limit=2)
    texts = [message.content[0].text for message in (asked, answer, last)]
    assert texts == [ASK[0]["content"], first.output_text, "and then"]
    assert (called.name, fed.output, answer.id) == ("feed", "fed", first.output[0].id)
    assert responses.input_items.list(second.id).data[0] == last
    for query in ({"after": "nothing"}, {"limit": 0}, {"order": "up"}):
        with pytest.raises(openai.BadRequestError, match=next(iter(query))):
            responses.input_items.list(second.id, **query)


def test_verbosity_is_named_as_ignored_on_chat_too(server):
    response = server.http.post(wire.CHAT, json=wire.body(wire.CHAT, verbosity="low"))
    assert (response.status_code, response.headers["mlxrt-ignored"]) == (200, "verbosity")
