"""The device that MLX computes on, and its memory."""

import os
import platform

from mlxrt.system import pressure

# MLX is imported inside the functions, so that `mlxrt --help` can name the default model.

# Keys of the settings file, and the variables that MLX reads when it first opens the GPU.
BUFFER_LIMITS = {
    "max_ops_per_buffer": "MLX_MAX_OPS_PER_BUFFER",
    "max_mb_per_buffer": "MLX_MAX_MB_PER_BUFFER",
}
# With other head sizes, Metal may attend to a long run of queries without its fused kernel.
FUSED_HEAD_SIZES = frozenset({64, 72, 80, 96, 128})
_SMALLEST_FREE_POOL = 256 << 20
# The share of Metal's recommended working set at which MLX itself starts to free buffers.
_WORKING_SET_SHARE = 0.95
# Weights of this share of the RAM compete with the other programs, and macOS would page them out.
_PAGED_SHARE = 0.5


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


def has_cpu_settings() -> bool:
    """Should passes run as suits a CPU? `MLXRT_METAL_SETTINGS=1` runs them as on a Mac."""
    return is_cpu() and os.environ.get("MLXRT_METAL_SETTINGS") != "1"


def is_metal() -> bool:
    import mlx.core as mx

    return not is_cpu() and mx.metal.is_available()


def memory_limit() -> int:
    """The default memory budget: nearly what Metal recommends, or three quarters of the RAM."""
    import mlx.core as mx

    if is_metal():
        return int(int(mx.device_info()["max_recommended_working_set_size"]) * _WORKING_SET_SHARE)
    return pressure.memory().total * 3 // 4


def release_free_memory() -> None:
    """Hand the system all that has been freed. MLX's pool of buffers can hold gigabytes."""
    import mlx.core as mx

    mx.clear_cache()
    pressure.release_heap()


def configure(weight_bytes: int, *, wire: bool, budget: int) -> None:
    """Bound MLX's pool of free buffers and, on Metal, wire weights that would be paged."""
    import mlx.core as mx

    # The pool serves a buffer only for its own size. On a CPU, malloc reuses the rest for any.
    share = 0 if has_cpu_settings() else (budget - weight_bytes) // 8
    mx.set_cache_limit(max(share, _SMALLEST_FREE_POOL))
    if is_metal():
        mx.synchronize()  # the wired limit must not change under running work
        # A lower limit unwires buffers in no order, so dead ones must go before it is set.
        mx.clear_cache()
        mx.set_wired_limit(_bytes_to_wire(weight_bytes) if wire else 0)
        # Not a cap: beyond it MLX empties its pool, and stops running ahead of the device.
        mx.set_memory_limit(max(budget, memory_limit()))


def _bytes_to_wire(weight_bytes: int) -> int:
    """Freeing caches under a wired limit is reported to panic macOS, so caches get none."""
    import mlx.core as mx

    if weight_bytes < _PAGED_SHARE * int(mx.device_info()["memory_size"]):
        return 0
    return min(weight_bytes, memory_limit())
