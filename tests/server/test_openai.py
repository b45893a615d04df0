"""Chat Completions, Completions and the model list, through the openai package."""

import json
from typing import Literal

import jsonschema
import mlx.core as mx
import numpy as np
import openai
import pydantic
import pytest
from scipy.special import log_softmax

from tests.server import steering, wire
from tests.server.clients import openai_client
from tests.server.steering import END_SOON, FEED, PET, WALK, spelling

ASK = [{"role": "user", "content": "why is the sky blue"}]
GREEDY = {"model": "gpt-5", "temperature": 0}
TOOLS = [{"type": "function", "function": tool} for tool in (FEED, WALK)]


class Pet(pydantic.BaseModel):
    kind: Literal["cat", "dog"]
    tame: bool


@pytest.fixture(scope="module")
def client(server):
    return openai_client(server)


def both_ways(client, **request):
    """The plain reply, once the SDK's own fold of the stream has been found equal to it."""
    plain = client.chat.completions.create(**request)
    chunks = list(
        client.chat.completions.create(
            **request, stream=True, stream_options={"include_usage": True}
        )
    )
    for choice in plain.choices:
        mine = [c for chunk in chunks for c in chunk.choices if c.index == choice.index]
        assert mine[0].delta.role == "assistant"
        assert "".join(c.delta.content or "" for c in mine) == (choice.message.content or "")
        thought = "".join(getattr(c.delta, "reasoning_content", "") for c in mine)
        assert thought == getattr(choice.message, "reasoning_content", "")
        assert [c.finish_reason for c in mine if c.finish_reason] == [choice.finish_reason]
        scored = [each.token for c in mine if c.logprobs for each in c.logprobs.content]
        assert scored == [each.token for each in getattr(choice.logprobs, "content", ())]
    assert chunks[-1].choices == []
    assert chunks[-1].usage.total_tokens == plain.usage.total_tokens
    return plain


@pytest.mark.parametrize("limit", ["max_tokens", "max_completion_tokens"])
def test_a_reply_is_stock_mlx_lms(client, stock, limit):
    reply = both_ways(client, messages=ASK, **GREEDY, **{limit: 12})
    assert reply.choices[0].message.content == stock(ASK, 12)
    assert (reply.choices[0].finish_reason, reply.usage.completion_tokens) == ("length", 12)


def test_every_role_and_part_reaches_the_prompt(client, stock):
    parts = [{"type": "text", "text": "red"}, {"type": "text", "text": "green"}]
    sent = [{"role": "developer", "content": "be brief"}, {"role": "user", "content": parts}]
    meant = [{"role": "system", "content": "be brief"}, {"role": "user", "content": "red\ngreen"}]
    reply = client.chat.completions.create(messages=sent, max_tokens=12, **GREEDY)
    assert reply.choices[0].message.content == stock(meant, 12)


def test_usage_counts_cached_tokens(client):
    messages = [{"role": "user", "content": steering.words(100, "usage")}]
    first, second = (
        client.chat.completions.create(messages=messages, max_tokens=1, **GREEDY).usage
        for _ in range(2)
    )
    assert first.prompt_tokens_details.cached_tokens < 20
    assert second.prompt_tokens_details.cached_tokens >= second.prompt_tokens - 16


def test_seeded_choices_differ_repeat_and_share_a_prefill(client, server):
    messages = [{"role": "user", "content": steering.words(200, "choices")}]
    since = server.stats()["steps"]
    reply = both_ways(client, messages=messages, model="m", n=4, seed=-5, max_tokens=8)
    assert len({choice.message.content for choice in reply.choices}) == 4
    steps = [step for step in server.stats()["recent"] if step["index"] >= since]
    assert (
        200 <= sum(step["prefill_tokens"] for step in steps) < 2 * reply.usage.prompt_tokens < 600
    )


def test_stop_bias_and_penalties(client):
    reply = both_ways(client, messages=ASK, stop="de", **GREEDY, **spelling("abcdef"))
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == ("abc", "stop")


