"""Responses, through the openai package and in the shape that Codex sends."""

import json
import re

import jsonschema
import openai
import pytest

from tests.server import steering, wire
from tests.server.clients import openai_client
from tests.server.steering import END_SOON, FEED, PET, WALK, spelling
from tests.server.test_openai import ASK, GREEDY, Pet

CODEX_TOOLS = [
    {"type": "function", "strict": False, **FEED},
    {
        "type": "custom",
        "name": "apply_patch",
        "description": "Edit files.",
        "format": {"type": "grammar", "syntax": "lark", "definition": 'start: "patch"'},
    },
    {
        "type": "namespace",
        "name": "mcp__park",
        "description": "",
        "tools": [WALK | {"type": "function"}],
    },
    {"type": "web_search", "external_web_access": False},
    {"type": "image_generation", "format": "png"},
]


@pytest.fixture(scope="module")
def client(server):
    return openai_client(server)


def _without_ids(response):
    unstable = {"id", "call_id", "parsed_arguments"}
    items = [item.model_dump(exclude=unstable, warnings=False) for item in response.output]
    for part in (part for item in items for part in item.get("content") or ()):
        part.pop("parsed", None)
    return items, response.status, response.usage.total_tokens


def both_ways(client, **request):
    """`responses.stream` checks the order of events, and raises if it is wrong."""
    plain = client.responses.create(**request)
    with client.responses.stream(**request) as stream:
        events = list(stream)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert events[-1].type == f"response.{plain.status}"
    assert _without_ids(events[-1].response) == _without_ids(plain)
    done = [event.item.id for event in events if event.type == "response.output_item.done"]
    assert done == [item.id for item in events[-1].response.output]
    deltas = [event.delta for event in events if event.type == "response.output_text.delta"]
    assert "".join(deltas) == plain.output_text
    return plain


def test_a_reply_is_stock_mlx_lms(client, stock):
    request = {"input": ASK[0]["content"], "instructions": "be brief", "max_output_tokens": 12}
    reply = both_ways(client, **request, **GREEDY)
    assert reply.output_text == stock([{"role": "system", "content": "be brief"}, *ASK], 12)
    assert (reply.status, reply.incomplete_details.reason) == ("incomplete", "max_output_tokens")


def test_a_structured_reply(client):
    assert isinstance(
        client.responses.parse(input=ASK, text_format=Pet, **GREEDY).output_parsed, Pet
    )
    with client.responses.stream(input=ASK, text_format=Pet, **GREEDY) as stream:
        assert isinstance(stream.get_final_response().output_parsed, Pet)


def test_logprobs(client):
    reply = client.responses.create(input=ASK, max_output_tokens=5, top_logprobs=2, **GREEDY)
    scored = reply.output[0].content[0].logprobs
    assert "".join(each.token for each in scored) == reply.output_text
    assert [len(each.top_logprobs) for each in scored] == [2] * 5


def test_a_tool_loop(client, stock):
    request = {"tools": CODEX_TOOLS[:1], "parallel_tool_calls": False, **GREEDY}
    (call,) = both_ways(client, input=ASK, tool_choice="required", **request).output
    arguments = json.loads(call.arguments)
    jsonschema.validate(arguments, PET)

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "fed"}
    answer = both_ways(client, input=[*ASK, call, result], max_output_tokens=9, **request)
    called = {"role": "assistant", "tool_calls": [{"function": FEED | {"arguments": arguments}}]}
    history = [*ASK, called, {"role": "tool", "content": "fed"}]
    assert answer.output_text == stock(history, 9, tools=[{"type": "function", "function": FEED}])


def test_custom_and_namespaced_tools_come_back_as_they_were_offered(client):
    def call(choice, bias):
        extra = {"logit_bias": END_SOON["logit_bias"] | bias}
        request = {"input": ASK, "tools": CODEX_TOOLS, "tool_choice": choice, "extra_body": extra}
        (item,) = both_ways(client, max_output_tokens=150, **request, **GREEDY).output
        return item

    patch = call({"type": "custom", "name": "apply_patch"}, {str(steering.token('"')): 100})
    assert (patch.type, patch.name, patch.input) == ("custom_tool_call", "apply_patch", "")
    walk = call({"type": "function", "name": "walk", "namespace": "mcp__park"}, {})
    assert (walk.type, walk.namespace, walk.name) == ("function_call", "mcp__park", "walk")


