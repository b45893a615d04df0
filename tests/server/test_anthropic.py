"""Messages, through the anthropic package and in the shape that Claude Code sends."""

import re

import anthropic
import jsonschema
import pytest

from tests.server import steering, wire
from tests.server.clients import anthropic_client
from tests.server.steering import END_SOON, FEED, PET, WALK, spelling
from tests.server.test_openai import ASK, Pet

TOOLS = [
    {"name": tool["name"], "description": tool["description"], "input_schema": PET}
    for tool in (FEED, WALK)
]


@pytest.fixture(scope="module")
def client(server):
    return anthropic_client(server)


def _comparable(message):
    keys = ("type", "text", "thinking", "signature", "name", "input")
    blocks = [[getattr(block, key, None) for key in keys] for block in message.content]
    usage = message.usage
    counts = (usage.input_tokens + usage.cache_read_input_tokens, usage.output_tokens)
    return blocks, message.stop_reason, message.stop_sequence, counts


def both_ways(client, max_tokens=200, extra=None, **request):
    request |= {"model": "claude-opus-5", "max_tokens": max_tokens}
    request["extra_body"] = {"temperature": 0, **(extra or {})}
    plain = client.messages.create(**request)
    with client.messages.stream(**request) as stream:
        assert _comparable(stream.get_final_message()) == _comparable(plain)
    return plain


def test_a_reply_is_stock_mlx_lms(client, stock):
    reply = both_ways(client, 12, messages=ASK, system="be brief")
    assert reply.content[0].text == stock([{"role": "system", "content": "be brief"}, *ASK], 12)
    assert reply.stop_reason == "max_tokens"


def test_stop_reasons(client):
    ended = both_ways(client, messages=ASK, extra=spelling("abcd"))
    assert (ended.content[0].text, ended.stop_reason) == ("abcd", "end_turn")
    cut = both_ways(client, messages=ASK, stop_sequences=["x", "cd"], extra=spelling("abcd"))
    assert (cut.content[0].text, cut.stop_reason, cut.stop_sequence) == (
        "ab",
        "stop_sequence",
        "cd",
    )


def test_a_last_assistant_turn_is_continued(client, stock):
    reply = both_ways(client, 8, messages=[*ASK, {"role": "assistant", "content": "the sky is"}])
    prompt = "<|im_start|>user\nwhy is the sky blue<|im_end|>\n<|im_start|>assistant\nthe sky is"
    assert reply.content[0].text == stock(prompt, 8)


def test_a_structured_reply(client):
    reply = client.messages.parse(model="m", max_tokens=99, messages=ASK, output_format=Pet)
    assert isinstance(reply.parsed_output, Pet)


def test_a_tool_loop(client, stock):
    choice = {"type": "tool", "name": "walk", "disable_parallel_tool_use": True}
    reply = both_ways(client, messages=ASK, tools=TOOLS, tool_choice=choice)
    (call,) = reply.content
    jsonschema.validate(call.input, PET)
    assert (call.name, reply.stop_reason) == ("walk", "tool_use")

    result = {"type": "tool_result", "tool_use_id": call.id, "content": "walked"}
    turns = [
        {"role": "assistant", "content": reply.content},
        {"role": "user", "content": [result, {"type": "text", "text": "and the dog"}]},
    ]
    answer = both_ways(client, 9, messages=ASK + turns, tools=TOOLS)
    history = [
        {"role": "assistant", "tool_calls": [{"function": WALK | {"arguments": call.input}}]},
        {"role": "tool", "content": "walked"},
        {"role": "user", "content": "and the dog"},
    ]
    tools = [{"type": "function", "function": tool} for tool in (FEED, WALK)]
    assert answer.content[0].text == stock(ASK + history, 9, tools=tools)


def test_thinking(several):
    client = anthropic_client(several)
    for thinking in ({"type": "adaptive"}, {"type": "enabled", "budget_tokens": 1024}):
        reply = both_ways(client, messages=ASK, thinking=thinking, extra=spelling("AB</think>CD"))
        assert (reply.content[0].thinking, reply.content[1].text) == ("AB", "CD")
    assert [block.type for block in both_ways(client, 5, messages=ASK).content] == ["text"]


