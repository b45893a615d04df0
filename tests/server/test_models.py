"""Several models under one memory budget."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import httpx
import pytest

from mlxrt.checkpoints.finding import locate
from tests import tiny
from tests.polling import until
from tests.server import steering, wire
from tests.server.clients import ollama_client
from tests.server.process import serve
from tests.server.wire import CHAT

# Wide feed-forward layers make the weights large beside the caches.
LARGE = {"intermediate_size": 4096, "max_position_embeddings": 2**17}
SMALL = {"max_position_embeddings": 2**17}


@pytest.fixture(scope="module")
def crowded(tmp_path_factory):
    """Memory for one of two large models, or for one and all the small ones."""
    root = tmp_path_factory.mktemp("models")
    kinds = {"ash": LARGE, "birch": LARGE, "cedar": SMALL, "elm": SMALL}
    folders = [
        tiny.write_checkpoint(root / name, seed=seed, **kind)
        for seed, (name, kind) in enumerate(kinds.items())
    ]
    budget = int(1.95 * locate(folders[0]).weight_bytes("float32"))
    flags = [flag for folder in folders for flag in ("--model", folder)]
    with serve(*flags, "--memory-limit", budget, "--speculation", "off") as running:
        yield running
        assert "Traceback" not in running.log


def loaded(server):
    return {model["name"].rpartition("/")[2] for model in server.models() if model["loaded"]}


def load_only(server, *names):
    client = ollama_client(server)
    for name in loaded(server):
        client.generate(name, keep_alive=0)
    until(lambda: not loaded(server))
    for name in names:
        client.generate(name)


def endless(server, model):
    request = wire.body(CHAT, "hi", 10**6, model=model, stream=True, ignore_eos=True)
    connection = wire.post_and_hold(server, CHAT, request)
    until(lambda: server.http.get("/health").json()["running"])
    return connection


def has_claimed(server):
    """Whether birch's load has got as far as to hold ash's newcomers back."""
    with suppress(httpx.ReadTimeout):
        server.http.post(CHAT, json=wire.body(CHAT, model="ash", tokens=1), timeout=1)
        return False
    return until(lambda: not server.stats()["waiting"])


def waiting(server):
    return server.http.get("/health").json()["waiting"]


@pytest.mark.parametrize("path", [CHAT, wire.MESSAGES, wire.OLLAMA_CHAT, "/api/show"])
def test_an_unknown_name_is_a_404_that_lists_the_models(crowded, path):
    response = crowded.http.post(path, json=wire.body(path, model=tiny.SMOL))
    assert response.status_code == 404
    assert all(name in wire.error_of(path, response.json()) for name in ("ash", "birch", "elm"))


def test_two_models_alternate_under_a_budget_that_holds_one(crowded):
    def ask(number):
        model, path = ("ash", "birch")[number % 2], wire.CHAT_PATHS[number % 5]
        return model, wire.ask(crowded, path, "hello", 10, model=model, stream=number % 3 > 0)

    alone = dict(map(ask, (0, 1)))
    loads = crowded.log.count("Loaded")
    with ThreadPoolExecutor(8) as threads:
        replies = list(threads.map(ask, range(32)))
    assert alone["ash"] != alone["birch"]
    assert all(text == alone[model] for model, text in replies)
    assert 2 <= crowded.log.count("Loaded") - loads <= 16  # each swap serves all who waited
    assert len(loaded(crowded) & {"ash", "birch"}) == 1


def test_a_model_stays_under_a_request_and_newcomers_wait_their_turn(crowded):
    load_only(crowded, "ash")
    order = []

    def ask(model):
        wire.ask(crowded, CHAT, model=model)
        order.append(model)

    with ThreadPoolExecutor() as threads, endless(crowded, "ash"):
        threads.submit(ask, "birch")
        until(lambda: has_claimed(crowded))
        threads.submit(ask, "ash")
        until(lambda: crowded.stats()["waiting"] == 1)
        assert (loaded(crowded), order) == ({"ash"}, [])
        assert [model["loading"] for model in crowded.models()] == [False, True, False, False]
    assert order == ["birch", "ash"]


def test_a_model_opens_again_when_the_client_of_another_gives_up(crowded):
    load_only(crowded, "ash")
    with endless(crowded, "ash"):
        with wire.post_and_hold(crowded, CHAT, wire.body(CHAT, model="birch")):
            until(lambda: has_claimed(crowded))
        assert wire.ask(crowded, CHAT, model="ash")
        assert crowded.stats()["running"] == 1 and loaded(crowded) == {"ash"}


def test_a_full_queue_answers_429(crowded):
    load_only(crowded, "ash")
    request = wire.body(CHAT, model="birch", n=32)
    with endless(crowded, "ash"), ExitStack() as held:
        for _ in range(32):
            held.enter_context(wire.post_and_hold(crowded, CHAT, request))
        until(lambda: waiting(crowded) == 1024)
        response = crowded.http.post(CHAT, json=wire.body(CHAT, model="birch"))
        assert (response.status_code, response.headers["retry-after"]) == (429, "1")
        held.close()  # they leave while queued
        until(lambda: waiting(crowded) == 0)
    assert wire.ask(crowded, CHAT, model="birch")


def test_the_least_recently_used_goes_first(crowded):
    load_only(crowded, "cedar", "ash", "elm")
    wire.ask(crowded, CHAT, model="cedar")
    wire.ask(crowded, CHAT, model="birch")
    assert loaded(crowded) == {"birch", "cedar", "elm"}


def test_idle_models_make_way_for_a_long_prompt_but_not_for_a_hopeless_one(crowded):
    load_only(crowded, "ash", "cedar")
    hopeless = wire.body(CHAT, steering.words(60_000, 0), model="cedar")
    assert (
        crowded.http.post(CHAT, json=hopeless).json()["error"]["code"] == "context_length_exceeded"
    )
    assert loaded(crowded) == {"ash", "cedar"}
    length = 500
    while loaded(crowded) != {"cedar"}:  # each is served, and one of them only once ash has gone
        length += length // 3
        assert wire.ask(crowded, CHAT, steering.words(length, 0), 1, model="cedar")


def test_an_idle_model_makes_way_for_growing_replies(crowded):
    load_only(crowded, "ash", "cedar")
    request = wire.body(CHAT, "hi", 10**6, model="cedar", n=32, ignore_eos=True)
    with wire.post_and_hold(crowded, CHAT, request):
        until(lambda: loaded(crowded) == {"cedar"})


def test_a_client_that_stops_reading_holds_up_nobody(crowded):
    load_only(crowded)
    # Megabytes of events, which is more than the sockets' buffers take.
    flood = wire.body(
        CHAT, "hi", 150, model="cedar", stream=True, n=32, top_logprobs=20, ignore_eos=True
    )
    with wire.post_and_hold(crowded, CHAT, flood) as stalled:
        until(lambda: loaded(crowded))
        assert wire.ask(crowded, CHAT, model="cedar", stream=True)
        load_only(crowded)  # nor does it hold its model
        received = bytearray()
        while not received.endswith(b"0\r\n\r\n"):
            received += stalled.recv(2**20)
    assert len(received) > 5 * 2**20 and received.count(b'"finish_reason":"length"') == 32


def test_keep_alive_unloads_after_the_reply(crowded):
    load_only(crowded)
    assert (
        ollama_client(crowded)
        .generate("elm", "hi", options={"num_predict": 3}, keep_alive="50ms")
        .response
    )
    until(lambda: not loaded(crowded))


def test_cached_models_load_on_demand_and_idle_ones_give_their_memory_back(checkpoint, tmp_path):
    repository = tmp_path / "models--someone--tiny"
    shutil.copytree(checkpoint(**LARGE), repository / "snapshots" / ("0" * 40))
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("0" * 40)
    environment = os.environ | {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    with serve("--cached-models", "--idle-unload", "100ms", env=environment) as server:
        assert [(model["name"], model["loaded"]) for model in server.models()] == [
            ("someone/tiny", False)
        ]
        with endless(server, "someone/tiny"):
            steps = server.stats()["steps"]
            until(lambda: server.stats()["steps"] > steps + 50)
            busy = server.metrics()["mlxrt_active_bytes"]
        until(lambda: "Unloaded" in server.log)
        assert server.metrics()["mlxrt_active_bytes"] < busy / 100
        assert wire.ask(server, CHAT)
