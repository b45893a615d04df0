"""One request's strategies: their state, their record, and the guard around their code."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

from mlxrt.api.speculation import Speculation
from mlxrt.kv.cache import Cache
from mlxrt.sampling.sampler import Sampler
from mlxrt.speculation.certificate import Certificate
from mlxrt.speculation.controller import Acceptance
from mlxrt.speculation.registry import Entry, Grant
from mlxrt.speculation.strategy import DraftRow

log = logging.getLogger("mlxrt")


class DecodingRequest(Protocol):
    """A decoding request, as the engine lends it."""

    @property
    def drafting(self) -> "Drafting | None": ...

    @property
    def tokens(self) -> list[int]: ...

    @property
    def sampler(self) -> Sampler: ...

    @property
    def num_computed(self) -> int: ...

    @property
    def cache(self) -> Cache: ...

    @property
    def has_next_token(self) -> bool: ...

    @property
    def room(self) -> int: ...


class StrategyState:
    """One strategy at work for one request."""

    def __init__(self, entry: Entry, certificate: Certificate, vocab_size: int) -> None:
        self.entry = entry
        self.certificate = certificate
        self.acceptance = Acceptance()
        self.proposed = self.accepted = 0
        self.on_offer = False  # it had a draft when last asked
        self.taken = self.declined = 0  # steps in which it drafted, and in which that would not pay
        self.retired = False
        self._vocab_size = vocab_size
        self._view: DraftRow | None = None

    def view(self, row: DecodingRequest) -> DraftRow:
        self._view = self._view or DraftRow(row.tokens, row.sampler, self._vocab_size)
        self._view._cache = row.cache
        return self._view

    def bytes_for(self, tokens: int) -> int:
        with guarded([self]):
            return max(int(self.entry.strategy.bytes_for(tokens)), 0)
        return 0

    def retire(self) -> None:
        self.retired = True
        self.release()

    def release(self) -> None:
        view = self._view
        self._view = None
        if view:
            with guarded([self]):
                self.entry.strategy.release(view)


class Drafting:
    def __init__(self, grants: Sequence[Grant], vocab_size: int, automatic: bool) -> None:
        self.automatic = automatic  # if not, its one strategy drafts at every step
        self.states = [StrategyState(*grant, vocab_size) for grant in grants]
        self.current = self.states[0]  # the one whose draft awaits verification

    @property
    def working(self) -> list[StrategyState]:
        return [state for state in self.states if not state.retired]

    def bytes_for(self, tokens: int) -> int:
        return sum(state.bytes_for(tokens) for state in self.working)

    def shed(self, tokens: int) -> None:
        """Go on without the strategies that need memory."""
        for state in self.working:
            if state.bytes_for(tokens):
                state.retire()

    def release(self) -> None:
        """Free what the strategies hold for the request. They start anew if it goes on."""
        for state in self.states:
            state.release()

    def report(self) -> Speculation:
        best = max(self.states, key=lambda state: (state.accepted, state.proposed))
        return Speculation(
            best.entry.id,
            best.certificate.id,
            best.certificate.exactness,
            sum(state.proposed for state in self.states),
            sum(state.accepted for state in self.states),
            tuple(state.entry.id for state in self.states if state.declined > state.taken),
        )


@contextmanager
def guarded(states: Sequence[StrategyState]) -> Iterator[None]:
    """Run one strategy's code. If it fails, these requests go on without it."""
    try:
        yield
    except BaseException:
        log.exception("strategy %r failed; its requests go on without it", states[0].entry.id)
        for state in states:
            state.retire()