def test_a_custom_tools_regex_is_enforced(client):
    pattern = {"type": "grammar", "syntax": "regex", "definition": "^(?P<code>[0-9]{3}|four)$"}
    tools = [{"type": "custom", "name": "dial", "format": pattern}]
    request = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
    (item,) = both_ways(client, input=ASK, **request, **GREEDY).output
    assert re.fullmatch(pattern["definition"], item.input)


def test_a_cut_call_is_never_announced_as_done(client):
    request = {"input": ASK, "tools": CODEX_TOOLS[:1], "tool_choice": "required", **GREEDY}
    whole = client.responses.create(**request, parallel_tool_calls=False).usage.output_tokens
    events = list(client.responses.create(**request, max_output_tokens=whole - 22, stream=True))
    kinds = [event.type.removeprefix("response.") for event in events]
    assert "function_call_arguments.delta" in kinds and "output_item.done" not in kinds
    assert (kinds[-1], events[-1].response.output) == ("incomplete", [])


def test_reasoning_is_an_item_that_can_be_sent_back(several):
    client = openai_client(several)
    reply = both_ways(client, input=ASK, model="m", extra_body=spelling("AB</think>CD"))
    assert (reply.output[0].content[0].text, reply.output_text) == ("AB", "CD")
    assert reply.usage.output_tokens_details.reasoning_tokens >= 2
    again = client.responses.create(input=[*ASK, *reply.output, *ASK], model="m")
    assert again.usage.input_tokens_details.cached_tokens >= reply.usage.total_tokens - 2


def test_codexs_second_turn_hits_the_prefix_cache(server):
    def message(role, text):
        return {"type": "message", "role": role, "content": [{"type": "input_text", "text": text}]}

    def turn(history, **extra):
        request = {
            "model": "gpt-5-codex",
            "instructions": steering.words(300, "codex"),
            "input": history,
            "tools": CODEX_TOOLS,
            "parallel_tool_calls": False,
            "reasoning": {"effort": "xhigh", "summary": "auto"},
            "text": {"verbosity": "low"},
            "store": False,
            "stream": True,
            "include": ["reasoning.encrypted_content"],
            "prompt_cache_key": "0199",
            "client_metadata": {"x-codex-turn": str(len(history))},
        }
        events = wire.events_of(server.http.post(wire.RESPONSES, json=request | extra))
        items = [event["item"] for event in events if event["type"] == "response.output_item.done"]
        return items, events[-1]["response"]["usage"]

    history = [message("developer", "you are in a house"), message("user", "feed the cat")]
    (call,), first = turn(history, tool_choice={"type": "function", "name": "feed"})
    history += [
        {"type": "reasoning", "summary": [], "content": None, "encrypted_content": "gAAAA"},
        {"type": "web_search_call", "status": "completed", "action": {"type": "search"}},
        call,
        {"type": "function_call_output", "call_id": call["call_id"], "output": "fed"},
        {"type": "custom_tool_call", "call_id": "c2", "name": "apply_patch", "input": "patch"},
        {"type": "custom_tool_call_output", "call_id": "c2", "output": "done"},
    ]
    _, second = turn(history, tool_choice="auto", max_output_tokens=2)
    assert second["input_tokens_details"]["cached_tokens"] >= first["input_tokens"] > 300


def test_overflow_is_a_failed_response_when_streamed(client):
    request = {"input": steering.words(5000, "overflow"), **GREEDY}
    # The SDK's list of error codes lacks this one, though OpenAI sends it and Codex reads it.
    with client.responses.with_streaming_response.create(**request, stream=True) as raw:
        events = [json.loads(line[6:]) for line in raw.iter_lines() if line.startswith("data: ")]
    assert (events[0]["type"], events[-1]["type"]) == ("response.created", "response.failed")
    assert events[-1]["response"]["error"]["code"] == "context_length_exceeded"
    with pytest.raises(openai.BadRequestError) as refusal:
        client.responses.create(**request)
    assert refusal.value.code == "context_length_exceeded"
