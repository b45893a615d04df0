"""Soak test: many clients of every dialect, a fifth of them leaving, against one tiny model.

Run it with `python tools/soak.py`. It exits non-zero if a reply is lost or
differs from the one its prompt gets alone, or if the server does not return to its idle level.
Then the same storm runs again while the worker is killed, and each request must end in its reply or
in an error that names the crash.
"""

import argparse
import asyncio
import json
import random
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

import httpx
import psutil

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import mlxrt  # noqa: F401  (binds BLAS, so it must come before MLX)
from tests import tiny
from tests.server import wire
from tests.server.process import REAL, serve, until

PROMPTS = 100
PREFIX_CACHE_BYTES = 2**20
ACTIVE_SLACK = 2**17
RESIDENT_SLACK = 32 * 2**20
STEPS_BETWEEN_KILLS = 40


def make_cases(rng):
    """Prompts that share beginnings, so that the prefix cache and eviction take part."""
    words = tiny.WORDS.split()
    openings = [" ".join(rng.choices(words, k=rng.randrange(5, 120))) for _ in range(8)]
    return [
        (
            f"{rng.choice(openings)} {' '.join(rng.choices(words, k=6))} {index}",
            rng.randrange(8, 33),
        )
        for index in range(PROMPTS)
    ]


async def converse(http, rng, case, expected):
    """One request in a random dialect. Returns what became of it."""
    prompt, tokens = case
    path, leaves = rng.choice(wire.CHAT_PATHS), rng.random() < 0.2
    streamed = rng.random() < 0.7
    body = wire.body(path, prompt, 2000 if leaves else tokens, stream=streamed)
    if leaves:
        try:
            response = await asyncio.wait_for(http.post(path, json=body), rng.uniform(0.001, 0.5))
        except TimeoutError:
            return "left"
    else:
        response = await http.post(path, json=body)
    if "the worker process" in response.text:
        whole = response.headers["content-type"] == "application/json"
        assert wire.error_of(path, response.json() if whole else wire.events_of(response)[-1])
        if response.status_code == 503:
            await asyncio.sleep(int(response.headers["retry-after"]))
        return f"told of a crash ({response.status_code})"
    if leaves:
        return "answered early"
    if response.status_code != 200:
        return f"status {response.status_code}"
    return "right" if wire.text_of(response) == expected else "wrong"


async def storm(url, cases, expected, clients, requests, seed):
    outcomes, numbers = Counter(), iter(range(requests))

    async def client():
        async with httpx.AsyncClient(
            base_url=url, timeout=600, verify=False, trust_env=False
        ) as http:
            for number in numbers:
                rng = random.Random(f"{seed} {number}")
                index = rng.randrange(len(cases))
                try:
                    outcomes[await converse(http, rng, cases[index], expected[index])] += 1
                except httpx.TransportError as error:
                    outcomes[f"lost to {type(error).__name__}"] += 1

    await asyncio.gather(*(client() for _ in range(clients)))
    return outcomes


def kill_workers(server, signals, sent, done):
    """Each signal goes to a worker that is well into its work."""
    for number in signals:
        while server.metrics().get("mlxrt_steps_total", 0) < STEPS_BETWEEN_KILLS:
            if done.wait(0.2):
                return
        server.worker().send_signal(number)
        sent.append(number.name)
        until(lambda: server.log.count("Crash:") == len(sent))


def crash_storm(server, run_storm, kills):
    """The first kill ends the worker that is there, so it comes as the storm begins."""
    signals = [signal.SIGSTOP if index == 1 else signal.SIGKILL for index in range(kills)]
    sent, done = [], threading.Event()
    killer = threading.Timer(1, kill_workers, (server, signals, sent, done))
    killer.start()
    outcomes = run_storm()
    done.set()
    killer.join()
    return outcomes, sent


def idle_level(server):
    def settled():
        stats = server.stats()
        return not (stats["running"] or server.http.get("/health").json()["waiting"]) and stats

    until(settled)
    time.sleep(0.2)  # the last sessions are released just after they stop running
    stats = server.stats()
    level = {name: stats[name] for name in ("sessions", "kv_bytes", "prefix_bytes", "active_bytes")}
    processes = [psutil.Process(server.process.pid), server.worker()]
    return level | {
        "resident_bytes": sum(each.memory_info().rss for each in processes),
        "free_pool_bytes": int(server.metrics()["mlxrt_free_pool_bytes"]),
        "open_files": sum(each.num_fds() for each in processes),
    }


def problems(outcomes, before, after, stats, log):
    grown = {name: after[name] - before[name] for name in after}
    checks = {
        "replies were lost or wrong": set(outcomes) <= {"right", "left"},
        "sessions stayed open": grown["sessions"] == 0,
        "live KV was not given back": grown["kv_bytes"] == 0,
        "MLX's memory grew": grown["active_bytes"] <= max(grown["prefix_bytes"], 0) + ACTIVE_SLACK,
        "resident memory grew": grown["resident_bytes"] - grown["free_pool_bytes"] < RESIDENT_SLACK,
        "sockets stayed open": grown["open_files"] <= 0,
        "a forward pass failed": stats["faults"] == 0,
        "the log holds a traceback": "Traceback" not in log,
    }
    return [problem for problem, passed in checks.items() if not passed]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--kills", type=int, default=3, help="the second is a SIGSTOP")
    options = parser.parse_args()
    cases = make_cases(random.Random(options.seed))
    with tempfile.TemporaryDirectory() as folder:
        model = tiny.write_checkpoint(folder)
        flags = ["--model", model, "--prefix-cache-limit", PREFIX_CACHE_BYTES]
        with serve(*flags, launcher=REAL) as server:
            expected = [wire.ask(server, wire.CHAT, *case) for case in cases]

            def run_storm():
                load = options.clients, options.requests, options.seed
                return asyncio.run(storm(server.url, cases, expected, *load))

            before, began = idle_level(server), time.monotonic()
            outcomes = run_storm()
            seconds = round(time.monotonic() - began, 1)
            after = idle_level(server)
            found = problems(outcomes, before, after, server.stats(), server.log)
            crashed, signals = crash_storm(server, run_storm, options.kills)
            until(lambda: server.http.get("/health").status_code == 200)
            recovered = wire.ask(server, wire.CHAT, *cases[0]) == expected[0]
            checks = {
                "a crash left a reply lost or wrong": all(
                    outcome in ("right", "left") or "crash" in outcome for outcome in crashed
                ),
                "too few requests for all the kills": len(signals) == options.kills,
                "the server did not recover": recovered and not idle_level(server)["kv_bytes"],
                "a crash left a traceback in the log": "Traceback" not in server.log,
            }
            found += [problem for problem, passed in checks.items() if not passed]
    report = {"outcomes": outcomes, "distinct_replies": len(set(expected)), "seconds": seconds}
    report |= {"before": before, "after": after, "signals": signals, "with_crashes": crashed}
    print(json.dumps(report | {"problems": found}, indent=1))
    sys.exit(bool(found))


if __name__ == "__main__":
    main()
