"""What the engine's thread does for the rest of the machine, once a second, busy or idle."""

import time
from collections.abc import Collection

from mlxrt.memory import yielding
from mlxrt.memory.budget import MemoryBudget
from mlxrt.system import device, pressure
from mlxrt.system.awake import Wakefulness

INTERVAL = 1.0
IDLE_SECONDS = 5  # and then freed memory goes back to the system


class Housekeeping:
    def __init__(self) -> None:
        self._wakefulness = Wakefulness()
        self._last_run = time.monotonic()
        self._last_work: float | None = None  # None once it has tidied up after that

    @property
    def seconds_until_due(self) -> float:
        return max(self._last_run + INTERVAL - time.monotonic(), 0.0)

    @property
    def has_tidied_up(self) -> bool:
        return self._last_work is None

    def note_work(self) -> None:
        self._last_work = time.monotonic()

    def run(self, budgets: Collection[MemoryBudget]) -> None:
        now = time.monotonic()
        has_worked = self._last_work is not None and self._last_work > self._last_run
        self._last_run = now
        if has_worked:
            self._wakefulness.hold()
        else:
            self._wakefulness.release()

        reading = pressure.read()
        evictions = [yielding.follow(budget, reading) for budget in budgets]
        is_short = reading is not None and reading.pressure is not pressure.Pressure.NORMAL
        has_gone_idle = self._last_work is not None and now - self._last_work >= IDLE_SECONDS
        if has_gone_idle:
            self._last_work = None
        if has_gone_idle or is_short or any(evictions):
            device.release_free_memory()
