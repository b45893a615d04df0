"""Are mlxrt's greedy tokens the ones that mlx-lm would pick, on this device?

mlx-lm scores each of our replies, so every token is judged, also those after a near tie.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from mlxrt.bench.jobs import BenchRequest, Skipped, Trace, perform
from mlxrt.bench.peer import Peer
from mlxrt.bench.prompts import Prompts
from mlxrt.bench.rig import Rig

NAME = "check"
ABOUT = "compare mlxrt's greedy tokens with mlx-lm's"
_RIVALS = 8  # the likeliest tokens, whose logits show how much rounding matters
_MARGIN = 4  # two logits err at once, and a few tokens understate the worst error
_SMALLEST_TIE = 1e-3


class Case(NamedTuple):
    name: str
    jobs: Callable[[Prompts], list[BenchRequest]]
    options: dict[str, Any]  # for `mlxrt.load`


def _drafted(prompts: Prompts) -> list[BenchRequest]:
    return [
        replace(job, count=32, options={"speculation": "prompt-lookup"}) for job in prompts.edit()
    ]


CASES = [
    Case("one stream", lambda p: p.prose(1, 32), {}),
    Case("uneven rows that come and go", Prompts.mixed, {}),
    Case("a long prompt in chunks, then a turn", Prompts.long_chat, {"prefill_chunk": 256}),
    Case("rows on a shared prefix", lambda p: p.fan_out(1100, 16)[:4], {"share_prefixes": True}),
    Case("drafts", _drafted, {}),
    Case("8-bit KV", lambda p: p.prose(2, 16), {"kv_bits": 8}),
]


def run_cases(rig: Rig) -> Iterator[dict[str, Any]]:
    """A row of the report for each case."""
    for name, jobs, options in CASES:
        try:
            with rig:
                peer = rig.peer(options.get("kv_bits"))
                run = perform("mlxrt", rig.ours(**options).streams, jobs(rig.prompts))
            judged = judge_all(peer, run.traces.values(), rig.dtype)
        except Skipped as reason:
            yield {"case": name, "result": "skipped", "detail": str(reason)}
        except Exception as error:  # mlx-lm may raise anything
            yield {"case": name, "result": "failed", "detail": str(error) or repr(error)}
        else:
            yield {"case": name, **judged}


def judge_all(peer: Peer, traces: Iterable[Trace], dtype: str) -> dict[str, Any]:
    return _summary([verdict for trace in traces for verdict in _judge(peer, trace, dtype)])


def _judge(peer: Peer, trace: Trace, dtype: str) -> Iterator[tuple[float, float]]:
    """For each token, how far its logit is below mlx-lm's best, and how far a tie may be."""
    stepwise, together = peer.logits(trace.prompt, trace.tokens)
    best = stepwise.max(axis=1)
    gaps = best - stepwise[np.arange(len(best)), trace.tokens]
    # mlx-lm's disagreement with itself, between kernels, is the rounding of this model and device.
    rivals = np.argpartition(stepwise, -_RIVALS, axis=1)[:, -_RIVALS:]
    noise = np.abs(np.take_along_axis(stepwise - together, rivals, axis=1)).max()
    spacing = float(mx.finfo(getattr(mx, dtype)).eps) * np.abs(best)
    ties = np.maximum(_MARGIN * np.maximum(noise, spacing), _SMALLEST_TIE)
    return zip(gaps.tolist(), ties.tolist(), strict=True)


def _summary(verdicts: list[tuple[float, float]]) -> dict[str, Any]:
    same = sum(gap == 0 for gap, _ in verdicts)
    wrong = [(gap, tie) for gap, tie in verdicts if not gap <= tie]  # NaN is wrong
    detail = f"{same} of {len(verdicts)} tokens are the same"
    near = len(verdicts) - same - len(wrong)
    if near:
        detail += f"; near ties: {near}"
    if wrong:
        gap, tie = max(wrong)
        detail += f"; wrong: {len(wrong)}, by up to {gap:.3g} in logits, where a tie is {tie:.3g}"
    return {"result": "failed" if wrong else "passed", "detail": detail}
