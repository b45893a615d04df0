"""Loads a checkpoint and puts an engine together around it."""

import gc
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import mlx.core as mx

from mlxrt.api.backend import ModelInfo
from mlxrt.api.load_options import LoadOptions, SharedBudget
from mlxrt.engine.chunk_size import ChunkSizer
from mlxrt.engine.core import Engine
from mlxrt.engine.retrieval import RetrievalEngine
from mlxrt.engine.thread import engine_thread
from mlxrt.errors import EngineFailure, InvalidArgument, OutOfMemory
from mlxrt.forward.packed import PackedModel, pack, read_stacked
from mlxrt.kv.disk import DiskPrefixes
from mlxrt.loading import adapters, blas, device, generation
from mlxrt.loading.heads import HeadSource
from mlxrt.loading.source import Source, locate
from mlxrt.loading.tokenizer import load_tokenizer
from mlxrt.loading.weights import Module, Weights, content_id, load_weights
from mlxrt.local.adapters import attach_adapters
from mlxrt.local.backend import LocalBackend
from mlxrt.local.drafter import attach_head, find_head
from mlxrt.local.prepare import Preparer
from mlxrt.memory.budget import MemoryBudget
from mlxrt.memory.ledger import Ledger
from mlxrt.ranks.launch import is_launched
from mlxrt.speculation.draft_model import DraftModel, check_tokenizers
from mlxrt.speculation.registry import check_default
from mlxrt.speculation.speculator import Speculator
from mlxrt.tasks import give_way
from mlxrt.text.codec import Codec
from mlxrt.vision import tower

if TYPE_CHECKING:
    from mlxrt.ranks.link import Link
    from mlxrt.ranks.start import Share
    from mlxrt.vision.model import Vision


class _Fetched(NamedTuple):
    source: Source
    draft: Source | None  # a language model
    head: HeadSource | None
    codec: Codec
    adapter_codecs: dict[str, Codec]  # for the named adapters that have their own template
    content_id: str


def build(name: str | Path, options: LoadOptions) -> LocalBackend:
    """Fetch on the caller's thread and load in a task, so that other models keep running."""
    _check(options)
    if is_launched():
        return _build_on_ranks(name, options)
    blas.warn_if_slow()
    budget = engine_thread().call(partial(budget_for, options.memory_limit))
    fetched = _fetch(name, options, budget.ceiling)

    def load() -> LocalBackend:
        with room_for(fetched.source, budget, options) as dtype:
            weights, vision = _read(fetched.source, options, dtype)
            packed = pack(weights.module, fingerprint=weights.fingerprint, kv_bits=options.kv_bits)
            if options.adapters:
                name = fetched.source.name
                weights = attach_adapters(options.adapters, name, weights, packed, budget)
        return _assemble(fetched, weights, vision, packed, budget, options)

    return engine_thread().call_as_task(load)


def _check(options: LoadOptions) -> None:
    """What the table cannot know, before anything is fetched."""
    check_default(options.speculation, options.draft_model is not None)
    for folder in (options.adapters or {}).values():
        adapters.weights_file(Path(folder))
    if not is_launched():
        if options.sharding:
            raise InvalidArgument("sharding needs several ranks: start them with mlx.launch")
    elif options.cache_dir is not None:
        raise InvalidArgument("cache_dir is not available for a model that is split over ranks")
    elif options.adapters:
        raise InvalidArgument(
            "named adapters are not available for a model that is split over ranks"
        )


def _build_on_ranks(name: str | Path, options: LoadOptions) -> LocalBackend:
    """Returns on rank 0 only. The others follow it until it closes the model, then exit."""
    from mlxrt.ranks import start
    from mlxrt.ranks.follower import Follower
    from mlxrt.ranks.link import join

    link = join()
    link.claim()
    blas.warn_if_slow()
    limit = engine_thread().call(partial(budget_for, options.memory_limit)).ceiling

    def load(source: Source, read: "start.Reader") -> "start.Share":
        settings = start.Settings(
            options.dtype, options.kv_bits, options.sharding, options.adapter is not None
        )
        return start.load_share(link, source, read, limit, settings)

    with start.refusing_together(link):
        if link.rank:
            source = link.together(lambda: _locate(name, options, None))
            share = load(source, partial(_read, source, options, with_tower=False))
            device.configure(share.weights.nbytes, wire=options.wire_memory, budget=limit)
        else:
            fetched = link.together(lambda: _fetch(name, options, None))
            source = fetched.source
            share = engine_thread().call(lambda: load(source, partial(_read, source, options)))
    if link.rank:
        Follower(link, share.shard, share.cache_scale).follow()
        raise SystemExit(0)
    return engine_thread().call(lambda: _lead(link, share, fetched, options))


