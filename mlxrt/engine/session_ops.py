"""Prefill, decode, fork and rewind for the sessions that callers hold. On the owning thread."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from mlxrt.engine.chunk_size import MAX_CHUNK
from mlxrt.engine.runner import Feed, Runner
from mlxrt.errors import OutOfMemory
from mlxrt.kv.store import Store
from mlxrt.memory.ledger import MARGIN, Memory
from mlxrt.memory.sequence import SequenceState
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


@dataclass(frozen=True)
class _Row:
    session: HeldSession
    sampler: Sampler


class Sessions:
    def __init__(self, store: Store, memory: Memory, runner: Runner, pool: SamplerPool) -> None:
        self._store = store
        self._memory = memory
        self._runner = runner
        self._pool = pool
        self._open: dict[HeldSession, None] = {}  # least recently used first
        self._active: dict[HeldSession, int] = {}  # not parked, and the pass that each was last in
        self._in_use: set[HeldSession] = set()

    def __len__(self) -> int:
        return len(self._open)

    @property
    def nbytes(self) -> int:
        return sum(session.claim for session in self._open if session not in self._in_use)

    def evict(self) -> None:
        self._runner.wait_for_pass()
        session = next(each for each in self._open if each.claim and each not in self._in_use)
        self._active.pop(session, None)
        self._memory.drop(session)

    def open(self, tokens: Sequence[int] = (), inserts: Sequence[Insert] = ()) -> HeldSession:
        session = HeldSession(list(tokens), self._store.new(), list(inserts))
        self._open[session] = None
        return session

    def prefill(self, chunks: Mapping[HeldSession, tuple[list[int], list[Insert]]]) -> None:
        with self._using(list(chunks)):
            for session, (tokens, inserts) in chunks.items():
                session.tokens += tokens
                session.inserts += inserts
            self._catch_up(list(chunks))
            for session in chunks:
                self._memory.snapshot(session)
        for session in chunks:
            self.restart_reply(session, len(session.tokens))

    def decode(self, settings: Mapping[HeldSession, Sampling]) -> list[int]:
        sessions = list(settings)
        with self._using(sessions):
            self._catch_up(sessions)
            self._reserve(sessions, ahead=1)
            rows = [_Row(each, self._sampler(each, settings[each])) for each in sessions]
            with self._scratch(self._memory.step_bytes(len(rows), len(rows), self._lengths())):
                drawn = self._runner.step(rows).drawn
            if error := next((each.error for each in drawn if each.error), None):
                raise error
            for row, each in zip(rows, drawn, strict=True):
                row.session.tokens.append(each.token)
                row.sampler.commit(each.token)
                if self._store.needs_snapshots and not len(row.session.tokens) % SNAPSHOT_EVERY:
                    self._runner.wait_for_pass()
                    self._memory.snapshot(row.session)
        return [each.token for each in drawn]

    def refresh(self, session: HeldSession) -> None:
        """Have the session's KV and logits ready and evaluated."""
        with self._using([session]):
            self._catch_up([session])
            self._runner.wait_for_pass()

    def fork(self, parent: HeldSession) -> HeldSession:
        self.refresh(parent)
        child = self.open(parent.tokens, parent.inserts)
        try:
            with self._using([parent, child]):
                self._reserve([child], extra=self._memory.snapshot_bytes(parent.cache))
                cache = self._store.fork(parent.cache, parent.cache.length)
                self._memory.replace_cache(child, cache)
            child.sampler = parent.sampler and parent.sampler.fork()
        except BaseException:
            self.close(child)
            raise
        child.logits, child.reply_start = parent.logits, parent.reply_start
        child.matcher, child.grammar = parent.matcher, parent.grammar
        return child

    def rewind(self, session: HeldSession, count: int) -> None:
        with self._using([session]):
            self._runner.wait_for_pass()
            length = len(session.tokens) - count
            session.tokens, session.logits = session.tokens[:length], None
            session.inserts = [insert for insert in session.inserts if insert.start < length]
            if length - session.reusable(session.cache, length - 1) > 2 * REWIND_ROOM:
                session.marks.add(length - REWIND_ROOM)
            self._catch_up([session])
        self.restart_reply(session, min(session.reply_start, len(session.tokens)))

    def restart_reply(self, session: HeldSession, start: int) -> None:
        session.reply_start = start
        if session.sampler:
            self._pool.give_back(session.sampler)
            session.sampler = None

    def close(self, session: HeldSession) -> None:
        if not session.closed:
            self._runner.wait_for_pass()
            self.restart_reply(session, 0)
            self._memory.drop(session)
            self._store.release(session.cache)
            session.closed = True
            self._active.pop(session, None)
            del self._open[session]

    def close_all(self) -> None:
        for session in list(self._open):
            self.close(session)

    def park_idle(self) -> None:
        now = self._runner.passes
        for session in [each for each, last in self._active.items() if now - last >= IDLE_STEPS]:
            self._runner.wait_for_pass()
            self._memory.park(session)
            del self._active[session]

    def drop_active(self) -> None:
        """After a fault: a parked session cannot have been touched, but any other may."""
        self._memory.discard(list(self._active))

    @contextmanager
    def _using(self, sessions: list[HeldSession]) -> Iterator[None]:
        """Keep these sessions from eviction, and put their tokens back if the work fails.

        All that can fail belongs inside, since work that fails is tried again.
        """
        before = [(each.tokens, len(each.tokens), list(each.inserts)) for each in sessions]
        self._in_use.update(sessions)
        for session in sessions:
            self._open[session] = self._open.pop(session)
            self._active[session] = self._runner.passes
        try:
            yield
            self._active.update(dict.fromkeys(sessions, self._runner.passes))
            self.park_idle()
        except BaseException:
            for session, (tokens, length, inserts) in zip(sessions, before, strict=True):
                session.tokens, session.inserts, session.sampler = tokens[:length], inserts, None
                if session.backlog:
                    session.logits = None
            raise
        finally:
            self._in_use.clear()
            for session in sessions:
                session.marks.clear()

    def _catch_up(self, sessions: list[HeldSession]) -> None:
        """Feed what the caches lack: in one pass, unless it is too long for one."""
        stale = [each for each in sessions if each.backlog or (each.tokens and not each.logits)]
        for session in sessions:
            if session.backlog < 0 or (session in stale and not session.backlog):
                # Cached KV has no logits, so the last token is fed again.
                length = session.reusable(session.cache, max(len(session.tokens) - 1, 0))
                self._store.cut(session.cache, length)
        self._reserve(stale)
        while stale := [session for session in stale if session.backlog]:
            spans = max((i.scratch_bytes for each in stale for i in each.inserts), default=0)
            feeds = self._fitting_feeds(stale, spans)
            with self._scratch(self._step_bytes(feeds) + spans):
                self._runner.step([], feeds)
                self._runner.wait_for_pass()
            for session in stale:
                if session.backlog:
                    self._memory.snapshot(session)

    def _fitting_feeds(self, sessions: list[HeldSession], spans: int) -> list[Feed]:
        room, limit = self._memory.budget.obtainable + self._memory.scratch - spans, MAX_CHUNK
        while True:
            feeds = [Feed(session, session.chunk(limit)) for session in sessions]
            if limit == 1 or self._step_bytes(feeds) <= room:
                return sorted(feeds, key=lambda feed: feed.count > 1)
            limit //= 2

    def _step_bytes(self, feeds: list[Feed]) -> int:
        tokens = sum(feed.count for feed in feeds)
        return self._memory.step_bytes(tokens, len(feeds), self._lengths())

    def _lengths(self) -> list[int]:
        """Of all the sessions that may share a slab with those in use."""
        return [session.reserved for session in self._active]

    def _reserve(self, sessions: list[HeldSession], ahead: int = 0, extra: int = 0) -> None:
        reserve = self._memory.reserve
        for session in sessions:
            length = len(session.tokens) + ahead
            if length > session.reserved and not (
                reserve(session, length + MARGIN, extra) or reserve(session, length, extra)
            ):
                available = self._memory.budget.obtainable + session.claim
                needed = self._memory.session_bytes(length) + extra
                raise OutOfMemory(f"a session of {length} tokens", needed, available)

    @contextmanager
    def _scratch(self, nbytes: int) -> Iterator[None]:
        before = self._memory.scratch
        if not self._memory.set_scratch(max(nbytes, before)):
            raise OutOfMemory("this step", nbytes, self._memory.budget.obtainable + before)
        try:
            yield
        finally:
            self._memory.set_scratch(before)

    def _sampler(self, session: HeldSession, settings: Sampling) -> Sampler:
        if session.sampler is None or session.sampler.settings != settings:
            self.restart_reply(session, session.reply_start)
            sampler = self._pool.take(settings)
            sampler.begin(
                session.tokens,
                generated=len(session.tokens) - session.reply_start,
                matcher=session.matcher and session.matcher.clone(),
            )
            session.sampler = sampler
        return session.sampler
