"""The agent mix, and the sides that are reached over HTTP."""

import json
import os
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from mlxrt.bench import agents, llama, measure
from mlxrt.bench.figures import COMPUTED
from mlxrt.bench.jobs import BenchRequest, Skipped, perform
from mlxrt.bench.remote import Server
from mlxrt.bench.rig import Rig
from mlxrt.bench.workloads import WORKLOADS
from mlxrt.errors import InvalidArgument
from mlxrt.loading.tokenizer import load_tokenizer
from mlxrt.system import paths

SERVER_WORKLOADS = ("server-stream", "server-8", "server-prefill")


def least_work(prompts):
    """The tokens of each prompt that none before it began with."""
    known, work = {}, []
    for prompt in prompts:
        node = known
        work.append(0)
        for token in prompt:
            work[-1] += token not in node
            node = node.setdefault(token, {})
    return work


def rendered(rig, jobs):
    tokenizer = load_tokenizer(rig.source, trust_remote_code=False)
    return [tokenizer.apply_chat_template(job.prompt, add_generation_prompt=True) for job in jobs]


def test_both_servers_answer_in_order_and_tell_what_they_computed(rig, tmp_path, monkeypatch):
    (tmp_path / "cache").symlink_to(paths.cache_dir())
    (tmp_path / "settings.toml").write_text("max_context = 16")  # which must not reach our server
    monkeypatch.setenv("MLXRT_HOME", str(tmp_path))
    with rig:
        sides = WORKLOADS["agents"].sides(rig)
        jobs = agents.mix(rig.prompts, 0.1)
        done = {label: [perform(label, side, jobs)] for label, side in sides.items()}
        for name in SERVER_WORKLOADS:
            own = WORKLOADS[name].jobs(rig.prompts)
            runs = {label: [perform(label, side, own)] for label, side in sides.items()}
            (row,) = measure.rows(WORKLOADS[name], runs)
            assert row["ratio"] > 0
    prompts = rendered(rig, jobs)
    least = sum(least_work(prompts))
    for (run,) in done.values():
        for index, job in enumerate(jobs):
            trace = run.traces[index]
            assert trace.cached + trace.computed == len(prompts[index])
            assert all(run.traces[other].times[-1] < trace.sent for other in job.awaits)
        assert least <= COMPUTED.read(run) < sum(map(len, prompts))
    assert COMPUTED.read(done["mlxrt serve"][0]) < 1.1 * least
    rows = measure.rows(WORKLOADS["agents"], done)
    assert [row["figure"] for row in rows] == [
        "total time",
        "mean first token",
        "prompt tokens computed",
    ]


def test_the_mix_shares_prompts_and_rewrites_history(rig):
    jobs = agents.mix(rig.prompts)
    prompts = rendered(rig, jobs)
    assert max(map(len, prompts)) + max(job.count for job in jobs) < agents.CONTEXT
    assert sum(work > 2000 for work in least_work(prompts)) == 1
    before, after = jobs[-5].prompt, jobs[-3].prompt  # a title is asked for between them
    assert before[:2] == after[:2] and before[2]["content"] != after[2]["content"]
    assert before[2]["content"].endswith(after[2]["content"])
    assert jobs[-3].pause > 0
    assert [sum("[cleared]" in m["content"] for m in job.prompt) for job in jobs[-2:]] == [0, 1]


def test_the_mix_is_skipped_on_a_short_context(checkpoint):
    with pytest.raises(Skipped, match="4,096 tokens"):
        agents.mix(Rig(str(checkpoint(max_position_embeddings=512))).prompts)


@contextmanager
def answering(events):
    """A server that streams `events(body)`."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(200)
            self.end_headers()
            for event in events(body):
                self.wfile.write(f"data: {json.dumps(event)}\n\n".encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield Server(f"http://127.0.0.1:{server.server_port}")
        finally:
            server.shutdown()


def test_a_request_joins_a_stream_whose_events_hold_several_tokens():
    joined = threading.Event()

    def events(body):
        yield {"choices": [{"delta": {"role": "assistant", "content": None}}]}
        yield {"choices": [{"delta": {"reasoning_content": "a b"}}]}
        if body["messages"] == ["second"]:
            joined.set()
        if joined.wait(60):
            yield {"choices": [{"delta": {"content": "c d"}}]}
            yield {"choices": [], "usage": {"completion_tokens": 4}}

    jobs = [BenchRequest(["first"], 4), BenchRequest(["second"], 4, after=(0, 1))]
    with answering(events) as server:
        run = perform("peer", server.streams, jobs)
    a, b, c, d = run.traces[0].times
    assert a == b < run.traces[1].sent < c == d
    rows = measure.rows(WORKLOADS["agents"], {"ours": [run], "peer": [run]})
    assert [row["figure"] for row in rows] == ["total time", "mean first token"]


def test_llama_server_is_started_from_the_path(folder, tmp_path, monkeypatch):
    """A stand-in notes its flags, and has mlxrt answer in its place."""
    gguf, program, noted = (tmp_path / name for name in ("m.gguf", llama.PROGRAM, "flags"))
    gguf.write_bytes(b"GGUF")
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InvalidArgument, match="needs llama-server on the PATH"):
        Rig(folder, gguf=gguf)
    program.write_text(
        f'#!/bin/sh\necho "$@" > {noted}\nshift $(($# - 4))\n'
        f'exec {sys.executable} -m mlxrt serve -m {folder} --default-model {folder} "$@"\n'
    )
    program.chmod(0o700)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.defpath}")
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")
    with Rig(folder, gguf=gguf) as rig:
        rig.peer_server = Server("unused")  # which spares starting mlx-lm's
        side = rig.their_server()[llama.PROGRAM]
        perform("llama", side, rig.prompts.chats(1, 2))
    assert f"--model {gguf} --parallel 8 --ctx-size 32768" in noted.read_text()
    assert "--kv-unified --threads 1" in noted.read_text()
