"""Ollama's API, through the ollama package."""

import json
import math
import re

import jsonschema
import ollama
import pytest
from mlx.utils import tree_flatten

from mlxrt.server.durations import seconds
from tests import tiny
from tests.server import steering, wire
from tests.server.clients import ollama_client
from tests.server.steering import FEED, PET, spelling
from tests.server.test_openai import ASK

GREEDY = {"temperature": 0, "num_predict": 12}


@pytest.fixture(scope="module")
def client(server):
    return ollama_client(server)


def both_ways(client, **request):
    plain = client.chat("llama3:latest", **request)
    lines = list(client.chat("llama3:latest", **request, stream=True))
    for field in ("content", "thinking"):
        joined = "".join(line.message.get(field) or "" for line in lines)
        assert joined == (plain.message.get(field) or "")
    calls = [call for line in lines for call in line.message.tool_calls or ()]
    assert calls == list(plain.message.tool_calls or ())
    assert [line.done for line in lines] == [False] * (len(lines) - 1) + [True]
    assert (lines[-1].done_reason, lines[-1].eval_count) == (plain.done_reason, plain.eval_count)
    return plain


def test_replies_are_stock_mlx_lms(client, stock):
    reply = both_ways(client, messages=ASK, options=GREEDY | {"num_ctx": 2048, "num_gpu": 1})
    assert (reply.message.content, reply.done_reason) == (stock(ASK, 12), "length")
    question, system = ASK[0]["content"], {"role": "system", "content": "be brief"}
    assert client.generate("m", question, options=GREEDY).response == stock(ASK, 12)
    assert client.generate("m", question, raw=True, options=GREEDY).response == stock(question, 12)
    lines = client.generate("m", question, system="be brief", options=GREEDY, stream=True)
    assert "".join(line.response for line in lines) == stock([system, *ASK], 12)


def test_streaming_is_the_default_and_durations_are_nanoseconds(server):
    request = {"model": "m", "messages": ASK, "options": GREEDY}
    response = server.http.post(wire.OLLAMA_CHAT, content=json.dumps(request))
    last = wire.events_of(response)[-1]
    parts = [last[f"{part}_duration"] for part in ("load", "prompt_eval", "eval")]
    assert all(isinstance(part, int) and part > 0 for part in parts)
    assert sum(parts) == pytest.approx(last["total_duration"], abs=10)
    assert 1e5 < last["total_duration"] <= response.elapsed.total_seconds() * 1e9


def test_minus_one_means_no_limit_and_no_seed(client):
    endless = client.chat("m", ASK, options={"num_predict": -1, **spelling("abc")})
    assert (endless.message.content, endless.done_reason) == ("abc", "stop")
    for seed, distinct in ((-1, 2), (7, 1)):
        options = {"seed": seed, "temperature": 2, "num_predict": 16}
        assert (
            len({client.chat("m", ASK, options=options).message.content for _ in "ab"}) == distinct
        )


def test_options_change_the_reply(client):
    def ask(**options):
        return client.generate("m", "hello", options=GREEDY | {"seed": 1} | options).response

    biased = {"logit_bias": {str(steering.token("a")): 30}}
    assert ask(**biased) == ask(**biased, repeat_penalty=99, repeat_last_n=0) == "a" * 12
    assert ask(**biased, repeat_penalty=99) != "a" * 12
    assert ask(**biased, num_predict=3.0, top_k=40.0) == "aaa"
    assert ask(**spelling("abcd"), stop=["c"]) == "ab"
    assert ask(temperature=3, mirostat=2, mirostat_tau=0.1) != ask(temperature=3)


def test_a_structured_reply_with_logprobs(client):
    reply = both_ways(client, messages=ASK, format=PET, options={"seed": 1}, logprobs=True)
    jsonschema.validate(json.loads(reply.message.content), PET)
    assert "".join(each.token for each in reply.logprobs) == reply.message.content


