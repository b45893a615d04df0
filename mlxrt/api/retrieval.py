"""The boundary of a model that embeds or reranks. Like a `Backend`'s, it carries plain data."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from mlxrt.api.backend import ModelInfo, Unloaded
from mlxrt.api.stats import Stats


@dataclass(frozen=True)
class Embedding:
    """Asks for a vector for each input, which is a text or a list of token ids."""

    inputs: Sequence[str | Sequence[int]]
    prompt_name: str | None = None
    dimensions: int | None = None
    normalize: bool | None = None  # None: as the checkpoint does
    truncate: bool = False
    doubts_ids: bool = False  # take ids only inside the tokens that the model puts around a text


@dataclass(frozen=True)
class Reranking:
    """Asks for each document's logit of being relevant to the query."""

    query: str
    documents: Sequence[str]
    instruction: str | None = None
    truncate: bool = True


class Ranked(NamedTuple):
    """A document's place in the list that was given, and its relevance from 0 to 1."""

    position: int
    score: float


class Outputs(NamedTuple):
    values: NDArray[np.float32]  # a row for each input
    tokens: int
    cut: int = 0  # how many inputs were truncated

    def ranking(self, top_n: int | None) -> list[Ranked]:
        """A reranker's logits as probabilities, the best first."""
        logits = self.values[:, 0].astype(np.float64)
        scores = np.exp(-np.logaddexp(0, -logits))
        order = np.argsort(-logits, kind="stable")[:top_n]
        return [Ranked(int(position), float(scores[position])) for position in order]


class PartlyDone(Unloaded):
    """Work whose model was unloaded. `values` has the rows of all inputs but those `left`."""

    def __init__(self, values: NDArray[np.float32], left: list[int]) -> None:
        super().__init__()
        self.values = values
        self.left = left


class Retriever(Protocol):
    """One loaded embedding model or reranker."""

    name: str
    info: ModelInfo
    context_length: int

    def start(self, work: Embedding | Reranking, begun: PartlyDone | None = None) -> int:
        """Queue the work, unless any input is refused. The ticket must be given to `release`."""

    def wait(self, ticket: int) -> Outputs: ...

    def release(self, ticket: int) -> None:
        """Forget the work, and stop it if it is not done."""

    def stats(self) -> Stats: ...

    def close(self) -> None: ...
