"""A bounded pool of idle samplers."""

from collections import deque
from collections.abc import Hashable, Iterable
from dataclasses import replace

from mlxrt.api.sampling import Sampling
from mlxrt.sampling.host import identity
from mlxrt.sampling.sampler import Sampler

CAPACITY = 32


class SamplerPool:
    """Hands out samplers for one model. `end_tokens` are the tokens that XTC must not remove."""

    def __init__(self, end_tokens: Iterable[int] = ()) -> None:
        self._end_tokens = frozenset(end_tokens)
        self._idle: deque[tuple[Hashable, Sampler]] = deque(maxlen=CAPACITY)

    def take(self, settings: Sampling) -> Sampler:
        wanted = _key(settings)
        for index, (key, sampler) in enumerate(self._idle):
            if key == wanted:
                del self._idle[index]
                sampler.settings = settings
                sampler.begin(())
                return sampler
        return Sampler(settings, self._end_tokens)

    def give_back(self, sampler: Sampler) -> None:
        """Keep a sampler whose request succeeded. After a failure, just drop it."""
        if all(sampler is not idle for _, idle in self._idle):
            sampler.begin(())
            self._idle.append((_key(sampler.settings), sampler))


def _key(settings: Sampling) -> Hashable:
    host = None if settings.sampler is None else identity(settings.sampler)
    return host, replace(settings, seed=None, sampler=None, logits_processors=None)
