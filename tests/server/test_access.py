"""Keys, origins and hosts; and the routes that tell how the server is doing."""

import os
import socket
from unittest import mock

import pytest
from starlette.datastructures import Headers

from mlxrt.cli import main, settings
from mlxrt.server.guard import Access
from mlxrt.server.refusal import refusal_for
from tests.polling import until
from tests.server import steering, wire
from tests.server.pickling import PicklingLoader


def test_every_route_but_the_page_and_health_needs_the_key(server):
    paths = server.http.get("/openapi.json").json()["paths"]
    routes = [(method, path) for path, methods in paths.items() for method in methods]
    assert len(routes) > 15
    for method, path in [*routes, ("get", "/openapi.json")]:
        for wrong in ("", "Bearer sesam", "Bearer sésame".encode(), "Basic sesame"):
            response = server.http.request(method, path, headers={"authorization": wrong})
            assert response.status_code == (200 if path == "/health" else 401), path
            assert path == "/health" or "API key" in wire.error_of(path, response.json())
    headers = {"authorization": "Bearer another", "x-api-key": server.api_key}
    assert server.http.get("/v1/models", headers=headers).status_code == 200


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"origin": "https://evil.example"}, 403),
        ({"origin": "null"}, 403),
        ({"origin": "http://localhost:1"}, 403),
        ({"origin": "https://app.example.evil.example"}, 403),
        ({"host": "evil.example", "origin": "http://evil.example"}, 403),
        ({"host": "127.0.0.1.evil.example"}, 403),
        ({"host": "localhost:8080", "origin": "http://localhost:8080"}, 200),
        ({"host": "[::1]:8080"}, 200),
        ({"host": "Proxy.Example:443"}, 200),
        ({"origin": "https://app.example"}, 200),
        ({"origin": "https://appxexample"}, 403),
        ({"origin": "vscode-webview://0a1b2c"}, 200),
        ({"origin": "x-vscode-webview://0a1b2c"}, 403),
    ],
)
def test_foreign_origins_and_hosts_are_refused_unless_allowed(server, headers, status):
    response = server.http.post(wire.CHAT, json=wire.body(wire.CHAT, tokens=1), headers=headers)
    assert response.status_code == status
    assert status == 200 or "--allow-" in wire.error_of(wire.CHAT, response.json())


def test_beyond_loopback_any_host_passes_but_no_foreign_origin():
    access = Access(api_key=None, loopback=False)
    assert access.check("/stats", Headers({"host": "mac.local:8080"})) is None
    foreign = Headers({"host": "mac.local:8080", "origin": "https://evil.example"})
    assert access.check("/stats", foreign).status == 403


def test_only_an_allowed_origin_passes_the_preflight(server):
    for origin in ("https://app.example", "vscode-webview://0a1b2c", "https://evil.example"):
        granted = None if "evil" in origin else origin
        headers = {"origin": origin, "access-control-request-method": "POST", "authorization": ""}
        response = server.http.options(wire.CHAT, headers=headers)
        assert response.headers.get("access-control-allow-origin") == granted


def refused_at_start(capsys, *flags):
    in_process = mock.patch("mlxrt.worker.supervisor.Supervisor", PicklingLoader)
    with in_process, pytest.raises(SystemExit) as ending:
        main(["serve", "--port", "0", *map(str, flags)])
    assert ending.value.code == 1
    return " ".join(capsys.readouterr().err.split())


def test_binding_beyond_loopback_needs_a_key_or_a_waiver(capsys, monkeypatch):
    # The missing model ends each run before the socket listens.
    beyond = ["--host", "0.0.0.0", "--model", "/no/such/model"]
    monkeypatch.delenv("MLXRT_API_KEY", raising=False)
    assert "set --api-key" in refused_at_start(capsys, *beyond)
    assert "no folder" in refused_at_start(capsys, *beyond, "--no-api-key")
    assert "empty" in refused_at_start(capsys, *beyond, "--api-key", "")
    monkeypatch.setitem(os.environ, "MLXRT_API_KEY", "sesame")
    assert "no folder" in refused_at_start(capsys, *beyond)


