"""Prefill, decode, fork and rewind for the sessions that callers hold. On the engine's thread.

Whatever needs a pass becomes jobs, which share the steps and the prefix cache with the requests.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from mlxrt.api.reply import FinishReason
from mlxrt.api.sampling import Sampling
from mlxrt.engine.admission import Admission
from mlxrt.engine.calls import next_step
from mlxrt.engine.job import Job
from mlxrt.errors import InvalidDecodeBatch, MlxrtError, OutOfMemory, SessionClosed
from mlxrt.grammar.matcher import Matcher
from mlxrt.loading.adapters import Adapter
from mlxrt.memory.logits import stack_rows
from mlxrt.memory.manager import MemoryManager
from mlxrt.memory.prefix_cache import PrefixCache
from mlxrt.memory.sequence import SequenceState
from mlxrt.sampling import draw
from mlxrt.sampling.draw import Sample
from mlxrt.sampling.pool import SamplerPool
from mlxrt.sampling.sampler import Sampler
from mlxrt.vision.item import MultimodalItem

IDLE_PASSES = 8  # a session that sat out this many leaves the shared slabs

# Sliding and recurrent state is rewound by going on from a snapshot, so some must be near the end.
SNAPSHOT_EVERY = 256  # decoded tokens
REWIND_ROOM = 32  # tokens before the end of a rewind that had far to go


class _Best(NamedTuple):
    """The likeliest tokens, up to the number `asked`, after a session's first `length`."""

    length: int
    asked: int
    tokens: list[tuple[int, float]]


@dataclass(eq=False)
class HeldSession(SequenceState):
    """A caller's session. Its sampler and matcher follow from `tokens[reply_start:]`."""

    is_session: ClassVar[bool] = True

    reply_start: int = 0
    sampler: Sampler | None = None
    matcher: Matcher | None = None  # at the start of the grammar
    grammar: str | None = None  # what the matcher was compiled from
    closed: bool = False
    best: "_Best | None" = None

    @property
    def is_caught_up(self) -> bool:
        """Whether it has KV for just its tokens, and the logits of the last."""
        return self.backlog == 0 and (self.logits is not None or not self.tokens)

    def check_open(self) -> None:
        if self.closed:
            raise SessionClosed("the session is closed")


class SessionJob(Job):
    """Feeds a session's backlog and then, if it has a sampler, decodes one token."""

    keeps_sequence = True

    def __init__(self, sequence: SequenceState, sampler: Sampler | None = None) -> None:
        super().__init__(sequence)
        self.error: MlxrtError | None = None
        self._tokens_wanted = 0
        self._ended = False
        if sampler:
            self.sampler = sampler
            self._tokens_wanted = 1

    @property
    def ended(self) -> bool:
        return self._ended

    @property
    def tokens_left(self) -> int:
        return self._tokens_wanted - self.generated

    @property
    def snapshot_due(self) -> bool:
        return self.prefill_left > 0  # a rewind may go back to any point

    def finish(self, reason: FinishReason) -> None:
        self._ended = True

    def fail(self, error: MlxrtError) -> None:
        if not self._ended:
            self.error = error
            self.failed = True
            self._ended = True

    def on_start(self) -> None:
        """Its session has all that it needs."""

    def on_token(self, sample: Sample) -> None:
        """The call reads the token from the session."""


