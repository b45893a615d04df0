import sys
from dataclasses import dataclass

import numpy as np

from mlxrt.api.options import PRIORITIES
from mlxrt.api.stats import StepRecord
from mlxrt.engine.chunk_size import MAX_CHUNK, MIN_CHUNK, Pacing
from mlxrt.engine.queue import MAX_ROWS, Follow, Scheduler
from mlxrt.kv.prefix import PrefixIndex
from tests.engine.support import greedy, held_engine, ids, steps_since

IDLE, PACED = 512, 64
INTERACTIVE, DEFAULT, BATCH = range(len(PRIORITIES))


@dataclass(eq=False)
class Job:
    length: int
    priority: int = DEFAULT
    paced: bool = True
    fed: int = 0

    @property
    def unread(self):
        return self.length - self.fed

    def chunk(self, limit):
        return min(limit, self.unread)


def scheduled(*jobs):
    scheduler = Scheduler()
    for job in jobs:
        scheduler.add(job, job.unread)
    return scheduler


def step(scheduler, start=lambda job: True, retire=False):
    scheduler.admit(IDLE, start)
    chunks = scheduler.chunks(IDLE, PACED)
    for job, count in chunks:
        job.fed += count
        if retire and not job.unread:
            scheduler.remove(job)
    return chunks


def test_chunks_are_large_until_a_stream_is_waiting():
    long = Job(4000)
    scheduler = scheduled(long)
    assert step(scheduler) == [(long, IDLE)]
    short = Job(10)
    scheduler.add(short, 10)
    assert step(scheduler) == [(short, 10), (long, PACED - 10)]
    assert step(scheduler) == [(long, PACED)]
    short.paced = False
    assert step(scheduler) == [(long, IDLE)]


def test_priority_comes_before_arrival():
    jobs = [Job(IDLE, priority) for priority in (BATCH, DEFAULT, INTERACTIVE)]
    scheduler = scheduled(*jobs)
    assert [step(scheduler, retire=True)[0][0] for _ in jobs] == jobs[::-1]


def test_an_endless_run_of_short_urgent_prompts_starves_nobody():
    waiting = [Job(4000), Job(4000, BATCH)]
    scheduler = scheduled(*waiting)
    for _ in range(400):
        for _ in range(4):
            scheduler.add(Job(IDLE // 4, INTERACTIVE, paced=False), IDLE // 4)
        step(scheduler, retire=True)
    assert [job.unread for job in waiting] == [0, 0]


def test_a_job_without_memory_is_not_overtaken_but_running_ones_go_on():
    running, blocked, later = Job(900, BATCH), Job(100), Job(200)
    scheduler = scheduled(running)
    step(scheduler)
    scheduler.add(blocked, 100)
    scheduler.add(later, 200)
    assert step(scheduler, start=lambda job: job is not blocked) == [(running, 900 - IDLE)]
    assert scheduler.running == [running]


def test_a_follower_lends_its_urgency_and_starts_when_the_prefix_is_ready():
    leader, rival, follower = Job(2000, BATCH), Job(5000), Job(1100, INTERACTIVE)
    scheduler = scheduled(leader)

    def start(job):
        return Follow(leader, 1000) if job is follower and leader.fed < 1000 else True

    step(scheduler)
    scheduler.add(rival, 5000)
    scheduler.add(follower, 1100)
    assert [step(scheduler, start)[0][0] for _ in range(2)] == [leader, follower]


def test_the_victim_is_the_newest_of_the_lowest_priority():
    jobs = [Job(1, priority) for priority in (BATCH, BATCH, INTERACTIVE, DEFAULT)]
    scheduler = scheduled(*jobs)
    step(scheduler)
    assert scheduler.victim() is scheduler.victim(below=DEFAULT) is jobs[1]
    assert scheduler.victim(below=BATCH) is None


def test_a_full_batch_still_admits_a_more_urgent_job():
    scheduler = scheduled(*(Job(1, BATCH) for _ in range(MAX_ROWS + 5)))
    step(scheduler)
    scheduler.add(chat := Job(1, INTERACTIVE), 1)
    assert step(scheduler) == [(chat, 1)]
    assert len(scheduler.running) == MAX_ROWS + 1


def test_chunks_follow_measured_step_times():
    def sizes(decode_seconds, token_seconds):
        pacing = Pacing()
        pacing.observe(StepRecord(0, 1, 0, 0, decode_seconds))
        pacing.observe(StepRecord(1, 0, 100, 0, 100 * token_seconds))
        return pacing.idle_chunk, pacing.paced_chunk

    assert sizes(2**-5, 2**-8) == (256, 64)
    assert sizes(2**-5, 2**-7) == (128, 32)
    assert sizes(0.001, 1e-6)[0] == MAX_CHUNK
    assert sizes(0.1, 10) == (MIN_CHUNK, MIN_CHUNK)


def lines_run(work):
    """A count of executed lines stands in for time, and does not depend on the machine."""
    count = 0

    def trace(*_):
        nonlocal count
        count += 1
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(previous)
    return count


def test_scheduling_grows_linearly_with_requests():
    def drain(count):
        scheduler = scheduled(*(Job(50 + index * 37 % 400, index % 3) for index in range(count)))
        while len(scheduler):
            step(scheduler, retire=True)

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


def test_a_stream_keeps_moving_and_a_short_prompt_passes_a_long_one(model):
    stream = model.stream("hello", **greedy(3000))
    next(stream)
    with held_engine():
        before = model.stats()
        long, short = (model.stream(ids(n, n), **greedy(1)) for n in (4000, 10))
    long.result()
    stream.close()
    steps = [step for step in steps_since(model, before) if step.prefill_tokens]
    assert short.result().timing.total < long.result().timing.total
    assert len(steps) >= 8
    assert all(step.decode_rows for step in steps)
