"""Finds the likeliest of a list of labels, with as few passes as it can.

Taking the best token at each step is not enough: "B" + "ad" may begin better than "Good", and end
worse. The labels' tokens form a tree, in which a path only gets less likely as it goes on. So the
likeliest open path is always the next to be fed, and the first whole label to come up is the best.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

Path = tuple[int, ...]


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
    is_whole: bool


class LabelSearch:
    """Feed `path`, and give `advance` the log-probabilities of `next_tokens`, until `found`."""

    def __init__(self, labels: Labels) -> None:
        self._whole = set(labels.tokens)
        self._children: dict[Path, dict[int, None]] = defaultdict(dict)
        for path in labels.tokens:
            for depth, token in enumerate(path):
                self._children[path[:depth]][token] = None
        self._best = _Candidate(0.0, (), is_whole=False)
        self._open: list[_Candidate] = []

    @property
    def path(self) -> Path:
        return self._best.path

    @property
    def found(self) -> bool:
        return self._best.is_whole

    @property
    def next_tokens(self) -> list[int]:
        return list(self._children[self.path])

    def advance(self, logprobs: Mapping[int, float]) -> None:
        surprise, path, _ = self._best
        for token, logprob in logprobs.items():
            longer = (*path, token)
            is_leaf = longer not in self._children
            heapq.heappush(self._open, _Candidate(surprise - logprob, longer, is_leaf))
        if path in self._whole:
            # "1" is always likelier than "10". It gets only what the longer labels leave.
            left = 1 - sum(map(math.exp, logprobs.values()))
            ending = -math.log(left) if left > 0 else math.inf
            heapq.heappush(self._open, _Candidate(surprise + ending, path, is_whole=True))
        self._best = heapq.heappop(self._open)
