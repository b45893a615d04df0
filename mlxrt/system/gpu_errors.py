"""Tells the device's own failures, which are no request's fault, from other errors."""

from enum import Enum

from mlxrt.errors import EngineFailure


class GpuError(Enum):
    """Each with the words by which Metal, or MLX's allocator, reports it."""

    IGNORED = ("SubmissionsIgnored", "Ignored (for causing prior")
    OUT_OF_MEMORY = ("Insufficient Memory", "ErrorOutOfMemory", "malloc] ", "std::bad_alloc")
    TIMEOUT = ("GPU Timeout", "ErrorTimeout", "Impacting Interactivity", "ImpactingInteractivity")


def kind_of(error: BaseException | None) -> GpuError | None:
    """MLX raises them as `RuntimeError`s, which ours may wrap."""
    if error is None:
        return None
    if isinstance(error, MemoryError):
        return GpuError.OUT_OF_MEMORY
    if isinstance(error, RuntimeError):
        for kind in GpuError:
            if any(words in str(error) for words in kind.value):
                return kind
    return kind_of(error.__cause__)


def raise_if_ignored(error: BaseException) -> None:
    if kind_of(error) is GpuError.IGNORED:
        raise EngineFailure(
            "macOS ignores this process's GPU work after earlier errors; start it again"
        ) from error
