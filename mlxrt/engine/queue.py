"""Who is admitted, whose prompt is fed next, and who gives way. No arrays here.

Each job gets a deadline on a clock that ticks once per prompt token served: now, plus a multiple
of its own work, plus a delay for its priority. Earliest deadline first lets short and urgent
prompts pass long ones, and since deadlines stand still while the clock runs, nobody starves.
"""

import heapq
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

PRIORITY_DELAYS = (0, 16_384, 131_072)
WORK_WEIGHT = 4
MAX_ROWS = 64


class Job(Protocol):
    @property
    def priority(self) -> int:
        """An index into PRIORITIES."""

    @property
    def paced(self) -> bool:
        """Whether somebody waits for each of its tokens."""

    @property
    def fed(self) -> int:
        """How many of its tokens are in its cache."""

    @property
    def unread(self) -> int:
        """How many tokens are left to prefill; none while it decodes."""

    def chunk(self, limit: int) -> int:
        """How many of those its next segment would take, given room for `limit`."""


J = TypeVar("J", bound=Job)


@dataclass(frozen=True)
class Follow(Generic[J]):
    """Wait until `leader` has been fed the `length` tokens that both prompts start with."""

    leader: J
    length: int


Deadline = tuple[int, int]  # the clock, then the order of arrival


class Scheduler(Generic[J]):
    def __init__(self) -> None:
        self.running: list[J] = []
        self._deadlines: dict[J, Deadline] = {}
        self._queue: list[tuple[Deadline, J]] = []
        self._followers: dict[J, dict[J, int]] = {}
        self._clock = 0
        self._arrivals = itertools.count()

    def __len__(self) -> int:
        return len(self._deadlines)

    def add(self, job: J, work: int) -> None:
        """Queue a job that has about `work` tokens to prefill."""
        due = self._clock + WORK_WEIGHT * work + PRIORITY_DELAYS[job.priority]
        self._deadlines[job] = (due, next(self._arrivals))
        self._enqueue(job)

    def remove(self, job: J) -> None:
        """Forget a job. Its place in the queue, if any, is skipped when it comes up."""
        self._deadlines.pop(job, None)
        if job in self.running:
            self.running.remove(job)
        for follower in self._followers.pop(job, ()):
            self._enqueue(follower)

    def admit(self, chunk: int, start: Callable[[J], bool | Follow[J]]) -> None:
        """Offer waiting jobs to `start`, in order, until a chunk's worth of work is ahead.

        `start` says whether the job could start. One that could not holds up those behind it,
        or small jobs would take every byte that is freed and a large one would never run.
        """
        self._release_followers()
        while self._queue:
            deadline, job = entry = heapq.heappop(self._queue)
            if self._deadlines.get(job) != deadline:
                continue
            started = self._has_turn(job, chunk) and start(job)
            if isinstance(started, Follow):
                self._followers.setdefault(started.leader, {})[job] = started.length
            elif job not in self._deadlines:
                continue  # `start` ended it
            elif started:
                self.running.append(job)
            else:
                heapq.heappush(self._queue, entry)
                return

    def chunks(self, idle_chunk: int, paced_chunk: int) -> list[tuple[J, int]]:
        """The prefill segments of the next step."""
        streaming = any(job.paced and not job.unread for job in self.running)
        limit = paced_chunk if streaming else idle_chunk
        chunks, taken = [], 0
        for job in sorted((job for job in self.running if job.unread), key=self._urgency):
            if taken >= limit:
                break
            count = job.chunk(limit - taken)
            completes = count == job.unread
            chunks.append((job, count))
            taken += count
            if completes and job.paced:
                limit = paced_chunk  # its first token waits for the rest of this step
        self._clock += taken
        return chunks

    def victim(self, below: int = -1) -> J | None:
        """The running job to preempt: the newest of the lowest priority, if that is `below`."""
        candidates = [job for job in reversed(self.running) if job.priority > below]
        return max(candidates, key=lambda job: job.priority, default=None)

    def _has_turn(self, job: J, chunk: int) -> bool:
        deadline = self._deadlines[job]
        rows = sum(other.priority <= job.priority for other in self.running)
        ahead = sum(o.unread for o in self.running if self._deadlines[o] < deadline)
        return rows < MAX_ROWS and ahead < chunk

    def _urgency(self, job: J) -> Deadline:
        """A leader is as urgent as the most urgent job that waits for it."""
        waiting = (self._deadlines.get(follower) for follower in self._followers.get(job, ()))
        return min([self._deadlines[job], *filter(None, waiting)])

    def _release_followers(self) -> None:
        for leader, followers in list(self._followers.items()):
            for follower in [job for job, length in followers.items() if leader.fed >= length]:
                del followers[follower]
                self._enqueue(follower)
            if not followers:
                del self._followers[leader]

    def _enqueue(self, job: J) -> None:
        if job in self._deadlines:
            heapq.heappush(self._queue, (self._deadlines[job], job))
