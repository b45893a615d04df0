"""Runs a workload's sides in turn, and reduces the paired samples to ratios."""

import math
import os
import platform
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.metadata import version
from typing import Any

import psutil

from mlxrt.bench import check, llama, tuning
from mlxrt.bench.jobs import OUT_OF_TIME, Run, Skipped, perform
from mlxrt.bench.rig import Rig
from mlxrt.bench.workloads import Workload
from mlxrt.system import blas, device

FORMAT = 1
INTERRUPTED = "interrupted"
Progress = Callable[[str], None]


def report(
    rig: Rig,
    workloads: Sequence[Workload],
    runs: int,
    say: Progress,
    *,
    checked: bool = False,
    tuned: bool = False,
) -> dict[str, Any]:
    """What `--json` prints. `tier`, `check`, `settings` and `skipped` are left out if empty."""
    setting = _setting(rig)
    deadline = time.monotonic() + rig.seconds
    cases: list[dict[str, Any]] = []
    results: list[dict[str, Any]] = []
    failures: dict[str, str] = {}
    names = [check.NAME] * checked + [workload.name for workload in workloads]
    skipped = dict.fromkeys(names + [tuning.NAME] * tuned, INTERRUPTED)
    tried: dict[str, Any] = {}

    @contextmanager
    def noting(name: str) -> Iterator[None]:
        try:
            yield
        except Skipped as reason:
            skipped[name] = str(reason)
            say(f"  skipped: {reason}")
            return
        except Exception as error:  # mlx-lm may raise anything; other figures are still good
            failures[name] = str(error) or repr(error)
            say(f"  failed: {failures[name]}")
        del skipped[name]

    with suppress(KeyboardInterrupt):  # what was measured until then is kept
        if checked:
            say(f"{check.NAME}: {check.ABOUT}")
            for case in check.run_cases(rig):
                say("  {case}: {result}, {detail}".format_map(case))
                cases.append(case)
                if case["result"] == "failed":
                    failures.setdefault(check.NAME, "{case}: {detail}".format_map(case))
            del skipped[check.NAME]
        for number, workload in enumerate(workloads, 1):
            say(f"[{number}/{len(workloads)}] {workload.name}: {workload.about}")
            with noting(workload.name):
                results += compare(rig, workload, runs, say, deadline)
        if tuned:
            say(f"{tuning.NAME}: {tuning.ABOUT}")
            with noting(tuning.NAME):
                tried = tuning.tune(rig, runs, say, deadline)
    made = {"format": FORMAT, **setting, "runs": runs, "results": results, "failures": failures}
    optional = {"tier": rig.tier, "check": cases, "settings": tried, "skipped": skipped}
    return made | {key: value for key, value in optional.items() if value}


def compare(
    rig: Rig, workload: Workload, runs: int, say: Progress, deadline: float = math.inf
) -> list[dict[str, Any]]:
    """A warm-up round, then `runs` rounds in alternating order. Each has prompts of its own."""
    if time.monotonic() >= deadline:
        raise Skipped(OUT_OF_TIME)
    rig.tidy()
    with rig:
        sides = workload.sides(rig)
        done: dict[str, list[Run]] = {label: [] for label in sides}
        for index in range(runs + 1):
            say(f"  run {index} of {runs}" if index else "  warm-up")
            jobs = (workload.jobs if index else workload.warm_up or workload.jobs)(rig.prompts)
            for label in reversed(sides) if index % 2 else sides:
                rig.tidy()
                done[label].append(perform(label, sides[label], jobs))
    cold = {label: [own.pop(0)] for label, own in done.items()}
    return [*rows(workload, cold, cold=True), *rows(workload, done)]


def rows(
    workload: Workload, done: dict[str, list[Run]], *, cold: bool = False
) -> Iterator[dict[str, Any]]:
    (subject, runs), *others = done.items()
    traces = [trace for run in runs for trace in run.traces.values()]
    drafts = {key: sum(getattr(t, key) for t in traces) for key in ("proposed", "accepted")}
    for figure in (figure for figure in workload.figures if figure.cold == cold):
        baselines = {label: list(map(figure.read, theirs)) for label, theirs in others}
        if figure.baseline:
            baselines[figure.baseline[0]] = list(map(figure.baseline[1], runs))
        for label, samples in baselines.items():
            if any(map(math.isnan, samples)):
                continue
            yield {
                "workload": workload.name,
                "figure": figure.name,
                "unit": figure.unit,
                "subject": subject,
                "baseline": label,
                **figure.summarise(list(map(figure.read, runs)), samples),
                **drafts,
            }


def _setting(rig: Rig) -> dict[str, Any]:
    prefixes = ("OPENBLAS_", "OMP_", "VECLIB_", "MLX_", "MLXRT_METAL_SETTINGS", "LLAMA_ARG_")
    return {
        "machine": {
            "device": device.name(),
            "backend": "CPU" if device.is_cpu() else "Metal" if device.is_metal() else "GPU",
            "system": platform.platform(),
            "cores": os.cpu_count(),
            "memory": psutil.virtual_memory().total,
            "environment": {
                key: text for key, text in os.environ.items() if key.startswith(prefixes)
            },
        },
        "versions": {"python": platform.python_version()}
        | {name: version(name) for name in ("mlxrt", "mlx", "mlx-lm")}
        | ({llama.PROGRAM: llama.version()} if rig.gguf else {}),
        "model": rig.source.name,
        "draft_model": rig.draft and rig.draft.name,
        "dtype": rig.dtype,
        "quantization": rig.source.quantization,
        "blas": blas.describe(),
    }
