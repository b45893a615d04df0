"""A real `mlxrt serve` on several ranks, against a single process."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import jsonschema
import psutil
import pytest

import mlxrt
from tests import tiny
from tests.polling import until
from tests.ranks.support import launch
from tests.server.process import Server

PROMPTS = ["One, two, three,", "The red house is", "Why is the sky blue? Because"]
SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
ENDLESS = {"prompt": "And then", "max_tokens": 2000, "ignore_eos": True, "stream": True}


@contextmanager
def serving(count, model):
    with launch(count, "mlxrt", "serve", "--port", 0, "--model", model) as ranks:
        server = Server(ranks[0].process, ranks[0].err, None)
        server.http.timeout = 600
        with server.http:
            yield server, ranks


def check_replies(server, model):
    """Three completions and a schema at once, beside a reply that is then cancelled."""

    def complete(prompt):
        body = {"model": "", "prompt": prompt, "max_tokens": 6, "temperature": 0}
        return server.http.post("/v1/completions", json=body).json()["choices"][0]["text"]

    def constrained():
        form = {"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMA}}
        body = {"model": "", "messages": [{"role": "user", "content": "Is it?"}], "temperature": 0}
        reply = server.http.post("/v1/chat/completions", json=body | {"response_format": form})
        return reply.json()["choices"][0]["message"]["content"]

    with ThreadPoolExecutor(4) as pool:
        with server.http.stream("POST", "/v1/completions", json={"model": "", **ENDLESS}) as doomed:
            lines = doomed.iter_lines()
            next(lines)
            answer, texts = pool.submit(constrained), pool.map(complete, PROMPTS)
            until(lambda: any(step["decode_rows"] > 1 for step in server.stats()["recent"]), 600)
        texts, answer = list(texts), answer.result()
    until(lambda: not server.stats()["running"])

    with mlxrt.load(model) as whole:
        options = {"raw": True, "max_tokens": 6, "temperature": 0}
        assert texts == [whole.generate(prompt, **options).text for prompt in PROMPTS]
        assert answer == whole.generate("Is it?", schema=SCHEMA, temperature=0).text
    jsonschema.validate(json.loads(answer), SCHEMA)
    assert server.stats()["completion_tokens"] < ENDLESS["max_tokens"]
    assert server.stats()["faults"] == 0


def test_two_ranks_serve_then_rest_then_notice_a_death(checkpoint):
    with serving(2, checkpoint("llama")) as (server, (first, second)):
        check_replies(server, checkpoint("llama"))

        unload = server.http.post("/api/generate", json={"model": "", "keep_alive": 0})
        assert (unload.status_code, "cannot unload" in unload.text) == (400, True)

        # A rank that spun would never be seen to use less than a fifth of a core.
        processes = [psutil.Process(rank.process.pid) for rank in (first, second)]
        until(lambda: all(process.cpu_percent(0.5) < 20 for process in processes), 20)

        second.process.kill()
        assert first.exit_code() == 1
        assert "a rank has" in server.log


def test_a_streaming_reply_gets_an_error_when_a_rank_is_killed(checkpoint):
    with serving(2, checkpoint("llama")) as (server, (first, second)):
        with server.http.stream("POST", "/v1/completions", json={"model": "", **ENDLESS}) as reply:
            lines = reply.iter_lines()
            next(lines)
            second.process.kill()
            rest = "".join(lines)
        assert '"error"' in rest
        assert "a rank has" in rest
        assert first.exit_code() == 1


@pytest.mark.skipif(not os.environ.get("MLXRT_TEST_RANKS"), reason="slow: set MLXRT_TEST_RANKS=1")
def test_three_ranks_serve_a_real_model_and_stop_cleanly():
    with serving(3, tiny.SMOL) as (server, ranks):
        check_replies(server, tiny.SMOL)
        ranks[0].process.terminate()
        assert [rank.exit_code() for rank in ranks] == [0, 0, 0]
