"""A quicker C++ compiler for MLX, which on a CPU runs it for each function that it fuses."""

import fcntl
import os
import shutil
import subprocess
import tempfile
from importlib import metadata
from pathlib import Path

HEADER = "mlx/backend/cpu/compiled_preamble.h"
FLAGS = ["-std=c++17", "-O3", "-fPIC"]  # as MLX's own, or GCC would not use the result


def precompile_header():
    """Two thirds of a kernel's time go to one header. GCC looks for it beside the kernel first."""
    if os.uname().sysname != "Linux" or not shutil.which("g++"):
        return
    mlx = metadata.distribution("mlx")
    default = Path(tempfile.gettempdir(), "mlx", mlx.version, "cpu")
    target = Path(os.environ.get("MLX_CPU_CACHE_DIR") or default, f"{HEADER}.gch")
    target.parent.mkdir(parents=True, exist_ok=True)
    headers, partial = mlx.locate_file("mlx/include"), target.with_suffix(".partial")
    with target.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not target.exists():
            command = ["g++", *FLAGS, "-w", f"-I{headers}", headers / HEADER, "-o", partial]
            subprocess.run(command, check=True)
            partial.rename(target)
