"""The step: sample the decoding rows, and feed them with all other segments in one pass."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import mlx.core as mx

from mlxrt.forward.packed import PackedModel
from mlxrt.forward.segment import Segment
from mlxrt.memory.sequence import Logits, SequenceState, pending_logits
from mlxrt.sampling.draw import Drawn, SampleRow, draw
from mlxrt.sampling.sampler import Sampler
from mlxrt.speculation.speculator import Draft


class Decoder(Protocol):
    @property
    def session(self) -> SequenceState: ...

    @property
    def sampler(self) -> Sampler: ...


@dataclass(frozen=True)
class Feed:
    """The next `count` tokens of a session's backlog, then any draft."""

    session: SequenceState
    count: int
    draft: Draft | None = None
    scored: bool = False  # wants logits for every token
    prefill: bool = True

    def tokens(self) -> list[int]:
        start = self.session.cache.length
        return self.session.tokens[start : start + self.count] + (
            self.draft.tokens if self.draft else []
        )

    def segment(self) -> Segment:
        session, cache = self.session, self.session.cache
        if self.draft:
            length = self.count + len(self.draft.tokens)
            return Segment(cache, length, length, tentative=True, parents=self.draft.parents)
        start, end = cache.length, cache.length + self.count
        spans = [each.span() for each in session.inserts if each.start < end and start < each.end]
        logits = self.count if self.scored else int(end == len(session.tokens))
        return Segment(cache, self.count, logits, spans=spans)


@dataclass(frozen=True)
class Result:
    """The tokens drawn, and the pass, which may still be running."""

    drawn: list[Drawn]
    logits: mx.array | None
    taps: dict[int, mx.array]
    rows: dict[SequenceState, range]  # each session's rows of `logits` and `taps`


class Runner:
    """Runs steps, and tells `report` each pass's decode rows, prefill, drafts and seconds."""

    def __init__(
        self, packed: PackedModel, overlap: bool, report: Callable[[int, int, int, float], None]
    ) -> None:
        self._packed = packed
        self._overlap = overlap
        self._report = report
        self._in_flight: tuple[tuple[int, int, int], mx.array | None] | None = None
        self._started = 0.0
        self.passes = 0

    def step(
        self,
        decoding: Sequence[Decoder],
        feeds: Sequence[Feed] = (),
        ending: Sequence[Decoder] = (),
        taps: Sequence[int] = (),
    ) -> Result:
        """Draw a token for each of `decoding` and `ending`, and feed all but those of `ending`.

        The caller appends the drawn tokens to their sessions.
        """
        if not self._in_flight:
            self._started = time.perf_counter()

        # 1. Sample on the device. The tokens stay lazy.
        sampled = [*decoding, *ending]
        draws, parts = None, []
        if sampled:
            logits = pending_logits([row.session for row in sampled])
            draws = draw(logits, [SampleRow(row.sampler) for row in sampled])
            del logits
            if decoding:
                parts.append(draws.tokens[: len(decoding)] if ending else draws.tokens)

        # 2. Build one pass over them and the known tokens, while the last pass still runs.
        if feeds:
            parts.append(mx.array([token for feed in feeds for token in feed.tokens()], mx.int32))
        if not parts:
            drawn = draws.read() if draws else []
            self.wait_for_pass()
            return Result(drawn, None, {}, {})
        segments = [Segment(row.session.cache, 1) for row in decoding]
        segments += [feed.segment() for feed in feeds]
        tokens = parts[0] if len(parts) == 1 else mx.concatenate(parts)
        output = self._packed.run(segments, tokens, taps)

        # 3. Submit the tokens and the pass apart, so that the tokens arrive while it runs.
        if draws:
            mx.async_eval(draws.arrays)
        if not (self._overlap and draws):
            self.wait_for_pass()  # on the CPU, a pass in flight makes the next one copy the KV
        mx.async_eval(output.logits, output.state, output.taps)
        drawn = draws.read() if draws else []
        self._record_last_pass()
        self._in_flight = (_load(decoding, feeds), output.logits)
        self.passes += 1

        # 4. Store each session's new pending logits.
        sessions = [row.session for row in decoding] + [feed.session for feed in feeds]
        rows, end = {}, 0
        for session, segment in zip(sessions, segments, strict=True):
            rows[session] = range(end, end := end + segment.logits)
            session.logits = None
            if output.logits is not None and session.backlog <= 0 and not segment.tentative:
                session.logits = Logits(output.logits, end - 1)
        return Result(drawn, output.logits, output.taps, rows)

    def wait_for_pass(self) -> None:
        """Wait for the pass in flight. An error inside it is raised here."""
        if self._in_flight:
            mx.eval(self._in_flight[1])
            mx.synchronize()
            self._record_last_pass()

    def abandon(self) -> None:
        """Forget a pass that failed."""
        self._in_flight = None

    def _record_last_pass(self) -> None:
        if self._in_flight:
            now = time.perf_counter()
            self._report(*self._in_flight[0], now - self._started)
            self._in_flight, self._started = None, now


def _load(decoding: Sequence[Decoder], feeds: Sequence[Feed]) -> tuple[int, int, int]:
    return (
        len(decoding) + sum(not feed.prefill for feed in feeds),
        sum(feed.count for feed in feeds if feed.prefill),
        sum(len(feed.draft.tokens) for feed in feeds if feed.draft),
    )