def test_a_key_or_an_origin_that_could_never_match_is_refused(capsys):
    for key in ("sesame\n", " sesame", "ses\udc80me"):
        assert "could send" in refused_at_start(capsys, "-m", "/no/such/model", "--api-key", key)
    for origin in ("app.example", "https://app.example/chat", "https://*.example"):
        flags = ["-m", "/no/such/model", "--allow-origin", origin]
        assert "is no origin" in refused_at_start(capsys, *flags)


def test_a_port_in_use_and_a_wrong_default_are_one_line_errors(capsys, checkpoint):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flags = ["--model", checkpoint(), "--port", taken.getsockname()[1]]
        assert "another --host or --port" in refused_at_start(capsys, *flags)
    flags = ["--model", checkpoint(), "--default-model", "other"]
    assert "'other' is not served" in refused_at_start(capsys, *flags)


def test_the_default_is_an_alias_before_it_is_a_part_of_a_name(capsys, checkpoint, monkeypatch):
    monkeypatch.setattr(settings, "read", lambda: settings.Settings(aliases={"tiny": "acme/other"}))
    flags = ["--model", checkpoint(), "--default-model", "tiny"]
    assert "'tiny' is not served" in refused_at_start(capsys, *flags)


def test_a_fault_shows_the_client_nothing_of_itself():
    response = refusal_for(KeyError("/home/ada/secret")).response(wire.CHAT)
    assert response.status_code == 500 and b"secret" not in response.body


def test_a_name_never_opens_a_path(server, checkpoint):
    other = str(checkpoint(seed=1))
    reply = server.http.post(wire.CHAT, json=wire.body(wire.CHAT, model=other))
    assert reply.json()["model"] == str(checkpoint())
    assert wire.text_of(reply) == wire.ask(server, wire.CHAT)


def test_the_log_has_a_line_for_each_request_and_none_of_its_text(server):
    server.http.get("/start%0Aforged%1B[2J")
    until(lambda: "/start%0Aforged%1B" in server.log)
    reply = wire.ask(server, wire.MESSAGES, "a private matter", 12)
    server.stats()
    server.http.get("/api/version")
    until(lambda: "/api/version" in server.log.partition("/start%0A")[2])
    lines = server.log.partition("/start%0A")[2].splitlines()[1:]
    assert len(lines) == 2 and "POST /v1/messages 200" in lines[0] and "completion=12" in lines[0]
    assert "private" not in server.log and reply not in server.log


def test_metrics_count_what_happened(server):
    before = server.metrics()
    prompt = steering.words(50, "metrics")
    usages = [
        server.http.post(wire.CHAT, json=wire.body(wire.CHAT, prompt, 9)).json()["usage"]
        for _ in "ab"
    ]
    after = server.metrics()
    grown = {name.removeprefix("mlxrt_"): after[name] - before.get(name, 0) for name in after}
    assert grown["completion_tokens_total"] == 18
    assert grown["prompt_tokens_total"] == sum(usage["prompt_tokens"] for usage in usages)
    cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    assert grown["cached_tokens_total"] == cached > 40
    assert (
        grown["time_to_first_token_seconds_count"] == grown["decode_tokens_per_second_count"] == 2
    )
    assert grown["http_requests_total"] == 3
    assert after["mlxrt_rows_per_step"] > 0
    assert after["mlxrt_active_bytes"] >= after["mlxrt_weight_bytes"] > 0
    assert {"waiting_requests", "draft_accepted_tokens_total", "kv_bytes"} <= set(grown)


def test_tokenize_and_back(server):
    text = "the sky is 🦋 blue"
    tokens = server.http.post("/tokenize", json={"prompt": text}).json()["tokens"]
    assert tokens == steering.tokenizer().encode(text).ids
    assert server.http.post("/detokenize", json={"tokens": tokens}).json()["prompt"] == text
