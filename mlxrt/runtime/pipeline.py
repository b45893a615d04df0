"""The one way in which a language model, a drafter or a retriever is loaded.

    find ─▶ plan ─▶ build ─▶ transform ─▶ read

Finding runs on the caller's thread, and the rest in a task on the engine's, so that other models
keep running. The last three are `loading/weights.py`.
"""

import gc
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any, TypeVar, cast

from mlxrt.api.backend import Unloaded
from mlxrt.api.load_options import LoadOptions
from mlxrt.checkpoints.checkpoint import Checkpoint
from mlxrt.checkpoints.config import text_section
from mlxrt.checkpoints.finding import locate
from mlxrt.checkpoints.fit import Fit, how_to_shrink
from mlxrt.engine.loop import Engine
from mlxrt.engine.retrieval_loop import RetrievalEngine
from mlxrt.engine.thread import engine_thread
from mlxrt.errors import InvalidArgument, OutOfMemory
from mlxrt.forward.packed import PackedModel, pack
from mlxrt.loading.weights import Weights
from mlxrt.memory import yielding
from mlxrt.memory.arbiter import Claim, Demand, Place, clock
from mlxrt.memory.budget import MemoryBudget
from mlxrt.ranks.launch import is_launched
from mlxrt.runtime.lifetime import E, Lifetime
from mlxrt.system import blas, device, gpu_errors, pressure
from mlxrt.system.tasks import give_way, wait_for_step

T = TypeVar("T")


class Pipeline:
    """One call of `load`. It holds room for each part that it reads, until an engine has it."""

    def __init__(self, options: LoadOptions, demand: Demand | None = None) -> None:
        blas.warn_if_slow()
        self.options = options
        self.budget = engine_thread().call(self._choose_budget)
        engine_thread().post(partial(yielding.follow, self.budget, pressure.read()))
        self._demand = demand
        self._held = ExitStack()
        self._held_bytes = 0
        self._began = 0.0  # when it had room for its first weights

    @cached_property
    def _place(self) -> Place:
        return self.budget.arbiter.join(self._demand)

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
            try:
                with self._held:
                    return work()
            except Exception as error:
                gpu_errors.raise_if_ignored(error)
                raise
            finally:
                if self._place.occupant is None:
                    self.budget.arbiter.leave(self._place)

        return engine_thread().call_as_task(holding)

    def load(
        self, checkpoint: Checkpoint, read: Callable[[str], Weights], plan: Fit | None = None
    ) -> Weights:
        """Make room, then `read` in the plan's dtype. Without a plan, all its weights are read."""
        budget = self.budget
        if plan is None:
            dtype = checkpoint.choose_dtype(self.options.dtype, budget.ceiling)
            plan = Fit(dtype, checkpoint.weight_bytes(dtype))
        dtype = plan.dtype
        needed = plan.nbytes
        self._make_room(checkpoint.name, needed, _how_to_shrink(checkpoint, budget.ceiling, needed))
        # While a layer's projections are stacked they are held twice, in room that steps use later.
        layers = text_section(checkpoint.config).get("num_hidden_layers")
        stacking = needed // layers if isinstance(layers, int) and layers > 0 else 0
        peak = min(needed + stacking, budget.obtainable)
        budget.make_room(peak)
        with budget.loading(peak):
            give_way()  # for other models to give back their padding
            weights = read(dtype)
        self._count(weights.nbytes)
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
        self._count(nbytes)

    def start(self, make_engine: Callable[[Place], E]) -> E:
        """Hand the room over to an engine."""
        self._held.close()
        engine = make_engine(self._place)
        self._place.is_loading = False
        self._place.begin_turn(load_seconds=clock() - self._began)
        _configure_device(self.budget, self.options.wire_memory)
        return engine

    def lifetime(self, engine: E, *afterwards: Callable[[], None]) -> Lifetime[E]:
        """Its end closes the engine and frees its memory. One loaded on demand may be unloaded."""
        budget = self.budget
        wire = self.options.wire_memory
        # Both are emptied, so that the function does not keep the weights alive.
        held = [engine]
        steps = list(afterwards)

        def close() -> None:
            closing = held.pop()
            if closing in engine_thread().engines:
                closing.close()
            del closing
            while steps:
                steps.pop(0)()
            if not engine_thread().is_stuck:
                gc.collect()  # the weights hang on reference cycles
                _configure_device(budget, wire)
                device.release_free_memory()

        lifetime = Lifetime(engine, close)
        if self._demand is not None:
            lifetime.allow_unloading()
        return lifetime

    def _count(self, nbytes: int) -> None:
        self._held.enter_context(self.budget.loading(nbytes))
        self._held_bytes += nbytes

    def _make_room(self, what: str, nbytes: int, cure: str = "") -> None:
        """Wait until the arbiter has room for these weights."""
        place = self._place
        most = self.budget.arbiter.room_for(place) - self._held_bytes
        if nbytes > most:
            raise OutOfMemory(what, nbytes, most, cure)
        while True:
            if not place.demand.stands and not place.is_loading:
                raise Unloaded()  # all who wanted it have left
            place.claim = Claim(place.demand.priority, place.demand.began)
            has_room = self._is_next(place.claim) and self._try_for_room(what, nbytes)
            if has_room:
                break
            wait_for_step()
        place.claim = None
        if not place.is_loading:
            place.is_loading = True
            self._began = clock()

    def _is_next(self, claim: Claim) -> bool:
        """One model loads at a time: two that each held a part might wait for each other."""
        arbiter = self.budget.arbiter
        place = self._place
        if place.is_loading:
            return True
        return not (arbiter.is_another_loading(place) or arbiter.is_behind(place, claim))

    def _try_for_room(self, what: str, nbytes: int) -> bool:
        arbiter = self.budget.arbiter
        fits = self.budget.make_room(nbytes)
        if fits:
            return True
        if not arbiter.will_free_memory(self._place):
            raise OutOfMemory(what, nbytes, self.budget.obtainable)
        arbiter.make_way(self._place, nbytes)
        return False

    def _choose_budget(self) -> MemoryBudget:
        limit = self.options.memory_limit
        if limit is None:
            return _machine_budget()
        return limit if isinstance(limit, MemoryBudget) else MemoryBudget(cast(int, limit))


def _how_to_shrink(checkpoint: Checkpoint, ceiling: int, needed: int) -> str:
    if needed <= ceiling or not checkpoint.can_be_quantised:
        return ""
    return how_to_shrink(checkpoint.name, checkpoint.parameters, ceiling)


@cache
def _machine_budget() -> MemoryBudget:
    """Shared by all the models that set no limit of their own."""
    return MemoryBudget(device.memory_limit())


def _configure_device(budget: MemoryBudget, wire: bool) -> None:
    engines = [e for e in engine_thread().engines if isinstance(e, Engine | RetrievalEngine)]
    weights = sum(engine.ledger.weights for engine in engines)
    budgets = {engine.budget for engine in engines} or {budget}
    device.configure(weights, wire=wire, budget=sum(each.ceiling for each in budgets))
