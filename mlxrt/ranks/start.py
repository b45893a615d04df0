"""Loading on all ranks at once: they agree on a split, a dtype and a budget, or all refuse."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from importlib import metadata
from typing import Any, NamedTuple

from mlxrt.errors import LoadError, MlxrtError, OutOfMemory
from mlxrt.loading.source import Source
from mlxrt.loading.weights import Weights
from mlxrt.ranks.link import Link
from mlxrt.ranks.shard import Shard, pack_shard
from mlxrt.ranks.sharding import Split
from mlxrt.vision.model import Vision

# Takes a dtype, and what to do with the model while it is lazy. Only rank 0 has a vision tower.
Reader = Callable[[str, Callable[[Any], None]], tuple[Weights, Vision | None]]


class Settings(NamedTuple):
    dtype: str | None
    kv_bits: int | None
    sharding: str | None
    adapted: bool


@dataclass(frozen=True)
class Share:
    """`room` is what the tightest rank has beside its weights, in terms of rank 0's caches."""

    weights: Weights
    vision: Vision | None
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


def load_share(link: Link, source: Source, read: Reader, limit: int, settings: Settings) -> Share:
    dtype, kv_bits, sharding, adapted = settings
    stored = source.weight_bytes(source.stored_dtype)
    _require_alike(link, "options", settings)
    _require_alike(link, "checkpoints", [source.config, stored])
    _require_alike(link, "versions", [*map(metadata.version, ("mlxrt", "mlx", "mlx-lm"))])
    chosen = link.broadcast(source.choose_dtype(dtype, min(link.gather(limit)) * link.size))
    split = Split(source, link.group, sharding, adapted)

    def own_bytes(with_tower: bool) -> int:
        own = split.own_bytes + with_tower * max(stored - split.whole_bytes, 0)
        return own * source.weight_bytes(chosen) // stored

    def check() -> None:
        if (needed := own_bytes(link.rank == 0 and source.has_vision)) > limit:
            raise OutOfMemory(f"rank {link.rank}'s share of {source.name}", needed, limit)

    weights, vision = link.together(lambda: split.load(partial(read, chosen), check))
    if vision:
        weights = replace(weights, nbytes=own_bytes(True))
    _require_alike(link, "ways of splitting this model", split.method)
    if len({tuple(kinds) for kinds in link.gather(split.cache_kinds)}) > 1:
        raise LoadError(
            f"a pipeline of {link.size} ranks would leave some without one of the kinds of layer "
            f"in {source.name}: use fewer ranks, or tensor shards"
        )
    shard = pack_shard(link, weights.module, staged=split.method == "pipeline", kv_bits=kv_bits)
    sizes = [shard.store.bytes_per_token, shard.store.snapshot_bytes]
    pairs = zip(sizes, link.broadcast(sizes), strict=True)
    scale = max([1.0, *(own / first for own, first in pairs if first)])
    room = min(link.gather(int((limit - weights.nbytes) / scale)))
    return Share(weights, vision, shard, split.method, room, scale)


def _require_alike(link: Link, what: str, value: Any) -> None:
    first, *others = link.gather(json.dumps(value, sort_keys=True))
    for rank, other in enumerate(others, 1):
        if other != first:
            raise LoadError(f"ranks 0 and {rank} have different {what}: they must be the same")
