"""The order of jobs: who starts next, whose prompt is fed next, and who gives way.

Each job gets a deadline on a clock that ticks once per prompt token served: now, plus a multiple
of its own work, plus a delay for its priority. Earliest deadline first lets short and urgent
prompts pass long ones, and since deadlines stand still while the clock runs, nobody starves.
A priority's delay begins anew whenever one of its jobs starts, so that an old backlog comes due
a job at a time, and never passes an urgent request all at once.
"""

import heapq
import itertools
from typing import NamedTuple

from mlxrt.engine.job import Job
from mlxrt.engine.plan import ScheduledChunk

PRIORITY_DELAYS = (0, 16_384, 131_072)
WORK_WEIGHT = 4
MAX_ROWS = 64

Deadline = tuple[int, int]  # the clock, then the order of arrival


class _Follower(NamedTuple):
    length: int  # of the prefix that it waits for
    deadline: Deadline
    job: Job


class JobQueue:
    def __init__(self) -> None:
        self.running: list[Job] = []
        self._deadlines: dict[Job, Deadline] = {}
        self._waiting: list[list[tuple[Deadline, Job]]] = [[] for _ in PRIORITY_DELAYS]
        self._not_before = [0 for _ in PRIORITY_DELAYS]
        self._followers: dict[Job, list[_Follower]] = {}  # heaps, by leader
        self._lent: dict[Job, Deadline] = {}  # leaders' deadlines, counting their followers'
        self._clock = 0
        self._arrivals = itertools.count()

    def __len__(self) -> int:
        return len(self._deadlines)

    def add(self, job: Job, work: int) -> None:
        """Queue a job that has about `work` tokens to prefill."""
        self._set_deadline(job, work)
        self._enqueue(job)

    def add_running(self, job: Job) -> None:
        """Take a job that does not wait its turn to start."""
        self._set_deadline(job, job.prefill_left)
        self.running.append(job)

    def remove(self, job: Job) -> None:
        """Forget a job. Its place among the waiting, if any, is skipped when it comes up."""
        self._deadlines.pop(job, None)
        if job in self.running:
            self.running.remove(job)
        self._lent.pop(job, None)
        for follower in self._followers.pop(job, ()):
            self._enqueue(follower.job)

    def pop_next(self, chunk: int) -> Job | None:
        """The next job to start, unless a `chunk` of more urgent work is running already.

        The caller must `start` it, have it `follow` another, `put_back` or `remove` it.
        """
        self._release_followers()
        heads = [job for job in map(self._head, self._waiting) if job and self._has_row(job)]
        if not heads:
            return None
        job = min(heads, key=self._due)
        due = self._due(job)
        ahead = (each for each in self._prefilling() if self._deadlines[each] < due)
        if sum(each.prefill_left for each in ahead) >= chunk:
            return None
        heapq.heappop(self._waiting[job.priority])
        return job

    def start(self, job: Job) -> None:
        self._deadlines[job] = self._due(job)
        self._not_before[job.priority] = self._clock + PRIORITY_DELAYS[job.priority]
        self.running.append(job)

    def follow(self, job: Job, leader: Job, length: int) -> None:
        """Have `job` wait until `leader` has computed the `length` tokens that both start with."""
        follower = _Follower(length, self._deadlines[job], job)
        heapq.heappush(self._followers.setdefault(leader, []), follower)
        self._lent[leader] = min(self._due(job), self._urgency(leader))

    def put_back(self, job: Job) -> None:
        self._enqueue(job)

    def chunks(self, idle_chunk: int, streaming_chunk: int) -> list[ScheduledChunk]:
        """Share out the next step's prompt tokens: fewer if a stream has to wait for them."""
        streaming = any(job.streaming and not job.prefill_left for job in self.running)
        limit = streaming_chunk if streaming else idle_chunk
        chunks = []
        taken = 0
        for job in sorted(self._prefilling(), key=self._urgency):
            if taken >= limit:
                break
            length = job.chunk(limit - taken)
            chunks.append(ScheduledChunk(job, length))
            taken += length
            if length == job.prefill_left and job.streaming:
                limit = streaming_chunk  # its first token waits for the rest of this step
        self._clock += taken
        return chunks

    def victim(self, below: int = -1) -> Job | None:
        """The running job to preempt: the newest of the lowest priority, if that is `below`."""
        jobs = [job for job in reversed(self.running) if not (job.keeps_sequence or job.ended)]
        lower = [job for job in jobs if job.priority > below]
        return max(lower, key=lambda job: job.priority, default=None)

    def _prefilling(self) -> list[Job]:
        return [job for job in self.running if job.prefill_left and not (job.ended or job.task)]

    def _set_deadline(self, job: Job, work: int) -> None:
        due = self._clock + WORK_WEIGHT * work + PRIORITY_DELAYS[job.priority]
        self._deadlines[job] = (due, next(self._arrivals))

    def _due(self, job: Job) -> Deadline:
        due, arrival = self._deadlines[job]
        return max(due, self._not_before[job.priority]), arrival

    def _head(self, waiting: list[tuple[Deadline, Job]]) -> Job | None:
        while waiting:
            deadline, job = waiting[0]
            if self._deadlines.get(job) == deadline:
                return job
            heapq.heappop(waiting)  # it has been removed since
        return None

    def _has_row(self, job: Job) -> bool:
        return sum(other.priority <= job.priority for other in self.running) < MAX_ROWS

    def _urgency(self, job: Job) -> Deadline:
        """A leader is as urgent as the most urgent job that waits for it."""
        return self._lent.get(job, self._deadlines[job])

    def _release_followers(self) -> None:
        for leader, followers in list(self._followers.items()):
            while followers and followers[0].length <= leader.num_computed:
                self._enqueue(heapq.heappop(followers).job)
            if not followers:
                del self._followers[leader], self._lent[leader]

    def _enqueue(self, job: Job) -> None:
        if job in self._deadlines:
            heapq.heappush(self._waiting[job.priority], (self._deadlines[job], job))
