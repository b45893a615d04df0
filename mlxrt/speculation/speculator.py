"""Speculation as the engine sees it: admit a request, choose rows and propose."""

import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, TypeVar

import mlx.core as mx

from mlxrt.api.sampling import Sampling
from mlxrt.api.speculation import Exactness
from mlxrt.errors import InvalidArgument
from mlxrt.speculation.controller import Controller, Offer
from mlxrt.speculation.draft import Draft
from mlxrt.speculation.drafting import DecodingRequest, Drafting, StrategyState, guarded
from mlxrt.speculation.forced import ForcedTokens
from mlxrt.speculation.lookup import PromptLookup
from mlxrt.speculation.registry import Entry, Registry
from mlxrt.speculation.strategy import Strategy

if TYPE_CHECKING:
    from mlxrt.forward.packed import PackedModel

__all__ = ["DecodingRequest", "Draft", "Drafting", "Speculator"]

R = TypeVar("R", bound=DecodingRequest)
HOPELESS = 0.25  # a draft whose first token is less likely than this is not even costed


class Speculator:
    """Apart from `admit` and `reserved_bytes`, everything here runs on the engine's thread."""

    def __init__(self, packed: "PackedModel", architecture: str, default: str) -> None:
        self._packed = packed
        self._default = default
        self._registry = Registry(architecture, packed.layer_count)
        self._controller = Controller()
        self._rows = 1  # decoding in this step
        self._drafted = (0.0, 0.0)  # when the latest proposals began, and the seconds they took
        self.register(ForcedTokens())
        self.register(PromptLookup())

    @property
    def reserved_bytes(self) -> int:
        return sum(entry.reserved_bytes for entry in self._registry.entries)

    @property
    def taps(self) -> tuple[int, ...]:
        entries = (entry for entry in self._registry.entries if entry.certificates)
        return tuple(sorted({layer for entry in entries for layer in entry.taps}))

    def register(self, strategy: Strategy) -> None:
        self._registry.add(strategy)

    def unregister(self, strategy: Strategy) -> None:
        self._registry.remove(strategy)

    def close(self) -> None:
        self._registry.entries = ()

    def admit(
        self,
        settings: Sampling,
        *,
        constrained: bool,
        speculation: str | None = None,
        min_exactness: object = None,
        certificate: str | None = None,
    ) -> Drafting | None:
        """The strategies for one request, or None to decode it plainly."""
        name = self._default if speculation is None else speculation
        floor = Exactness.of(Exactness.APPROXIMATE if min_exactness is None else min_exactness)
        grants, reasons = self._registry.grants(name, settings, constrained, floor, certificate)
        if grants:
            return Drafting(grants, self._packed.vocab_size, automatic=name == "auto")
        if speculation in (None, "auto", "off"):
            return None
        why = "; ".join(reasons) or "it has no certificate"
        raise InvalidArgument(f"strategy {name!r} cannot serve this request: {why}")

    def choose(self, rows: Sequence[R]) -> list[R]:
        """Of all the decoding rows, those worth drafting for in this step."""
        self._rows = len(rows)
        plan = self._plan(rows)
        for row in rows:
            for state in row.drafting.working if row.drafting else ():
                state.declined += state.on_offer and row not in plan
                state.on_offer = False
        return [row for row in rows if row in plan or self._on_a_roll(row)]

    def propose(self, rows: Sequence[R]) -> dict[R, Draft]:
        """Drafts for chosen rows. Their last tokens are known by now, so they are planned anew."""
        batches: dict[Entry, dict[R, StrategyState]] = {}
        for row, (state, length) in self._plan(rows).items():
            assert row.drafting is not None
            row.drafting.current = state
            state.view(row).limit = length
            state.taken += 1
            batches.setdefault(state.entry, {})[row] = state
        began = time.perf_counter()
        drafts = {}
        for entry, states in batches.items():
            drafts.update(self._ask(entry, states))
        self._drafted = (began, time.perf_counter() - began)
        return {row: drafts[row] for row in rows if row in drafts}

    def tap(self, row: DecodingRequest, hidden: Mapping[int, mx.array]) -> None:
        """Pass on the hidden states of the last token that the row has fed and kept."""
        for state in row.drafting.working if row.drafting else ():
            if state.entry.taps and state.entry.taps <= hidden.keys():
                # A copy, because a view would keep the whole step's states alive.
                own = {layer: mx.array(hidden[layer]) for layer in state.entry.taps}
                with guarded([state]):
                    state.entry.strategy.tap(state.view(row), row.num_computed - 1, own)

    def observe(
        self, decode_rows: int, prefill_tokens: int, draft_tokens: int, seconds: float
    ) -> None:
        if decode_rows and not prefill_tokens:
            began, drafting = self._drafted
            if began > time.perf_counter() - seconds:  # the next drafts fell within this timing
                seconds -= drafting
            self._controller.record_pass(decode_rows + draft_tokens, seconds)

    def _plan(self, rows: Sequence[R]) -> dict[R, tuple[StrategyState, int]]:
        """For each row that should draft, its strategy and length."""
        plan = {}
        offers = {}
        for row in rows:
            room = row.room - _unread_tokens(row)
            if not (row.drafting and row.drafting.working and room > 0):
                continue
            if not row.drafting.automatic:
                plan[row] = (row.drafting.working[0], min(room, self._longest))
                continue
            best = self._best_offer(row, row.drafting.working, room)
            if best:
                offers[row] = best
        if offers:
            lengths = self._controller.plan([offer for _, offer in offers.values()], self._rows)
            for (row, (state, _)), length in zip(offers.items(), lengths, strict=True):
                if length:
                    plan[row] = (state, length)
        return plan

    def _best_offer(
        self, row: DecodingRequest, states: Sequence[StrategyState], room: int
    ) -> tuple[StrategyState, Offer] | None:
        offers = []
        for state in states:
            offer = self._offer(row, state, room)
            if offer:
                offers.append((state, offer))
        if len(offers) > 1:
            offers.sort(key=lambda each: -self._controller.worth(each[1], self._rows))
        return offers[0] if offers else None

    def _on_a_roll(self, row: DecodingRequest) -> bool:
        states = row.drafting.working if row.drafting and row.room > 1 else ()
        return any(state.acceptance.on_a_roll(len(row.tokens), self._rows) for state in states)

    @property
    def _longest(self) -> int:
        return max(self._packed.max_verify_length - 1, 1)

    def _offer(self, row: DecodingRequest, state: StrategyState, room: int) -> Offer | None:
        with guarded([state]):
            forecast, available = state.entry.strategy.forecast(state.view(row))
            if not 0 <= forecast <= 1:
                raise ValueError(f"the forecast {forecast!r} is not a chance from 0 to 1")
            chance = state.acceptance.correct(float(forecast), len(row.tokens))
            # Only a row whose drafts are too short tries one that fast attention may not take.
            outgrown = state.acceptance.streak >= self._longest
            longest = min(room, 2 * self._longest + 1 if outgrown else self._longest)
            if available is not None:
                longest = min(longest, int(available) - _unread_tokens(row))
            state.on_offer = forecast > 0 and longest > 0
            if state.on_offer and chance >= HOPELESS:
                return Offer(id(state.entry), chance, longest)
        return None

    def _ask(self, entry: Entry, states: Mapping[R, StrategyState]) -> dict[R, Draft]:
        views = [state.view(row) for row, state in states.items()]
        limits = [view.limit for view in views]
        began = time.perf_counter()
        answers = []
        drafts = {}
        with guarded(list(states.values())):
            answers = list(zip(states.items(), limits, entry.strategy.propose(views), strict=True))
        masked = self._packed.verifies_trees and "ancestor-mask" in entry.capabilities
        for (row, state), limit, proposal in answers:
            with guarded([state]):
                branch = masked and state.certificate.shape == "tree"
                vocab = self._packed.vocab_size
                matcher = row.sampler.matcher
                draft = Draft.of(proposal, limit, vocab, matcher, branch)
                if draft.tokens:
                    drafts[row] = draft
        if drafts:
            depth = max(len(draft.tokens) for draft in drafts.values())
            self._controller.record_drafting(id(entry), (time.perf_counter() - began) / depth)
        return drafts


def _unread_tokens(row: DecodingRequest) -> int:
    """A token that is yet to be sampled comes before the draft."""
    return 0 if row.has_next_token else 1
