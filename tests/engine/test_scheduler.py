"""Scheduling, preemption and eviction, in the real loop on a model that only counts tokens."""

from types import SimpleNamespace

import mlx.core as mx
import pytest

from mlxrt.api.options import PRIORITIES
from mlxrt.engine import loop
from mlxrt.engine.chunk_size import ChunkSizer
from mlxrt.engine.footprint import Footprint, step_bytes
from mlxrt.engine.job import Job
from mlxrt.engine.sessions import HeldSession, SessionJob
from mlxrt.errors import OutOfMemory
from mlxrt.forward.segment import Output
from mlxrt.kv.layout import ArraySpec, KVLayout, LayerCache
from mlxrt.kv.store import Store
from mlxrt.memory.budget import MemoryBudget
from mlxrt.memory.ledger import Ledger
from mlxrt.memory.prefix_cache import RECENT_PREFIXES
from mlxrt.memory.sequence import SequenceState
from mlxrt.speculation.speculator import Speculator
from tests.engine.support import GREEDY, ids, lines_run


@pytest.fixture(autouse=True)
def _stepped_by_hand(monkeypatch):
    monkeypatch.setattr(loop, "engine_thread", lambda: SimpleNamespace(engines=[]))


class Counter:
    vocab_size = layer_count = 1
    bytes_per_trace = trace_count = 0

    def __init__(self, per_token):
        self.store = Store(
            KVLayout([LayerCache((ArraySpec(1, 8, mx.float32),) * 2)]), batches=False
        )
        self.scratch_bytes = lambda tokens, *others: per_token * tokens

    def run(self, segments, tokens, taps):
        self.store.prepare({each.cache: each.length for each in segments}, [])
        for each in segments:
            each.cache.length += each.length
        return Output(mx.zeros((sum(each.logits for each in segments), 1)), {}, [])


class Counted(Job):
    ended, outcome, cached, tokens_left = False, None, None, 0

    def finish(self, reason):
        self.ended, self.outcome = True, reason

    fail = finish

    def on_start(self):
        self.cached = self.num_computed if self.cached is None else self.cached

    def on_token(self, drawn):
        self.tokens_left -= 1


class Rig:
    """An engine whose budget holds sequences of the given lengths, and their smallest step."""

    def __init__(self, *lengths, scratch_per_token=1, share=False):
        model = Counter(scratch_per_token)
        self.ledger = ledger = Ledger(model, 0)
        steps = step_bytes(ledger, [Footprint()] * len(lengths), lengths)
        self.budget = MemoryBudget(sum(map(ledger.sequence_bytes, lengths)) + steps)
        self.engine = loop.Engine(
            model,
            SimpleNamespace(end_tokens=frozenset()),
            self.budget,
            ledger,
            Speculator(model, "counter", "off"),
            self.budget.arbiter.join(),
            sizer=ChunkSizer(256),
            shares_prefixes=share,
        )
        self.scheduler, self.totals = self.engine._scheduler, self.engine._totals
        self.plans = []
        schedule = self.scheduler.schedule

        def watched():
            self.plans.append(schedule())
            self.used = self.budget.used
            return self.plans[-1]

        self.scheduler.schedule = watched

    def add(self, prompt, count=1, priority="default"):
        job = Counted(SequenceState(list(prompt), self.ledger.store.new()))
        job.tokens_left, job.priority = count, PRIORITIES.index(priority)
        job.sampler = self.engine._samplers.take(GREEDY)
        job.sampler.begin(job.tokens)
        self.scheduler.add(job)
        return job

    def step(self):
        self.engine.advance()
        assert self.used <= self.budget.ceiling and not self.totals.faults
        return self.plans.pop()

    def drain(self):
        plans = []
        while len(self.scheduler):
            plans.append(self.step())
            assert len(plans) < 5000
        return plans


