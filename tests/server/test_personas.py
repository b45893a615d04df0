"""Aliases with a system prompt, sampling and an adapter of their own, on one copy of a model."""

from concurrent.futures import ThreadPoolExecutor

import mlx_lm
import pytest

from tests.adapters import greedy, write_adapters
from tests.polling import until
from tests.server.process import serve

SETTINGS = """
temperature = 0
max_tokens = 8
aliases = {{pirate = "tiny-llama", Poet = "tiny-llama", plain = "tiny-llama"}}
[models.pirate]
system = "Talk like a pirate."
adapter = "{adapter}"
[models.poet]
system = "Answer in verse."
max_tokens = 5
top_k = 7
"""
ASKED = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def cast(checkpoint, tmp_path_factory):
    """A server, and stock mlx-lm's reply under a system prompt."""
    folders, stock = write_adapters(checkpoint(), tmp_path_factory.mktemp("adapters"))
    tokenizer = mlx_lm.load(str(checkpoint()))[1]

    def expected(system=None, adapter=None, count=8):
        messages = [{"role": "system", "content": system}] * bool(system) + ASKED
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)
        return tokenizer.decode(greedy(stock[adapter], prompt, count))

    settings = SETTINGS.format(adapter=folders["sql"])
    with serve("--model", checkpoint(), settings=settings) as server:
        yield server, expected


def openai(server, model, **more):
    body = {"model": model, "messages": ASKED} | more
    return server.http.post("/v1/chat/completions", json=body).json()["choices"][0]["message"][
        "content"
    ]


def responses(server, model):
    answer = server.http.post("/v1/responses", json={"model": model, "input": "Hi"}).json()
    return answer["output"][0]["content"][0]["text"]


def anthropic(server, model):
    body = {"model": model, "messages": ASKED, "max_tokens": 5 if model == "poet" else 8}
    return server.http.post("/v1/messages", json=body).json()["content"][0]["text"]


def ollama(server, model):
    body = {"model": f"{model}:latest", "prompt": "Hi", "system": "", "stream": False}
    return server.http.post("/api/generate", json=body).json()["response"]


@pytest.mark.parametrize("ask", [openai, responses, anthropic, ollama])
def test_each_name_gets_its_own(cast, ask):
    server, expected = cast
    replies = {
        "pirate": expected("Talk like a pirate.", "sql"),
        "poet": expected("Answer in verse.", count=5),
        "tiny-llama": expected(),
        "plain": expected(),
        "unknown": expected(),
    }
    assert len(set(replies.values())) == 3
    assert {name: ask(server, name) for name in replies} == replies


def test_a_requests_own_values_win_and_raw_text_gets_no_system_prompt(cast):
    server, expected = cast
    messages = [{"role": "system", "content": "Be brief."}, *ASKED]
    assert openai(server, "poet", messages=messages, max_tokens=7) == expected("Be brief.", count=7)

    def tokens(route, model, **body):
        answer = server.http.post(route, json={"model": model} | body).json()
        return answer.get("input_tokens") or answer["usage"]["prompt_tokens"]

    raw = [tokens("/v1/completions", name, prompt="Hi") for name in ("poet", "plain")]
    assert raw[0] == raw[1]
    counted = tokens("/v1/messages/count_tokens", "poet", messages=ASKED)
    assert counted == tokens("/v1/chat/completions", "poet", messages=ASKED)


def test_two_personas_and_the_base_share_their_weights_and_passes(cast):
    server, _ = cast
    bodies = {
        "/v1/chat/completions": {"model": "pirate", "messages": ASKED, "max_tokens": 30},
        "/v1/messages": {"model": "poet", "messages": ASKED, "max_tokens": 30},
        "/api/chat": {"model": "plain", "messages": ASKED, "options": {"num_predict": 30}},
    }

    def met_in_a_pass():
        with ThreadPoolExecutor(3) as threads:
            list(threads.map(lambda route: server.http.post(route, json=bodies[route]), bodies))
        return any(step["decode_rows"] == 3 for step in server.stats()["recent"])

    until(met_in_a_pass)
    [model] = server.models()
    sampling = {each["name"]: each["chat_sampling"].get("top_k") for each in model["personas"]}
    assert sampling == {"pirate": None, "poet": 7}
    listed = [card["id"] for card in server.http.get("/v1/models").json()["data"]]
    assert listed[1:] == ["pirate", "poet", "plain"]


def test_ollamas_show_describes_a_persona(cast):
    poet, base = (
        cast[0].http.post("/api/show", json={"model": m}).json() for m in ("poet", "plain")
    )
    assert (poet["system"], base["system"]) == ("Answer in verse.", "")
    assert "top_k 7" in poet["parameters"].splitlines() and "top_k" not in base["parameters"]
