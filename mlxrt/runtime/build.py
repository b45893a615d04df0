"""Loads a language model: in this process, or split over ranks."""

import weakref
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, cast

from mlxrt.api.load_options import LoadOptions
from mlxrt.checkpoints.checkpoint import Checkpoint
from mlxrt.checkpoints.finding import adapter_folder
from mlxrt.checkpoints.fit import fit
from mlxrt.engine.thread import engine_thread
from mlxrt.errors import EngineFailure, InvalidArgument
from mlxrt.forward.packed import PackedModel
from mlxrt.loading import adapters
from mlxrt.loading.weights import Weights
from mlxrt.memory.arbiter import Demand
from mlxrt.memory.budget import MemoryBudget
from mlxrt.ranks.launch import is_launched
from mlxrt.runtime.backend import LocalBackend
from mlxrt.runtime.language_model import LanguageModel, read_weights
from mlxrt.runtime.pipeline import Pipeline
from mlxrt.speculation.registry import check_default
from mlxrt.system import device

if TYPE_CHECKING:
    from mlxrt.ranks.link import Link
    from mlxrt.ranks.start import LoadedShard


def build(
    name: str | Path,
    options: LoadOptions,
    loaded: Weights | None = None,
    demand: Demand | None = None,
) -> LocalBackend:
    """`loaded` are the checkpoint's weights, if the caller has read them already."""
    options = _with_adapters_found(options)
    _check(options)
    if is_launched():
        return _build_on_ranks(name, options)
    pipeline = Pipeline(options, demand)
    model = LanguageModel(pipeline, name)

    expert_pool = 0 if loaded else options.expert_pool
    plan = fit(model.checkpoint, options.dtype, pipeline.budget.ceiling, expert_pool)

    def read(dtype: str) -> Weights:
        weights = loaded or read_weights(pipeline, model.checkpoint, dtype, plan=plan)
        return model.with_tower(weights)

    def load() -> LocalBackend:
        weights = pipeline.load(model.checkpoint, read, plan)
        packed = pipeline.pack(weights, options.kv_bits)
        return model.serve(model.with_adapters(weights, packed), packed)

    return pipeline.run(load)


def _with_adapters_found(options: LoadOptions) -> LoadOptions:
    named = {name: adapter_folder(given) for name, given in (options.adapters or {}).items()}
    single = options.adapter and adapter_folder(options.adapter)
    return replace(options, adapter=single, adapters=named or None)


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
    elif options.expert_pool:
        raise InvalidArgument("expert_pool is not available for a model that is split over ranks")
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
    pipeline = Pipeline(options)
    limit = pipeline.budget.ceiling

    def load_shard(checkpoint: Checkpoint, with_tower: bool) -> "LoadedShard":
        read = partial(read_weights, pipeline, checkpoint)
        return start.load_shard(
            link, checkpoint, read, pipeline.pack, limit, options, with_tower=with_tower
        )

    with start.refusing_together(link):
        if link.rank:
            loaded = load_shard(link.together(lambda: pipeline.find(name)), with_tower=False)
            device.configure(loaded.weights.nbytes, wire=options.wire_memory, budget=limit)
        else:
            model = link.together(lambda: LanguageModel(pipeline, name))
            loaded = engine_thread().call(lambda: load_shard(model.checkpoint, model.sees))
    if link.rank:
        Follower(link, loaded.shard, loaded.cache_scale).follow()
        raise SystemExit(0)
    return engine_thread().call(lambda: _lead(link, loaded, pipeline, model))


def _lead(
    link: "Link", loaded: "LoadedShard", pipeline: Pipeline, model: LanguageModel
) -> LocalBackend:
    from mlxrt.ranks.leader import Leader

    leader = Leader(link, loaded.shard)
    weights = loaded.weights
    pipeline.budget = MemoryBudget(weights.nbytes + loaded.room)  # the tightest rank's
    try:
        pipeline.hold(model.checkpoint.name, weights.nbytes)
        model.with_tower(weights)  # the share has counted it
        backend = model.serve(weights, cast(PackedModel, leader), leader.close)
    except Exception as error:
        leader.close(refusal=str(error))
        raise
    engine = weakref.ref(backend.engine)

    def halt(failure: EngineFailure) -> None:
        running = engine()
        if running:
            running.halt(failure)
        engine_thread().replace_thread(failure)

    link.on_failure = halt
    leader.keep_time(engine_thread().call)
    how = f"rank 0 of {link.size} holds one of the {loaded.method} shards"
    backend.info = replace(backend.info, tier_reason=f"{backend.info.tier_reason}; {how}")
    return backend
