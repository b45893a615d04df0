"""The arithmetic of `auto`: how long each row's draft should be, from what has been measured."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median_low

MARGIN = 0.1  # of a step: drafting reads tokens early, so less host work overlaps the pass
STALE = 1024  # passes after which a timing is forgotten, and so gets measured again
GROWTH = 1 / 3  # until measured, a pass is taken to cost its token count to this power,
DOUBT = 1.15  # and this much more, so that only a promising draft is spent on measuring it
TRUST = 0.75  # a forecast weighs as much as this many measured misses
LEAST_RISK = 0.03  # no forecast is so sure that misses cannot correct it
HALF_LIFE = 16.0  # tokens after which measured acceptance counts half


class Timings:
    """The median of the latest few timings of each thing."""

    def __init__(self) -> None:
        self.seconds: dict[int, float] = {}
        self._samples: dict[int, deque[float]] = {}
        self._expiry: dict[int, int] = {}  # in order of last use

    def record(self, key: int, seconds: float, now: int) -> None:
        samples = self._samples.setdefault(key, deque(maxlen=5))
        samples.append(seconds)
        self.seconds[key] = median_low(samples)
        self._expiry.pop(key, None)
        self._expiry[key] = now + STALE

    def expire(self, now: int) -> None:
        while self._expiry:
            key = next(iter(self._expiry))
            if self._expiry[key] >= now:
                return
            del self._expiry[key], self._samples[key], self.seconds[key]


class Acceptance:
    """One request's misses with one strategy, against the misses that were forecast.

    The record fades, so a strategy that was given up is tried again; after each wasted draft it
    fades more slowly.
    """

    def __init__(self) -> None:
        self.streak = 0  # the length of the last draft, if all of it was accepted
        self._misses = self._expected = self._risk = 0.0
        self._position = 0
        self._paid_at = -math.inf
        self._half_life = HALF_LIFE

    def correct(self, forecast: float, position: int) -> float:
        """The chance of each token of a draft at `position`, which `record` may then follow."""
        weight = self._weight(position)
        self._risk = max(1 - forecast, LEAST_RISK)
        return 1 - self._risk * (self._misses * weight + TRUST) / (self._expected * weight + TRUST)

    def record(self, accepted: int, whole: bool, position: int) -> None:
        weight = self._weight(position)
        missed = 0 if whole else 1
        self._misses = self._misses * weight + missed
        self._expected = self._expected * weight + self._risk * (accepted + missed)
        retry = position - accepted - 1 > self._position
        slower = min(self._half_life * (2 if retry else 1.1), STALE)
        self._half_life = HALF_LIFE if whole or accepted > 1 else slower
        self.streak = accepted if whole else 0
        self._position = position
        if self.streak > 1:
            self._paid_at = position

    def on_a_roll(self, position: int, rows: int) -> bool:
        """Whether a draft paid so lately that reading each token early, to catch the next, pays."""
        return (position - self._paid_at) * rows * MARGIN < 0.5

    def _weight(self, position: int) -> float:
        return math.exp2((self._position - position) / self._half_life)


@dataclass(frozen=True)
class Offer:
    """A draft that a row could have."""

    strategy: int
    chance: float  # of each token, given those before it
    longest: int

    def gain(self, length: int) -> float:
        """The tokens expected to be accepted."""
        return self.chance * (1 - self.chance**length) / (1 - self.chance)


class Controller:
    def __init__(self) -> None:
        self._passes = Timings()  # by tokens in the pass
        self._drafting = Timings()  # by strategy, for each token of depth
        self._costs: dict[int, float] = {}
        self._now = 0

    def record_pass(self, tokens: int, seconds: float) -> None:
        self._now += 1
        if self._passes.seconds and tokens not in self._passes.seconds:
            # A new size may pay once to compile kernels, which must not rule it out.
            seconds = min(seconds, 1.5 * self._estimate(tokens))
        self._passes.record(tokens, max(seconds, 1e-6), self._now)
        self._passes.expire(self._now)
        self._drafting.expire(self._now)
        self._costs.clear()

    def record_drafting(self, strategy: int, seconds_per_token: float) -> None:
        if strategy not in self._drafting.seconds:
            seconds_per_token = 0.0  # the first draft pays for setting up, so wait for more
        self._drafting.record(strategy, seconds_per_token, self._now)

    def worth(self, offer: Offer, rows: int) -> float:
        """Tokens a second if each of `rows` rows took this offer; for ranking one row's offers."""
        each = self._drafting.seconds.get(offer.strategy, 0.0)
        return max(
            rows * (1 + offer.gain(length)) / (self._cost(rows * (1 + length)) + each * length)
            for length in range(1, offer.longest + 1)
        )

    def plan(self, offers: Sequence[Offer], rows: int) -> list[int]:
        """The draft lengths that give a step over `rows` decoding rows the most tokens a second.

        Draft tokens are added likeliest first, and the best prefix of that order wins. It is
        not enough to stop at the first loss: on some devices two tokens cost as much as eight.
        """
        plain = self._cost(rows)
        ranked = sorted(
            (-(offer.chance**depth), depth, index)
            for index, offer in enumerate(offers)
            for depth in range(1, offer.longest + 1)
        )
        best_rate = rows / plain
        best_count = 0
        tokens = float(rows)
        overhead = MARGIN * plain
        depths: dict[int, int] = {}
        for count, (loss, depth, index) in enumerate(ranked, 1):
            tokens -= loss
            strategy = offers[index].strategy
            if depth > depths.get(strategy, 0):  # a strategy drafts for all its rows at once
                depths[strategy] = depth
                overhead += self._drafting.seconds.get(strategy, 0.0)
            rate = tokens / (self._cost(rows + count) + overhead)
            if rate > best_rate:
                best_rate = rate
                best_count = count
        lengths = [0] * len(offers)
        for _, depth, index in ranked[:best_count]:
            lengths[index] = depth
        return lengths

    def _cost(self, tokens: int) -> float:
        if tokens not in self._costs:
            self._costs[tokens] = self._passes.seconds.get(tokens) or self._estimate(tokens)
        return self._costs[tokens]

    def _estimate(self, tokens: int) -> float:
        """A power law through the nearest measured sizes."""
        known = self._passes.seconds
        below = max((size for size in known if size < tokens), default=0)
        above = min((size for size in known if size > tokens), default=0)
        if below and above:
            power = math.log(known[above] / known[below]) / math.log(above / below)
            return known[below] * math.pow(tokens / below, power)
        anchor = below or above or 1
        doubt = DOUBT if tokens > anchor else 1.0
        return doubt * known.get(anchor, 1.0) * math.pow(tokens / anchor, GROWTH)
