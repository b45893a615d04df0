"""Graph ops and CPU time for each step, taken where any runtime hands work to MLX."""

import io
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from typing import Any
from unittest.mock import patch

import mlx.core as mx
from mlx.utils import tree_flatten

from mlxrt.bench.jobs import Round, Run


def count_ops(*trees: Any) -> int:
    """The primitives that evaluating these arrays would run."""
    graph = io.StringIO()
    leaves = dict(tree_flatten(trees)).values()
    mx.export_to_dot(graph, *(leaf for leaf in leaves if isinstance(leaf, mx.array)))
    return graph.getvalue().count("shape=rectangle")


@contextmanager
def watching(run: Run, produced: Callable[[], int]) -> Iterator[None]:
    """Fill in `run.steps`. A step ends when the count of tokens `produced` changes.

    The wrapper runs on whichever thread drives the model, so it reads that thread's CPU clock.
    """
    marks: list[Round] = []  # `tokens` and `seconds` are running totals here
    own_time = 0.0

    def watch(evaluate: Callable[..., None], *trees: Any) -> None:
        nonlocal own_time
        now = time.thread_time()
        tokens = produced()
        if not marks or marks[-1].tokens != tokens:
            marks.append(Round(tokens, 0, now - own_time))
        marks[-1].ops += count_ops(*trees)
        own_time += time.thread_time() - now
        evaluate(*trees)

    with patch.multiple(mx, eval=partial(watch, mx.eval), async_eval=partial(watch, mx.async_eval)):
        yield
    run.steps = [
        Round(b.tokens - a.tokens, a.ops, b.seconds - a.seconds) for a, b in pairwise(marks)
    ]
