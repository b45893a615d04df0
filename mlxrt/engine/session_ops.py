"""Prefill, decode, fork and rewind for the sessions that callers hold. On the engine's thread.

Whatever needs a pass becomes jobs for the scheduler, and shares its steps with the requests.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from mlxrt.engine.runner import Runner
from mlxrt.engine.scheduler import Scheduler
from mlxrt.engine.session_calls import SessionJob, next_step
from mlxrt.errors import OutOfMemory, SessionClosed
from mlxrt.kv.prefix import common_length
from mlxrt.loading.adapters import Adapter
from mlxrt.memory.ledger import Ledger, Reservation
from mlxrt.memory.sequence import SequenceState
from mlxrt.memory.sharing import PrefixSharing
from mlxrt.sampling.grammar import Matcher
from mlxrt.sampling.pool import SamplerPool
from mlxrt.sampling.sampler import Sampler
from mlxrt.sampling.settings import Sampling
from mlxrt.vision.insert import Insert

IDLE_STEPS = 8  # a session that sat out this many passes leaves the shared slabs

# Sliding and recurrent state is rewound by going on from a snapshot, so some must be near the end.
SNAPSHOT_EVERY = 256  # decoded tokens
REWIND_ROOM = 32  # tokens before the end of a rewind that had far to go


@dataclass(eq=False)
class HeldSession(SequenceState):
    """A caller's session. Its sampler and matcher follow from `tokens[reply_start:]`."""

    reply_start: int = 0
    sampler: Sampler | None = None
    matcher: Matcher | None = None  # at the start of the grammar
    grammar: str | None = None  # what the matcher was compiled from
    closed: bool = False

    def check_open(self) -> None:
        if self.closed:
            raise SessionClosed("the session is closed")


