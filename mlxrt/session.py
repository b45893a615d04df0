"""`Session`: the level below requests, where the caller drives each step."""

import threading
import weakref
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any, Self, TypeVar, Unpack

from mlxrt.api.checks import checked_count, checked_path, checked_tokens
from mlxrt.api.keywords import Keywords
from mlxrt.api.options import Options
from mlxrt.api.reply import Reply
from mlxrt.api.sampling import Sampling
from mlxrt.api.stream import Stream
from mlxrt.engine.calls import Call
from mlxrt.engine.loop import Engine
from mlxrt.engine.sessions import HeldSession, Sessions
from mlxrt.engine.spec import RequestSpec
from mlxrt.engine.thread import engine_thread
from mlxrt.errors import (
    InvalidArgument,
    InvalidDecodeBatch,
    NoPendingDecode,
    PendingTokenMismatch,
)
from mlxrt.grammar.matcher import Constraint, Matcher
from mlxrt.runtime import saving
from mlxrt.runtime.backend import LocalBackend
from mlxrt.runtime.pending import Pending
from mlxrt.runtime.spans import Span, SpanItem
from mlxrt.vision.item import MultimodalItem

T = TypeVar("T")


class Session:
    """One sequence's tokens, KV cache and pending pair. Made by `Model.session`."""

    def __init__(self, backend: LocalBackend, state: HeldSession) -> None:
        self._backend = backend
        self._state = state
        self._reply_kept: threading.Event | None = None
        self._release = weakref.finalize(self, backend.post, partial(_close, state))
        self._release.atexit = False

    @property
    def tokens(self) -> list[int]:
        return list(self._state.tokens)

    @property
    def pending(self) -> Pending | None:
        state = self._settled()
        state.check_open()
        return Pending(self._backend, state, self) if state.tokens else None

    def generate(self, **options: Unpack[Keywords]) -> Reply:
        """Go on from here like any request, and keep the reply's tokens."""
        return self.stream(**options).result()

    def stream(self, **options: Unpack[Keywords]) -> Stream:
        """Other calls on the session wait until the reply has ended."""
        backend = self._backend
        state = self._state
        spec = self._request(options)
        [stream] = backend.start([spec])
        mailbox = stream._mailbox
        self._reply_kept = kept = threading.Event()

        def keep(engine: Engine) -> None:
            if isinstance(mailbox.outcome, Reply):
                engine.sessions.add_reply(state, mailbox.outcome.tokens)
            kept.set()

        def on_end() -> None:
            if not isinstance(mailbox.outcome, Reply):
                kept.set()
            elif engine_thread().is_current:
                keep(backend.engine)
            else:  # it has ended already
                backend.post(keep)

        mailbox.on_end(on_end)
        if mailbox.ended.is_set():
            self._settled()
        return stream

    def _request(self, options: Mapping[str, Any]) -> RequestSpec:
        async def read_grammar(sessions: Sessions, state: HeldSession) -> Matcher | None:
            if not state.tokens:
                raise NoPendingDecode("the session has nothing to go on from: prefill it first")
            matcher = sessions.matcher_of(state)
            return matcher and matcher.clone()

        matcher = self._call(read_grammar)
        state = self._state
        if options.get("adapter") is not None:
            raise InvalidArgument("a session keeps the adapter that it was opened with")
        own = {"adapter": state.adapter and state.adapter.name}
        [spec] = self._backend.prepare(self.tokens, Options.of(options, own))
        if matcher and spec.matcher:
            raise InvalidArgument("the session has a grammar already: lift it with constrain()")
        return replace(spec, matcher=matcher or spec.matcher, mm_items=list(state.mm_items))

    def _settled(self) -> HeldSession:
        """Its state, once any reply under way has joined it."""
        if self._reply_kept:
            self._reply_kept.wait()
        return self._state

    def fork(self) -> "Session":
        """An independent copy, grammar state included."""
        return Session(self._backend, self._call(lambda sessions, state: sessions.fork(state)))

    def rewind(self, count: int) -> None:
        """Drop the last `count` tokens."""

        async def rewind(sessions: Sessions, state: HeldSession) -> None:
            length = len(state.tokens) - checked_count("count", count, 0, len(state.tokens))
            if any(item.start < length < item.end for item in state.mm_items):
                raise InvalidArgument("cannot rewind to the middle of a span")
            if count:
                await sessions.rewind(state, count)

        self._call(rewind)

    def constrain(
        self,
        *,
        schema: Any = None,
        regex: str | None = None,
        grammar: str | None = None,
        choices: Sequence[str] | None = None,
    ) -> None:
        """Decode under a grammar from here, and afresh after each prefill. No argument lifts it."""
        constraint = Constraint.of(schema=schema, regex=regex, grammar=grammar, choices=choices)
        matcher = self._backend.grammars.matcher(constraint, None)

        async def attach(sessions: Sessions, state: HeldSession) -> None:
            state.matcher = matcher
            state.grammar = constraint.lark if constraint else None
            sessions.restart_reply(state, len(state.tokens))

        self._call(attach)

    def save(self, path: str | Path) -> None:
        saving.save_session(self._backend, self._settled(), checked_path(path))

    def close(self) -> None:
        """Waits for any call on it that another thread has under way."""
        self._release()
        self._backend.wait_for(self._state)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        state = self._state
        return f"<mlxrt.Session {'closed' if state.closed else f'of {len(state.tokens)} tokens'}>"

    def _call(self, work: Callable[[Sessions, HeldSession], Awaitable[T]]) -> T:
        async def run(engine: Engine) -> T:
            self._state.check_open()
            return await work(engine.sessions, self._state)

        return self._backend.call_with([self._settled()], run)


