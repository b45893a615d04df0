"""How short of memory the system is, and how much more it can spare."""

import ctypes
import logging
import platform
from contextlib import suppress
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

# The system keeps this share of its memory for the other programs, up to a limit.
_RESERVE_SHARE = 8
_LARGEST_RESERVE = 4 << 30
# Of cgroups 2 and 1: the file with the limit, and the line of `memory.stat` with what is in use.
_CGROUPS = (
    ("/sys/fs/cgroup/memory.max", "anon"),
    ("/sys/fs/cgroup/memory/memory.limit_in_bytes", "total_rss"),
)
_MACOS_LEVEL = b"kern.memorystatus_vm_pressure_level"

log = logging.getLogger("mlxrt")


class Pressure(IntEnum):
    """The values are macOS's."""

    NORMAL = 1
    WARNING = 2
    CRITICAL = 4


class Reading(NamedTuple):
    pressure: Pressure
    spare: int  # bytes; negative if the system has less than its reserve


class Memory(NamedTuple):
    total: int
    available: int


def read() -> Reading | None:
    """None if the system does not say, which must hold nothing back."""
    try:
        total, available = memory()
        reserve = min(total // _RESERVE_SHARE, _LARGEST_RESERVE)
        if platform.system() == "Darwin":
            # There, `available` leaves out all that could be compressed, so it proves no shortage.
            pressure = Pressure(_sysctl(_MACOS_LEVEL))
        elif available < reserve // 4:
            pressure = Pressure.CRITICAL
        elif available < reserve // 2:
            pressure = Pressure.WARNING
        else:
            pressure = Pressure.NORMAL
    except (OSError, ValueError, LookupError) as error:
        log.debug("cannot read the system's memory: %r", error)
        return None
    return Reading(pressure, available - reserve)


def memory() -> Memory:
    """The machine's, or its container's if that has less."""
    import psutil

    machine = psutil.virtual_memory()
    total = machine.total
    available = machine.available
    for limit_file, in_use in _CGROUPS:
        with suppress(OSError, ValueError, KeyError):  # absent, or without a limit
            limit = int(Path(limit_file).read_text())
            total = min(total, limit)
            lines = Path(limit_file).with_name("memory.stat").read_text().splitlines()
            counts = dict(line.split() for line in lines)
            available = min(available, limit - int(counts[in_use]))
    return Memory(total, available)


def release_heap() -> None:
    """glibc keeps freed memory for the process until it is told otherwise."""
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    if trim:
        trim(0)


def _sysctl(name: bytes) -> int:
    value = ctypes.c_int()
    size = ctypes.c_size_t(ctypes.sizeof(value))
    libc = ctypes.CDLL(None, use_errno=True)
    failed = libc.sysctlbyname(
        name, ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t(0)
    )
    if failed:
        raise OSError(ctypes.get_errno(), f"sysctl {name.decode()} failed")
    return value.value