class Sessions:
    def __init__(
        self,
        scheduler: Scheduler,
        ledger: Ledger,
        sharing: PrefixSharing,
        runner: Runner,
        samplers: SamplerPool,
    ) -> None:
        self._scheduler = scheduler
        self._ledger = ledger
        self._store = ledger.store
        self._sharing = sharing
        self._runner = runner
        self._samplers = samplers
        self._open: set[HeldSession] = set()
        self._last_used: dict[HeldSession, int] = {}  # the pass, for idle ones not yet parked

    def __len__(self) -> int:
        return len(self._open)

    def open(
        self,
        tokens: Sequence[int] = (),
        inserts: Sequence[Insert] = (),
        adapter: Adapter | None = None,
    ) -> HeldSession:
        session = HeldSession(list(tokens), self._store.new(), list(inserts), adapter)
        self._open.add(session)
        return session

    async def prefill(self, chunks: Mapping[HeldSession, tuple[list[int], list[Insert]]]) -> None:
        with self._using(list(chunks)):
            for session, (tokens, inserts) in chunks.items():
                self._cut_to_tokens(session)
                session.tokens += tokens
                session.inserts += inserts
            await self._catch_up(list(chunks))
            for session in chunks:
                self._ledger.snapshot(session)
        for session in chunks:
            self.restart_reply(session, len(session.tokens))

    async def decode(self, settings: Mapping[HeldSession, Sampling]) -> list[int]:
        sessions = list(settings)
        with self._using(sessions):
            await self._catch_up(sessions)
            await self._run([SessionJob(s, self._sampler(s, settings[s])) for s in sessions])
            for session in sessions if self._store.needs_snapshots else ():
                if not len(session.tokens) % SNAPSHOT_EVERY:
                    self._runner.wait_for_pass()
                    self._ledger.snapshot(session)
        return [session.tokens[-1] for session in sessions]

    async def refresh(self, session: HeldSession) -> None:
        """Have the session's KV and logits ready and evaluated."""
        with self._using([session]):
            await self._catch_up([session])
            self._runner.wait_for_pass()

    async def fork(self, parent: HeldSession) -> HeldSession:
        await self.refresh(parent)
        child = self.open(parent.tokens, parent.inserts, parent.adapter)
        try:
            with self._using([parent, child]):
                self._branch(parent, child, len(parent.tokens))
            child.sampler = parent.sampler and parent.sampler.fork()
        except BaseException:
            self.close(child)
            raise
        child.logits, child.reply_start = parent.logits, parent.reply_start
        child.matcher, child.grammar = parent.matcher, parent.grammar
        return child

    async def rewind(self, session: HeldSession, count: int) -> None:
        with self._using([session]):
            self._runner.wait_for_pass()
            length = len(session.tokens) - count
            session.tokens, session.logits = session.tokens[:length], None
            session.inserts = [insert for insert in session.inserts if insert.start < length]
            if length - session.reusable(session.cache, length - 1) > 2 * REWIND_ROOM:
                session.snapshot_at.add(length - REWIND_ROOM)
            await self._catch_up([session])
        self.restart_reply(session, min(session.reply_start, len(session.tokens)))

    def restart_reply(self, session: HeldSession, start: int) -> None:
        session.reply_start = start
        if session.sampler:
            self._samplers.give_back(session.sampler)
            session.sampler = None

    def close(self, session: HeldSession) -> None:
        if not session.closed:
            self._runner.wait_for_pass()
            self.restart_reply(session, 0)
            self._ledger.release(session)
            session.closed, session.adapter = True, None
            self._last_used.pop(session, None)
            self._open.remove(session)

    def close_all(self) -> None:
        for session in list(self._open):
            self.close(session)

    def park(self, session: HeldSession) -> None:
        self._runner.wait_for_pass()
        self._ledger.park(session)
        self._ledger.idle_sessions.put(session)
        self._last_used.pop(session, None)

    def park_idle(self) -> None:
        now = self._runner.passes
        for session in [each for each, last in self._last_used.items() if now - last >= IDLE_STEPS]:
            self.park(session)

    @contextmanager
    def _using(self, sessions: list[HeldSession]) -> Iterator[None]:
        """Keep these sessions from eviction, and put their tokens back if the work fails.

        All that can fail belongs inside, since work that fails is tried again.
        """
        before = [(each.tokens, len(each.tokens), list(each.inserts)) for each in sessions]
        for session in sessions:
            self._ledger.idle_sessions.remove(session)
            self._last_used.pop(session, None)
        try:
            yield
        except BaseException:
            for session, (tokens, length, inserts) in zip(sessions, before, strict=True):
                session.tokens, session.inserts, session.sampler = tokens[:length], inserts, None
                if session.backlog:
                    session.logits = None
            raise
        finally:
            for session in sessions:
                session.snapshot_at.clear()
                self._ledger.idle_sessions.put(session)
                self._last_used[session] = self._runner.passes

    async def _catch_up(self, sessions: list[HeldSession]) -> None:
        """Feed what the caches lack; again, if a fault has emptied one before the call resumes."""
        while stale := [s for s in sessions if s.backlog or (s.tokens and not s.logits)]:
            for session in stale:
                self._cut_to_tokens(session)
            if len(sessions) > 1 and any(self._sharing.is_shareable(s.backlog) for s in stale):
                await self._feed_prefixes_once(sessions)
            await self._run([SessionJob(session) for session in stale if session.backlog])

    async def _feed_prefixes_once(self, sessions: list[HeldSession]) -> None:
        """Forks that have lost their KV may only fit again if they share it again."""
        left = {each: each.keys() for each in sorted(sessions, key=lambda each: each.cache.length)}
        while left:
            leader, keys = left.popitem()
            common = {each: common_length(keys, own[:-1]) for each, own in left.items()}
            gains = {each: common[each] - each.cache.length for each in left}
            if followers := [each for each in left if self._sharing.is_shareable(gains[each])]:
                length = min(common[each] for each in followers)
                leader.snapshot_at.add(length)
                await self._run([SessionJob(leader)] if leader.backlog else [])
                self._runner.wait_for_pass()
                for each in followers:
                    del left[each]
                    if (ready := each.reusable(leader.cache, length)) > each.cache.length:
                        self._branch(leader, each, ready)

    def _branch(self, parent: HeldSession, child: HeldSession, length: int) -> None:
        """Give `child` the KV of the first `length` tokens, shared if that pays."""
        ledger = self._ledger
        self._sharing.offer(parent, length)
        snapshots = ledger.snapshot_bytes(parent.cache)
        shared = min(parent.cache.prefix.length, length)
        if not ledger.reserve(child, Reservation(length, snapshots, shared=shared)):
            needed = ledger.sequence_bytes(length, shared) + snapshots
            raise OutOfMemory(f"a session of {length} tokens", needed, ledger.budget.obtainable)
        ledger.replace_cache(child, self._store.fork(parent.cache, length))

    def _cut_to_tokens(self, session: HeldSession) -> None:
        """Take back KV beyond the tokens. Cached KV has no logits, so the last is fed again."""
        if session.backlog < 0 or not (session.backlog or session.logits):
            length = session.reusable(session.cache, max(len(session.tokens) - 1, 0))
            self._store.cut(session.cache, length)

    async def _run(self, jobs: list[SessionJob]) -> None:
        if jobs:
            self._scheduler.add_running(jobs)
        while not all(job.ended for job in jobs):
            await next_step()
        if error := next((job.error for job in jobs if job.error), None):
            raise error

    def _sampler(self, session: HeldSession, settings: Sampling) -> Sampler:
        if session.sampler is None or session.sampler.settings != settings:
            self.restart_reply(session, session.reply_start)
            sampler = self._samplers.take(settings)
            sampler.begin(
                session.tokens,
                generated=len(session.tokens) - session.reply_start,
                images=(insert.digest for insert in session.inserts),
                matcher=session.matcher and session.matcher.clone(),
            )
            session.sampler = sampler
        return session.sampler
