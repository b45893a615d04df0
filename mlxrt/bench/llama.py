"""llama.cpp's server as a peer: its own defaults, with room for the workloads."""

import os
import re
import shutil
import subprocess
from pathlib import Path

from mlxrt.bench.agents import CONTEXT
from mlxrt.errors import InvalidArgument
from mlxrt.system import device

PROGRAM = "llama-server"
_SLOTS = 8  # the most requests that any workload sends at once


def check(gguf: Path) -> None:
    with gguf.open("rb") as file:
        if file.read(4) != b"GGUF":
            raise InvalidArgument(f"{gguf} is not a GGUF file")
    if not shutil.which(PROGRAM):
        raise InvalidArgument(f"--gguf needs {PROGRAM} on the PATH: install llama.cpp")


def command(gguf: Path) -> list[str]:
    flags = ["--model", str(gguf), "--parallel", str(_SLOTS), "--ctx-size", str(_SLOTS * CONTEXT)]
    flags.append("--kv-unified")  # its default, which naming the slots would turn off
    if device.is_cpu():
        flags += ["--threads", _blas_threads(), "--gpu-layers", "0"]
    return [PROGRAM, *flags]


def version() -> str:
    said = subprocess.run([PROGRAM, "--version"], capture_output=True, text=True, check=False)
    found = re.search(r"version: (.*)", said.stderr + said.stdout)
    return found[1] if found else "unknown"


def _blas_threads() -> str:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return os.environ.get("OPENBLAS_NUM_THREADS") or os.environ.get("OMP_NUM_THREADS") or str(cores)
