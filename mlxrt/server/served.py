"""One of the server's models, and its place in the pool."""

import asyncio
import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from mlxrt.api.backend import Backend
from mlxrt.api.defaults import with_defaults
from mlxrt.api.loader import FittedContext, Listing, Loader, Traits
from mlxrt.errors import InvalidArgument, LoadError
from mlxrt.server.refusal import log
from mlxrt.server.shared_load import SharedLoad

RERANK_TAG = ":rerank"


def plain_name(name: str) -> str:
    return name.removesuffix(":latest").lower()


@dataclass(eq=False)
class ServedModel:
    listing: Listing
    load_options: Mapping[str, Any]
    needs_drafter: bool = True  # false when `draft_model` was given for several models at once
    defaults: dict[str, Any] = field(default_factory=dict)  # under those of the whole server
    aliases: Sequence[str] = ()  # in lower case
    # The aliases that have defaults of their own, among them a `system` and an `adapter`.
    personas: Mapping[str, dict[str, Any]] = field(default_factory=dict)
    backend: Backend | None = None
    leases: int = 0
    last_used: float = 0.0
    keep_alive: float = math.inf
    last_load: SharedLoad | None = None
    has_failed: bool = False  # its last load
    fitted: FittedContext | None = None  # from its last load, or worked out without one
    traits: Traits | None = None  # once a client has asked
    timer: asyncio.TimerHandle | None = None

    @property
    def name(self) -> str:
        return self.listing.name

    @property
    def names(self) -> list[str]:
        return [self.name, *self.aliases, *self.adapters]

    @property
    def adapters(self) -> list[str]:
        """Each is a model name of its own."""
        named = self.load_options.get("adapters") or ()
        return [name for name in named if name not in self.personas]

    @property
    def context(self) -> FittedContext:
        """It knows of the memory budget once `ModelPool.fit_contexts` has been awaited."""
        own_length = self.load_options.get("max_context") or self.listing.context_length
        return self.fitted or FittedContext(own_length)

    @property
    def vision(self) -> bool:
        return self.backend.info.vision if self.backend else self.listing.vision

    @property
    def is_awaited(self) -> bool:
        """Whether requests wait for it to load."""
        return self.last_load is not None and self.last_load.is_awaited

    @property
    def seconds_left(self) -> float:
        return self.keep_alive - (0 if self.leases else time.monotonic() - self.last_used)

    def by_task(self) -> list["ServedModel"]:
        """Itself, after the reranker that loads from the same files, if there is one."""
        if not self.listing.also_reranks:
            return [self]
        listing = replace(self.listing, name=self.name + RERANK_TAG, task="rerank")
        return [ServedModel(listing, self.load_options), self]

    def variant_named(self, name: str) -> str | None:
        """The adapter or the persona that has this name."""
        variants = (*self.adapters, *self.personas)
        return next((each for each in variants if plain_name(each) == plain_name(name)), None)

    def defaults_of(self, variant: str | None) -> dict[str, Any]:
        own = self.personas.get(variant or "", {"adapter": variant})
        return with_defaults(own, self.defaults)

    def load(self, loader: Loader, ticket: int | None = None) -> Backend:
        try:
            return loader.load(self.listing, self.load_options, ticket)
        except (InvalidArgument, LoadError) as error:
            if self.needs_drafter or self.load_options.get("draft_model") is None:
                raise
            reason = str(error)
        without = {**self.load_options, "draft_model": None}
        if without.get("speculation") != "off":
            without["speculation"] = "auto"
        backend = loader.load(self.listing, without, ticket)
        log.warning("%s runs without the draft model: %s", self.name, reason)
        self.load_options = without
        return backend
