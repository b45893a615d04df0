"""Finds and loads a server's models in this process."""

import time
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, cast

import mlx.core as mx

from mlxrt.api.backend import Backend, Unloaded
from mlxrt.api.load_options import LoadOptions
from mlxrt.api.loader import FittedContext, Listing, LoaderStatus, Traits
from mlxrt.api.sampling import Sampling
from mlxrt.checkpoints import finding
from mlxrt.checkpoints.checkpoint import Checkpoint
from mlxrt.engine.thread import engine_thread
from mlxrt.errors import ModelClosed
from mlxrt.loading.tokenizer import load_tokenizer
from mlxrt.memory.arbiter import Demand
from mlxrt.memory.budget import MemoryBudget
from mlxrt.ranks.launch import is_launched
from mlxrt.runtime.backend import LocalBackend
from mlxrt.runtime.build import build
from mlxrt.runtime.foresight import foresee_context
from mlxrt.runtime.retriever import LocalRetriever, load_retriever
from mlxrt.system import device
from mlxrt.text.codec import Codec


class LocalLoader:
    recovers = False

    def __init__(self, options: LoadOptions) -> None:
        """`options` gives the budget, and says how models are found."""
        limit = cast(int | None, options.memory_limit)
        self._budget = MemoryBudget(device.memory_limit() if limit is None else limit)
        self._options = options
        self._loaded = weakref.WeakValueDictionary[str, LocalBackend | LocalRetriever]()
        self._by_ticket = weakref.WeakValueDictionary[int, LocalBackend | LocalRetriever]()
        self._demands: dict[int, Demand] = {}
        self._memory = (0, 0)
        self._memory_moved = time.monotonic()

    def locate(self, name: str) -> Listing:
        fits = None if is_launched() else self._budget.ceiling  # a rank holds only its share
        found = finding.locate(
            name,
            trust_remote_code=self._options.trust_remote_code,
            progress=self._options.progress,
            budget=fits,
            retrieval=True,
        )
        return _listing(found)

    def on_disk(self, folders: Sequence[str] = ()) -> list[Listing]:
        return [_listing(found) for found in (*finding.on_disk(), *finding.runnable(folders))]

    def traits(self, listing: Listing) -> Traits:
        # Only its settings are read.
        found = finding.locate(listing.path, trust_remote_code=True, retrieval=True)
        if listing.task != "generate":
            return Traits(found.parameters)
        tokenizer = load_tokenizer(found, trust_remote_code=self._options.trust_remote_code)
        codec = Codec(tokenizer, found.config, found.generation_config)
        return Traits(found.parameters, codec.has_template, codec.can_reason, codec.can_infill)

    def context(self, listing: Listing, options: Mapping[str, Any]) -> FittedContext:
        checked = LoadOptions(**{**options, "memory_limit": self._budget})
        return foresee_context(listing.path, checked)

    def expect(self, ticket: int, priority: int | None) -> None:
        if priority is not None:
            self._demands.setdefault(ticket, Demand()).priority = priority
        elif ticket in self._demands:
            # Behind the requests that were submitted, or the model would look idle.
            engine_thread().post(self._demands.pop(ticket).end)

    def load(
        self, listing: Listing, options: Mapping[str, Any], ticket: int | None = None
    ) -> Backend:
        checked = LoadOptions(**{**options, "memory_limit": self._budget})
        demand = None if ticket is None else self._demands.get(ticket)
        if ticket is not None and demand is None:
            raise Unloaded()
        backend: LocalBackend | LocalRetriever
        # By path, so that a request fetches nothing.
        if listing.task == "generate":
            backend = build(listing.path, checked, demand=demand)
        else:
            backend = load_retriever(listing.path, listing.task, checked, demand)
        self._loaded[listing.name] = backend
        if ticket is not None:
            self._by_ticket[ticket] = backend
        return cast(Backend, backend)

    def has_lost(self, backend: Backend) -> bool:
        return False

    def status(self) -> LoaderStatus:
        models = {}
        for name, backend in self._loaded.copy().items():
            with suppress(ModelClosed):
                models[name] = backend.stats()
        # A vision tower or another model's weights can hold up the steps for long, but MLX's
        # memory keeps moving as long as it computes.
        memory = (mx.get_active_memory(), mx.get_cache_memory())
        now = time.monotonic()
        if memory != self._memory:
            self._memory = memory
            self._memory_moved = now
        # One model may wait for long while another works.
        busy = [each for each in models.values() if each.running or each.waiting]
        since_step = min((each.seconds_since_progress for each in busy), default=0.0)
        failure = next((each.failure for each in models.values() if each.failure), None)
        tickets = self._by_ticket.copy().items()
        unloaded = frozenset(ticket for ticket, each in tickets if each.lifetime.was_unloaded)
        silence = min(since_step, now - self._memory_moved)
        return LoaderStatus(models, *memory, silence, failure, unloaded)

    def close(self) -> None:
        for backend in self._loaded.copy().values():
            backend.close()


def _listing(found: Checkpoint) -> Listing:
    return Listing(
        name=found.name.rstrip("/"),
        path=found.path,
        architecture=found.architecture,
        context_length=found.context_length,
        vision=found.has_vision,
        precision=found.quantization or found.stored_dtype,
        disk_bytes=found.disk_bytes,
        modified=found.modified,
        sampling=Sampling.from_generation_config(found.generation_config),
        task="generate" if found.is_judge else found.task,
        also_reranks=found.is_judge,
    )
