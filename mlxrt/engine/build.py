"""Loads a checkpoint and puts an engine together around it."""

import gc
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import mlx.core as mx

from mlxrt.engine.budget import MemoryBudget
from mlxrt.engine.client import Client
from mlxrt.engine.loop import Engine
from mlxrt.engine.memory import Memory
from mlxrt.engine.options import checked_count
from mlxrt.engine.owner import owner
from mlxrt.engine.pacing import Pacing
from mlxrt.engine.prefixes import Prefixes
from mlxrt.errors import InvalidArgument, OutOfMemory
from mlxrt.forward.packed import PackedModel, pack
from mlxrt.kv.disk import DEFAULT_LIMIT, DiskPrefixes
from mlxrt.loading import blas, device
from mlxrt.loading.source import Source, locate
from mlxrt.loading.tokenizer import load_tokenizer
from mlxrt.loading.weights import Weights, load_weights
from mlxrt.sampling.settings import Sampling
from mlxrt.speculation.draft_model import DraftModel, check_tokenizers
from mlxrt.speculation.registry import check_default
from mlxrt.speculation.speculator import Speculator
from mlxrt.text.codec import Codec
from mlxrt.vision import tower

if TYPE_CHECKING:
    from mlxrt.vision.eyes import Vision


@dataclass(frozen=True)
class ModelInfo:
    architecture: str
    tier: str
    tier_reason: str
    dtype: str
    quantization: str | None
    parameters: int
    weight_bytes: int
    kv_bytes_per_token: int
    vocab_size: int
    vision: bool
    reasoning: bool
    has_template: bool


@dataclass(frozen=True)
class LoadOptions:
    """The keywords of `mlxrt.load`."""

    adapter: str | Path | None
    kv_bits: int | None
    dtype: str | None
    max_context: int | None
    memory_limit: int | MemoryBudget | None
    cache_dir: str | Path | None
    cache_dir_limit: int | None
    prefix_cache_limit: int | None
    prefill_chunk: int | None
    draft_model: str | Path | None
    speculation: str
    trust_remote_code: bool
    wire_memory: bool
    overlap: bool | None
    progress: bool

    def __post_init__(self) -> None:
        lowest = {
            "max_context": 1,
            "prefill_chunk": 1,
            "cache_dir_limit": 0,
            "prefix_cache_limit": 0,
        }
        for name, low in lowest.items():
            if (value := getattr(self, name)) is not None:
                checked_count(name, value, low)
        check_default(self.speculation, self.draft_model is not None)
        if self.kv_bits not in (None, 4, 8):
            raise InvalidArgument(f"kv_bits must be 4 or 8, not {self.kv_bits!r}")
        if self.cache_dir_limit is not None and self.cache_dir is None:
            raise InvalidArgument("cache_dir_limit needs a cache_dir")
        if not isinstance(self.trust_remote_code, bool):
            raise InvalidArgument("trust_remote_code must be True or False")


def build(name: str | Path, options: LoadOptions) -> tuple[Client, Source, ModelInfo]:
    """Fetch on the caller's thread, so that other models keep running; load on the owning one."""
    blas.warn_if_slow()
    budget = owner().call(partial(_budget, options.memory_limit))
    trust = options.trust_remote_code
    find = partial(locate, progress=options.progress, trust_remote_code=trust, budget=budget.limit)
    source = find(name)
    if (options.max_context or 0) > source.context_length:
        raise InvalidArgument(
            f"max_context is {options.max_context}, but {source.name} has a context of "
            f"{source.context_length} tokens"
        )
    tokenizer = load_tokenizer(source, trust_remote_code=trust)
    codec = Codec(tokenizer, source.config, source.generation_config)
    draft = None if options.draft_model is None else find(options.draft_model)
    if draft:
        draft_tokenizer = load_tokenizer(draft, trust_remote_code=trust)
        check_tokenizers(codec.hf_tokenizer, Codec(draft_tokenizer, {}, {}).hf_tokenizer)
    client, info = owner().call(partial(_assemble, source, draft, codec, budget, options))
    return client, source, info


