"""Bad requests get a clear 4xx in the dialect's shape, and disturb nobody."""

import json
import random
import re
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from pydantic import ValidationError

from mlxrt.server import parsing
from mlxrt.server.dialects.common import Settings
from mlxrt.server.refusal import Refusal
from tests.polling import until
from tests.server import steering, wire
from tests.server.bodies import invent, kept_short
from tests.server.wire import CHAT, COMPLETIONS, MESSAGES, OLLAMA_CHAT, OLLAMA_GENERATE, RESPONSES

USER = {"role": "user", "content": "hello"}
HUGE_SCHEMA = {"description": "x" * 2**20}


def said(*parts):
    return [{"role": "user", "content": list(parts)}]


# The path, what to change in a good request, and what the message must say.
BAD = [
    (CHAT, {"stop": 5}, "stop: "),
    (CHAT, {"stop": [None]}, "stop.0: "),
    (CHAT, {"max_tokens": True}, "max_tokens: "),
    (CHAT, {"max_tokens": -2}, "max_tokens: "),
    (CHAT, {"messages": "x"}, "messages: "),
    (CHAT, {"messages": None}, "messages: field required"),
    (CHAT, {"messages": []}, "empty"),
    (CHAT, {"messages": said({"type": "text"})}, "messages.0.content.0: .*`text`"),
    (CHAT, {"messages": said({"type": "input_audio"})}, "messages.0.content.0.type: "),
    (CHAT, {"messages": [{"role": "user", "content": "\ud800"}]}, "messages.0.content: .*UTF-8"),
    (CHAT, {"temperature": float("nan")}, "temperature: "),
    (CHAT, {"temperature": -1}, "temperature"),
    (CHAT, {"logit_bias": {"99999": 1}}, "logit_bias"),
    (CHAT, {"logit_bias": {"cat": 1}}, "logit_bias.cat: "),
    (CHAT, {"chat_template_kwargs": {"self": 1}}, "cannot set self"),
    ("/tokenize", {"prompt": "a", "messages": None, "with_pieces": True}, "with_pieces"),
    (CHAT, {"regex": "("}, "regex"),
    (CHAT, {"response_format": {"type": "json_schema"}}, "response_format: "),
    (CHAT, {"tool_choice": "required"}, "tool_choice: "),
    (COMPLETIONS, {"prompt": [10**6]}, "token id"),
    (COMPLETIONS, {"prompt": ["fine", ""]}, "empty"),
    (MESSAGES, {"stop_sequences": 5}, "stop_sequences: "),
    (MESSAGES, {"max_tokens": True}, "max_tokens: "),
    (MESSAGES, {"messages": "x"}, "messages: "),
    (MESSAGES, {"messages": said({"type": "text"})}, "messages.0.content.0: .*`text`"),
    (RESPONSES, {"input": 5}, "input: "),
    (RESPONSES, {"input": said({"type": "input_text"})}, "input.0.content.0: .*`text`"),
    (OLLAMA_CHAT, {"messages": "x"}, "messages: "),
    (OLLAMA_CHAT, {"options": {"stop": [None]}}, "options.stop.0: "),
    (OLLAMA_CHAT, {"keep_alive": "soon"}, "keep_alive: "),
    # Settings that would change the output.
    (CHAT, {"modalities": ["audio"]}, "modalities"),
    (CHAT, {"functions": [steering.FEED]}, "functions"),
    (CHAT, {"guided_json": steering.PET}, "guided_json"),
    (CHAT, {"add_generation_prompt": False}, "add_generation_prompt"),
    (MESSAGES, {"stop": ["x"]}, "`stop`"),
    (MESSAGES, {"logprobs": True}, "`logprobs`"),
    (MESSAGES, {"reasoning_effort": "low"}, "`reasoning_effort`"),
    (CHAT, {"stop_sequences": ["x"]}, "`stop_sequences`"),
    (CHAT, {"system": "be brief"}, "`system`"),
    (CHAT, {"max_output_tokens": 1}, "`max_output_tokens`"),
    (CHAT, {"choices": ["a", "b"]}, "`choices`"),
    (RESPONSES, {"max_completion_tokens": 1}, "`max_completion_tokens`"),
    (COMPLETIONS, {"max_completion_tokens": 1}, "`max_completion_tokens`"),
    (COMPLETIONS, {"suffix": "end"}, "no fill-in-the-middle tokens"),
    (COMPLETIONS, {"best_of": 3}, "best_of"),
    (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id"),
    (RESPONSES, {"input": [{"type": "item_reference"}]}, "input.0: .*`id`"),
    (MESSAGES, {"messages": said({"type": "document", "source": {"type": "url"}})}, "plain-text"),
    (OLLAMA_GENERATE, {"template": "{{ .Prompt }}"}, "template"),
    (OLLAMA_GENERATE, {"options": {"mirostat": 1}}, "options.mirostat"),
    (OLLAMA_GENERATE, {"options": {"repeat_last_n": -2}}, "repeat_last_n"),
    (OLLAMA_GENERATE, {"context": [10**6]}, "token id"),
    (OLLAMA_GENERATE, {"context": [5], "raw": True}, "raw: .*context"),
    (CHAT, {"repeat_penalty": 2, "repetition_penalty": 3}, "repeat_penalty: disagrees"),
    (
        CHAT,
        {"enable_thinking": True, "reasoning": {"enabled": False}},
        "disagrees",
    ),
    (RESPONSES, {"n_predict": 3}, "`n_predict`"),
    (COMPLETIONS, {"suffix": "end", "echo": True}, "suffix: .*echo"),
    # Limits.
    (CHAT, {"messages": [USER] * 10_001}, "messages: .*10000"),
    (CHAT, {"tools": [{"function": {"name": "f"}}] * 513}, "tools: .*512"),
    (CHAT, {"top_logprobs": 21}, "top_logprobs: .*20"),
    (CHAT, {"regex": "a" * (2**20 + 1)}, "regex: .*1048576"),
    (CHAT, {"n": 33}, "n: .*32"),
    (CHAT, {"stop": ["x"] * 65}, "stop: .*64"),
    (CHAT, {"metadata": json.loads("[" * 128 + "]" * 128)}, "128 deep"),
    (OLLAMA_CHAT, {"format": HUGE_SCHEMA}, "format: .*1.00 MiB"),
    (MESSAGES, {"tools": [{"name": "f", "input_schema": HUGE_SCHEMA}]}, "input_schema: .*MiB"),
    (COMPLETIONS, {"prompt": ["a"] * 33, "n": 32}, "prompt: .*1,024"),
    (COMPLETIONS, {"prompt": [1] * 5000}, "5000 tokens > 409. maximum"),
    ("/tokenize", {"prompt": "long " * 20_000, "messages": None}, "far beyond the context"),
    (f"{MESSAGES}/count_tokens", {"system": "long " * 20_000}, "far beyond the context"),
    (OLLAMA_GENERATE, {"prompt": "far too long " * 10**6}, r"\d+ tokens > 409. maximum"),
]


@contextmanager
def two_healthy_streams(server):
    """Streams back to back while the block runs. Each must be the reply that it gets alone."""
    done = threading.Event()

    def keep_streaming(path, expected):
        while True:
            assert wire.ask(server, path, path, 60, stream=True) == expected
            if done.is_set():
                return

    alone = {path: wire.ask(server, path, path, 60) for path in (CHAT, MESSAGES)}
    with ThreadPoolExecutor() as threads:
        streams = [threads.submit(keep_streaming, *each) for each in alone.items()]
        try:
            yield
        finally:
            done.set()
    for stream in streams:
        stream.result()


def test_bad_requests_are_refused_by_name_beside_healthy_streams(server):
    with two_healthy_streams(server):
        for index, (path, change, expected) in enumerate(BAD):
            request = wire.body(path, stream=index % 2 == 0) | change
            response = server.http.post(path, content=json.dumps(request))
            assert response.status_code == 400, (expected, response.text[:300])
            assert re.search(expected, wire.error_of(path, response.json()))


@pytest.mark.parametrize("path", wire.PATHS)
def test_bodies_that_are_not_requests(server, path):
    good = json.dumps(wire.body(path, "MARK")).encode()
    for content, expected in [
        (b"", "body: is not valid JSON"),
        (good[:-1], "body: is not valid JSON"),
        (b"[]", "body: should be an object"),
        (b"[" * 100_000, "128 deep"),
        (good.replace(b"MARK", b"\xff\xfe"), "(content|prompt): is not valid UTF-8"),
    ]:
        response = server.http.post(path, content=content)
        assert response.status_code == 400
        assert re.search(expected, wire.error_of(path, response.json()))
    for response, status in ((server.http.get(path), 405), (server.http.get(path + "/x/y"), 404)):
        assert response.status_code == status and path in wire.error_of(path, response.json())


def test_a_body_over_the_limit_is_refused_declared_or_not(server):
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        head = f"POST {CHAT} HTTP/1.1\r\nhost: localhost\r\nx-api-key: {server.api_key}\r\n"
        connection.sendall(f"{head}content-length: {2**26 + 1}\r\n\r\n".encode())
        assert connection.recv(4096).startswith(b"HTTP/1.1 413")  # with no byte of it sent
    response = server.http.post(CHAT, content=(b" " * 2**20 for _ in range(65)))
    assert response.status_code == 413 and "64.00 MiB" in wire.error_of(CHAT, response.json())


def test_depth_is_measured_as_json_reads_it_wherever_pieces_end(monkeypatch):
    monkeypatch.setattr(parsing, "_PIECE", 7)
    rng = random.Random(0)
    for _ in range(60):
        depth, value = rng.choice([128, 129]), 0
        for _ in range(depth - 1):
            noise = "".join(rng.choices('\\"[]{},', k=rng.randrange(6)))
            value = rng.choice([[noise, value], {noise: value}])
        raw = bytearray(json.dumps({"metadata": value}).encode())
        if depth == 128:
            parsing.parse(raw, parsing.Body)
        else:
            with pytest.raises(Refusal, match="128 deep"):
                parsing.parse(raw, parsing.Body)


def test_a_body_of_too_many_values_is_refused():
    with pytest.raises(Refusal, match="1,000,000 values"):
        parsing.parse(bytearray(b'{"x":[' + b"0," * 1_000_000 + b"0]}"), parsing.Body)


def test_only_the_first_of_many_wrong_biases_is_examined():
    with pytest.raises(ValidationError) as refusal:
        Settings.model_validate({"logit_bias": dict.fromkeys("abc", 1)})
    assert refusal.value.error_count() == 1


def schemas(server):
    elsewhere = [*wire.RETRIEVAL_PATHS, "/api/pull"]  # other tests have these
    paths = server.http.get("/openapi.json").json()["paths"]
    return {
        path: methods["post"]["requestBody"]["content"]["application/json"]["schema"]
        for path, methods in paths.items()
        if "post" in methods and path not in elsewhere
    }


@pytest.mark.parametrize("path", wire.PATHS)
def test_nulls_queries_and_unknown_fields_are_accepted(server, path):
    nulls = dict.fromkeys(schemas(server)[path]["properties"])
    request = nulls | wire.body(path) | {"user": "ada", "trace": {"id": [1]}, "suffix": None}
    assert len(nulls) > 8
    assert wire.text_of(server.http.post(f"{path}?a=1", json=request)) == wire.ask(server, path)


LARK_TOOL = {"type": "custom", "name": "patch", "format": {"definition": 'start: "x"'}}


@pytest.mark.parametrize(
    ("path", "settings", "names"),
    [
        (OLLAMA_CHAT, {"options": {"num_predict": 1, "num_ctx": 9, "num_gpu": 1}}, "num_ctx"),
        (OLLAMA_GENERATE, {"temperature": 2, "tools": [], "a\r\nb": 1}, "temperature, tools"),
        (RESPONSES, {"text": {"verbosity": "low"}, "truncation": "auto"}, "truncation, verbosity"),
        (RESPONSES, {"tools": [{"type": "web_search"}, LARK_TOOL]}, "hosted_tools, tool_grammar"),
        (MESSAGES, {"context_management": {"edits": []}}, "context_management"),
        *((path, {}, "") for path in wire.CHAT_PATHS),
    ],
)
def test_a_setting_without_effect_is_named_in_a_header_and_the_log(server, path, settings, names):
    for stream in (False, True):
        response = server.http.post(path, json=wire.body(path, tokens=1, stream=stream) | settings)
        assert (response.status_code, response.headers.get("mlxrt-ignored", "")) == (200, names)
    assert not names or until(lambda: f" ignored={names.replace(' ', '')}\n" in server.log)


@pytest.mark.parametrize("path", [CHAT, MESSAGES, OLLAMA_CHAT])
def test_max_tokens_is_clamped_to_the_context(server, path):
    assert wire.ask(server, path, steering.words(4060, "clamp"), 32000)


def test_requests_generated_from_the_openapi_schema_give_no_5xx(server, several):
    rng = random.Random(7)
    with two_healthy_streams(server):
        for path, schema in schemas(server).items():
            good = wire.body(path, tokens=2) | {"prompt": "hello", "tokens": [5]}
            good |= {"input_prefix": "a", "input_suffix": "b"}
            http = several.http if path == "/infill" else server.http
            statuses = set()
            for count in range(500):
                if count >= 50 and statuses == {200, 400}:
                    break
                names = rng.sample(sorted(schema["properties"]), rng.choice([1, 2]))
                change = {name: invent(schema["properties"][name], schema, rng) for name in names}
                response = http.post(path, json=kept_short(good | change, schema))
                statuses.add(response.status_code)
                assert response.status_code in (200, 400), (path, change, response.text)
                if response.status_code == 400:
                    assert wire.error_of(path, response.json())
                elif response.headers["content-type"] != "application/json":
                    last = wire.events_of(response)[-1]
                    assert "error" not in last and last.get("type") != "response.failed", change
            assert statuses == {200, 400}, path