def test_count_tokens_agrees_with_usage_and_counts_past_the_context(client):
    request = {"messages": ASK, "system": "be brief", "tools": TOOLS}
    usage = both_ways(client, 1, **request).usage
    counted = client.messages.count_tokens(model="m", **request).input_tokens
    assert counted == usage.input_tokens + usage.cache_read_input_tokens
    long = [{"role": "user", "content": steering.words(5000, "count")}]
    assert client.messages.count_tokens(model="m", messages=long).input_tokens > 5000


@pytest.mark.parametrize("stream", [False, True])
def test_overflow_is_worded_as_claude_code_expects(client, stream):
    long = [{"role": "user", "content": steering.words(5000, "overflow")}]
    with pytest.raises(anthropic.BadRequestError) as refusal:
        client.messages.create(model="m", max_tokens=9, messages=long, stream=stream)
    message = refusal.value.body["error"]["message"]
    assert re.fullmatch(r"prompt is too long: 50\d\d tokens > 409\d maximum", message)


def test_models_are_listed(client, checkpoint):
    assert [model.id for model in client.models.list()] == [str(checkpoint())]


def test_claude_codes_second_turn_hits_the_prefix_cache(server):
    cached = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}

    def turn(messages, stamp, **extra):
        billing = f"x-anthropic-billing-header: cc_version=2.1.{stamp}; cch={stamp};"
        request = {
            "model": "claude-sonnet-5",
            "max_tokens": 32000,
            "stream": True,
            "system": [
                {"type": "text", "text": billing},
                {"type": "text", "text": steering.words(300, "claude"), **cached},
            ],
            "messages": messages,
            "tools": [*TOOLS, {"type": "web_search_20250305", "name": "web_search"}],
            "thinking": {"type": "adaptive"},
            "output_config": {"effort": "high"},
            "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            "metadata": {"user_id": stamp},
            **END_SOON,
        }
        headers = {"anthropic-version": "2099-01-01", "anthropic-beta": "claude-code-20250219"}
        response = server.http.post("/v1/messages?beta=true", json=request | extra, headers=headers)
        events = wire.events_of(response)  # which checks every `event:` line
        assert (events[0]["type"], events[-1]["type"]) == ("message_start", "message_stop")
        return events[1]["content_block"], events[-2]["usage"]

    messages = [{"role": "user", "content": [{"type": "text", "text": "feed the cat", **cached}]}]
    call, first = turn(messages, "a1f3", tool_choice={"type": "any"})
    newer = {"type": "hologram", "source": "beam", "content": {"depth": 3}, "text": 5}
    result = {"type": "tool_result", "tool_use_id": call["id"], "content": [newer], **cached}
    messages += [
        {"role": "assistant", "content": [{"type": "redacted_thinking", "data": "x"}, call]},
        {"role": "user", "content": [result, newer]},
        {"role": "system", "content": "the time is night"},
    ]
    _, second = turn(messages, "77c0")
    assert second["cache_read_input_tokens"] >= first["input_tokens"] > 300
    assert server.http.head("/", headers={"authorization": ""}).status_code == 200


def test_input_tokens_are_the_same_at_both_ends_of_a_stream(server):
    request = wire.body(wire.MESSAGES, steering.words(200, "both ends"), 2, stream=True)
    for least_cached in (0, 200):
        events = wire.events_of(server.http.post(wire.MESSAGES, json=request))
        first, last = events[0]["message"]["usage"], events[-2]["usage"]
        assert first | {"output_tokens": 2} == last
        assert last["cache_read_input_tokens"] >= least_cached
        assert not [event for event in events if "prompt_progress" in event]


def test_a_full_context_is_not_called_max_tokens(client):
    messages = [{"role": "user", "content": steering.words(4070, "full")}]
    endless = {"ignore_eos": True}
    full = both_ways(client, 1000, endless, messages=messages)
    assert full.stop_reason == "model_context_window_exceeded"
    just = both_ways(client, full.usage.output_tokens, endless, messages=messages)
    assert just.stop_reason == "max_tokens"
