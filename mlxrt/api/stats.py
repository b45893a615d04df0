"""What the engine has done and holds, for dashboards and metrics."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class StepRecord:
    """One forward pass."""

    index: int
    decode_rows: int
    prefill_tokens: int
    draft_tokens: int
    seconds: float


@dataclass
class Totals:
    """Counts since the model was loaded."""

    steps: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    proposed: int = 0
    accepted: int = 0
    preemptions: int = 0
    faults: int = 0


@dataclass(kw_only=True)
class Stats(Totals):
    running: int
    waiting: int
    sessions: int
    memory_limit: int
    memory_target: int  # as much of the limit as the system can spare just now
    memory_pressure: str  # the system's: normal, warning or critical
    weight_bytes: int
    kv_bytes: int
    prefix_bytes: int
    # For a model whose experts are read from disk:
    expert_pool_bytes: int = 0
    expert_hits: int = 0  # how often a layer found an expert in the pool
    expert_misses: int = 0  # and how often it had to wait for the disk
    expert_bytes_read: int = 0
    active_bytes: int
    seconds_since_progress: float
    failure: str | None
    recent: tuple[StepRecord, ...] = field(repr=False)
