"""A language model's way through the pipeline, and the engine that is put together around it."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from mlxrt.api.backend import ModelInfo
from mlxrt.checkpoints import generation
from mlxrt.checkpoints.checkpoint import Checkpoint
from mlxrt.checkpoints.fit import Fit
from mlxrt.checkpoints.held import HeldFiles
from mlxrt.engine.chunk_size import ChunkSizer
from mlxrt.engine.loop import Engine
from mlxrt.engine.thread import engine_thread
from mlxrt.errors import format_bytes
from mlxrt.experts.pool import ExpertPool
from mlxrt.forward.packed import PackedModel, read_stacked
from mlxrt.kv.disk.prefixes import DiskPrefixes
from mlxrt.loading import adapters
from mlxrt.loading.tokenizer import load_tokenizer
from mlxrt.loading.weights import Module, Weights, content_id, load_weights
from mlxrt.memory.budget import MemoryBudget
from mlxrt.memory.ledger import Ledger
from mlxrt.runtime.backend import LocalBackend
from mlxrt.runtime.context import Context
from mlxrt.runtime.drafter import Drafter, find_drafter, load_drafter
from mlxrt.runtime.pipeline import Pipeline
from mlxrt.runtime.prepare import Preparer
from mlxrt.speculation.speculator import Speculator
from mlxrt.system import device
from mlxrt.text.codec import Codec
from mlxrt.vision import tower

if TYPE_CHECKING:
    from mlxrt.vision.model import Vision

T = TypeVar("T")
log = logging.getLogger("mlxrt")


class LanguageModel:
    """Making one finds all its parts, and needs no MLX. Its methods run on the engine's thread."""

    def __init__(self, pipeline: Pipeline, name: str | Path) -> None:
        self._pipeline = pipeline
        self._options = pipeline.options
        self.checkpoint = pipeline.find(name)
        pipeline.check_context(self.checkpoint)
        generation.check(self.checkpoint.name, self.checkpoint.generation_config)
        self._codec = self._codec_with(_template_of(self._options.adapter))
        self._adapter_codecs = {}  # for the named adapters that have their own template
        for adapter, folder in (self._options.adapters or {}).items():
            template = _template_of(folder)
            if template not in (None, self._codec.hf_tokenizer.chat_template):
                self._adapter_codecs[adapter] = self._codec_with(template)
        self._drafter = find_drafter(pipeline, self.checkpoint, self._codec)
        self._content_id = content_id(self.checkpoint, self._options.adapter)
        self._tower_files = None
        if tower.available(self.checkpoint):
            self._tower_files = HeldFiles(self.checkpoint, trusted=self._options.trust_remote_code)
        self._vision: Vision | None = None

    @property
    def sees(self) -> bool:
        return self._tower_files is not None

    def with_tower(self, weights: Weights) -> Weights:
        """Give it sight, if it can see. The tower's room is then counted with the weights."""
        if self._tower_files is not None:
            trust = self._options.trust_remote_code
            run = partial(_beside_the_steps, self._pipeline.budget)
            held = self._tower_files
            weights, self._vision = tower.attach(self.checkpoint, held, weights, trust, run)
        return weights

    def with_adapters(self, weights: Weights, packed: PackedModel) -> Weights:
        """Load those that requests may choose from, and count them with the weights."""
        folders = self._options.adapters
        if not folders:
            return weights
        model_name = self.checkpoint.name
        copies = 2 if len(folders) > 1 else 1  # a pass stacks a copy of several
        loaded = []
        for name, folder in folders.items():
            adapter = adapters.read(name, Path(folder), weights.module, model_name, weights.dtype)
            self._pipeline.hold(f"{model_name}'s adapter {name}", copies * adapter.nbytes)
            loaded.append(adapter)
        packed.adapt(loaded)
        return replace(weights, nbytes=weights.nbytes + copies * sum(a.nbytes for a in loaded))

    def serve(
        self,
        weights: Weights,
        packed: PackedModel,
        after_closing: Callable[[], None] = lambda: None,
    ) -> LocalBackend:
        checkpoint = self.checkpoint
        # A trained drafter replaces the store, so it comes before all that uses one.
        drafter = load_drafter(self._pipeline, self._drafter, checkpoint, packed, weights.dtype)
        identity = f"{weights.fingerprint} {packed.store.format}"
        if drafter.stored_with_model:
            identity += f" {drafter.stored_with_model}"
        engine = self._start_engine(weights, packed, drafter, identity)
        context = Context(
            self._options.max_context or checkpoint.context_length,
            engine.ledger,
            partial(engine.budget.arbiter.room_for, engine.place),
        )
        preparer = Preparer(
            self._codec,
            self._adapter_codecs,
            self._vision or tower.refusal(checkpoint),
            checkpoint.generation_config,
            context,
            packed.vocab_size,
        )
        info = replace(self._describe(weights, packed, drafter), context_note=context.fitted.note)
        lifetime = self._pipeline.lifetime(engine, preparer.close, after_closing)
        return LocalBackend(checkpoint.name, info, lifetime, preparer, identity)

    def _start_engine(
        self, weights: Weights, packed: PackedModel, drafter: Drafter, identity: str
    ) -> Engine:
        options = self._options
        speculator = Speculator(packed, self.checkpoint.architecture, options.speculation)
        if drafter.strategy:
            speculator.register(drafter.strategy)
        disk = None
        if options.cache_dir is not None:
            wake = partial(engine_thread().post, lambda: None)
            folder = Path(options.cache_dir)
            disk = DiskPrefixes(folder, options.cache_dir_limit, packed.store, identity, wake)
        overlap = options.overlap
        if overlap is None:
            overlap = not device.has_cpu_settings()
        if weights.experts:
            self._size_pool(weights.experts, weights.nbytes)
            sizer = ChunkSizer.for_streamed_experts(options.prefill_chunk)
        else:
            sizer = ChunkSizer(options.prefill_chunk, least=packed.min_prefill_chunk)
        return self._pipeline.start(
            lambda place: Engine(
                packed,
                self._codec,
                self._pipeline.budget,
                Ledger(packed, weights.nbytes, self._vision, drafter.model, weights.experts),
                speculator,
                place,
                sizer=sizer,
                overlap=overlap,
                prefix_cache_limit=options.prefix_cache_limit,
                disk=disk,
                shares_prefixes=self._shares_prefixes(packed),
            )
        )

    def _size_pool(self, pool: ExpertPool, weight_bytes: int) -> None:
        size = self._options.expert_pool
        if size is None:
            # No more than half, since the system's own cache of the files needs memory too.
            size = pool.least_bytes + (self._pipeline.budget.ceiling - weight_bytes) // 2
            log.warning(
                "%s is larger than the memory budget, so its experts (%s) are read from disk as "
                "they are needed: the replies are the same, but slower",
                self.checkpoint.name,
                format_bytes(pool.stored_bytes),
            )
        pool.want(size)

    def _describe(self, weights: Weights, packed: PackedModel, drafter: Drafter) -> ModelInfo:
        return ModelInfo(
            architecture=self.checkpoint.architecture,
            tier=packed.tier,
            tier_reason=packed.reason,
            dtype=weights.dtype,
            quantization=self.checkpoint.quantization,
            parameters=weights.parameters,
            weight_bytes=weights.nbytes,
            streamed_bytes=weights.experts.stored_bytes if weights.experts else 0,
            kv_bytes_per_token=packed.store.bytes_per_token,
            vocab_size=packed.vocab_size,
            end_tokens=tuple(sorted(self._codec.end_tokens)),
            vision=self._vision is not None,
            reasoning=self._codec.can_reason,
            has_template=self._codec.has_template,
            drafter=drafter.note,
            adapters=tuple(packed.adapters),
            content_id=self._content_id,
            adapter_ids=tuple(adapter.fingerprint for adapter in packed.adapters.values()),
            shares_prefixes=self._shares_prefixes(packed),
        )

    def _shares_prefixes(self, packed: PackedModel) -> bool:
        return bool(self._options.share_prefixes) and packed.shares_prefixes

    def _codec_with(self, template: str | None) -> Codec:
        checkpoint = self.checkpoint
        trust = self._options.trust_remote_code
        tokenizer = load_tokenizer(checkpoint, trust_remote_code=trust, chat_template=template)
        return Codec(tokenizer, checkpoint.config, checkpoint.generation_config)


def read_weights(
    pipeline: Pipeline,
    checkpoint: Checkpoint,
    dtype: str,
    split: Callable[[Module], None] | None = None,
    *,
    plan: Fit | None = None,
) -> Weights:
    """`split` keeps only one rank's share."""
    options = pipeline.options
    return load_weights(
        checkpoint,
        dtype=dtype,
        adapter=None if options.adapter is None else Path(options.adapter),
        trust_remote_code=options.trust_remote_code,
        prepare=split,
        read_first=None if split else read_stacked,  # a rank's share cannot run by itself
        streams_experts=bool(plan and plan.streams),
        expands=bool(plan and plan.expands),
    )


def _beside_the_steps(budget: MemoryBudget, work: Callable[[], T], nbytes: int) -> T:
    """Do long work in a task, with as many of those bytes set aside as can be had."""

    def with_room() -> T:
        claimed = min(nbytes, budget.obtainable)
        budget.make_room(claimed)
        with budget.loading(claimed):
            return work()

    return engine_thread().call_as_task(with_room)


def _template_of(adapter: str | Path | None) -> str | None:
    return None if adapter is None else adapters.chat_template(Path(adapter))