def test_extensions(client, stock):
    def ask(**extra):
        request = {"messages": ASK, "model": "m", "max_tokens": 12, "extra_body": extra}
        return client.chat.completions.create(**request)

    assert ask(top_k=1, priority="batch").choices[0].message.content == stock(ASK, 12)
    assert ask(min_p=1.0, min_exactness="distribution_exact").choices[0].message.content == stock(
        ASK, 12
    )
    assert ask(regex="[0-9]{3}").choices[0].message.content.isdigit()
    assert ask(grammar='start: "yes" | "no"').choices[0].message.content in ("yes", "no")
    assert ask(**END_SOON).choices[0].finish_reason == "stop"
    assert ask(**END_SOON, ignore_eos=True).usage.completion_tokens == 12


def test_logprobs(client):
    reply = both_ways(client, messages=ASK, max_tokens=6, logprobs=True, top_logprobs=3, **GREEDY)
    scored = reply.choices[0].logprobs.content
    assert (
        b"".join(bytes(each.bytes) for each in scored).decode() == reply.choices[0].message.content
    )
    for each in scored:
        top = [other.logprob for other in each.top_logprobs]
        assert len(top) == 3 and top == sorted(top, reverse=True) and top[0] == each.logprob


def test_structured_replies(client):
    parsed = client.chat.completions.parse(messages=ASK, response_format=Pet, **GREEDY)
    assert isinstance(parsed.choices[0].message.parsed, Pet)
    closing = {"logit_bias": {str(steering.token("}")): 100}}
    reply = both_ways(
        client, messages=ASK, response_format={"type": "json_object"}, **GREEDY, **closing
    )
    assert json.loads(reply.choices[0].message.content) == {}


def test_a_tool_loop(client, stock):
    request = {"tools": TOOLS, "parallel_tool_calls": False, **GREEDY}
    choice = both_ways(client, messages=ASK, tool_choice="required", **request).choices[0]
    (call,) = choice.message.tool_calls
    arguments = json.loads(call.function.arguments)
    jsonschema.validate(arguments, PET)
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)

    result = {"role": "tool", "tool_call_id": call.id, "content": "the cat is fed"}
    answer = both_ways(client, messages=[*ASK, choice.message, result], max_tokens=9, **request)
    called = {"function": {"name": call.function.name, "arguments": arguments}}
    history = [*ASK, {"role": "assistant", "tool_calls": [called]}, result]
    assert answer.choices[0].message.content == stock(history, 9, tools=TOOLS)


@pytest.mark.parametrize("name", ["feed", "walk"])
def test_tool_choice_confines_the_call(client, name):
    named = {"type": "function", "function": {"name": name}}
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [named]}}
    for choice in (named, allowed):
        request = {"messages": ASK, "tools": TOOLS, "tool_choice": choice, **GREEDY, **END_SOON}
        (call,) = client.chat.completions.create(**request).choices[0].message.tool_calls
        assert call.function.name == name


def test_tool_deltas_count_up_and_name_each_call_once(client):
    request = {"messages": ASK, "tools": TOOLS, "tool_choice": "required", "max_tokens": 220}
    request |= {"logit_bias": {"2": -100}, **GREEDY}
    chunks = client.chat.completions.create(**request, stream=True)
    deltas = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ()]
    openings = [call for call in deltas if call.id or call.function.name]
    assert len(openings) >= 2 and all(call.id and call.function.name for call in openings)
    assert [call.index for call in openings] == list(range(len(openings)))
    for index, call in enumerate(
        client.chat.completions.create(**request).choices[0].message.tool_calls
    ):
        joined = "".join(each.function.arguments for each in deltas if each.index == index)
        assert joined == call.function.arguments


def test_reasoning(several):
    client = openai_client(several)
    message = (
        both_ways(client, messages=ASK, model="m", **spelling("AB</think>CD")).choices[0].message
    )
    assert (message.reasoning_content, message.content) == ("AB", "CD")
    for off in ({"reasoning_effort": "none"}, {"chat_template_kwargs": {"enable_thinking": False}}):
        reply = client.chat.completions.create(messages=ASK, model="m", extra_body=off)
        assert reply.choices[0].message.content and not reply.choices[0].message.model_extra
        assert reply.usage.completion_tokens == 40  # the server's --max-tokens


