"""Finds and loads what drafts for a model: a small language model, or a trained head."""

import logging
from functools import partial
from typing import NamedTuple

from mlxrt.checkpoints import drafters, heads
from mlxrt.checkpoints.checkpoint import Checkpoint
from mlxrt.checkpoints.fit import Fit, fit
from mlxrt.errors import InvalidArgument, LoadError, OutOfMemory, format_bytes
from mlxrt.forward.heads.load import build_head
from mlxrt.forward.packed import PackedModel, read_stacked
from mlxrt.loading.tokenizer import load_tokenizer
from mlxrt.loading.weights import Weights, load_weights
from mlxrt.ranks.launch import is_launched
from mlxrt.runtime.pipeline import Pipeline
from mlxrt.speculation.draft_model import DraftModel, check_tokenizers
from mlxrt.speculation.strategy import Strategy
from mlxrt.speculation.trained import Trained
from mlxrt.text.codec import Codec

log = logging.getLogger("mlxrt")


class Drafter(NamedTuple):
    strategy: Strategy | None = None
    note: str | None = None  # about a trained head, or its absence
    model: PackedModel | None = None  # a language model
    stored_with_model: str | None = None  # names a head's state, which is part of the model's KV


def find_drafter(pipeline: Pipeline, target: Checkpoint, codec: Codec) -> Checkpoint | None:
    """What `draft_model=` names takes the place of the model's own head."""
    options = pipeline.options
    if options.draft_model is None:
        found = drafter_on_disk(pipeline, target) or heads.inside(target)
        why_no_head = heads.why_none(target) or "the model has none"
    else:
        named = pipeline.find(options.draft_model, drafter=True)
        found = heads.given(named) or named
        why_no_head = "draft_model= is a language model"
    if found and found.head:
        if options.speculation == "draft-model":
            raise InvalidArgument(f"{found.name} is a trained drafter: use speculation 'trained'")
    elif options.speculation == "trained":
        raise InvalidArgument(
            f"speculation 'trained' needs a trained drafter, and {why_no_head}: "
            "give one as draft_model= (--draft-model)"
        )
    elif found:
        tokenizer = load_tokenizer(found, trust_remote_code=options.trust_remote_code)
        check_tokenizers(codec.hf_tokenizer, Codec(tokenizer, {}, {}).hf_tokenizer)
    return found


def drafter_on_disk(pipeline: Pipeline, target: Checkpoint) -> Checkpoint | None:
    """One that was made for the model, unless its weights would take much from the context."""
    options = pipeline.options
    if options.speculation == "off" or is_launched():
        return None
    found = drafters.on_disk_for(target.name)
    if found is None:
        return None
    ceiling = pipeline.budget.ceiling
    dtype, weight_bytes, streams, _ = fit(target, options.dtype, ceiling, options.expert_pool)
    has_room = found.weight_bytes(dtype) <= (ceiling - weight_bytes) // 2
    return found if has_room and not streams else None


def load_drafter(
    pipeline: Pipeline,
    found: Checkpoint | None,
    target: Checkpoint,
    packed: PackedModel,
    dtype: str,
) -> Drafter:
    """One that was asked for must load. One that was only found must not stop the model."""
    options = pipeline.options
    if found is None:
        why = heads.why_none(target)
        return Drafter(note=f"none: {why}" if why else None)
    if found.head is None:
        return _load_language_model(pipeline, found)
    is_wanted = options.draft_model is not None or options.speculation == "trained"
    if options.speculation == "off" and not is_wanted:
        return Drafter(note="none: speculation is off, so the MTP head was not loaded")
    try:
        return _load_head(pipeline, found, target, packed, dtype)
    except (LoadError, OutOfMemory) as error:
        if is_wanted:
            raise
        log.warning("going on without a trained drafter: %s", error)
        return Drafter(note=f"none: {error}")


def _load_language_model(pipeline: Pipeline, found: Checkpoint) -> Drafter:
    def read(dtype: str) -> Weights:
        trust = pipeline.options.trust_remote_code
        return load_weights(found, dtype=dtype, trust_remote_code=trust, read_first=read_stacked)

    weights = pipeline.load(found, read)
    packed = pipeline.pack(weights)
    strategy = DraftModel(packed, weights.nbytes, weights.fingerprint, found.context_length)
    return Drafter(strategy, model=packed)


def _load_head(
    pipeline: Pipeline, found: Checkpoint, target: Checkpoint, packed: PackedModel, dtype: str
) -> Drafter:
    if is_launched():
        raise LoadError("trained drafters do not run on a model that is split across ranks")
    build = partial(
        build_head, structure=packed.structure, architecture=target.architecture, dtype=dtype
    )
    plan = Fit(dtype, found.weight_bytes(dtype))
    weights = pipeline.load(found, lambda _: load_weights(found, dtype=dtype, build=build), plan)
    strategy = Trained(packed.attach(weights.module), found.identity())
    note = f"{weights.module.name}, {format_bytes(weights.nbytes)}"
    return Drafter(strategy, note, stored_with_model=strategy.config_hash)
