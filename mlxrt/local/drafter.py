"""Chooses what drafts for a model, a draft model or a trained head, and attaches a head."""

import logging
from typing import NamedTuple

from mlxrt.api.load_options import LoadOptions
from mlxrt.errors import InvalidArgument, LoadError, OutOfMemory, format_bytes
from mlxrt.forward.heads.load import load_head
from mlxrt.forward.packed import PackedModel
from mlxrt.loading import heads
from mlxrt.loading.heads import HeadSource
from mlxrt.loading.parameters import read_parameters
from mlxrt.loading.source import Source
from mlxrt.memory.budget import MemoryBudget
from mlxrt.ranks.launch import is_launched
from mlxrt.speculation.trained import Trained

log = logging.getLogger("mlxrt")

_NOT_ON_RANKS = "trained drafters do not run on a model that is split across ranks"


class Drafter(NamedTuple):
    """A trained head, if there is one, and a line about it or its absence."""

    strategy: Trained | None
    note: str | None


def find_head(source: Source, draft: Source | None, options: LoadOptions) -> HeadSource | None:
    """What `draft_model=` names takes the place of the model's own head."""
    head = heads.given(draft) if draft else heads.inside(source)
    if options.speculation == "trained" and head is None:
        why = "draft_model= is a language model" if draft else heads.why_none(source)
        raise InvalidArgument(
            f"speculation 'trained' needs a trained drafter, and {why or 'the model has none'}: "
            "give one as draft_model= (--draft-model)"
        )
    if options.speculation == "draft-model" and head:
        raise InvalidArgument(f"{head.name} is a trained drafter: use speculation 'trained'")
    return head


def attach_head(
    head: HeadSource | None,
    source: Source,
    packed: PackedModel,
    dtype: str,
    budget: MemoryBudget,
    options: LoadOptions,
) -> Drafter:
    """A head that was asked for must load. One that was only found must not stop the model."""
    if head is None:
        why = heads.why_none(source) if options.draft_model is None else None
        return Drafter(None, why and f"none: {why}")
    is_wanted = options.draft_model is not None or options.speculation == "trained"
    if options.speculation == "off" and not is_wanted:
        return Drafter(None, "none: speculation is off, so the MTP head was not loaded")
    try:
        if is_launched():
            raise LoadError(_NOT_ON_RANKS)
        module = load_head(head, packed.structure, source.architecture, dtype)
        if not budget.make_room(module.nbytes):
            raise OutOfMemory(head.name, module.nbytes, budget.obtainable)
    except (LoadError, OutOfMemory) as error:
        if is_wanted:
            raise
        log.warning("going on without a trained drafter: %s", error)
        return Drafter(None, f"none: {error}")
    with budget.loading(module.nbytes):
        read_parameters(module.tensors)
    strategy = Trained(packed.attach(module), head.fingerprint)
    return Drafter(strategy, f"{module.name}, {format_bytes(module.nbytes)}")