@dataclass(frozen=True)
class DecodeInput:
    """One row of `Model.decode`. `token` must be the session's pending token."""

    session: Session
    token: int
    sampling: Sampling = field(default_factory=Sampling)
    force: int | None = None  # fed in place of a sample, as part of the reply


def prefill(
    backend: LocalBackend,
    chunks: Mapping[Session, Sequence[int]],
    spans: Mapping[Session, Sequence[Span]],
) -> None:
    if not isinstance(chunks, Mapping) or not isinstance(spans, Mapping):
        raise InvalidArgument("prefill takes dicts keyed by session")
    if spans.keys() - chunks.keys():
        raise InvalidArgument("spans names a session that has no tokens in this prefill")
    states = _states(backend, chunks)

    async def run(engine: Engine) -> None:
        work = {}
        for state, (session, chunk) in zip(states, chunks.items(), strict=True):
            state.check_open()
            tokens = checked_tokens(chunk, backend.vocab_size)
            if not tokens:
                raise InvalidArgument("a session's chunk is empty")
            _check_context(backend, state, len(tokens))
            mm_items = _mm_items(engine, spans.get(session, ()), len(state.tokens), len(tokens))
            work[state] = (tokens, mm_items)
        await engine.sessions.prefill(work)

    backend.call_with(states, run)


def decode(backend: LocalBackend, inputs: Iterable[DecodeInput]) -> list[int]:
    rows = list(inputs) if isinstance(inputs, Iterable) else [inputs]
    if not isinstance(inputs, Iterable) or not all(isinstance(row, DecodeInput) for row in rows):
        raise InvalidDecodeBatch("decode takes a list of DecodeInput")
    states = _states(backend, [row.session for row in rows])

    async def run(engine: Engine) -> list[int]:
        settings: dict[HeldSession, Sampling] = {}
        forced: dict[HeldSession, int] = {}
        for state, row in zip(states, rows, strict=True):
            state.check_open()
            if not state.tokens:
                raise NoPendingDecode("a session has nothing pending: prefill it first")
            if not isinstance(row.token, Integral) or row.token != state.tokens[-1]:
                raise PendingTokenMismatch(state.tokens[-1], row.token)
            if not isinstance(row.sampling, Sampling):
                raise InvalidDecodeBatch("a row's sampling must be an mlxrt.Sampling")
            _check_context(backend, state, 1)
            settings[state] = backend.settings(row.sampling)
            if row.force is not None:
                [forced[state]] = checked_tokens([row.force], backend.vocab_size)
        return await engine.sessions.decode(settings, forced)

    return backend.call_with(states, run)


def _states(backend: LocalBackend, sessions: Iterable[Session]) -> list[HeldSession]:
    states = []
    for session in sessions:
        if not isinstance(session, Session) or session._backend is not backend:
            raise InvalidDecodeBatch("the batch holds something that is not this model's session")
        states.append(session._settled())
    if not states:
        raise InvalidDecodeBatch("the batch is empty")
    if len(set(states)) < len(states):
        raise InvalidDecodeBatch("the batch holds a session twice")
    return states


def _check_context(backend: LocalBackend, state: HeldSession, added: int) -> None:
    length = len(state.tokens) + added
    if length > backend.context_length:
        raise backend.context.overflow(length)


def _mm_items(
    engine: Engine, spans: Sequence[Span], offset: int, length: int
) -> list[MultimodalItem]:
    if not isinstance(spans, Sequence) or not all(isinstance(span, Span) for span in spans):
        raise InvalidArgument("spans must map each session to a list of mlxrt.Span")
    mm_items: list[MultimodalItem] = []
    end = 0
    for span in sorted(spans, key=lambda span: span.start):
        if span.start < end or span.end > length:
            raise InvalidArgument(
                f"span {span.start} to {span.end} overlaps another, or leaves its {length} tokens"
            )
        mm_items.append(SpanItem.at(span, offset))
        engine.packed.check_span(mm_items[-1].span())
        end = span.end
    return mm_items


def _close(state: HeldSession, engine: Engine) -> None:
    async def close() -> None:
        engine.sessions.close(state)

    engine.start_call(Call([state], close))
