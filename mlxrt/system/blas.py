"""A tuned BLAS for MLX on a Linux CPU, where its wheel brings a far slower reference one.

The dynamic linker gives MLX the first `cblas_sgemm` in the global scope, so ours is loaded first.
"""

import contextlib
import ctypes
import functools
import importlib.util
import os
import platform
import re
import subprocess
import sys
import warnings
import zlib
from pathlib import Path

from mlxrt.system import paths

_BRIDGE_SOURCE = Path(__file__).with_name("blas_bridge.c")
_REFERENCE = "reference BLAS (slow)"


def bind() -> None:
    """Choose the BLAS. This must come before the first `import mlx.core`."""
    _bound()


def describe() -> str:
    name, cure = _bound()
    return f"{name}: {cure}" if cure else name


def warn_if_slow() -> None:
    name, cure = _bound()
    if cure:
        warnings.warn(f"MLX is using {name}: {cure}", RuntimeWarning, stacklevel=2)


@functools.cache
def _bound() -> tuple[str, str | None]:
    """The BLAS in use and, if it is the slow one, the cure."""
    if platform.system() == "Darwin":
        return "Accelerate", None
    # OpenBLAS's idle threads would spin, and take a core from the thread that builds the next pass.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
    if "mlx.core" in sys.modules:
        if hasattr(ctypes.CDLL(None), "cblas_sgemm"):
            return "a preloaded BLAS", None
        return _REFERENCE, "import mlxrt before mlx or mlx_lm, so that it can bind a tuned one"
    with contextlib.suppress(OSError, AttributeError, subprocess.SubprocessError):
        _load_bridge()
        return "OpenBLAS (scipy-openblas32)", None
    with contextlib.suppress(OSError):
        ctypes.CDLL("libopenblas.so.0", os.RTLD_GLOBAL)
        return "OpenBLAS (system)", None
    return _REFERENCE, (
        f"install a C compiler and make {paths.cache_dir()} writable, or install OpenBLAS "
        "(apt install libopenblas0)"
    )


def _load_bridge() -> None:
    package = importlib.util.find_spec("scipy_openblas32")
    if package is None or package.origin is None:
        raise FileNotFoundError("scipy-openblas32 is not installed")
    openblas = ctypes.CDLL(str(Path(package.origin).with_name("lib") / "libscipy_openblas.so"))
    # A home folder may be shared by machines with other vector instructions.
    processor = re.search("^(flags|Features).*", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    version = zlib.crc32(_BRIDGE_SOURCE.read_bytes() + str(processor and processor[0]).encode())
    path = paths.cache_dir() / f"blas-{platform.machine()}-{version:08x}.so"
    try:
        bridge = ctypes.CDLL(str(path), os.RTLD_GLOBAL)
    except OSError:
        paths.write_atomically(path, _compile)
        bridge = ctypes.CDLL(str(path), os.RTLD_GLOBAL)
    sgemm = ctypes.cast(openblas.scipy_cblas_sgemm, ctypes.c_void_p)
    ctypes.c_void_p.in_dll(bridge, "mlxrt_sgemm").value = sgemm.value
    ctypes.c_int.in_dll(bridge, "mlxrt_threads").value = openblas.scipy_openblas_get_num_threads()


def _compile(target: Path) -> None:
    flags = ["-O2", "-march=native", "-ffp-contract=fast", "-pthread", "-shared", "-fPIC"]
    command = ["cc", *flags, "-o", str(target), str(_BRIDGE_SOURCE)]
    subprocess.run(command, check=True, capture_output=True, stdin=subprocess.DEVNULL, timeout=60)