def _lead(link: "Link", share: "Share", fetched: _Fetched, options: LoadOptions) -> LocalBackend:
    from mlxrt.ranks.leader import Leader

    leader = Leader(link, share.shard)
    budget = MemoryBudget(share.weights.nbytes + share.room)
    packed = cast(PackedModel, leader)
    try:
        backend = _assemble(
            fetched, share.weights, share.vision, packed, budget, options, leader.close
        )
    except Exception as error:
        leader.close(refusal=str(error))
        raise
    engine = weakref.ref(backend.engine)

    def halt(failure: EngineFailure) -> None:
        if running := engine():
            running.halt(failure)
        engine_thread().replace_thread(failure)

    link.on_failure = halt
    leader.keep_time(engine_thread().call)
    how = f"rank 0 of {link.size} holds one of the {share.method} shards"
    backend.info = replace(backend.info, tier_reason=f"{backend.info.tier_reason}; {how}")
    return backend


def _locate(
    name: str | Path, options: LoadOptions, limit: int | None, drafter: bool = False
) -> Source:
    trust, progress = options.trust_remote_code, options.progress
    return locate(name, progress=progress, trust_remote_code=trust, budget=limit, drafter=drafter)


def _fetch(name: str | Path, options: LoadOptions, limit: int | None) -> _Fetched:
    source = _locate(name, options, limit)
    check_max_context(source, options)
    generation.check(source.name, source.generation_config)
    trust = options.trust_remote_code
    codec = _codec(source, _template_of(options.adapter), trust)
    adapter_codecs = {}
    for adapter, folder in (options.adapters or {}).items():
        template = _template_of(folder)
        if template not in (None, codec.hf_tokenizer.chat_template):
            adapter_codecs[adapter] = _codec(source, template, trust)
    draft = None
    if options.draft_model is not None:
        draft = _locate(options.draft_model, options, limit, drafter=True)
    if head := find_head(source, draft, options):
        draft = None
    if draft:
        draft_tokenizer = load_tokenizer(draft, trust_remote_code=trust)
        check_tokenizers(codec.hf_tokenizer, Codec(draft_tokenizer, {}, {}).hf_tokenizer)
    content = content_id(source, options.adapter)
    return _Fetched(source, draft, head, codec, adapter_codecs, content)


def _template_of(adapter: str | Path | None) -> str | None:
    return None if adapter is None else adapters.chat_template(Path(adapter).expanduser())


def _codec(source: Source, template: str | None, trust_remote_code: bool) -> Codec:
    tokenizer = load_tokenizer(source, trust_remote_code=trust_remote_code, chat_template=template)
    return Codec(tokenizer, source.config, source.generation_config)


def check_max_context(source: Source, options: LoadOptions) -> None:
    if (options.max_context or 0) > source.context_length:
        raise InvalidArgument(
            f"max_context is {options.max_context}, but {source.name} has a context of "
            f"{source.context_length} tokens"
        )


def _assemble(
    fetched: _Fetched,
    weights: Weights,
    vision: "Vision | None",
    packed: PackedModel,
    budget: MemoryBudget,
    options: LoadOptions,
    after_closing: Callable[[], None] = lambda: None,
) -> LocalBackend:
    source, draft, head, codec, adapter_codecs, content = fetched
    with budget.loading(weights.nbytes):  # the ledger must wait for the store that a head brings
        trained, drafter = attach_head(head, source, packed, weights.dtype, budget, options)
    identity = f"{weights.fingerprint} {packed.store.format}"
    if trained:
        identity += f" {trained.config_hash}"  # its state is stored with the model's
    speculator = Speculator(packed, source.architecture, options.speculation)
    draft_packed = None
    with budget.loading(weights.nbytes):
        if draft:
            draft_model = _draft_model(draft, budget, options)
            speculator.register(draft_model)
            draft_packed = draft_model.packed
        if trained:
            speculator.register(trained)
        disk = _disk(packed, identity, options)
    share = options.share_prefixes is not False and packed.shares_prefixes
    engine = Engine(
        packed,
        codec,
        budget,
        Ledger(packed, weights.nbytes, vision, draft_packed),
        speculator,
        sizer=ChunkSizer(options.prefill_chunk, least=packed.min_prefill_chunk),
        overlap=not device.has_cpu_settings() if options.overlap is None else options.overlap,
        prefix_cache_limit=options.prefix_cache_limit,
        disk=disk,
        shares_prefixes=share,
    )
    configure_device(budget, options.wire_memory)
    preparer = Preparer(
        codec,
        adapter_codecs,
        vision or tower.refusal(source),
        source.generation_config,
        options.max_context or source.context_length,
        packed.vocab_size,
    )
    info = ModelInfo(
        architecture=source.architecture,
        tier=packed.tier,
        tier_reason=packed.reason,
        dtype=weights.dtype,
        quantization=source.quantization,
        parameters=weights.parameters,
        weight_bytes=weights.nbytes,
        kv_bytes_per_token=packed.store.bytes_per_token,
        vocab_size=packed.vocab_size,
        vision=vision is not None,
        reasoning=codec.can_reason,
        has_template=codec.has_template,
        drafter=drafter,
        adapters=tuple(packed.adapters),
        content_id=content,
        adapter_ids=tuple(adapter.fingerprint for adapter in packed.adapters.values()),
        shares_prefixes=share,
    )
    close = closer([engine], budget, options.wire_memory, after_closing)
    return LocalBackend(source.name, info, engine, preparer, identity, close)


