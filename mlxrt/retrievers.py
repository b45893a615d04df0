"""`Embedder` and `Reranker`, the public handles of the models that retrieval needs."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import ClassVar, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from mlxrt.api.checks import checked_count, checked_switch
from mlxrt.api.load_options import LoadOptions
from mlxrt.api.retrieval import Embedding, Outputs, Ranked, Reranking
from mlxrt.api.stats import Stats
from mlxrt.errors import InvalidArgument
from mlxrt.memory.budget import MemoryBudget
from mlxrt.runtime.retriever import load_retriever

T = TypeVar("T")


class _Handle:
    _task: ClassVar[str]

    def __init__(
        self,
        model: str | Path,
        *,
        dtype: str | None = None,
        max_context: int | None = None,
        memory_limit: int | MemoryBudget | None = None,
        wire_memory: bool = True,
        progress: bool = True,
    ) -> None:
        """Load a hub id or a folder. The options are those of `mlxrt.load`."""
        options = LoadOptions(
            dtype=dtype,
            max_context=max_context,
            memory_limit=memory_limit,
            wire_memory=wire_memory,
            progress=progress,
        )
        self._retriever = load_retriever(model, self._task, options)
        self.name = self._retriever.name
        self.context_length = self._retriever.context_length

    def stats(self) -> Stats:
        return self._retriever.stats()

    def close(self) -> None:
        """End the calls in flight with an error, and give all memory back."""
        self._retriever.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<mlxrt.{type(self).__name__} {self.name}>"

    def _run(self, work: Embedding | Reranking) -> Outputs:
        ticket = self._retriever.start(work)
        try:
            return self._retriever.wait(ticket)
        finally:
            self._retriever.release(ticket)


class Embedder(_Handle):
    """A loaded embedding model. Any thread may use it, and all of them share its passes."""

    _task = "embed"

    @property
    def dimensions(self) -> int:
        return self._retriever.dimensions

    def embed(
        self,
        texts: Iterable[str | Sequence[int]],
        *,
        prompt_name: str | None = None,
        dimensions: int | None = None,
        normalize: bool | None = None,
        truncate: bool = False,
    ) -> NDArray[np.float32]:
        """A row for each text, or list of token ids. If any is refused, none is run."""
        checked_switch("truncate", truncate)
        checked_switch("normalize", False if normalize is None else normalize)
        work = Embedding(_listed("texts", texts), prompt_name, dimensions, normalize, truncate)
        return self._run(work).values


class Reranker(_Handle):
    """A loaded reranker. Any thread may use it, and all of them share its passes."""

    _task = "rerank"

    def rerank(
        self,
        query: str,
        documents: Iterable[str],
        *,
        top_n: int | None = None,
        instruction: str | None = None,
        truncate: bool = False,
    ) -> list[Ranked]:
        """Each document's position and score, the most relevant first."""
        checked_switch("truncate", truncate)
        listed = _listed("documents", documents)
        if not all(isinstance(text, str) for text in (query, instruction or "", *listed)):
            raise InvalidArgument("the query, the instruction and each document must be a string")
        top_n = None if top_n is None else checked_count("top_n", top_n, 1)
        return self._run(Reranking(query, listed, instruction, truncate)).ranking(top_n)


def _listed(name: str, given: Iterable[T]) -> list[T]:
    if isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable):
        raise InvalidArgument(f"{name} must be a list, even of one")
    return list(given)
