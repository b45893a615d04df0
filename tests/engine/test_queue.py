from dataclasses import dataclass

import numpy as np
import pytest

from mlxrt.api.options import PRIORITIES
from mlxrt.engine.queue import MAX_ROWS, JobQueue
from mlxrt.kv.prefix import PrefixIndex
from tests.engine.support import ids, lines_run

IDLE, STREAMING = 512, 64
INTERACTIVE, DEFAULT, BATCH = range(len(PRIORITIES))


@dataclass(eq=False)
class Job:
    length: int
    priority: int = DEFAULT
    streaming: bool = True
    num_computed: int = 0
    keeps_sequence = ended = False
    task = None

    @property
    def prefill_left(self):
        return self.length - self.num_computed

    def chunk(self, limit):
        return min(limit, self.prefill_left)


def scheduled(*jobs):
    queue = JobQueue()
    for job in jobs:
        queue.add(job, job.prefill_left)
    return queue


def step(queue, blocked=None, retire=False):
    while job := queue.pop_next(IDLE):
        if job is blocked:
            queue.put_back(job)
            break
        queue.start(job)
    chunks = queue.chunks(IDLE, STREAMING)
    for job, count in chunks:
        job.num_computed += count
        if retire and not job.prefill_left:
            queue.remove(job)
    return chunks


def test_chunks_are_large_until_a_stream_is_waiting():
    long = Job(4000)
    queue = scheduled(long)
    assert step(queue) == [(long, IDLE)]
    short = Job(10)
    queue.add(short, 10)
    assert step(queue) == [(short, 10), (long, STREAMING - 10)]
    assert step(queue) == [(long, STREAMING)]
    short.streaming = False
    assert step(queue) == [(long, IDLE)]


def test_priority_comes_before_arrival():
    jobs = [Job(IDLE, priority) for priority in (BATCH, DEFAULT, INTERACTIVE)]
    queue = scheduled(*jobs)
    assert [step(queue, retire=True)[0][0] for _ in jobs] == jobs[::-1]


def test_an_endless_run_of_short_urgent_prompts_starves_nobody():
    waiting = [Job(4000), Job(4000, BATCH)]
    queue = scheduled(*waiting)
    for _ in range(400):
        for _ in range(4):
            queue.add(Job(IDLE // 4, INTERACTIVE, streaming=False), IDLE // 4)
        step(queue, retire=True)
    assert [job.prefill_left for job in waiting] == [0, 0]


def test_a_job_without_memory_is_not_overtaken_but_running_ones_go_on():
    running, blocked, later = Job(900, BATCH), Job(100), Job(200)
    queue = scheduled(running)
    step(queue)
    queue.add(blocked, 100)
    queue.add(later, 200)
    assert step(queue, blocked) == [(running, 900 - IDLE)]
    assert queue.running == [running]


def test_a_follower_lends_its_urgency_and_starts_when_the_prefix_is_ready():
    leader, rival, follower = Job(2000, BATCH), Job(5000), Job(1100, INTERACTIVE)
    queue = scheduled(leader)
    step(queue)
    queue.add(rival, 5000)
    queue.add(follower, 1100)
    queue.follow(queue.pop_next(IDLE), leader, 1000)
    assert [step(queue)[0][0] for _ in range(2)] == [leader, follower]


def test_the_victim_is_the_newest_of_the_lowest_priority():
    jobs = [Job(1, priority) for priority in (BATCH, BATCH, INTERACTIVE, DEFAULT)]
    queue = scheduled(*jobs)
    step(queue)
    assert queue.victim() is queue.victim(below=DEFAULT) is jobs[1]
    assert queue.victim(below=BATCH) is None


def test_a_full_batch_still_admits_a_more_urgent_job():
    queue = scheduled(*(Job(1, BATCH) for _ in range(MAX_ROWS + 5)))
    step(queue)
    queue.add(chat := Job(1, INTERACTIVE), 1)
    assert step(queue) == [(chat, 1)]
    assert len(queue.running) == MAX_ROWS + 1


@pytest.mark.parametrize("backlog", [DEFAULT, BATCH])
def test_an_old_backlog_never_passes_an_urgent_job(backlog):
    queue = scheduled(*(Job(300, backlog, streaming=False) for _ in range(1100)))
    for turn in range(600):
        if turn % 50 == 0:
            queue.add(urgent := Job(40, INTERACTIVE, streaming=False), 40)
            assert step(queue, retire=True)[0] == (urgent, 40)
        step(queue, retire=True)


def test_scheduling_grows_linearly_with_requests():
    def drain(count):
        queue = scheduled(*(Job(50 + index * 37 % 400, index % 3) for index in range(count)))
        while len(queue):
            step(queue, retire=True)

    assert lines_run(lambda: drain(1000)) <= 11 * lines_run(lambda: drain(100))


def test_look_up_grows_no_faster_than_requests_or_tokens():
    def fill(count, length):
        index, shared = PrefixIndex(), np.arange(length)
        for item in range(count):
            keys = np.concatenate([shared, ids(item, 20)])
            assert next(index.matches(keys), (length, 0))[0] >= length
            index.insert(keys, item)

    small = lines_run(lambda: fill(100, 10_000))
    assert lines_run(lambda: fill(1000, 10_000)) <= 12 * small
    assert lines_run(lambda: fill(100, 100_000)) <= 2 * small


def test_the_index_agrees_with_a_plain_search():
    rng, index, stored = np.random.default_rng(0), PrefixIndex(), {}
    for _ in range(600):
        keys, item = rng.integers(0, 3, rng.integers(1, 9)), int(rng.integers(30))
        if rng.random() < 0.4:
            index.remove(item)
            stored.pop(item, None)
        else:
            index.insert(keys, item)
            stored[item] = keys
        query = rng.integers(0, 3, 8)
        shared = {i: int(np.cumprod(k == query[: len(k)]).sum()) for i, k in stored.items()}
        found = list(index.matches(query))
        assert sorted(found) == sorted((n, i) for i, n in shared.items() if n)
        assert [n for n, _ in found] == sorted((n for n, _ in found), reverse=True)
