"""Drives a packed model beside stock mlx-lm, and measures how far apart their logits are."""

import io
import re
import sys
from collections import Counter

import mlx.core as mx
import numpy as np
from mlx_lm.models.cache import make_prompt_cache

from mlxrt.forward.segment import Segment

# Tokens a session in each pass: ragged prefill, mixed segments past a window of 16 and round its
# ring, ragged decode, decode with a session missing, and a session alone.
SCRIPT = (
    {0: 5, 1: 21, 2: 44, 3: 1},
    {0: 1, 2: 1, 1: 37, 3: 3},
    {0: 1, 1: 1, 2: 6, 3: 1},
    {3: 1, 2: 1, 1: 1, 0: 1},
    {0: 1, 1: 1, 2: 1, 3: 1},
    {0: 1, 2: 1, 3: 1},
    {0: 1, 1: 1, 3: 1},
    {2: 1},
    {1: 2},
)


def to_numpy(array):
    return np.array(array.astype(mx.float32))


def distance(a, b):
    with np.errstate(invalid="ignore"):
        return float(np.abs(np.where(a == b, 0, a - b)).max())


def ops(*arrays):
    """Evaluate `arrays`, and count the ops that it took by name."""
    graph = io.StringIO()
    mx.export_to_dot(graph, *arrays)
    mx.eval(arrays)
    return Counter(re.findall(r'label ="(\w+)"', graph.getvalue()))


def lines_run(function):
    """How many lines of Python it takes: host work, without a clock."""
    events = []

    def trace(frame, event, argument):
        events.append(event)
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(previous)
    return events.count("line")


def feed(packed, feeds, **options):
    """Run {cache: tokens} as one pass. Returns the logits, if any were asked for."""
    segments = [Segment(cache, len(tokens), **options) for cache, tokens in feeds.items()]
    output = packed.run(segments, mx.array([int(t) for ids in feeds.values() for t in ids]))
    mx.eval(output.state, [] if output.logits is None else output.logits)
    return None if output.logits is None else to_numpy(output.logits)


def cache_free(model, tokens):
    """Logits for every position, from one stock call."""
    return to_numpy(model(mx.array([[int(token) for token in tokens]]))[0])


def compare(model, packed, script=SCRIPT):
    """The worst logit error, and the error of a control that is given another session's cache."""
    random = np.random.default_rng(0)
    ours = [packed.store.new() for _ in range(4)]
    stock = [make_prompt_cache(model) for _ in range(4)]

    def solo(session, tokens):
        return to_numpy(model(mx.array([tokens]), cache=list(stock[session]))[0, -1])

    errors = []
    for step in script:
        tokens = {s: random.integers(3, 90, count).tolist() for s, count in step.items()}
        logits = feed(packed, {ours[s]: ids for s, ids in tokens.items()})
        errors.append(distance(logits, np.stack([solo(s, ids) for s, ids in tokens.items()])))
        # What the pass was not asked to evaluate must not be left to pile up.
        assert not ops(mx.array(0), *(a for c in ours for leaf in c.slab.arrays for a in leaf))
    control = distance(feed(packed, {ours[0]: [7]})[0], solo(1, [7]))
    for cache in ours:
        packed.store.release(cache)
    return float(np.max(errors)), control
