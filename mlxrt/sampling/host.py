"""Samplers that run on the host, over NumPy logits."""

import copy
from collections.abc import Sequence
from typing import Protocol, Self, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from mlxrt.api.checks import checked_number
from mlxrt.api.sampling import HostSampler


@runtime_checkable
class Stateful(Protocol):
    """A host sampler with a memory. Each request runs a copy, so the original never changes."""

    def __call__(self, logits: NDArray[np.float32], tokens: list[int], /) -> int: ...

    def seeded(self, seed: int, /) -> Self:
        """An independent copy in the present state, whose randomness comes from `seed`."""

    def commit(self, token: int, /) -> None:
        """`token` was kept. This is the only place where state may advance."""


def identity(sampler: HostSampler) -> str:
    """A name that is the same for samplers that behave the same."""
    return str(getattr(sampler, "identity", None) or f"{type(sampler).__name__}@{id(sampler):x}")


class Mirostat:
    """Mirostat v2: steers the surprise of the text towards `tau` bits a token, at rate `eta`."""

    def __init__(self, tau: float = 5.0, eta: float = 0.1) -> None:
        self.tau = checked_number("tau", tau, 0, 100)
        self.eta = checked_number("eta", eta, 0, 1)
        self.identity = f"mirostat(tau={self.tau}, eta={self.eta})"
        self._max_surprise = 2 * self.tau
        self._seed = 0
        self._drawn: tuple[int, float] | None = None

    def seeded(self, seed: int) -> Self:
        twin = copy.copy(self)
        twin._seed = seed
        return twin

    def __call__(self, logits: NDArray[np.float32], tokens: Sequence[int]) -> int:
        weights = np.exp(logits - logits.max())
        # The best token, of weight 1, always stays.
        floor = min(float(weights.sum()) * 2 ** min(-self._max_surprise, 0), 1)
        kept = np.flatnonzero((weights >= floor) & (weights > 0))
        chances = weights[kept] / weights[kept].sum(dtype=np.float64)
        pick = np.random.default_rng([self._seed, len(tokens)]).choice(len(kept), p=chances)
        self._drawn = int(kept[pick]), -float(np.log2(chances[pick]))
        return self._drawn[0]

    def commit(self, token: int) -> None:
        if self._drawn and self._drawn[0] == token:
            self._max_surprise -= self.eta * (self._drawn[1] - self.tau)
        self._drawn = None
