"""The one way in which a language model, a drafter or a retriever is loaded.

    find ─▶ plan ─▶ build ─▶ transform ─▶ read

Finding runs on the caller's thread, and the rest in a task on the engine's, so that other models
keep running. The last three are `loading/weights.py`.
"""

import gc
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import mlx.core as mx

from mlxrt.api.load_options import LoadOptions
from mlxrt.checkpoints.checkpoint import Checkpoint
from mlxrt.checkpoints.config import text_section
from mlxrt.checkpoints.finding import locate
from mlxrt.engine.loop import Engine
from mlxrt.engine.retrieval_loop import RetrievalEngine
from mlxrt.engine.thread import engine_thread
from mlxrt.errors import InvalidArgument, OutOfMemory
from mlxrt.forward.packed import PackedModel, pack
from mlxrt.loading.weights import Weights
from mlxrt.memory.budget import MemoryBudget
from mlxrt.ranks.launch import is_launched
from mlxrt.system import blas, device
from mlxrt.system.tasks import give_way

T = TypeVar("T")
E = TypeVar("E", Engine, RetrievalEngine)


class Pipeline:
    """One call of `load`. It holds room for each part that it reads, until an engine has it."""

    def __init__(self, options: LoadOptions) -> None:
        blas.warn_if_slow()
        self.options = options
        self.budget = engine_thread().call(self._choose_budget)
        self._held = ExitStack()

    def find(
        self, name: str | Path, *, drafter: bool = False, retrieval: bool = False
    ) -> Checkpoint:
        options = self.options
        return locate(
            name,
            progress=options.progress,
            trust_remote_code=options.trust_remote_code,
            budget=None if is_launched() else self.budget.ceiling,  # a rank holds only its share
            drafter=drafter,
            retrieval=retrieval,
        )

    def check_context(self, checkpoint: Checkpoint) -> None:
        wanted = self.options.max_context
        if wanted is not None and wanted > checkpoint.context_length:
            raise InvalidArgument(
                f"max_context is {wanted}, but {checkpoint.name} has a context of "
                f"{checkpoint.context_length} tokens"
            )

    def run(self, work: Callable[[], T]) -> T:
        """Do the part that needs MLX. If it fails, all that it holds is given back."""

        def holding() -> T:
            with self._held:
                return work()

        return engine_thread().call_as_task(holding)

    def load(
        self, checkpoint: Checkpoint, read: Callable[[str], Weights], dtype: str | None = None
    ) -> Weights:
        """Plan a dtype and make room, then `read` in that dtype."""
        budget = self.budget
        dtype = dtype or checkpoint.choose_dtype(self.options.dtype, budget.ceiling)
        needed = checkpoint.weight_bytes(dtype)
        self._make_room(checkpoint.name, needed)
        # While a layer's projections are stacked they are held twice, in room that steps use later.
        layers = text_section(checkpoint.config).get("num_hidden_layers")
        stacking = needed // layers if isinstance(layers, int) and layers > 0 else 0
        peak = min(needed + stacking, budget.obtainable)
        budget.make_room(peak)
        with budget.loading(peak):
            give_way()  # for other models to give back their padding
            weights = read(dtype)
        self._held.enter_context(budget.loading(weights.nbytes))
        return weights

    def pack(self, weights: Weights, kv_bits: int | None = None, **on_ranks: Any) -> PackedModel:
        # Ranks probe together and remember no verdict, since some might have lost theirs.
        fingerprint = None if on_ranks else weights.fingerprint
        return pack(
            weights.module,
            fingerprint=fingerprint,
            kv_bits=kv_bits,
            may_compile=self.options.compile,
            **on_ranks,
        )

    def hold(self, what: str, nbytes: int) -> None:
        """Count more bytes among the weights."""
        self._make_room(what, nbytes)
        self._held.enter_context(self.budget.loading(nbytes))

    def start(self, make_engine: Callable[[], E]) -> E:
        """Hand the room over to an engine."""
        self._held.close()
        engine = make_engine()
        _configure_device(self.budget, self.options.wire_memory)
        return engine

    def closer(
        self, engine: Engine | RetrievalEngine, afterwards: Callable[[], None] = lambda: None
    ) -> Callable[[], None]:
        """What closes the engine and frees its memory, on the engine's thread."""
        budget = self.budget
        wire = self.options.wire_memory
        held = [engine]  # emptied, so that the function does not keep the weights alive

        def close() -> None:
            closing = held.pop()
            if closing in engine_thread().engines:
                closing.close()
            del closing
            afterwards()
            if not engine_thread().is_stuck:
                gc.collect()  # the weights hang on reference cycles
                _configure_device(budget, wire)
                mx.clear_cache()

        return close

    def _make_room(self, what: str, nbytes: int) -> None:
        fits = self.budget.make_room(nbytes)
        if not fits:
            raise OutOfMemory(what, nbytes, self.budget.obtainable)

    def _choose_budget(self) -> MemoryBudget:
        limit = self.options.memory_limit
        if limit is None:
            return _machine_budget()
        return limit if isinstance(limit, MemoryBudget) else MemoryBudget(cast(int, limit))


@cache
def _machine_budget() -> MemoryBudget:
    """Shared by all the models that set no limit of their own."""
    return MemoryBudget(device.memory_limit())


def _configure_device(budget: MemoryBudget, wire: bool) -> None:
    engines = [e for e in engine_thread().engines if isinstance(e, Engine | RetrievalEngine)]
    weights = sum(engine.ledger.weights for engine in engines)
    budgets = {engine.budget for engine in engines} or {budget}
    device.configure(weights, wire=wire, budget=sum(each.ceiling for each in budgets))