def test_a_plan_has_every_decoding_row_and_then_chunks():
    rig = Rig(1024, 1024, 1024)
    going, ending = rig.add(ids(1, 9), 5), rig.add(ids(2, 9), 1)
    assert rig.step().chunks == [(going, 9), (ending, 9)]
    long = rig.add(ids(3, 600))
    plan = rig.step()
    assert (plan.decoding, plan.sampling_only, plan.chunks) == ([going], [ending], [(long, 256)])


def test_jobs_that_do_not_fit_wait_their_turn():
    rig = Rig(256, 256)
    jobs = [rig.add(ids(seed, 200), 40) for seed in range(5)]
    assert max(len(plan.decoding) for plan in rig.drain()) == 2
    assert ([job.generated for job in jobs], rig.totals.preemptions) == ([40] * 5, 0)


def test_growth_preempts_the_lowest_priority_which_then_resumes():
    rig = Rig(256, 256)
    batch, urgent = rig.add(ids(1, 9), 300, "batch"), rig.add(ids(2, 9), 300, "interactive")
    while not urgent.ended:
        rig.step()
    assert (rig.totals.preemptions, batch.ended) == (1, False)
    rig.drain()
    assert (batch.generated, urgent.generated) == (300, 300)


def test_an_urgent_newcomer_preempts_but_an_equal_one_waits():
    rig = Rig(512)
    running = rig.add(ids(1, 400), 50)
    rig.step()
    rig.add(ids(2, 400))
    assert [job for job, _ in rig.step().chunks] == [running]
    urgent = rig.add(ids(3, 400), priority="interactive")
    assert (rig.step().chunks[0].job, rig.totals.preemptions) == (urgent, 1)


def test_what_can_never_fit_ends_and_holds_up_nobody():
    rig = Rig(256)
    endless, huge = rig.add(ids(1, 9), 999), rig.add(ids(2, 300))
    later = rig.add(ids(3, 9), 1, "batch")
    rig.drain()
    assert (endless.outcome, len(endless.tokens), later.generated) == ("length", 256, 1)
    assert isinstance(huge.outcome, OutOfMemory)


def test_the_least_recently_used_prefix_is_evicted_but_never_the_one_matched():
    rig = Rig(128, 128)

    def cached(first):
        job = rig.add([first, *ids(first, 99)])
        rig.drain()
        return job.cached

    assert [cached(first) for first in (5, 6, 5, 7, 5, 6)] == [0, 0, 99, 0, 99, 0]


