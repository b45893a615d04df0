"""Decides, among the models on one budget, who gets memory next and who gives way.

A model that cannot start its next job, or be loaded, has a *claim*. While that stands:

1. other models start nothing that is due later;
2. they preempt their jobs of a lower priority;
3. idle models are unloaded, the least recently used first;
4. if the claim cannot fit beside all the weights, so is a model whose jobs only wait.

A claim is due some seconds after it arrived, by its priority, so nobody starves. That delay begins
anew whenever the model starts a job of that priority, so a backlog comes due a job at a time.
The clock is the wall's, since models' tokens cost unlike amounts. It runs no MLX op.
"""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from mlxrt.api.options import DEFAULT_PRIORITY

PRIORITY_DELAYS = (0.0, 10.0, 60.0)  # seconds
TURN_PER_LOAD = 2  # a model may work for this multiple of its load, so swaps take at most a third
SHORTEST_TURN = 0.5  # seconds

clock = time.monotonic


class Claim(NamedTuple):
    priority: int
    arrival: float


@dataclass
class Demand:
    """The requests for which a model is loaded, until all have been handed to it or have left."""

    priority: int = DEFAULT_PRIORITY  # of the most urgent
    began: float = field(default_factory=lambda: clock())
    ended: float = math.inf

    @property
    def stands(self) -> bool:
        return self.ended == math.inf

    def end(self) -> None:
        self.ended = clock()


class Occupant(Protocol):
    """A loaded model's engine."""

    @property
    def has_work(self) -> bool: ...

    @property
    def is_running(self) -> bool:
        """Whether some of its work holds memory."""

    @property
    def weight_bytes(self) -> int: ...


class Place:
    """One model's standing with the arbiter, from the start of its load until it closes."""

    def __init__(self, demand: Demand) -> None:
        self.demand = demand
        self.occupant: Occupant | None = None
        self.unload: Callable[[], None] | None = None  # None if only its owner may close it
        self.claim: Claim | None = None
        self.is_loading = False  # it has room for its first weights, and is no occupant yet
        self.last_used = clock()
        self.turn_ends = 0.0
        self.last_starts = [0.0 for _ in PRIORITY_DELAYS]

    @property
    def has_work(self) -> bool:
        return self.occupant is not None and self.occupant.has_work

    @property
    def is_running(self) -> bool:
        return self.is_loading or (self.occupant is not None and self.occupant.is_running)

    @property
    def may_be_unloaded(self) -> bool:
        return self.unload is not None and not self.demand.stands

    @property
    def has_turn(self) -> bool:
        """Whether it is yet to get the work done for which it was loaded, or let in."""
        return clock() < self.turn_ends

    def due(self, claim: Claim) -> float:
        since = max(claim.arrival, self.last_starts[claim.priority])
        return since + PRIORITY_DELAYS[claim.priority]

    def begin_turn(self, load_seconds: float = 0.0) -> None:
        self.turn_ends = clock() + max(TURN_PER_LOAD * load_seconds, SHORTEST_TURN)


class Books(Protocol):
    """The budget."""

    ceiling: int

    @property
    def weights(self) -> int: ...


class Arbiter:
    def __init__(self, books: Books) -> None:
        self._books = books
        self._places: tuple[Place, ...] = ()  # replaced whole, so any thread may read it

    def join(self, demand: Demand | None = None) -> Place:
        place = Place(demand or Demand())
        self._places += (place,)
        return place

    def leave(self, place: Place) -> None:
        self._places = self._others(place)
        place.occupant = None
        place.unload = None

    def room_for(self, place: Place) -> int:
        """The most that a model can ever have, its weights included. Safe on any thread."""
        staying = [other.occupant for other in self._others(place) if other.unload is None]
        return self._books.ceiling - sum(each.weight_bytes for each in staying if each)

    # Who waits

    def is_behind(self, place: Place, claim: Claim) -> bool:
        """Whether another model's claim comes before this one."""
        if place.has_turn and claim.arrival <= place.demand.ended:
            return False
        due = place.due(claim)
        return any(other.claim and other.due(other.claim) < due for other in self._others(place))

    def is_another_loading(self, place: Place) -> bool:
        return any(other.is_loading for other in self._others(place))

    def will_free_memory(self, place: Place) -> bool:
        """Whether waiting can get a model any memory from the others."""
        return any(other.is_running or other.unload for other in self._others(place))

    def outlook(self, place: Place) -> tuple[tuple[bool, ...], ...]:
        """Until this changes, or the budget does, `make_way` has the same answer."""
        return tuple(
            (other.has_work, other.is_running, other.may_be_unloaded, other.has_turn)
            for other in self._others(place)
        )

    def note_start(self, place: Place, priority: int) -> None:
        """A job has its memory. If it passed a more urgent claim, that does not undo it at once."""
        place.claim = None
        place.last_starts[priority] = clock()
        if self.outranked_by(place) < priority:
            place.begin_turn()

    # Who gives way

    def outranked_by(self, place: Place) -> int:
        """Its running jobs should be preempted if their priority is lower than this one."""
        lowest = len(PRIORITY_DELAYS) - 1
        if place.has_turn:
            return lowest
        claims = [other.claim for other in self._others(place) if other.claim]
        return min((claim.priority for claim in claims), default=lowest)

    def make_way(self, place: Place, needed: int) -> bool:
        """Have a model unloaded, for a claim that takes `needed` bytes beside all the weights.

        If one is chosen it goes before the next step, and the caller tries again then.
        """
        others = self._others(place)
        movable = [other for other in others if other.may_be_unloaded]
        candidates = [other for other in movable if not other.has_work]
        is_blocked_by_weights = needed > self._books.ceiling - self._books.weights
        will_wait_in_vain = not any(each.occupant and each.is_running for each in self._places)
        if not candidates and (is_blocked_by_weights or will_wait_in_vain):
            candidates = [other for other in movable if not (other.is_running or other.has_turn)]
        return _unload_oldest(candidates)

    def unload_idle(self, seconds: float) -> bool:
        """Have a model unloaded that nobody has used for this long, if there is one."""
        idle = [each for each in self._places if each.may_be_unloaded and not each.has_work]
        return _unload_oldest([each for each in idle if clock() - each.last_used >= seconds])

    def _others(self, place: Place) -> tuple[Place, ...]:
        return tuple(other for other in self._places if other is not place)


def _unload_oldest(places: list[Place]) -> bool:
    oldest = min(places, key=lambda place: place.last_used, default=None)
    if oldest is None or oldest.unload is None:
        return False
    oldest.unload()
    return True
