"""Every feature in a seeded random mix. For more seeds: `python -m tests.engine.stress 0 99`."""

import gc
import random
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import mlxrt  # isort: skip  (it binds BLAS before MLX loads)
import mlx.core as mx
import pytest

from tests.engine.support import GREEDY, KINDS, engine_of, ids, settled
from tests.tiny import write_checkpoint

ARCHITECTURES = [*KINDS, "deepseek_v3", "gemma2", "llama4"]
PATIENCE = 30


def random_request(rng):
    prompt = ids(rng.randrange(3), rng.choice([0, 40, 90]))
    prompt += ids(rng.randrange(3, 7), rng.choice([1, 2, 9, 35])) * rng.choice([1, 1, 3])
    options = {"max_tokens": rng.choice([0, 1, 2, 12, 30, 80]), "ignore_eos": True}
    options |= rng.choice([{"temperature": 0}, {"temperature": 0.7, "seed": 3, "top_k": 3}])
    options |= rng.choice(
        [
            {},
            {},
            {"regex": r"[a-z]{3} the quick brown fox [a-z]{9}", "ignore_eos": False},
            {"logprobs": 2},
            {"prompt_logprobs": 1},
            {"frequency_penalty": 0.3},
            {"logit_bias": {50: 30, 51: 30}},  # so that drafts are accepted
        ]
    )
    return prompt, options


def inject_faults(model, rng):
    """Make a few passes fail, too far apart for one request to be blamed. Returns those so far."""
    packed, failed, passes = engine_of(model).packed, [], iter(range(10**9))
    run, doomed = packed.run, {rng.randrange(30), rng.randrange(120, 160)}
    lazily = rng.random() < 0.5

    def faulty(segments, tokens, taps):
        if next(passes) not in doomed:
            return run(segments, tokens, taps)
        failed.append(1)
        if lazily:
            singular = mx.linalg.inv(mx.zeros((2, 2)), stream=mx.cpu)
            return run(segments, mx.depends(tokens + 1, singular) % 400, taps)
        run(segments, tokens, taps)
        raise RuntimeError("injected")

    packed.run = faulty
    return failed


def drive_session(model, seed, path):
    """The tokens of a session that is forked, rewound and saved as it goes."""
    rng, session = random.Random(seed), model.session()

    def patiently(action):
        for _ in range(20_000):  # requests may hold the memory for a while
            with suppress(mlxrt.OutOfMemory):
                return action()
        raise AssertionError("the session never got its memory")

    def reloaded():
        session.save(path)
        return model.load_session(path)

    patiently(lambda: model.prefill({session: ids(seed, 40)}))
    for _ in range(14):
        action = rng.choice(["decode"] * 4 + ["prefill", "rewind", session.fork, reloaded])
        if action == "decode":
            row = mlxrt.DecodeInput(session, session.pending.token, GREEDY)
            patiently(lambda: model.decode([row]))  # noqa: B023
        elif action == "prefill":
            patiently(lambda: model.prefill({session: ids(seed, 7)}))  # noqa: B023
        elif action == "rewind":
            patiently(lambda: session.rewind(2))  # noqa: B023
        else:
            with session:
                session = patiently(action)
    with session:
        return session.tokens


def check(reply, alone):
    if reply.finish_reason == "cancelled":
        assert reply.tokens == alone.tokens[: len(reply.tokens)]
        return
    assert (reply.tokens, reply.text) == (alone.tokens, alone.text)
    assert reply.finish_reason == alone.finish_reason
    for kind in ("logprobs", "prompt_logprobs"):
        got, wanted = ([s.logprob for s in getattr(r, kind) or () if s] for r in (reply, alone))
        assert got == pytest.approx(wanted, abs=0.05)


def stress(seed, checkpoint, scratch, requests=16):
    rng = random.Random(seed)
    folder = checkpoint(architecture := ARCHITECTURES[seed % len(ARCHITECTURES)])
    kv_bits = rng.choice([None, None, 8]) if architecture in KINDS else None
    common = {"progress": False, "kv_bits": kv_bits}
    work = [random_request(rng) for _ in range(requests)]
    with mlxrt.load(folder, speculation="off", prefix_cache_limit=0, **common) as model:
        expected = [model.generate(prompt, **options) for prompt, options in work]
        session_tokens = drive_session(model, seed, scratch / "session")
        ledger = engine_of(model).ledger
        weights, one = ledger.weights, ledger.sequence_bytes(300)
        step = ledger.step_bytes(17, 1, [300], 16)

    count, drafted = rng.choice([1, 1, 2]), rng.random() < 0.3
    draft_room = drafted * rng.choice([0, 16 * (step + one)])
    room = rng.choice([1, 2, 4, 100]) * one + step + draft_room
    budget = mlxrt.MemoryBudget(count * weights * (1 + drafted) + room)
    options = {
        "overlap": rng.random() < 0.5,
        "prefill_chunk": rng.choice([None, 16, 50]),
        "cache_dir": rng.choice([None, scratch / f"cache{seed}"]),
        "draft_model": folder if drafted else None,
    }
    strategies = ["off", "auto", "prompt-lookup", *["draft-model"] * bool(draft_room)]
    gc.collect()
    others = mx.get_active_memory()
    with ExitStack() as stack:
        models = [
            stack.enter_context(mlxrt.load(folder, memory_limit=budget, **common, **options))
            for _ in range(count)
        ]
        idle = budget.weights
        faults = inject_faults(models[0], rng) if rng.random() < 0.4 else []
        mx.reset_peak_memory()
        driver = ThreadPoolExecutor(1)
        driven = driver.submit(drive_session, models[0], seed, scratch / "session")
        driver.shutdown(wait=False)
        streams = []
        for prompt, own in work:
            priority = rng.choice(["interactive", "default", "batch"])
            mixed = {"priority": priority, "speculation": rng.choice(strategies)}
            streams.append(rng.choice(models).stream(prompt, **own, **mixed))
            if rng.random() < 0.3:
                next(rng.choice(streams), None)
            if rng.random() < 0.15:
                rng.choice(streams).close()
        for stream, alone in zip(streams, expected, strict=True):
            assert stream._mailbox.ended.wait(PATIENCE), "a request hangs"
            check(stream.result(), alone)
        assert driven.result(PATIENCE) == session_tokens

        figures = [settled(model) for model in models]
        assert sum(stats.faults for stats in figures) <= len(faults)
        assert mx.get_peak_memory() - others <= budget.ceiling
        for stats in figures:
            assert (stats.running, stats.waiting, stats.sessions, stats.kv_bytes) == (0, 0, 0, 0)
        traces = sum(engine_of(model).ledger.trace_bytes for model in models)
        assert budget.used == idle + traces + sum(stats.prefix_bytes for stats in figures)
        assert not any(engine_of(model).ledger.scratch for model in models)
    assert budget.used == 0


if __name__ == "__main__":
    import functools
    import logging
    import traceback

    logging.getLogger("mlxrt").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        written = functools.cache(lambda kind: write_checkpoint(root / kind, kind))
        for each in range(int(sys.argv[1]), int(sys.argv[2])):
            try:
                stress(each, written, root)
                print(each, "ok", flush=True)
            except Exception:
                print(each, traceback.format_exc(limit=-3), flush=True)
