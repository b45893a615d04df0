"""What a server needs beside its backends: to find models, load them and watch them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from mlxrt.api.backend import Backend
from mlxrt.api.sampling import Sampling
from mlxrt.api.stats import Stats

STALL_SECONDS = 120.0  # with work to do and no progress, an engine counts as hung


@dataclass(frozen=True)
class Listing:
    """What is known of a model on disk without loading it."""

    name: str
    path: Path
    architecture: str
    context_length: int
    vision: bool
    precision: str  # its quantisation, or else its dtype
    disk_bytes: int
    modified: float
    sampling: Sampling = field(default_factory=Sampling)  # the checkpoint's own
    task: str = "generate"  # or "embed" or "rerank"
    also_reranks: bool = False  # a language model that was trained to judge documents


class Traits(NamedTuple):
    """What the tokenizer and the weights' headers tell, which takes longer than a `Listing`."""

    parameters: int = 0
    has_template: bool = False
    reasoning: bool = False
    infills: bool = False


class FittedContext(NamedTuple):
    length: int
    note: str | None = None  # if memory holds less than the model's own context


@dataclass(frozen=True)
class LoaderStatus:
    models: dict[str, Stats] = field(default_factory=dict)  # the loaded ones, by name
    active_bytes: int = 0
    free_pool_bytes: int = 0
    seconds_since_progress: float = 0.0  # 0 with no work to do
    failure: str | None = None  # why nothing can be served
    unloaded: frozenset[int] = frozenset()  # the tickets of backends that have made room


class Loader(Protocol):
    """Models under one memory budget. As with a `Backend`, only plain data goes in and out."""

    recovers: bool  # from a failure, by losing its backends

    def locate(self, name: str) -> Listing:
        """Find a folder or a hub id, and download it if need be."""

    def on_disk(self, folders: Sequence[str] = ()) -> Sequence[Listing]:
        """The models that were pulled, and those of these folders that hold one."""

    def traits(self, listing: Listing) -> Traits: ...

    def context(self, listing: Listing, options: Mapping[str, Any]) -> FittedContext:
        """The context that `load` would give, as nearly as can be told without reading weights."""

    def expect(self, ticket: int, priority: int | None) -> None:
        """Say how urgent the requests are that wait for a load. The caller picks its `ticket`.

        None means that none wait any more. A load that has no room yet then raises `Unloaded`.
        """

    def load(
        self, listing: Listing, options: Mapping[str, Any], ticket: int | None = None
    ) -> Backend:
        """Wait for room, and load. To embed or rerank, it gives a `Retriever`.

        `options` are those of `mlxrt.load`. With a `ticket`, the model may be unloaded for others
        as soon as no request is expected. Its calls and its replies then raise `Unloaded`.
        """

    def has_lost(self, backend: Backend) -> bool:
        """Whether it went with its process, and must be loaded again. Never blocks."""

    def status(self) -> LoaderStatus:
        """Answers within a second, whatever the models are doing."""

    def close(self) -> None: ...
