"""Slow prefills, clients that leave or stall, and the end of the process."""

import json
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import openai
import pytest

from tests.polling import until
from tests.server import steering, wire
from tests.server.clients import anthropic_client, openai_client
from tests.server.process import PICKLING, serve

ENDLESS = 10**6
# Intervals that are short beside a prefill, and signals that fake a stalled or a dead engine.
PROGRAM = f"""
import dataclasses, runpy, signal
from mlxrt.runtime.loader import LocalLoader
from mlxrt.server import limits
limits.HEARTBEAT_SECONDS, limits.SHUTDOWN_SECONDS = 0.01, 0.5
true_status, changes = LocalLoader.status, dict()
LocalLoader.status = lambda loader: dataclasses.replace(true_status(loader), **changes)
signal.signal(signal.SIGUSR1, lambda *_: changes.update(seconds_since_progress=999))
signal.signal(signal.SIGUSR2, lambda *_: changes.update(failure="rank 1 is gone"))
runpy.run_path({PICKLING[-1]!r}, run_name="__main__")
"""


@pytest.fixture(scope="module")
def started():
    with ExitStack() as stack:
        yield stack, []


@pytest.fixture
def slow(checkpoint, started):
    """A server whose prefills take many steps. Tests share it until one of them ends it."""
    stack, servers = started
    if not servers or servers[-1].process.poll() is not None:
        flags = ["--model", checkpoint(max_position_embeddings=2**17), "--prefill-chunk", 4]
        server = serve(*flags, "--speculation", "off", launcher=[sys.executable, "-c", PROGRAM])
        servers.append(stack.enter_context(server))
    yield servers[-1]
    assert "Traceback" not in servers[-1].log


def idle(server):
    stats = server.stats()
    return not (stats["running"] or stats["waiting"] or stats["kv_bytes"]) and stats


def is_heartbeat(event):
    match event:
        case {"type": "ping" | "response.in_progress"}:
            return True
        case {"done": False, "response": ""} | {"done": False, "message": {"content": ""}}:
            return True
        case {"choices": [{"delta": {"content": ""}} | {"text": ""}]}:
            return True
    return False


@pytest.mark.parametrize("path", wire.PATHS)
def test_a_long_prefill_is_filled_with_heartbeats(slow, path):
    prompt = steering.words(400, path)
    response = slow.http.post(path, json=wire.body(path, prompt, 4, stream=True))
    assert sum(map(is_heartbeat, wire.events_of(response)[:6])) >= 3
    assert wire.text_of(response) == wire.ask(slow, path, prompt, 4)


def test_a_stream_starts_while_its_model_is_still_loading(slow):
    slow.http.post(wire.OLLAMA_GENERATE, json={"keep_alive": 0})
    response = slow.http.post(wire.MESSAGES, json=wire.body(wire.MESSAGES, stream=True))
    events = wire.events_of(response)
    start = next(event for event in events if event != {"type": "ping"})
    assert events[0] != start and start["message"]["usage"]["input_tokens"] > 0
    assert wire.text_of(response) == wire.ask(slow, wire.MESSAGES)


def served_during(server, path, request):
    """The answer to a slow request, and how many short ones were served before it."""
    content = json.dumps(request)
    with ThreadPoolExecutor() as threads:
        answer, served = threads.submit(server.http.post, path, content=content), 0
        while not answer.done():
            served += bool(wire.ask(server, wire.CHAT, tokens=1, stream=True))
    return answer.result(), served


def test_slow_tokenising_holds_up_no_other_request(slow):
    request = wire.body(wire.MESSAGES, steering.words(300_000, "slow"))
    answer, served = served_during(slow, f"{wire.MESSAGES}/count_tokens", request)
    assert answer.json()["input_tokens"] > 300_000
    assert served > 5


def test_compiling_a_large_schema_holds_up_no_other_request(slow):
    fields = {f"p{i}": {"enum": [f"{i} {j}" for j in range(10)]} for i in range(1200)}
    request = wire.body(wire.OLLAMA_CHAT, tokens=1) | {"format": {"properties": fields}}
    answer, served = served_during(slow, wire.OLLAMA_CHAT, request)
    assert answer.status_code == 200 and served > 5


def test_parsing_a_large_body_holds_up_no_other_request(slow):
    parts = [{"type": "text", "text": "a"}] * 100_000 + [{"type": "text"}]
    answer, served = served_during(slow, wire.CHAT, wire.body(wire.CHAT, parts))
    assert "content.100000" in answer.text and served > 2


def test_the_sdks_strict_readers_accept_heartbeats(slow):
    request = {"model": "m", "extra_body": steering.spelling("abc")}
    with openai_client(slow).responses.stream(input=steering.words(300, 1), **request) as stream:
        assert stream.get_final_response().output_text == "abc"
    messages = [{"role": "user", "content": steering.words(300, 2)}]
    with anthropic_client(slow).messages.stream(
        messages=messages, max_tokens=9, **request
    ) as stream:
        assert stream.get_final_text() == "abc"