def test_a_tool_loop(client):
    # Ollama has no tool_choice. With a format the reply is a call or JSON, and a bias picks.
    biases = {str(steering.token("<")): 100, str(tiny.TURN_END): 200}
    tools = [{"type": "function", "function": FEED}]
    options = {"temperature": 0, "logit_bias": biases}
    reply = both_ways(client, messages=ASK, tools=tools, format=PET, options=options)
    (call,) = reply.message.tool_calls
    jsonschema.validate(call.function.arguments, PET)

    def answer(result):
        history = [*ASK, reply.message, {"role": "tool", "tool_name": "feed", "content": result}]
        return both_ways(client, messages=history, tools=tools, options=GREEDY)

    short, long = answer("fed"), answer("fed the small red bird")
    assert long.prompt_eval_count - short.prompt_eval_count == 4
    assert short.prompt_eval_count > reply.prompt_eval_count + reply.eval_count - 4


def test_thinking(several, client):
    options = spelling("AB</think>CD")
    message = both_ways(ollama_client(several), messages=ASK, think=True, options=options).message
    assert (message.thinking, message.content) == ("AB", "CD")
    assert ollama_client(several).generate("m", "hello", think=False).thinking is None
    with pytest.raises(ollama.ResponseError, match="does not reason"):
        client.chat("m", ASK, think=True)


def test_the_catalogue_and_loading_by_empty_requests(several):
    client = ollama_client(several)
    plain, reasoner, seer = (model.model for model in client.list().models)
    assert [model.name for model in client.list().models] == [plain, reasoner, seer]
    assert re.fullmatch(r"\d+\.\d+\.\d+", several.http.get("/api/version").json()["version"])

    assert client.generate(f"{plain}:latest").done_reason == "load"
    assert {client.chat(name, keep_alive=0).done_reason for name in (reasoner, seer)} == {"unload"}
    shown = client.show(reasoner)
    assert shown.capabilities == ["completion", "tools", "thinking", "insert"]
    assert shown.modelinfo["llama.context_length"] == 4096
    assert client.show(plain).capabilities == ["completion", "tools"]
    assert [model.model for model in client.ps().models] == [plain]


def test_continue_learns_the_context_and_whether_to_send_a_suffix(several):
    client = ollama_client(several)
    assert re.search(r"^num_ctx\s+4096$", client.show("thinker").parameters, re.MULTILINE)
    assert ".Suffix" in client.show("thinker").template
    assert ".Suffix" not in client.show("tiny-llama").template


def test_tags_describe_a_model_that_is_not_loaded(several, stock):
    ollama_client(several).generate("tiny-llama", keep_alive=0)
    tag = several.http.get("/api/tags").json()["models"][0]
    assert not several.models()[0]["loaded"]
    count = sum(array.size for _, array in tree_flatten(stock.model.parameters()))
    assert tag["details"]["parameter_size"] == f"{count / 1e6:.1f}M"
    assert tag["size"] > count
    assert (tag["details"]["context_length"], tag["capabilities"]) == (
        4096,
        ["completion", "tools"],
    )


def test_a_served_model_can_be_pulled_and_the_rest_names_our_command(client):
    assert client.pull("tiny-llama:latest").status == "success"
    assert [line.status for line in client.pull("tiny-llama", stream=True)] == ["success"]
    for act, cure in (
        (lambda: client.pull("qwen3:8b"), "mlxrt pull"),
        (
            lambda: client.create("mine", from_="tiny-llama", system="Be brief."),
            "settings file that `mlxrt doctor`",
        ),
        (lambda: client.copy("tiny-llama", "mine"), "settings file that `mlxrt doctor`"),
        (lambda: client.delete("tiny-llama"), "mlxrt rm"),
        (lambda: client.push("tiny-llama"), "hf upload"),
    ):
        with pytest.raises(ollama.ResponseError, match=cure):
            act()


@pytest.mark.parametrize(
    ("duration", "expected"),
    [
        (0, 0),
        (2.5, 2.5),
        ("300", 300),
        ("1h30m", 5400),
        ("250ms", 0.25),
        (-1, math.inf),
        ("-1m", math.inf),
    ],
)
def test_durations(duration, expected):
    assert seconds(duration) == expected
