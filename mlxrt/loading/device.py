"""The device that MLX computes on, and its memory."""

import platform
from pathlib import Path

# MLX is imported inside the functions, so that `mlxrt --help` can name the default model.

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_SMALLEST_FREE_POOL = 256 << 20


def default_model() -> str:
    if platform.system() == "Darwin":
        return "mlx-community/Qwen3-4B-Instruct-2507-4bit"
    return "HuggingFaceTB/SmolLM2-135M-Instruct"


def name() -> str:
    import mlx.core as mx

    return str(mx.device_info().get("device_name") or platform.machine())


def is_cpu() -> bool:
    import mlx.core as mx

    return mx.default_device().type == mx.cpu


def is_metal() -> bool:
    import mlx.core as mx

    return not is_cpu() and mx.metal.is_available()


def memory_limit() -> int:
    """The default memory budget: what Metal recommends, or else three quarters of the RAM."""
    import mlx.core as mx
    import psutil

    if is_metal():
        return int(mx.device_info()["max_recommended_working_set_size"])
    return min([psutil.virtual_memory().total, *_container_limits()]) * 3 // 4


def configure(weight_bytes: int, *, wire: bool, budget: int) -> None:
    """Bound MLX's pool of free buffers and, on Metal, keep the loaded weights resident."""
    import mlx.core as mx

    mx.set_cache_limit(max((budget - weight_bytes) // 8, _SMALLEST_FREE_POOL))
    if is_metal():
        # The wired limit must not change under running work. It covers only the weights because
        # wired memory cannot be reclaimed, however short of it macOS gets.
        mx.synchronize()
        mx.set_wired_limit(min(weight_bytes, memory_limit()) if wire else 0)


def _container_limits() -> list[int]:
    texts = [file.read_text().strip() for file in map(Path, _CONTAINER_LIMITS) if file.is_file()]
    return [int(text) for text in texts if text.isdigit()]
