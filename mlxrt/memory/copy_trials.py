"""Finds out, by timing steps, whether a group decodes faster on one prefix or on copies of it."""

from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from mlxrt.api.stats import StepRecord
from mlxrt.memory.sequence import SequenceState

STEPS_BEFORE_TRIAL = (
    512  # by groups of one shape, so that the copying is a small part of their time
)
TIMED_STEPS = 16
CLEAR_GAIN = 0.95  # copies must take less than this share of the time

Shape = tuple[int, int]  # the powers of two of a group's size and of its prefix's length


@dataclass(frozen=True)
class _Trial:
    group: Sequence[SequenceState]
    length: int
    rows: int
    shared_seconds: float


class CopyTrials:
    def __init__(self) -> None:
        self._copies_win: dict[Shape, bool] = {}
        self._steps: Counter[Shape] = Counter()
        self._rows = 0
        self._seconds: deque[float] = deque(maxlen=TIMED_STEPS)  # of plain steps with `_rows` rows
        self._trial: _Trial | None = None

    def observe(self, step: StepRecord) -> None:
        if not (step.prefill_tokens or step.draft_tokens):
            if step.decode_rows != self._rows:
                self._rows = step.decode_rows
                self._seconds.clear()
            self._seconds.append(step.seconds)

    def wants_copies(self, group: Sequence[SequenceState], length: int) -> bool:
        """Asked at each step of a group that shares: are copies faster, or due to be tried?"""
        if (shape := _shape(group, length)) in self._copies_win:
            return self._copies_win[shape]
        self._steps[shape] += 1
        is_due = self._steps[shape] >= STEPS_BEFORE_TRIAL
        return is_due and not self._trial and len(self._seconds) == TIMED_STEPS

    def begin(self, group: Sequence[SequenceState], length: int) -> None:
        """The group is getting the copies that were wanted."""
        if (shape := _shape(group, length)) not in self._copies_win:
            self._trial = _Trial(group, length, self._rows, median(self._seconds))
            self._seconds.clear()
            del self._steps[shape]

    def losers(self, running: Sequence[SequenceState]) -> tuple[list[SequenceState], int]:
        """If a trial has ended and copies have not won: who should share again, and how much."""
        if not (trial := self._trial):
            return [], 0
        left = [sequence for sequence in trial.group if sequence in running]
        is_intact = len(left) == len(trial.group) and self._rows == trial.rows
        if is_intact and len(self._seconds) < TIMED_STEPS:
            return [], 0
        self._trial, shape = None, _shape(trial.group, trial.length)
        if is_intact:
            self._copies_win[shape] = median(self._seconds) < CLEAR_GAIN * trial.shared_seconds
        return [] if self._copies_win.get(shape) else left, trial.length


def _shape(group: Sequence[SequenceState], length: int) -> Shape:
    return len(group).bit_length(), length.bit_length()
