"""Loading on all ranks at once: they agree on a split, a dtype and a budget, or all refuse."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from importlib import metadata
from typing import Any

from mlxrt.api.load_options import LoadOptions
from mlxrt.api.table import rows_of
from mlxrt.checkpoints.checkpoint import Checkpoint
from mlxrt.errors import LoadError, MlxrtError, OutOfMemory
from mlxrt.forward.packed import PackedModel
from mlxrt.loading.weights import Weights
from mlxrt.ranks.link import Link
from mlxrt.ranks.shard import Shard, pack_shard
from mlxrt.ranks.sharding import Split

# Takes a dtype, and what to do with the model while it is lazy.
Reader = Callable[[str, Callable[[Any], None]], Weights]


@dataclass(frozen=True)
class LoadedShard:
    """`room` is what the tightest rank has beside its weights, in terms of rank 0's caches."""

    weights: Weights
    shard: Shard
    method: str
    room: int
    cache_scale: float


@contextmanager
def refusing_together(link: Link) -> Iterator[None]:
    """For refusals that every rank reaches, so that each exits with the reason."""
    try:
        yield
    except MlxrtError:
        link.part()
        raise


def load_shard(
    link: Link,
    checkpoint: Checkpoint,
    read: Reader,
    pack: Callable[..., PackedModel],
    limit: int,
    options: LoadOptions,
    *,
    with_tower: bool,
) -> LoadedShard:
    """Only rank 0 has a vision tower."""
    adapted = options.adapter is not None
    stored = checkpoint.weight_bytes(checkpoint.stored_dtype)
    alike = [row.name for row in rows_of(LoadOptions).values() if row.option.same_on_ranks]
    _require_alike(link, "options", [adapted, *(getattr(options, name) for name in alike)])
    _require_alike(link, "checkpoints", [checkpoint.config, stored])
    _require_alike(link, "versions", [*map(metadata.version, ("mlxrt", "mlx", "mlx-lm"))])
    chosen = link.broadcast(
        checkpoint.choose_dtype(options.dtype, min(link.gather(limit)) * link.size)
    )
    split = Split(checkpoint, link.group, options.sharding, adapted)

    def own_bytes() -> int:
        tower = max(stored - split.whole_bytes, 0) if with_tower else 0
        return (split.own_bytes + tower) * checkpoint.weight_bytes(chosen) // stored

    def check() -> None:
        needed = own_bytes()
        if needed > limit:
            raise OutOfMemory(f"rank {link.rank}'s share of {checkpoint.name}", needed, limit)

    weights = link.together(lambda: split.load(partial(read, chosen), check))
    if with_tower:
        weights = replace(weights, nbytes=own_bytes())
    _require_alike(link, "ways of splitting this model", split.method)
    if len({tuple(kinds) for kinds in link.gather(split.cache_kinds)}) > 1:
        raise LoadError(
            f"a pipeline of {link.size} ranks would leave some without one of the kinds of layer "
            f"in {checkpoint.name}: use fewer ranks, or tensor shards"
        )
    is_staged = split.method == "pipeline"
    shard = pack_shard(link, partial(pack, weights, options.kv_bits), staged=is_staged)
    sizes = [shard.store.bytes_per_token, shard.store.snapshot_bytes]
    pairs = zip(sizes, link.broadcast(sizes), strict=True)
    scale = max([1.0, *(own / first for own, first in pairs if first)])
    room = min(link.gather(int((limit - weights.nbytes) / scale)))
    return LoadedShard(weights, shard, split.method, room, scale)


def _require_alike(link: Link, what: str, value: Any) -> None:
    first, *others = link.gather(json.dumps(value, sort_keys=True))
    for rank, other in enumerate(others, 1):
        if other != first:
            raise LoadError(f"ranks 0 and {rank} have different {what}: they must be the same")