def test_an_open_block_gets_empty_deltas_while_its_text_is_held(slow):
    # After its first character the reply looks ever more like the stop string, so it is held.
    request = wire.body(wire.MESSAGES, "hello", 200, stream=True, regex="ab{400}")
    events = wire.events_of(
        slow.http.post(wire.MESSAGES, json=request | {"stop_sequences": ["b" * 300]})
    )
    assert {"type": "text_delta", "text": ""} in [event.get("delta") for event in events]


@pytest.mark.parametrize("stream", [False, True])
def test_leaving_in_prefill_ends_the_work_and_keeps_what_was_done(slow, stream):
    prompt, began = steering.words(8000, stream), slow.stats()["steps"]
    with wire.post_and_hold(slow, wire.CHAT, wire.body(wire.CHAT, prompt, stream=stream)) as held:
        until(lambda: slow.stats()["steps"] > began + 40)
        assert not stream or held.recv(12) == b"HTTP/1.1 200"  # long before the first token
    assert until(lambda: idle(slow))["steps"] < began + 1000
    shorter = wire.body(wire.CHAT, " ".join(prompt.split()[:130]), 1)
    usage = slow.http.post(wire.CHAT, json=shorter).json()["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] > 100


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", [wire.CHAT, wire.OLLAMA_CHAT])
def test_leaving_in_decode_ends_the_work(slow, path, stream):
    began, left = slow.stats()["steps"], slow.log.count("client_left")
    with wire.post_and_hold(
        slow, path, wire.body(path, "hi", ENDLESS, stream=stream, ignore_eos=True)
    ):
        until(lambda: slow.stats()["steps"] > began + 20)
    until(lambda: slow.log.count("client_left") > left)
    noticed = slow.stats()["steps"]
    assert until(lambda: idle(slow))["steps"] <= noticed + 2


def test_health_follows_progress(slow):
    with wire.post_and_hold(slow, wire.CHAT, wire.body(wire.CHAT, "hi", ENDLESS, ignore_eos=True)):
        until(lambda: slow.stats()["running"])
        busy = slow.http.get("/health").json()
    assert (busy["status"], busy["running"], busy["failure"]) == ("ok", 1, None)
    until(lambda: idle(slow))
    assert slow.http.get("/health").json()["seconds_since_progress"] == 0


def load_with_endless_requests(server, threads):
    """A stream in each dialect, a plain request, and a stream read by the openai package."""

    def post(path, stream):
        request = wire.body(path, "hello", ENDLESS, stream=stream, ignore_eos=True)
        return server.http.post(path, json=request)

    def read_with_the_sdk():
        request = wire.body(wire.CHAT, "hello", ENDLESS, stream=True)
        list(
            openai_client(server).chat.completions.create(
                **request, extra_body={"ignore_eos": True}
            )
        )

    streams = {path: threads.submit(post, path, True) for path in wire.PATHS}
    plain, sdk = threads.submit(post, wire.CHAT, False), threads.submit(read_with_the_sdk)
    until(lambda: server.stats()["running"] == len(streams) + 2)
    return streams, plain, sdk


def assert_all_were_told(requests, status, reason):
    streams, plain, sdk = requests
    for path, stream in streams.items():
        assert reason in wire.error_of(path, wire.events_of(stream.result())[-1])
    assert plain.result().status_code == status
    with pytest.raises(openai.APIError, match=reason):
        sdk.result()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_under_load_ends_every_request_and_exits_zero(slow, number):
    with ThreadPoolExecutor(8) as threads:
        requests = load_with_endless_requests(slow, threads)
        flood = wire.body(wire.CHAT, "hi", ENDLESS, stream=True, n=32, top_logprobs=20)
        with wire.post_and_hold(slow, wire.CHAT, flood):  # a client that never reads
            until(lambda: slow.stats()["running"] > 8)
            slow.process.send_signal(number)
            assert slow.process.wait(60) == 0
        assert_all_were_told(requests, 503, "shutting down")


def test_a_dead_engine_ends_every_request_and_exits_non_zero(slow):
    with ThreadPoolExecutor(8) as threads:
        requests = load_with_endless_requests(slow, threads)
        slow.process.send_signal(signal.SIGUSR1)
        until(lambda: slow.http.get("/health").status_code == 503)
        assert slow.http.get("/health").json()["status"] == "stalled"
        slow.process.send_signal(signal.SIGUSR2)
        assert slow.process.wait(60) == 1
        assert_all_were_told(requests, 500, "rank 1 is gone")
        assert "rank 1 is gone" in slow.log.splitlines()[-1]
