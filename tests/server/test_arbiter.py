"""Three language models and an embedder, under a limit that fits any one of them."""

import os
import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from numpy.testing import assert_allclose

from mlxrt.checkpoints.finding import locate
from tests import tiny
from tests.polling import until
from tests.retrieval.checkpoints import write_embedder
from tests.server import steering, wire
from tests.server.process import serve
from tests.server.wire import CHAT, MESSAGES, OLLAMA_CHAT, RESPONSES

REQUESTS = int(os.environ.get("MLXRT_TEST_REQUESTS", "48"))
WIDTHS = {"ash": 1024, "birch": 512, "cedar": 384}  # the last two fit together, with little KV
LONG = {"ignore_eos": True}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    found = {
        name: tiny.write_checkpoint(
            root / name, seed=seed, intermediate_size=width, max_position_embeddings=2**17
        )
        for seed, (name, width) in enumerate(WIDTHS.items())
    }
    return found | {"embedder": shutil.move(write_embedder(root, "bert"), root / "embedder")}


@pytest.fixture(scope="module")
def tight(folders):
    flags = [f"--model={folder}" for folder in folders.values()]
    limit = locate(folders["ash"]).weight_bytes("float32") + 1_800_000
    with serve(*flags, "--memory-limit", limit) as server:
        yield server
        assert "Traceback" not in server.log


def embed(server, texts):
    response = server.http.post("/api/embed", json={"model": "embedder", "input": texts})
    assert response.status_code == 200, response.text
    return response.json()["embeddings"]


def state(server, name):
    [model] = [each for each in server.models() if each["name"].endswith(name)]
    return model


def test_a_model_that_is_not_loaded_promises_the_context_that_it_will_have(tight):
    promised = state(tight, "birch")
    assert not promised["loaded"] and "--memory-limit" in promised["context_note"]
    length = promised["context_length"]
    shown = tight.http.post("/api/show", json={"model": "birch"}).json()["model_info"]
    assert shown["llama.context_length"] == length < 2**17
    assert tight.http.get("/v1/models/birch").json()["max_input_tokens"] == length

    request = {"model": "birch", "prompt": [5] * (length - 1), "max_tokens": 1}
    assert tight.http.post(wire.COMPLETIONS, json=request).status_code == 200
    assert state(tight, "birch")["context_length"] == length
    refusal = tight.http.post(wire.COMPLETIONS, json=request | {"prompt": [5] * (length + 1)})
    assert refusal.json()["error"]["code"] == "context_length_exceeded"
    assert f"{length + 1} tokens > {length} maximum" in refusal.text


@pytest.mark.slow
def test_eight_clients_get_their_solo_replies(tight):
    def ask(kind):
        model, size, choice = kind
        if model == "embedder":
            return embed(tight, [steering.words(8, row) for row in range(4 + 20 * size)])
        prompt, tokens = steering.words((5, 30, 150)[size], choice), (150, 40, 10)[size]
        priority = ("interactive", "default", "batch")[(size + choice) % 3]
        settings = LONG | {"model": model, "stream": choice == 1, "priority": priority}
        return wire.ask(tight, (CHAT, OLLAMA_CHAT)[choice], prompt, tokens, **settings)

    kinds = [(m, size, c) for m in (*WIDTHS, "embedder") for size in range(3) for c in range(2)]
    alone = {kind: ask(kind) for kind in kinds}
    mix = random.Random(0).choices(kinds, k=REQUESTS)
    with ThreadPoolExecutor(8) as clients:
        for kind, reply in zip(mix, clients.map(ask, mix), strict=True):
            if kind[0] == "embedder":
                assert_allclose(reply, alone[kind], atol=1e-5)
            else:
                assert reply == alone[kind]
    assert "to make room" in tight.log


def test_two_replies_that_each_need_the_others_model_gone_are_both_whole(tight):
    def ask(model):
        tokens = state(tight, model)["context_length"] - 20
        request = {"model": model, "prompt": [5] * (tokens - 200), "max_tokens": 200, **LONG}
        request |= {"temperature": 1, "seed": 1, "logprobs": 1}
        [choice] = tight.http.post(wire.COMPLETIONS, json=request).json()["choices"]
        return choice["logprobs"]["tokens"]

    with ThreadPoolExecutor() as clients:
        together = list(clients.map(ask, ["birch", "cedar"]))
    assert together == [ask("birch"), ask("cedar")]
    assert [len(tokens) for tokens in together] == [200, 200]


def test_an_interactive_prompt_passes_another_models_backlog(tight):
    def backlog():
        prompts = [[5, 6, 7 + row] for row in range(12)]
        request = {"model": "ash", "prompt": prompts, "max_tokens": 150, "temperature": 0, **LONG}
        response = tight.http.post(wire.COMPLETIONS, json=request | {"priority": "batch"})
        return [choice["text"] for choice in response.json()["choices"]]

    with ThreadPoolExecutor() as clients:
        interrupted = clients.submit(backlog)
        until(lambda: state(tight, "ash").get("stats", {}).get("waiting"))
        assert wire.ask(tight, CHAT, model="birch", priority="interactive")
        assert not interrupted.done()
    assert interrupted.result() == backlog()


def test_a_prompt_passes_an_embedding_job(tight):
    texts = [steering.words(40, row % 50) for row in range(3000)]
    with ThreadPoolExecutor() as clients:
        job = clients.submit(embed, tight, texts)
        until(lambda: state(tight, "embedder").get("stats", {}).get("running"))
        assert wire.ask(tight, CHAT, steering.words(200, 0), model="ash")
        assert not job.done()
    assert_allclose(job.result(), embed(tight, texts[:50]) * 60, atol=1e-5)


def test_a_signal_during_an_embedding_job_gets_it_an_answer(folders):
    texts = [steering.words(60, 0)] * 16_000
    with serve("--model", folders["embedder"]) as server, ThreadPoolExecutor() as clients:
        job = clients.submit(
            httpx.post, f"{server.url}/api/embed", json={"input": texts}, timeout=99
        )
        until(lambda: server.stats()["running"])
        server.process.terminate()
        until(lambda: "Shutting down" in server.log)
        server.process.terminate()
        assert (job.result().status_code, server.process.wait(60)) == (503, 0)


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES, OLLAMA_CHAT])
def test_an_agent_that_compacts_on_overflow_never_sticks(tight, path):
    """It knows an overflow as that API's agents do. Ollama's clients leave it to the server."""
    history, compactions, dropped = [], 0, 0
    for turn in range(max(REQUESTS * 2 // 5, 20)):
        history.append({"role": "user", "content": steering.words(90, turn)})
        while True:
            request = wire.body(path, tokens=4, model="ash", **LONG)
            request["input" if path == RESPONSES else "messages"] = history
            response = tight.http.post(path, json=request)
            if response.status_code == 200:
                break
            error = response.json()["error"]
            assert response.status_code == 400 and len(history) > 1
            assert error["message"].startswith("prompt is too long: ")
            assert path == MESSAGES or error["code"] == "context_length_exceeded"
            history = history[-1:]
            compactions += 1
        dropped += "mlxrt-dropped-turns" in response.headers
        history.append({"role": "assistant", "content": wire.text_of(response) + "."})
    assert (compactions > 0, dropped > 0) == (path != OLLAMA_CHAT, path == OLLAMA_CHAT)