@pytest.mark.parametrize("length", [500, 29_000])
def test_conversations_that_fit_together_never_evict_each_other(length):
    rig = Rig(length + 200, length + 200, scratch_per_token=length // 4)
    chats = [[first, *ids(first, length)] for first in (1, 2)]
    for turn in range(4):
        for chat in chats:
            job = rig.add(chat + ids(turn, 30), 2)
            rig.drain()
            assert job.cached == (len(chat) if turn else 0)
            chat[:] = job.tokens[:-1]  # the last was never fed


def test_a_chunk_shrinks_for_recent_prefixes_but_not_for_stale_ones():
    def first_chunk(prefixes):
        rig = Rig(*[128] * prefixes, 1024, scratch_per_token=64)
        for first in range(prefixes):
            rig.add([first, *ids(first, 99)])
            rig.drain()
        rig.add([99, *ids(0, 999)])
        return rig.step().chunks[0].length, len(rig.engine.prefix_cache)

    assert first_chunk(RECENT_PREFIXES) == (16, RECENT_PREFIXES)
    assert first_chunk(RECENT_PREFIXES + 5) == (256, RECENT_PREFIXES + 3)


def test_a_session_shares_the_plan_and_is_refused_rather_than_queued():
    rig = Rig(512, 128)
    request = rig.add(ids(1, 9), 9)
    rig.step()
    session, large = (
        SessionJob(HeldSession(ids(n, n), rig.ledger.store.new())) for n in (400, 600)
    )
    with pytest.raises(OutOfMemory, match="session of 600 tokens"):
        rig.engine._admission.start_call([large])
    rig.engine._admission.start_call([session])
    plan = rig.step()
    assert (plan.decoding, plan.chunks[0].job) == ([request], session)


def test_a_blocked_prompt_is_not_matched_again_at_every_step(monkeypatch):
    rig = Rig(512)
    rig.add(ids(1, 200), 40)
    rig.step()
    rig.add(ids(2, 400))
    rig.step()
    monkeypatch.setattr(rig.engine.prefix_cache, "match", None)
    assert all(rig.step().decoding for _ in range(20))


def test_a_step_costs_the_same_however_many_wait_or_are_cached():
    def cost(count):
        rig = Rig(*[128] * (count + 8))
        for seed in range(2 * count):
            rig.add([1, 2, 3, *ids(seed, 60)], 2)
        while len(rig.scheduler) > count:
            rig.step()
        return lines_run(lambda: [rig.step() for _ in range(10)])

    assert cost(600) <= 1.2 * cost(100)


def test_branches_that_fit_only_by_sharing_run_together():
    rig, prefix = Rig(4096, 4096, share=True), ids(0, 3000)
    jobs = [rig.add(prefix + ids(seed, 9), 200) for seed in range(1, 7)]
    assert max(len(plan.decoding) for plan in rig.drain()) == 6
    assert ([job.generated for job in jobs], rig.totals.preemptions) == ([200] * 6, 0)


def test_running_copies_of_a_prefix_are_given_up_before_anybody_waits():
    rig, prefix = Rig(2304, 2304, 512, scratch_per_token=10_000, share=True), ids(0, 2048)
    for seed in (1, 2):
        rig.add(prefix + ids(seed, 9), 150).retry_alone = True  # so that it computes its own
        while rig.step().chunks:
            pass
        rig.scheduler.running[-1].retry_alone = False
    assert rig.ledger.store.shared_bytes == 0
    rig.add(ids(3, 1500), 20)
    assert max(len(plan.decoding) for plan in rig.drain()) == 3
    assert rig.totals.preemptions == 0


def test_eviction_frees_a_shared_prefix_only_with_its_last_user():
    rig, prefix = Rig(4096, 4096, share=True), ids(0, 2048)
    jobs = [rig.add(prefix + ids(seed, 99), count) for seed, count in enumerate([1, 1, 9, 9], 1)]
    while not jobs[1].ended:
        rig.step()
    store, budget = rig.ledger.store, rig.budget
    assert budget.make_room(budget.obtainable)
    assert (len(rig.engine.prefix_cache), store.shared_bytes) == (0, store.bytes_for(2048))
    rig.drain()
    assert budget.obtainable == budget.ceiling
    assert budget.make_room(budget.ceiling)
    assert store.nbytes == 0


def test_branches_that_arrive_one_by_one_end_up_on_one_prefix():
    rig, prefix = Rig(*[4096] * 20, share=True), ids(0, 2048)
    rig.add(prefix + ids(1, 99))
    rig.drain()
    jobs, shared = [], []
    for seed in (2, 3, 4):
        jobs.append(rig.add(prefix + ids(seed, 99), 50))
        rig.step()
        shared.append([job.cache.prefix.length for job in jobs])
    assert shared == [[0], [2048] * 2, [2048] * 3]
    assert rig.ledger.store.shared_bytes == rig.ledger.store.bytes_for(2048)


def test_a_branch_that_must_wait_does_not_have_its_source_rewritten_at_every_step():
    rig, prefix = Rig(2304, 128, scratch_per_token=10_000, share=True), ids(0, 2050)
    source = rig.add(prefix, 100)
    while rig.step().chunks:
        pass
    waiting = rig.add(prefix + ids(1, 900))
    slabs = {(rig.step(), source.cache.slab)[1] for _ in range(40)}
    assert (waiting.cached, len(slabs)) == (None, 1)
