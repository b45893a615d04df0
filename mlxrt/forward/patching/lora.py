"""Rows with different adapters in one pass.

Their factors are stacked along the rank, and a gate keeps only each row's own columns of `x @ a`.
That is two plain products, whatever the order of the rows or the quantisation of the base.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import mlx.core as mx

from mlxrt.forward.patching.shadow import hook
from mlxrt.loading.adapters import Adapter, Factors

_Stack = tuple[Factors, tuple[Adapter, ...]]  # and whose each column is


class RowAdapters:
    """The adapter of each row on the first axis of a projection's input."""

    def __init__(self, rows: Sequence[Adapter | None], names: mx.array | None = None) -> None:
        self.rows = rows
        self.distinct = frozenset(rows)
        # The rows as an array, so that one compiled pass serves any order of them.
        self.names = _names(rows) if names is None else names
        self._gates: dict[tuple[Adapter, ...], mx.array] = {}

    def gate(self, columns: tuple[Adapter, ...]) -> mx.array:
        """[rows, columns]: whether a column belongs to the row's adapter."""
        if columns not in self._gates:
            self._gates[columns] = mx.equal(self.names[:, None], _names(columns))
        return self._gates[columns]


class Lora:
    """The hooks on one shadow's projections. Whoever cuts or reorders rows tells it."""

    def __init__(self) -> None:
        self.rows: RowAdapters | None = None  # None while no row has an adapter
        self._pass: RowAdapters | None = None
        self._parts: dict[tuple[int, ...], RowAdapters] = {}
        self._stacked: set[Adapter] = set()  # those of the last pass with unlike rows
        self._stacks: dict[str, _Stack] = {}
        self._experts = mx.array([])  # those that each row chose, in the layer that is running

    def install(self, model: Any, adapters: Iterable[Adapter]) -> None:
        modules = dict(model.named_modules())
        targets = {path: pair for adapter in adapters for path, pair in adapter.factors.items()}
        for path in targets:
            hook(modules[path], partial(self._project, path))
        for block in {path.rpartition(".")[0] for path, x in targets.items() if x.a.ndim == 3}:
            hook(modules[block], self._note_experts)

    def begin(self, rows: Sequence[Adapter | None]) -> None:
        """Start a pass. With no rows, end it."""
        self.rows = self._pass = RowAdapters(rows) if any(rows) else None
        self._parts = {}
        if self.rows is None or len(self.rows.distinct) == 1:
            return
        adapters = {adapter for adapter in self.rows.distinct if adapter}
        if adapters != self._stacked:
            # The old stacks go first, so that two sets are never held.
            self._stacked = set()
            self._stacks = {}
            self._stacks = _stacked(adapters)
            self._stacked = adapters

    @property
    def inputs(self) -> list[mx.array]:
        """What a compiled layer must be given anew for each pass."""
        return [self.rows.names] if self.rows else []

    @contextmanager
    def reading(self, inputs: Sequence[mx.array]) -> Iterator[None]:
        """Meanwhile, the first of these stand for `inputs`."""
        rows = self.rows
        self.rows = rows and RowAdapters(rows.rows, inputs[0])
        try:
            yield
        finally:
            self.rows = rows

    def select(self, rows: Iterable[int] | None) -> None:
        """From here on, inputs have only these rows of the pass; with None, all."""
        if self._pass is None or rows is None:
            self.rows = self._pass
            return
        key = tuple(rows)
        if key not in self._parts:
            self._parts[key] = RowAdapters([self._pass.rows[row] for row in key])
        self.rows = self._parts[key]

    def _note_experts(self, method: Callable[..., Any], block: Any, *args: Any) -> Any:
        self._experts = args[1]
        try:
            return method(block, *args)
        finally:
            self._experts = mx.array([])

    def _project(
        self, path: str, method: Callable[..., Any], module: Any, x: mx.array, *args: Any, **kw: Any
    ) -> Any:
        y = method(module, x, *args, **kw)
        rows = self.rows
        if rows is None:
            return y
        gate = None
        if len(rows.distinct) == 1:
            factors = rows.rows[0].factors.get(path) if rows.rows[0] else None
        elif path in self._stacks:
            factors, columns = self._stacks[path]
            gate = rows.gate(columns)
        else:
            return y
        if factors is None:
            return y
        a, b = factors
        if a.ndim == 2:
            return mx.addmm(y, _gated(x @ a, gate, path), b).astype(y.dtype)
        is_sorted = kw.get("sorted_indices", False)
        if is_sorted and gate is not None:  # mlx-lm has put the rows in the order of their experts
            gate = gate[mx.argsort(self._experts.flatten()) // self._experts.shape[-1]]
        product = partial(mx.gather_mm, rhs_indices=args[0], sorted_indices=is_sorted)
        return y + product(_gated(product(x, a), gate, path), b).astype(y.dtype)


def _names(adapters: Sequence[Adapter | None]) -> mx.array:
    return mx.array([*map(id, adapters)], mx.int64)


def _stacked(adapters: Iterable[Adapter]) -> dict[str, _Stack]:
    owners: dict[str, list[Adapter]] = {}
    for adapter in sorted(adapters, key=lambda adapter: adapter.name):
        for path in adapter.factors:
            owners.setdefault(path, []).append(adapter)
    stacks = {}
    for path, own in owners.items():
        a, b = zip(*(each.factors[path] for each in own), strict=True)
        columns = tuple(each for each in own for _ in range(each.factors[path].a.shape[-1]))
        stacks[path] = Factors(mx.concatenate(list(a), -1), mx.concatenate(list(b), -2)), columns
    # Later passes use them too, and what a failed pass computes reads as garbage.
    mx.eval([factors for factors, _ in stacks.values()])
    return stacks


def _gated(z: mx.array, gate: mx.array | None, path: str) -> mx.array:
    if gate is None:
        return z
    if len(z) != len(gate):
        raise TypeError(f"the model does not give {path} a row for each token")
    # Not a product, which would let one adapter's overflow into the other rows.
    return mx.where(gate.reshape(len(gate), *[1] * (z.ndim - 2), -1), z, 0)