@contextmanager
def room_for(source: Source, budget: MemoryBudget, options: LoadOptions) -> Iterator[str]:
    """Hold room for the weights, in the dtype that it gives, until their owner counts them."""
    dtype = source.choose_dtype(options.dtype, budget.ceiling)
    if not budget.make_room(needed := source.weight_bytes(dtype)):
        raise OutOfMemory(source.name, needed, budget.obtainable)
    with budget.loading(needed):
        give_way()  # for other models to give back their padding
        yield dtype


def _read(
    source: Source,
    options: LoadOptions,
    dtype: str,
    prepare: Callable[[Module], None] | None = None,
    *,
    with_tower: bool = True,
) -> "tuple[Weights, Vision | None]":
    settings: dict[str, Any] = {
        "dtype": dtype,
        "adapter": None if options.adapter is None else Path(options.adapter),
        "trust_remote_code": options.trust_remote_code,
        "prepare": prepare,
        "read_first": None if prepare else read_stacked,  # a rank's share cannot run by itself
    }
    if with_tower and tower.available(source):
        return tower.load(source, **settings)
    return load_weights(source, **settings), None


def _draft_model(source: Source, budget: MemoryBudget, options: LoadOptions) -> DraftModel:
    with room_for(source, budget, options) as dtype:
        trusted = options.trust_remote_code
        weights = load_weights(
            source, dtype=dtype, trust_remote_code=trusted, read_first=read_stacked
        )
        packed = pack(weights.module, fingerprint=weights.fingerprint)
    return DraftModel(packed, weights.nbytes, weights.fingerprint, source.context_length)


def _disk(packed: PackedModel, identity: str, options: LoadOptions) -> DiskPrefixes | None:
    if options.cache_dir is None:
        return None
    folder, wake = Path(options.cache_dir).expanduser(), partial(engine_thread().post, lambda: None)
    return DiskPrefixes(folder, options.cache_dir_limit, packed.store, identity, wake)


def closer(
    engines: list[Engine | RetrievalEngine],
    budget: MemoryBudget,
    wire: bool,
    afterwards: Callable[[], None],
) -> Callable[[], None]:
    def close() -> None:
        if (engine := engines.pop()) in engine_thread().engines:
            engine.close()
        del engine
        afterwards()
        if not engine_thread().is_stuck:
            gc.collect()  # the weights hang on reference cycles
            configure_device(budget, wire)
            mx.clear_cache()

    return close


def configure_device(budget: MemoryBudget, wire: bool) -> None:
    engines = [e for e in engine_thread().engines if isinstance(e, Engine | RetrievalEngine)]
    weights = sum(engine.ledger.weights for engine in engines)
    budgets = {engine.budget for engine in engines} or {budget}
    device.configure(weights, wire=wire, budget=sum(each.ceiling for each in budgets))


def budget_for(limit: int | SharedBudget | None) -> MemoryBudget:
    if limit is None:
        return _machine_budget()
    return limit if isinstance(limit, MemoryBudget) else MemoryBudget(cast(int, limit))


@cache
def _machine_budget() -> MemoryBudget:
    """Shared by all the models that set no limit of their own."""
    return MemoryBudget(device.memory_limit())
