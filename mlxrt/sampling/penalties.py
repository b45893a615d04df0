"""Logit bias and penalties, kept as one value a token and updated as tokens are committed."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from mlxrt.api.sampling import Sampling

Vector = NDArray[np.float32]
_WHOLE_CONTEXT = 2**31


class Penalties:
    """Repetition looks at the prompt and the reply; frequency and presence at the reply only."""

    def __init__(self, settings: Sampling) -> None:
        self._bias = settings.logit_bias or {}
        self._repetition = settings.repetition_penalty or 1.0
        self._window = min(settings.repetition_context_size or _WHOLE_CONTEXT, _WHOLE_CONTEXT)
        self._frequency = settings.frequency_penalty or 0.0
        self._presence = settings.presence_penalty or 0.0
        self.scales = self._repetition != 1
        self.shifts = bool(self._bias or self._frequency or self._presence)
        self._counts: Counter[int] = Counter()
        self._length = 0
        self._last_seen = np.zeros(0, np.int32)  # each token's latest position, from 1; or 0
        self._offsets: Vector = np.zeros(0, np.float32)

    def reset(self, prompt: Sequence[int] = ()) -> None:
        self._counts.clear()
        self._length = len(prompt)
        self._last_seen.fill(0)
        self._offsets.fill(0)
        if self._bias:
            self._grow(max(self._bias) + 1)
            self._offsets[list(self._bias)] = list(self._bias.values())
        if self.scales and len(prompt):
            self._grow(max(prompt) + 1)
            positions = np.arange(1, len(prompt) + 1, dtype=np.int32)
            np.maximum.at(self._last_seen, list(prompt), positions)

    def commit(self, token: int) -> None:
        if self.scales or self.shifts:
            self._grow(token + 1)
            self._counts[token] += 1
            self._length += 1
            self._last_seen[token] = self._length
            self._offsets[token] = self._offset(token, self._counts[token])

    def factors(self, width: int, ahead: Sequence[int]) -> Vector:
        """What each logit is divided by, or multiplied by if it is negative."""
        self._grow(width)
        factors = np.ones(width, np.float32)
        forgotten = max(self._length + len(ahead) - self._window, 0)
        factors[self._last_seen[:width] > forgotten] = self._repetition
        factors[[token for token in ahead[-self._window :] if token < width]] = self._repetition
        return factors

    def offsets(self, width: int, ahead: Sequence[int]) -> Vector:
        """What is added to each logit."""
        self._grow(width)
        offsets = self._offsets[:width].copy()
        for token, count in Counter(ahead).items():
            if token < width:
                offsets[token] = self._offset(token, self._counts[token] + count)
        return offsets

    def _offset(self, token: int, count: int) -> float:
        return self._bias.get(token, 0.0) - self._frequency * count - self._presence

    def _grow(self, width: int) -> None:
        missing = width - len(self._offsets)
        if missing > 0:
            self._last_seen = np.pad(self._last_seen, (0, missing))
            self._offsets = np.pad(self._offsets, (0, missing))