def _assemble(
    source: Source, draft: Source | None, codec: Codec, budget: MemoryBudget, options: LoadOptions
) -> tuple[Client, ModelInfo]:
    owner().turn_to(None)
    weights, vision = _load(source, budget, options, options.adapter, tower.available(source))
    packed = pack(weights.module, fingerprint=weights.fingerprint, kv_bits=options.kv_bits)
    identity = f"{weights.fingerprint} {packed.store.format}"
    memory = Memory(budget, packed, weights.nbytes)
    with ExitStack() as undo:
        undo.callback(memory.close)
        speculator = Speculator(packed, source.architecture, options.speculation)
        if draft:
            speculator.register(_draft_model(draft, budget, options))
        if vision:
            memory.spares.append(vision)
            memory.extras.append(lambda: vision.nbytes)
        disk = _disk(packed, identity, options)
        prefixes = Prefixes(packed.store, memory, options.prefix_cache_limit, disk)
        undo.pop_all()
    overlap = not device.is_cpu() if options.overlap is None else options.overlap
    pacing = Pacing(options.prefill_chunk)
    engine = Engine(packed, codec, memory, prefixes, speculator, pacing, overlap)
    _configure_device(budget, options.wire_memory)
    client = Client(
        engine,
        codec,
        vision or tower.refusal(source),
        Sampling.from_generation_config(source.generation_config),
        options.max_context or source.context_length,
        identity,
        _closer([engine], budget, options.wire_memory),
    )
    return client, ModelInfo(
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
    )


def _load(
    source: Source,
    budget: MemoryBudget,
    options: LoadOptions,
    adapter: str | Path | None = None,
    with_tower: bool = False,
) -> "tuple[Weights, Vision | None]":
    dtype = source.choose_dtype(options.dtype, budget.limit)
    if not budget.make_room(needed := source.weight_bytes(dtype)):
        raise OutOfMemory(source.name, needed, budget.obtainable)
    budget.rebalance(held_back=needed)
    settings: dict[str, Any] = {
        "dtype": dtype,
        "adapter": None if adapter is None else Path(adapter),
        "trust_remote_code": options.trust_remote_code,
    }
    return (
        tower.load(source, **settings) if with_tower else (load_weights(source, **settings), None)
    )


def _draft_model(source: Source, budget: MemoryBudget, options: LoadOptions) -> DraftModel:
    weights, _ = _load(source, budget, options)
    packed = pack(weights.module, fingerprint=weights.fingerprint)
    return DraftModel(packed, weights.nbytes, weights.fingerprint)


def _disk(packed: PackedModel, identity: str, options: LoadOptions) -> DiskPrefixes | None:
    if options.cache_dir is None:
        return None
    if not packed.store.exportable:
        raise InvalidArgument("cache_dir is not available for a model that is split over ranks")
    limit = DEFAULT_LIMIT if options.cache_dir_limit is None else options.cache_dir_limit
    return DiskPrefixes(Path(options.cache_dir).expanduser(), limit, packed.store, identity)


def _closer(engines: list[Engine], budget: MemoryBudget, wire: bool) -> Callable[[], None]:
    def close() -> None:
        if (engine := engines.pop()) in owner().workers:
            engine.close()
        del engine
        gc.collect()  # the weights hang on reference cycles
        _configure_device(budget, wire)
        mx.clear_cache()

    return close


def _configure_device(budget: MemoryBudget, wire: bool) -> None:
    engines = [worker for worker in owner().workers if isinstance(worker, Engine)]
    weights = sum(engine.memory.weights for engine in engines)
    device.configure(weights, wire=wire, budget=budget.limit)


def _budget(limit: int | MemoryBudget | None) -> MemoryBudget:
    if limit is None:
        return _machine_budget()
    return limit if isinstance(limit, MemoryBudget) else MemoryBudget(limit)


@cache
def _machine_budget() -> MemoryBudget:
    """Shared by all the models that set no limit of their own."""
    return MemoryBudget(device.memory_limit())
