"""The figures that can be read from a run. Both sides' runs go through the same functions."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean, median, median_low
from typing import Any

from mlxrt.bench.jobs import Round, Run


@dataclass(frozen=True)
class Figure:
    """With `baseline`, the run is compared with another reading of itself, under that name."""

    name: str
    unit: str
    read: Callable[[Run], float]
    baseline: tuple[str, Callable[[Run], float]] | None = None
    cold: bool = False  # read from the warm-up round alone

    def ratio(self, ours: float, theirs: float) -> float:
        """Above 1 is better for mlxrt."""
        return ours / theirs if self.unit == "tok/s" else theirs / ours

    def summarise(self, ours: list[float], theirs: list[float]) -> dict[str, Any]:
        """Each round gives a ratio, so that a drift in the machine's speed cancels."""
        ratios = [self.ratio(*pair) for pair in zip(ours, theirs, strict=True)]
        return {
            "ratio": median(ratios),
            "spread": [min(ratios), max(ratios)],
            "subject_samples": ours,
            "baseline_samples": theirs,
        }


def _rate(times: list[float], start: float, end: float) -> float:
    # The last token is left out: only mlx-lm runs one more pass before handing it over.
    inside = [time for time in times if start <= time < end]
    if len(set(inside)) < 2:  # a toy model can outrun its reader
        inside = times
    return (len(inside) - inside.count(inside[0])) / (inside[-1] - inside[0])


def _decode_rate(run: Run) -> float:
    """Tokens a second while every row is decoding. A request for one token only prefills."""
    rows = [trace.times for trace in run.traces.values() if len(trace.times) > 1]
    start = max(times[0] for times in rows)
    end = min(times[-1] for times in rows)
    return sum(_rate(times, start, end) for times in rows)


def _rate_alone(run: Run) -> float:
    survivor, *others = (trace.times for trace in run.traces.values())
    return _rate(survivor, max(times[-1] for times in others), survivor[-1])


def _total_time(run: Run) -> float:
    return max(trace.times[-1] for trace in run.traces.values()) - run.traces[0].sent


def _first_token(run: Run) -> float:
    last = run.traces[len(run.jobs) - 1]
    return last.times[0] - last.sent


def _mean_wait(run: Run) -> float:
    return fmean(trace.times[0] - trace.sent for trace in run.traces.values())


def _longest_pause(run: Run) -> float:
    times = run.traces[0].times
    return max(times[index] - times[index - 1] for index in range(1, len(times)))


def _computed(run: Run) -> float:
    """Not a number if the server's usage does not tell what was cached."""
    counts = [trace.computed for trace in run.traces.values()]
    return math.nan if None in counts else sum(filter(None, counts))


def _full_steps(run: Run) -> list[Round]:
    """Steps with every row decoding. Those at either end also begin or finish requests."""
    return [step for step in run.steps if step.tokens == len(run.jobs)][2:-2]


def _milliseconds(steps: list[Round]) -> float:
    return 1000 * fmean(step.seconds for step in steps)


DECODE = Figure("decode", "tok/s", _decode_rate)
ALONE = Figure("decode, once alone", "tok/s", _rate_alone)
TOTAL = Figure("total time", "s", _total_time)
FIRST_TOKEN = Figure("first token", "s", _first_token)
MEAN_WAIT = Figure("mean first token", "s", _mean_wait)
COLD = Figure("first token, cold", "s", _first_token, cold=True)
PAUSE = Figure("longest pause", "s", _longest_pause)
COMPUTED = Figure("prompt tokens computed", "tokens", _computed)
KV = Figure("KV in use", "MiB", lambda run: run.kv_bytes / 2**20)
OPS = Figure("graph ops a step", "ops", lambda run: median_low(s.ops for s in _full_steps(run)))
PYTHON = Figure("Python time a step", "ms", lambda run: _milliseconds(_full_steps(run)))
GROWTH = Figure(
    "Python time at token 4,000",
    "ms",
    lambda run: _milliseconds(run.steps[3900:4000]),
    baseline=("token 400", lambda run: _milliseconds(run.steps[300:400])),
)
