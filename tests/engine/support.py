"""Helpers for the engine's tests. The references are stock mlx-lm, with no cache where possible."""

import functools
import itertools
import sys
import threading
from contextlib import contextmanager

import mlx.core as mx
import numpy as np
from mlx_lm.generate import generate_step
from mlx_lm.utils import load_model

import mlxrt
from mlxrt.engine import thread
from mlxrt.engine.thread import engine_thread
from mlxrt.system import tasks

FULL, SLIDING, RECURRENT = KINDS = ["llama", "gemma3_text", "qwen3_5"]
GREEDY = mlxrt.Sampling(temperature=0)
_FAILED = (
    "[METAL] Command buffer execution failed: {} (0000000{}:kIOGPUCommandBufferCallbackError{})"
)
METAL_ERRORS = {
    "memory": _FAILED.format("Insufficient Memory", 8, "OutOfMemory"),
    "timeout": _FAILED.format("Caused GPU Timeout Error", 2, "Timeout"),
    "interactivity": _FAILED.format("Impacting Interactivity", "e", "ImpactingInteractivity"),
    "ignored": _FAILED.format(
        "Ignored (for causing prior/excessive GPU errors)", 4, "SubmissionsIgnored"
    ),
}


@functools.cache
def stock(folder):
    return load_model(folder)[0]


def stock_logits(folder, tokens):
    return np.array(stock(folder)(mx.array([tokens]))[0, -1].astype(mx.float32))


def stock_greedy(module, prompt, count):
    return [token for token, _ in generate_step(mx.array(prompt), module, max_tokens=count)]


def solo(folder, prompt, count):
    return list(_solo(folder, tuple(prompt), count))


@functools.cache
def _solo(folder, prompt, count):
    return stock_greedy(stock(folder), prompt, count)


def ids(seed, length):
    return np.random.default_rng(seed).integers(3, 400, length).tolist()


def greedy(count, **options):
    return {"max_tokens": count, "temperature": 0, "ignore_eos": True, **options}


def engine_of(model):
    return model._backend.engine


def settled(model):
    """The model's figures, once the engine has dealt with all that it was sent."""
    model._backend.call(lambda engine: engine.pause())
    return model.stats()


def steps_since(model, before):
    return [step for step in settled(model).recent if step.index >= before.steps]


@contextmanager
def held_engine():
    """Keep the engine's thread waiting, so that what is submitted inside arrives together."""
    held, release = threading.Event(), threading.Event()
    engine_thread().post(lambda: (held.set(), release.wait(60)))
    held.wait(60)
    try:
        yield
    finally:
        release.set()


def around_passes(model, monkeypatch, wrapper):
    """Call `wrapper(run, segments, tokens, taps)` in place of each forward pass."""
    packed = engine_of(model).packed
    monkeypatch.setattr(packed, "run", functools.partial(wrapper, packed.run))


def lines_run(work):
    """A count of executed lines stands in for time, and does not depend on the machine."""
    count = 0

    def trace(*_):
        nonlocal count
        count += 1
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(previous)
    return count


def watch_tasks(monkeypatch, look):
    """What `look` sees after each turn of a task. Turns and steps will seem equally long."""
    ticks, resume, seen = itertools.count(), tasks.resume_next, []
    monkeypatch.setattr(thread, "clock", lambda: next(ticks))
    monkeypatch.setattr(tasks, "resume_next", lambda: (resume(), seen.append(look())))
    return seen