class Sessions:
    """`count_passes` tells how many passes the engine has run."""

    def __init__(
        self,
        admission: Admission,
        memory: MemoryManager,
        prefix_cache: PrefixCache,
        samplers: SamplerPool,
        count_passes: Callable[[], int],
    ) -> None:
        self._admission = admission
        self._memory = memory
        self._prefix_cache = prefix_cache
        self._samplers = samplers
        self._count_passes = count_passes
        self._open: set[HeldSession] = set()
        self._last_used: dict[HeldSession, int] = {}  # the pass, for idle ones not yet shrunk

    def __len__(self) -> int:
        return len(self._open)

    def open(
        self,
        tokens: Sequence[int] = (),
        mm_items: Sequence[MultimodalItem] = (),
        adapter: Adapter | None = None,
        taps: tuple[int, ...] = (),
    ) -> HeldSession:
        session = HeldSession(list(tokens), self._memory.store.new(), list(mm_items), adapter)
        session.taps = taps
        self._open.add(session)
        return session

    async def prefill(
        self, chunks: Mapping[HeldSession, tuple[list[int], list[MultimodalItem]]]
    ) -> None:
        sessions = list(chunks)
        with self._using(sessions):
            for session, (tokens, mm_items) in chunks.items():
                self._cut_to_tokens(session)
                session.tokens += tokens
                session.mm_items += mm_items
            await self._catch_up(sessions)
            for session in sessions:
                self._memory.snapshot(session)
        for session in sessions:
            self.restart_reply(session, len(session.tokens))

    async def decode(
        self, settings: Mapping[HeldSession, Sampling], forced: Mapping[HeldSession, int]
    ) -> list[int]:
        sessions = list(settings)
        with self._using(sessions):
            await self._catch_up(sessions)
            try:
                samplers = {each: self._sampler(each, settings[each]) for each in sessions}
                for session, token in forced.items():
                    _check_allowed(samplers[session], token)
                for session, token in forced.items():
                    samplers.pop(session).commit(token)
                    session.tokens.append(token)
                jobs = [SessionJob(session, samplers.get(session)) for session in sessions]
                await self._run(jobs)
                for session in sessions:
                    if len(session.tokens) % SNAPSHOT_EVERY == 0:
                        self._memory.snapshot(session)
            except BaseException:
                for session in sessions:
                    session.sampler = None  # it may have seen a token that is taken back
                raise
        return [session.tokens[-1] for session in sessions]

    async def refresh(self, session: HeldSession) -> None:
        """Have the session's KV and logits ready and evaluated."""
        with self._using([session]):
            await self._catch_up([session])
            self._memory.turn.wait_for_pass()

    async def best(self, session: HeldSession, count: int) -> list[tuple[int, float]]:
        """It is worked out for all the sessions of the same pass at once, and kept."""
        known = session.best
        if known is None or known.length != len(session.tokens) or known.asked < count:
            await self.refresh(session)
            assert session.logits
            batch = session.logits.batch
            others = (each for each in self._last_used if each is not session and each.is_idle)
            group = [session, *(x for x in others if x.logits and x.logits.batch is batch)]
            matchers = [self.matcher_of(each) for each in group]
            masks = [matcher.mask(()) if matcher else None for matcher in matchers]
            logits = stack_rows([each.logits for each in group if each.logits])
            for each, tokens in zip(group, draw.best(logits, masks, count), strict=True):
                each.best = _Best(len(each.tokens), count, tokens)
        assert session.best
        return session.best.tokens[:count]

    def matcher_of(self, session: HeldSession) -> Matcher | None:
        """Its grammar, as far as the reply has got."""
        if session.matcher is None:
            return None
        return (session.sampler or self._sampler(session, Sampling())).matcher

    def add_reply(self, session: HeldSession, tokens: Sequence[int]) -> None:
        """A request has written these. Their KV is in the prefix cache, for the next call."""
        if tokens and not session.closed:
            with self._using([session]):
                session.tokens += tokens
                session.logits = None
            self.restart_reply(session, session.reply_start)

    async def fork(self, parent: HeldSession) -> HeldSession:
        await self.refresh(parent)
        child = self.open(parent.tokens, parent.mm_items, parent.adapter, parent.taps)
        with self.closing_on_error(child), self._using([parent, child]):
            fits = self._prefix_cache.fork(parent, child)
            if not fits:
                raise self._too_large_to_fork(parent)
            child.sampler = parent.sampler and parent.sampler.fork()
        child.logits = parent.logits
        child.hidden = parent.hidden
        child.reply_start = parent.reply_start
        child.matcher = parent.matcher
        child.grammar = parent.grammar
        return child

    async def rewind(self, session: HeldSession, count: int) -> None:
        with self._using([session]):
            length = len(session.tokens) - count
            session.tokens = session.tokens[:length]
            session.mm_items = [item for item in session.mm_items if item.start < length]
            session.logits = None
            to_recompute = length - session.reusable(session.cache, length - 1)
            if to_recompute > 2 * REWIND_ROOM:
                session.snapshot_at.add(length - REWIND_ROOM)
            await self._catch_up([session])
        self.restart_reply(session, min(session.reply_start, len(session.tokens)))

    def restart_reply(self, session: HeldSession, start: int) -> None:
        session.reply_start = start
        session.best = None
        if session.sampler:
            self._samplers.give_back(session.sampler)
            session.sampler = None

    def close(self, session: HeldSession) -> None:
        """Its KV stays in the prefix cache, as a finished request's does."""
        if not session.closed:
            if session.backlog < 0:  # left by a call that failed
                self._cut_to_tokens(session)
            self._prefix_cache.release(session, bulk=True)
            self._forget(session)

    def close_all(self) -> None:
        for session in list(self._open):
            self.close(session)

    @contextmanager
    def closing_on_error(self, session: HeldSession) -> Iterator[None]:
        """For a new session that no caller has yet."""
        try:
            yield
        except BaseException:
            self._prefix_cache.free(session)
            self._forget(session)
            raise

    def shrink_idle(self) -> None:
        """Empty slots are attended to as well, so sessions that sit out leave the shared slabs."""
        latest = self._count_passes() - IDLE_PASSES
        for session in [each for each, used in self._last_used.items() if used <= latest]:
            self._prefix_cache.shrink(session)
            del self._last_used[session]

    def _forget(self, session: HeldSession) -> None:
        self.restart_reply(session, 0)
        session.closed = True
        session.adapter = None
        self._last_used.pop(session, None)
        self._open.remove(session)

    @contextmanager
    def _using(self, sessions: list[HeldSession]) -> Iterator[None]:
        """Keep these sessions from eviction. If the work fails or is cancelled, put them back.

        All that can fail belongs inside, since work that fails is tried again.
        """
        before = [(each.tokens, len(each.tokens), list(each.mm_items)) for each in sessions]
        for session in sessions:
            self._last_used.pop(session, None)
        with self._prefix_cache.using(sessions):
            try:
                yield
            except BaseException:
                for session, (tokens, length, mm_items) in zip(sessions, before, strict=True):
                    del tokens[length:]
                    session.tokens = tokens
                    session.mm_items = mm_items
                    if session.backlog:
                        session.logits = None
                raise
            finally:
                for session in sessions:
                    session.snapshot_at.clear()
                    self._last_used[session] = self._count_passes()

    async def _catch_up(self, sessions: list[HeldSession]) -> None:
        """Feed what the caches lack; again, if a fault has emptied one before the call resumes."""
        while not all(session.is_caught_up for session in sessions):
            for session in sessions:
                self._cut_to_tokens(session)
            await self._run([SessionJob(session) for session in sessions if session.backlog])

    def _cut_to_tokens(self, session: HeldSession) -> None:
        """Take back KV beyond the tokens. Cached KV has no logits, so the last is fed again."""
        if session.backlog <= 0 and not session.is_caught_up:
            self._prefix_cache.cut(session, max(len(session.tokens) - 1, 0))

    async def _run(self, jobs: Sequence[SessionJob]) -> None:
        waiting: Sequence[Job] = jobs
        try:
            while not all(job.ended for job in jobs):
                waiting = self._admission.start_call(waiting)
                await next_step()
        except BaseException:
            self._admission.retire(jobs)
            raise
        for job in jobs:
            if job.error:
                raise job.error

    def _sampler(self, session: HeldSession, settings: Sampling) -> Sampler:
        if session.sampler is None or session.sampler.settings != settings:
            self.restart_reply(session, session.reply_start)
            sampler = self._samplers.take(settings)
            sampler.begin(
                session.tokens,
                generated=len(session.tokens) - session.reply_start,
                images=(item.digest for item in session.mm_items),
                matcher=session.matcher and session.matcher.clone(),
            )
            session.sampler = sampler
        return session.sampler

    def _too_large_to_fork(self, parent: HeldSession) -> OutOfMemory:
        ledger = self._memory.ledger
        length = len(parent.tokens)
        needed = ledger.sequence_bytes(length, parent.cache.prefix.length)
        needed += ledger.snapshot_bytes(parent.cache)
        return OutOfMemory(f"a session of {length} tokens", needed, self._memory.budget.obtainable)


def _check_allowed(sampler: Sampler, token: int) -> None:
    mask = sampler.mask()
    byte, bit = divmod(token, 8)
    if mask is not None and not (byte < len(mask) and mask[byte] >> bit & 1):
        raise InvalidDecodeBatch(f"the session's grammar does not allow the forced token {token}")
