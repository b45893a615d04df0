"""The `bodies` target of tools/fuzz.py: bytes in, through the app and a tiny model, and out."""

import asyncio
import atexit
import functools
import json
import tempfile
from contextlib import suppress

import httpx

from mlxrt.api.load_options import LoadOptions
from mlxrt.runtime.loader import LocalLoader
from mlxrt.server.anthropic.request import MessagesRequest
from mlxrt.server.app import create_app
from mlxrt.server.guard import Access
from mlxrt.server.openai.chat_completions import ChatRequest
from mlxrt.server.openai.responses_request import ResponsesRequest
from mlxrt.server.parsing import parse
from mlxrt.server.pool import ModelPool
from mlxrt.server.refusal import Refusal
from mlxrt.server.served import ServedModel
from mlxrt.server.service import Service
from tests import tiny
from tests.server import wire
from tests.server.bodies import invent, kept_short, mutated, tool_loop
from tests.server.pickling import PicklingLoader

NOISE = [b"", *(bytes([byte]) for byte in b'"\\[]{},:\0\xff'), b"\\ud800", b"1e999", b"9" * 5000]
CONVERSATIONS = (wire.CHAT, wire.RESPONSES, wire.MESSAGES, wire.OLLAMA_CHAT)


@functools.cache
def app():
    folder = tempfile.TemporaryDirectory()
    atexit.register(folder.cleanup)
    loader = PicklingLoader(lambda: LocalLoader(LoadOptions()))
    served = ServedModel(loader.locate(str(tiny.write_checkpoint(folder.name))), {})
    service = Service(ModelPool(loader, [served], pinned=True), {"max_tokens": 2})
    transport = httpx.ASGITransport(create_app(service, Access(None, True)))
    http, loop = httpx.AsyncClient(transport=transport), asyncio.new_event_loop()

    def send(method, path, content=None):
        request = http.request(method, f"http://localhost{path}", content=content)
        return loop.run_until_complete(request)

    schemas = {
        path: methods["post"]["requestBody"]["content"]["application/json"]["schema"]
        for path, methods in send("GET", "/openapi.json").json()["paths"].items()
        if "post" in methods
    }
    return send, schemas


def trial(rng):
    """Any body gets a whole reply, or a 400 in its dialect's shape."""
    send, schemas = app()
    path = rng.choice(sorted(schemas))
    schema, like = schemas[path], path.removesuffix("/count_tokens")
    body = wire.body(path, tokens=2, stream=rng.random() < 0.5) | {"prompt": "hi", "tokens": [5]}
    body = kept_short(body | (tool_loop(like) if like in CONVERSATIONS else {}), schema)
    for name in rng.choices(sorted(schema["properties"]), k=rng.randrange(3)):
        body[name] = invent(schema["properties"][name], schema, rng)
    for _ in range(rng.randrange(3)):
        body = mutated(body, rng) or {"model": ""}
    raw = bytearray(json.dumps(_two_tokens(body)).encode())
    if rng.random() < 0.1:
        start = rng.randrange(len(raw))
        raw[start : start + rng.randrange(3)] = rng.choice(NOISE)
    response = send("POST", path, bytes(raw))
    assert response.status_code in (200, 400), (path, raw, response.text)
    if response.status_code == 400:
        assert wire.error_of(path, response.json())
    elif response.headers["content-type"] != "application/json":
        last = wire.events_of(response)[-1]
        if last.get("type") == "response.failed":  # Responses reports an overflow as an event
            assert last["response"]["error"]["code"] == "context_length_exceeded", (raw, last)
        assert "error" not in last, (path, raw, last)


def _two_tokens(body):
    for holder in (body, body.get("options")):
        for name in ("max_tokens", "max_completion_tokens", "max_output_tokens", "num_predict"):
            with suppress(TypeError, KeyError):
                holder[name] = 2 if holder[name] == -1 else min(holder[name], 2)
    return body


def floods():
    """Bodies that repeat one thing, as far as a job for the engine."""
    part, call = {"type": "text", "text": "a"}, {"type": "function_call", "name": "f"}
    thought = {"type": "reasoning", "content": "hm " * 30}

    def said(content):
        return {"messages": [{"role": "user", "content": content}]}

    kinds = {
        "parts": (ChatRequest, lambda n: said([part] * n)),
        "wrong parts": (ChatRequest, lambda n: said([{"type": 5}] * n)),
        "escapes": (ChatRequest, lambda n: said('\\"[' * 10 * n)),
        "wrong biases": (ChatRequest, lambda n: {"logit_bias": {f"a{i}": 1 for i in range(n)}}),
        "blocks": (MessagesRequest, lambda n: said([part] * n)),
        "calls": (ResponsesRequest, lambda n: {"input": [call] * (n // 16)}),
        "thoughts": (ResponsesRequest, lambda n: {"input": [thought] * (n // 16)}),
    }

    def job(body_type, make, size):
        with suppress(Refusal):
            parse(bytearray(json.dumps(make(size)).encode()), body_type).job()

    return {name: functools.partial(job, *kind) for name, kind in kinds.items()}