@pytest.mark.filterwarnings("ignore:deprecated")  # the SDK, of the whole route
def test_a_list_of_prompts_gets_one_choice_each(client, stock):
    prompts = ["one two", " red green", "the cat"]
    expected = [stock(prompt, 16) for prompt in prompts]
    for sent in (prompts, [steering.tokenizer().encode(prompt).ids for prompt in prompts]):
        reply = client.completions.create(prompt=sent, **GREEDY)
        assert [(choice.index, choice.text) for choice in reply.choices] == list(
            enumerate(expected)
        )
    # The SDK's type for a streamed choice leaves out the null finish_reason that OpenAI sends.
    lenient = openai.OpenAI(base_url=client.base_url, api_key=client.api_key)
    streamed = [""] * 6
    for chunk in lenient.completions.create(prompt=prompts, n=2, stream=True, **GREEDY):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == [text for text in expected for _ in range(2)]


@pytest.mark.parametrize("new_tokens", [0, 3])
def test_echo_scores_the_prompt(server, stock, new_tokens):
    prompt = "why is the sky blue"
    request = {"prompt": prompt, "echo": True, "logprobs": 2, "max_tokens": new_tokens, **GREEDY}
    (choice,) = server.http.post("/v1/completions", json=request).json()["choices"]
    table = choice["logprobs"]
    assert choice["text"] == "".join(table["tokens"]) and choice["text"].startswith(prompt)
    assert table["text_offset"] == np.cumsum([0, *map(len, table["tokens"][:-1])]).tolist()
    ids = steering.tokenizer().encode(prompt).ids
    expected = log_softmax(np.array(stock.model(mx.array([ids]))[0]), axis=-1)
    assert len(table["tokens"]) == len(ids) + new_tokens
    assert table["token_logprobs"][0] is None and table["top_logprobs"][0] is None
    assert table["token_logprobs"][1 : len(ids)] == pytest.approx(
        [expected[place, each] for place, each in enumerate(ids[1:])], abs=1e-3
    )


def test_models_are_listed_and_retrieved_by_names_with_slashes(several):
    client = openai_client(several)
    names = [model.id for model in client.models.list()]
    assert [name.rpartition("/")[2] for name in names] == ["tiny-llama", "thinker", "seer"]
    assert [client.models.retrieve(name).id for name in names] == names
    assert several.http.get("/v1/models/").json() == several.http.get("/v1/models").json()


@pytest.mark.parametrize("path", [wire.CHAT, wire.RESPONSES, wire.MESSAGES])
def test_strict_reaches_the_grammar_and_leaves_text_free(server, path):
    def reply(schema, strict):
        function = {"name": "feed", "parameters": schema, "strict": strict}
        tool = {
            wire.CHAT: {"type": "function", "function": function},
            wire.RESPONSES: {"type": "function", **function},
            wire.MESSAGES: {"name": "feed", "input_schema": schema, "strict": strict},
        }[path]
        return server.http.post(path, json=wire.body(path, tools=[tool], **spelling("abc")))

    unenforceable = {"type": "object", "properties": {"kind": {"not": {"const": "cat"}}}}
    assert wire.text_of(reply(PET, True)) == wire.text_of(reply(unenforceable, False)) == "abc"
    assert "'not'" in wire.error_of(path, reply(unenforceable, True).json())


def test_an_echoed_prompt_is_scored_once_for_all_its_choices(server):
    prompt = list(range(100, 300))
    request = {"prompt": prompt, "echo": True, "logprobs": 20, "max_tokens": 1, "temperature": 0}
    [alone] = server.http.post("/v1/completions", json=request).json()["choices"]
    before = server.stats()["cached_tokens"]
    choices = server.http.post("/v1/completions", json=request | {"n": 16}).json()["choices"]
    assert server.stats()["cached_tokens"] - before == 15 * 199
    for index, choice in enumerate(choices):
        assert (choice["index"], choice["text"]) == (index, alone["text"])
        scores, expected = (each["logprobs"]["token_logprobs"][1:] for each in (choice, alone))
        assert scores == pytest.approx(expected, abs=1e-3)
    refusal = server.http.post("/v1/completions", json=request | {"prompt": prompt * 16, "n": 32})
    assert refusal.status_code == 400 and "limit of 2,000,000" in refusal.text
