"""`python -m mlxrt.bench.trial`: one round of one choice of settings, in a process of its own.

MLX reads its limits for command buffers once, when it first opens the GPU.
"""

import os
import pickle
import subprocess
import sys
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx

from mlxrt.bench.jobs import BenchRequest, Run, perform
from mlxrt.bench.ours import Ours
from mlxrt.errors import GenerationError
from mlxrt.model import load
from mlxrt.system.device import BUFFER_LIMITS

Phases = list[list[BenchRequest]]  # each begins when the one before has ended


class Outcome(NamedTuple):
    runs: list[Run]
    peak_bytes: int


def attempt(folder: Path, settings: dict[str, Any], phases: Phases) -> Outcome:
    """`settings` are keys of the settings file. A limit that it leaves out is MLX's own."""
    env = {key: text for key, text in os.environ.items() if key not in BUFFER_LIMITS.values()}
    env |= {name: str(settings[key]) for key, name in BUFFER_LIMITS.items() if key in settings}
    options = {key: value for key, value in settings.items() if key not in BUFFER_LIMITS}
    order = pickle.dumps((folder, options, phases))
    command = [sys.executable, "-m", __name__]
    ended = subprocess.run(command, input=order, capture_output=True, env=env, check=False)
    if ended.returncode:
        said = ended.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise GenerationError(said or f"its process ended with {ended.returncode}")
    return Outcome(*pickle.loads(ended.stdout))


def _measure(folder: Path, options: dict[str, Any], phases: Phases) -> tuple[list[Run], int]:
    with load(folder, speculation="off", **options) as model:
        side = Ours(model).streams
        for jobs in phases:  # the same kernels, on prompts that leave nothing of use in the cache
            perform("mlxrt", side, [replace(j, prompt=j.prompt[::-1], count=4) for j in jobs])
        mx.reset_peak_memory()
        return [perform("mlxrt", side, jobs) for jobs in phases], mx.get_peak_memory()


if __name__ == "__main__":
    with redirect_stdout(sys.stderr):
        measured = _measure(*pickle.load(sys.stdin.buffer))
    pickle.dump(measured, sys.stdout.buffer)
