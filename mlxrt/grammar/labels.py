"""Finds the likeliest of a list of labels, with as few passes as it can.

Taking the best token at each step is not enough: "B" + "ad" may begin better than "Good", and end
worse. The labels' tokens form a tree, in which a path only gets less likely as it goes on. So the
likeliest open path is always the next to be fed, until the open ones are too unlikely to matter.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

Path = tuple[int, ...]
_NEGLIGIBLE = 0.01  # of the best label's probability, and so the most that any is off by


@dataclass(frozen=True)
class Labels:
    texts: tuple[bytes, ...]
    tokens: tuple[Path, ...]
    open_reply: bool  # no thought, header or tool call can come in their place

    def begun_by(self, piece: bytes) -> bytes | None:
        """A label that starts with this token's bytes."""
        return next((text for text in self.texts if piece and text.startswith(piece)), None)


class _Candidate(NamedTuple):
    surprise: float  # the negative of its log-probability
    path: Path


class LabelSearch:
    """Feed `path`, and give `advance` the log-probabilities of `next_tokens`, until `found`."""

    def __init__(self, labels: Labels) -> None:
        self._whole = set(labels.tokens)
        self._children: dict[Path, dict[int, None]] = defaultdict(dict)
        for path in labels.tokens:
            for depth, token in enumerate(path):
                self._children[path[:depth]][token] = None
        self._current = _Candidate(0.0, ())
        self._open: list[_Candidate] = []
        self._closed: dict[Path, float] = {}  # the log-probabilities of whole labels
        self.found = False

    @property
    def path(self) -> Path:
        return self._current.path

    @property
    def probabilities(self) -> dict[Path, float]:
        """Among the labels. Those that were not followed to their end share their path's."""
        logprobs = dict(self._closed)
        for surprise, path in self._open:
            below = [label for label in self._whole if label[: len(path)] == path]
            logprobs |= dict.fromkeys(below, -surprise - math.log(len(below)))
        total = np.logaddexp.reduce(list(logprobs.values()))
        return {label: math.exp(logprob - total) for label, logprob in logprobs.items()}

    @property
    def next_tokens(self) -> list[int]:
        return list(self._children[self.path])

    def advance(self, logprobs: Mapping[int, float]) -> None:
        surprise, path = self._current
        for token, logprob in logprobs.items():
            longer = (*path, token)
            if longer in self._children:
                heapq.heappush(self._open, _Candidate(surprise - logprob, longer))
            else:
                self._closed[longer] = logprob - surprise
        if path in self._whole:
            # "1" is always likelier than "10". It gets only what the longer labels leave.
            left = 1 - sum(map(math.exp, logprobs.values()))
            self._closed[path] = math.log(left) - surprise if left > 0 else -math.inf

        best = max(self._closed, key=self._closed.__getitem__, default=None)
        unexplored = np.logaddexp.reduce([-math.inf, *(-each.surprise for each in self._open)])
        if best is not None and unexplored <= self._closed[best] + math.log(_NEGLIGIBLE):
            self._current = _Candidate(-self._closed[best], best)
            self.found = True
        else:
            self._current = heapq.heappop(self._open)
