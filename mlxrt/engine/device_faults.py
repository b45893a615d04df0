"""What to do when the device fails: give back memory, and try again with less at a time."""

from mlxrt.memory import yielding
from mlxrt.memory.budget import MemoryBudget
from mlxrt.system import device, gpu_errors

MAX_IN_A_ROW = 5  # enough for the largest chunk to shrink to the smallest


class DeviceFaults:
    def __init__(self, budget: MemoryBudget) -> None:
        self._budget = budget
        self._in_a_row = 0

    def is_worth_a_retry(self, error: BaseException) -> bool:
        """Whether the device is to blame, and may yet recover. Raises if it never will."""
        gpu_errors.raise_if_ignored(error)
        kind = gpu_errors.kind_of(error)
        if kind is None:
            return False
        if kind is gpu_errors.GpuError.OUT_OF_MEMORY:
            yielding.note_device_shortage(self._budget)
            device.release_free_memory()
        self._in_a_row += 1
        return self._in_a_row <= MAX_IN_A_ROW

    def note_success(self) -> None:
        self._in_a_row = 0
