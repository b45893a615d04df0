"""Splits a model that is still lazy, with mlx-lm's own `shard` or `pipeline`."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import mlx.core as mx
from mlx.utils import tree_flatten

from mlxrt.checkpoints.checkpoint import Checkpoint
from mlxrt.checkpoints.config import text_section
from mlxrt.checkpoints.files import one_line
from mlxrt.errors import LoadError
from mlxrt.forward.structure import ModelStructure, leaves_of

T = TypeVar("T")

_HEADS = ("num_attention_heads", "linear_num_key_heads", "linear_num_value_heads")


class _Unsuited(Exception):
    """One way of splitting does not fit the model."""


class Split:
    """Finds the first method that fits, before any weight is read."""

    def __init__(
        self, checkpoint: Checkpoint, group: Any, method: str | None, adapted: bool
    ) -> None:
        self.method = ""
        self.whole_bytes = self.own_bytes = 0  # of the weights as they are stored
        self.cache_kinds: list[str] = []
        self._checkpoint = checkpoint
        self._group = group
        self._adapted = adapted
        self._methods = [method] if method else ["tensor", "pipeline"]

    def load(self, load: Callable[[Callable[[Any], None]], T], check: Callable[[], None]) -> T:
        """`load(prepare)` builds the model afresh. `check` may still refuse the shard."""
        reasons = []
        for method in self._methods:
            self.method = method
            try:
                return load(partial(self._prepare, check))
            except _Unsuited as reason:
                reasons.append(f"not as {method} shards, since {reason}")
        raise LoadError(
            f"{self._checkpoint.name} cannot be split over {self._group.size()} ranks: "
            + "; ".join(reasons)
        )

    def _prepare(self, check: Callable[[], None], module: Any) -> None:
        self.whole_bytes = _bytes(module)
        try:
            (self._by_tensor if self.method == "tensor" else self._by_layer)(module)
            structure = ModelStructure(module)  # its call, never evaluated, finds bad shapes
        except _Unsuited:
            raise
        except Exception as error:
            raise _Unsuited(f"its sizes do not divide ({one_line(error)})") from error
        self.own_bytes = _bytes(module)
        caches = leaves_of(structure.template)
        self.cache_kinds = sorted({f"{type(c).__name__}{vars(c).get('max_size')}" for c in caches})
        check()

    def _by_tensor(self, module: Any) -> None:
        ranks = self._group.size()
        config = text_section(self._checkpoint.config)
        if not hasattr(module, "shard"):
            raise _Unsuited(f"mlx-lm has none for {self._checkpoint.architecture}")
        if self._adapted:
            raise _Unsuited("they cannot take an adapter (merge it with mlx_lm.fuse)")
        for name in _HEADS:
            heads = config.get(name)
            if heads and heads % ranks:
                raise _Unsuited(f"{name} is {heads}")
        # Some families repeat their KV heads when there are more ranks.
        heads = config.get("num_key_value_heads")
        if heads and heads % ranks and ranks % heads:
            raise _Unsuited(f"num_key_value_heads is {heads}")
        module.shard(self._group)

    def _by_layer(self, module: Any) -> None:
        if not hasattr(getattr(module, "model", None), "pipeline"):
            raise _Unsuited(f"mlx-lm has none for {self._checkpoint.architecture}")
        if len(module.layers) < self._group.size():
            raise _Unsuited(f"it has only {len(module.layers)} layers")
        module.model.pipeline(self._group)


def _bytes(module: Any) -> int:
    arrays: dict[str, mx.array] = dict(tree_flatten(module.parameters()))
    return sum(array.nbytes for array in arrays.values())
