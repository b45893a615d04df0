"""`Session`: the level below requests, where the caller drives each step."""

import weakref
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any, Self, TypeVar

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from mlxrt.api.checks import checked_count, checked_path, checked_tokens
from mlxrt.api.sampling import Sampling
from mlxrt.engine.calls import Call
from mlxrt.engine.loop import Engine
from mlxrt.engine.sessions import HeldSession, Sessions
from mlxrt.errors import (
    InvalidArgument,
    InvalidDecodeBatch,
    NoPendingDecode,
    PendingTokenMismatch,
)
from mlxrt.grammar.matcher import Constraint
from mlxrt.runtime import saving
from mlxrt.runtime.backend import LocalBackend
from mlxrt.runtime.spans import Span, SpanItem
from mlxrt.vision.item import MultimodalItem

T = TypeVar("T")


@dataclass(frozen=True)
class Pending:
    """The last token fed, and the logits that feeding it gave."""

    token: int
    _read: Callable[[], NDArray[np.float32]] = field(repr=False, compare=False)

    @property
    def logits(self) -> NDArray[np.float32]:
        """A float32 copy."""
        return self._read()


class Session:
    """One sequence's tokens, KV cache and pending pair. Made by `Model.session`."""

    def __init__(self, backend: LocalBackend, state: HeldSession) -> None:
        self._backend = backend
        self._state = state
        self._release = weakref.finalize(self, backend.post, partial(_close, state))
        self._release.atexit = False

    @property
    def tokens(self) -> list[int]:
        return list(self._state.tokens)

    @property
    def pending(self) -> Pending | None:
        state = self._state
        state.check_open()
        tokens = state.tokens
        length = len(state.tokens)
        logits = state.logits

        async def read(engine: Engine) -> NDArray[np.float32]:
            found = logits
            if state.tokens is tokens and len(tokens) == length and not state.closed:
                await engine.sessions.refresh(state)
                found = state.logits
            if found is None:
                raise NoPendingDecode("these logits are gone: the session has moved on")
            return np.array(found.batch[found.row].astype(mx.float32))

        return (
            Pending(tokens[-1], lambda: self._backend.call_with([state], read)) if tokens else None
        )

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
        saving.save_session(self._backend, self._state, checked_path(path))

    def close(self) -> None:
        """Waits for any call on it that another thread has under way."""
        self._release()
        self._backend.wait_for(self._state)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _call(self, work: Callable[[Sessions, HeldSession], Awaitable[T]]) -> T:
        async def run(engine: Engine) -> T:
            self._state.check_open()
            return await work(engine.sessions, self._state)

        return self._backend.call_with([self._state], run)


@dataclass(frozen=True)
class DecodeInput:
    """One row of `Model.decode`. `token` must be the session's pending token."""

    session: Session
    token: int
    sampling: Sampling = field(default_factory=Sampling)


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
        return await engine.sessions.decode(settings)

    return backend.call_with(states, run)


def _states(backend: LocalBackend, sessions: Iterable[Session]) -> list[HeldSession]:
    states = []
    for session in sessions:
        if not isinstance(session, Session) or session._backend is not backend:
            raise InvalidDecodeBatch("the batch holds something that is not this model's session")
        states.append(session._state)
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
