"""Moves a budget's target with the system's memory. Nothing here cuts a reply short.

| Pressure | Evicted at once                 | Models unloaded | Room for newcomers          |
|----------|---------------------------------|-----------------|-----------------------------|
| normal   | old prefixes, if none is spare  |                 | what is spare, or an eighth |
| warning  | all that is idle                | idle a minute   | an eighth of the ceiling    |
| critical | all that is idle                | all idle ones   | none while others run       |
"""

import logging
import time

from mlxrt.memory.budget import Idle, MemoryBudget
from mlxrt.system.pressure import Pressure, Reading

# What is spare is only an estimate, and must not cost a conversation the KV of its last turn.
HEADROOM_SHARE = 8
DEVICE_SHORTAGE_SECONDS = 30.0
# How long a model must have been unused. The pause between an agent's turns does not count.
UNUSED_UNDER_WARNING = 60.0
UNUSED_WHEN_SHORT = 2.0

log = logging.getLogger("mlxrt")


def follow(budget: MemoryBudget, reading: Reading | None) -> bool:
    """Set the target from a reading, and evict what that calls for. Returns whether any went."""
    before = budget.used
    pressure, spare = reading or Reading(Pressure.NORMAL, budget.ceiling)
    if time.monotonic() < budget.device_is_short_until:
        pressure = max(pressure, Pressure.WARNING)
    _note(budget, pressure)

    if pressure is Pressure.NORMAL:
        budget.target = before + spare
        budget.evict(wanted_free=0, up_to=Idle.STALE_PREFIXES)
    else:
        budget.target = 0
        budget.evict(wanted_free=0)
    headroom = 0 if pressure is Pressure.CRITICAL else budget.ceiling // HEADROOM_SHARE
    budget.target = max(budget.target, budget.used + headroom)

    if pressure is Pressure.CRITICAL or _is_crowded(budget):
        budget.arbiter.unload_idle(UNUSED_WHEN_SHORT)
    elif pressure is Pressure.WARNING:
        budget.arbiter.unload_idle(UNUSED_UNDER_WARNING)
    return budget.used < before


def note_device_shortage(budget: MemoryBudget) -> None:
    """The GPU had less than the books say, since other programs use it too."""
    budget.device_is_short_until = time.monotonic() + DEVICE_SHORTAGE_SECONDS
    follow(budget, None)
    budget.arbiter.unload_idle(0)


def _is_crowded(budget: MemoryBudget) -> bool:
    """Whether work fills half of what the weights leave, so that its chunks are getting small."""
    live = budget.used - budget.weights - budget.evictable_bytes
    return live > (budget.ceiling - budget.weights) / 2


def _note(budget: MemoryBudget, pressure: Pressure) -> None:
    if budget.pressure is Pressure.NORMAL and pressure is not Pressure.NORMAL:
        log.warning("the system is short of memory: giving caches back")
    budget.pressure = pressure
