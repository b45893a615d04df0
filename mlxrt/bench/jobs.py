"""The requests that a side is given, and the record of how it answered them."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from mlxrt.errors import GenerationError

OUT_OF_TIME = "out of time; raise --minutes, or name it with --only"


class Skipped(Exception):
    """This model or machine cannot do that work, which is no fault."""


@dataclass(frozen=True)
class BenchRequest:
    """A request for exactly `count` tokens, greedy unless `options` say otherwise."""

    prompt: list[Any]  # token ids; messages where a server may get it
    count: int
    options: dict[str, Any] = field(default_factory=dict)
    after: tuple[int, int] | None = None  # sent once that job has produced that many tokens
    continues: bool = False  # that job's prompt and reply come before this prompt
    system: int = 0  # the length of the system prompt
    awaits: tuple[int, ...] = ()  # sent once those jobs are complete
    pause: float = 0  # and, to a server, this many seconds later


@dataclass
class Trace:
    """`times` has each token's arrival. A side that sees only text leaves `tokens` empty."""

    prompt: list[Any]
    sent: float = field(default_factory=time.perf_counter)
    tokens: list[int] = field(default_factory=list)
    times: list[float] = field(default_factory=list)
    cached: int = 0
    proposed: int = 0
    accepted: int = 0
    computed: int | None = None  # prompt tokens that a server says it did not find cached

    def receive(self, tokens: Sequence[int]) -> None:
        self.times += [time.perf_counter()] * len(tokens)
        self.tokens += tokens


@dataclass
class Round:
    """What the driving thread did between two rounds of tokens."""

    tokens: int
    ops: int
    seconds: float


class Run:
    """One side's pass over the jobs."""

    def __init__(self, jobs: Sequence[BenchRequest]) -> None:
        self.jobs = jobs
        self.traces: dict[int, Trace] = {}
        self.steps: list[Round] = []
        self.kv_bytes = 0  # the most that running requests held, by the side's own account
        self._unsent = list(range(len(jobs)))

    def due(self) -> Iterator[tuple[BenchRequest, Trace]]:
        """The jobs to send now. Arrivals follow tokens, not the clock, so any machine suits."""
        for index in list(self._unsent):
            job = self.jobs[index]
            prompt = job.prompt
            if not all(self._has(other, self.jobs[other].count) for other in job.awaits):
                continue
            if job.after:
                if not self._has(*job.after):
                    continue
                if job.continues:
                    earlier = self.traces[job.after[0]]
                    prompt = earlier.prompt + earlier.tokens + prompt
            self._unsent.remove(index)
            self.traces[index] = Trace(prompt)
            yield job, self.traces[index]

    def sample_kv(self, trace: Trace, read: Callable[[], int]) -> None:
        """Call it when `trace` has a new token. It reads seldom, so that it costs no time."""
        if len(trace.times) % 32 == 1 and trace is self.traces.get(len(self.jobs) - 1):
            self.kv_bytes = max(self.kv_bytes, read())

    def produced(self) -> int:
        return sum(len(trace.times) for trace in self.traces.values())

    def _has(self, index: int, count: int) -> bool:
        return index in self.traces and len(self.traces[index].times) >= count


Side = Callable[[Run], None]


def perform(label: str, side: Side, jobs: Sequence[BenchRequest]) -> Run:
    side(run := Run(jobs))
    produced = run.produced()
    if produced != (wanted := sum(job.count for job in jobs)):
        raise GenerationError(f"{label} produced {produced} tokens, not {wanted}")
    return run
