"""Tries the settings whose worth depends on the chip, each against the defaults."""

import json
import re
import time
from collections.abc import Callable
from typing import Any

from mlxrt.bench import check, trial
from mlxrt.bench.figures import DECODE, FIRST_TOKEN
from mlxrt.bench.jobs import OUT_OF_TIME, Skipped
from mlxrt.bench.rig import Rig
from mlxrt.errors import GenerationError, format_bytes
from mlxrt.system import device

NAME = "settings"
ABOUT = "find the settings that are fastest on this machine"
_ROUNDS = 5  # by chance, all five of one side beat all five of the other once in 252 times
_LEAST_GAIN = 1.02
_MOST_LOSS = 0.97
_MOST_MEMORY = 1.1
_BUFFERS = ((100, 200), (400, 1000))  # ops and megabytes; MLX has 40 or 50 of each on a Mac
# Each is read from one phase of a round.
_FIGURES = {"first token": (0, FIRST_TOKEN), "1 row": (0, DECODE), "8 rows": (1, DECODE)}

Settings = dict[str, Any]


def candidates(dtype: str) -> list[Settings]:
    found: list[Settings] = [{"overlap": device.has_cpu_settings()}]
    if not device.has_cpu_settings():
        found += [dict(zip(device.BUFFER_LIMITS, each, strict=True)) for each in _BUFFERS]
    if dtype == "bfloat16" and re.match(r"Apple M[12]\b", device.name()):  # these emulate it
        found.append({"dtype": "float16"})
    return found


def tune(rig: Rig, runs: int, say: Callable[[str], None], deadline: float) -> dict[str, Any]:
    """The report's `settings`: a row for each candidate, and the values that won."""
    rig.make_way(1)
    sides = [{}, *candidates(rig.dtype)]
    done: list[list[trial.Outcome]] = [[] for _ in sides]
    errors: dict[int, str] = {}
    rounds = max(runs, _ROUNDS)
    started = time.monotonic()
    for index in range(rounds):
        say(f"  run {index + 1} of {rounds}")
        phases = [rig.prompts.after_reading(500, 48), rig.prompts.even(8, 24)]
        for side in sorted(set(range(len(sides))) - errors.keys(), reverse=index % 2 == 1):
            each = (time.monotonic() - started) / max(sum(map(len, done)) + len(errors), 1)
            if not index and started + each * rounds * len(sides) >= deadline:
                raise Skipped(OUT_OF_TIME)
            settings = {"dtype": rig.dtype} | sides[side]
            try:
                done[side].append(trial.attempt(rig.source.path, settings, phases))
            except GenerationError as error:  # float16 may overflow, and long buffers may not fit
                if not side:
                    raise
                errors[side] = str(error)
    rows = [
        {"settings": sides[side]}
        | (_failed(errors[side]) if side in errors else verdict(done[side], done[0]))
        for side in range(1, len(sides))
    ]
    for row, outcomes in zip(rows, done[1:], strict=True):
        if row["result"] == "won" and "dtype" in row["settings"]:
            row |= _check_tokens(rig, outcomes)
    return {"trials": rows, "won": winners(rows)}


def verdict(tried: list[trial.Outcome], defaults: list[trial.Outcome]) -> dict[str, Any]:
    """To win, every round of one figure must beat every round of the defaults."""
    figures = {}
    is_ahead = False
    for name, (phase, figure) in _FIGURES.items():
        own, usual = (
            [figure.read(each.runs[phase]) for each in side] for side in (tried, defaults)
        )
        figures[name] = figure.summarise(own, usual)
        is_ahead |= min(figure.ratio(a, b) for a in own for b in usual) >= _LEAST_GAIN
    extra = (peak := max(each.peak_bytes for each in tried)) - max(e.peak_bytes for e in defaults)
    detail = "; ".join(
        "{} {:.2f} ({:.2f}-{:.2f})".format(name, each["ratio"], *each["spread"])
        for name, each in figures.items()
    )
    if not is_ahead:
        result = "no clear gain"
    elif min(each["ratio"] for each in figures.values()) < _MOST_LOSS:
        result = "mixed"
    elif peak > _MOST_MEMORY * (peak - extra):
        result = "mixed"
        detail = f"{detail}; {format_bytes(extra)} more memory"
    else:
        result = "won"
    return {"result": result, "detail": detail, "figures": figures}


def winners(rows: list[dict[str, Any]]) -> Settings:
    """Where two rows won with the same keys, the faster one's values."""
    won = [row for row in rows if row["result"] == "won"]
    won.sort(key=lambda row: sum(each["ratio"] for each in row["figures"].values()))
    return {key: value for row in won for key, value in row["settings"].items()}


def as_toml(won: Settings, model: str) -> str:
    lines = {key: f"{key} = {json.dumps(value)}\n" for key, value in won.items()}
    text = "".join(lines.pop(key) for key in device.BUFFER_LIMITS if key in lines)
    parts = [f"# These go above the file's first table.\n{text}"] if text else []
    if lines:
        parts.append(f"[models.{json.dumps(model, ensure_ascii=False)}]\n{''.join(lines.values())}")
    return "\n".join(parts)


def _failed(detail: str) -> dict[str, Any]:
    return {"result": "failed", "detail": detail}


def _check_tokens(rig: Rig, outcomes: list[trial.Outcome]) -> dict[str, Any]:
    """Nothing, if mlx-lm would pick the same tokens in the model's own dtype."""
    traces = [outcome.runs[0].traces[0] for outcome in outcomes]
    checked = check.judge_all(rig.peer(), traces, rig.dtype)
    return {} if checked["result"] == "passed" else checked
