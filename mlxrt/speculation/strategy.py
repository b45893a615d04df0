"""The interface of a way to draft."""

import hashlib
import inspect
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from mlxrt.speculation.certificate import Certificate

if TYPE_CHECKING:
    import mlx.core as mx

    from mlxrt.kv.cache import Cache
    from mlxrt.sampling.sampler import Sampler

Proposal = Sequence[int] | Sequence[Sequence[int]]  # one continuation, or several, best first


class TokenView(Sequence[int]):
    """A live list that cannot be changed through this object. Slices are lists."""

    def __init__(self, tokens: list[int]) -> None:
        self._tokens = tokens

    def __len__(self) -> int:
        return len(self._tokens)

    def __getitem__(self, index: Any) -> Any:
        return self._tokens[index]


class DraftRow:
    """One request as one strategy sees it, from its first step until `Strategy.release`."""

    def __init__(self, tokens: list[int], sampler: "Sampler", vocab_size: int) -> None:
        self.tokens: Sequence[int] = TokenView(tokens)  # the prompt, then the reply so far
        self.vocab_size = vocab_size
        self.limit = 0  # the most tokens wanted from `propose`
        self.state: Any = None  # the strategy's own
        self._sampler = sampler
        self._cache: Cache | None = None


def sampler_of(row: DraftRow) -> "Sampler":
    """For the built-in strategies: samplers are not public."""
    return row._sampler


def cache_of(row: DraftRow) -> "Cache":
    """Likewise for the model's own cache."""
    assert row._cache is not None
    return row._cache


class Strategy(ABC):
    """Subclass this, and give an instance to `Model.register_strategy`.

    Methods run on the thread that owns MLX, and every request waits while they do.
    """

    id: str
    certificates: Sequence[Certificate] = ()
    capabilities: Collection[str] = ("linear",)
    architectures: Collection[str] = ()  # empty for any
    taps: Collection[int] = ()
    reserved_bytes: int = 0
    config: Mapping[str, object] = {}

    @property
    def implementation_hash(self) -> str:
        try:
            return _digest(inspect.getsource(type(self)))
        except (OSError, TypeError):  # defined at a prompt: only the same class is the same code
            return _digest(f"{type(self).__qualname__} {id(type(self))}")

    @property
    def config_hash(self) -> str:
        return _digest(repr(sorted(self.config.items())))

    @abstractmethod
    def propose(self, rows: Sequence[DraftRow]) -> Sequence[Proposal]:
        """For each row, the tokens that may follow `row.tokens`; empty for no draft."""

    def forecast(self, row: DraftRow) -> tuple[float, int | None]:
        """The chance that each draft token is right, and how many there are (None for any number).

        `auto` asks at every step, so this must be cheap. Measured acceptance corrects it.
        """
        return 0.75, None

    def tap(self, row: DraftRow, position: int, hidden: "Mapping[int, mx.array]") -> None:  # noqa: B027
        """After each step: the output of each tapped layer for `row.tokens[position]`."""

    def release(self, row: DraftRow) -> None:  # noqa: B027
        """The request has ended or was preempted. If it resumes, it does so as a new row."""

    def bytes_for(self, tokens: int) -> int:
        """The memory that one request of this length needs. Called from any thread."""
        return 0


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()
