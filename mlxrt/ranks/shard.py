"""One rank's part of a model, and the plain data that describes a pass to the others."""

import base64
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np

from mlxrt.errors import EngineFailure, InvalidArgument, LoadError
from mlxrt.forward.packed import PackedModel
from mlxrt.forward.segment import EmbeddedSpan, Output, Segment
from mlxrt.kv.state import arrays_in
from mlxrt.kv.store import Cache
from mlxrt.ranks.link import Link

# The calls that change a store, which every rank must repeat.
STORE_CALLS = (
    *("new", "fork", "cut", "share", "refer", "snapshot"),
    *("accept", "shrink", "release", "discard", "fit"),
)


class PassRefused(Exception):
    """Some rank could not build a pass, so no rank ran it. Its caches are empty on all."""


class Shard(PackedModel):
    """A pass is run only once every rank has built it: the others would wait for ever."""

    def __init__(self, link: Link, staged: bool, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._link = link
        self._staged = staged
        self.store.exportable = False
        if staged:
            # Stages place their slabs differently, yet must agree on the order of the rows.
            self.store.keeps_order = True
            self.layer_count = 0  # most layers are elsewhere, so none can be tapped

    def run(
        self, segments: Sequence[Segment], tokens: mx.array, taps: Sequence[int] = ()
    ) -> Output:
        if self._staged and self.tier == "serial":  # its calls' sends could arrive in any order
            raise PassRefused("a pipeline needs one model call a pass")
        try:
            return self._link.together(partial(super().run, segments, tokens, taps), PassRefused)
        except EngineFailure:
            raise
        except Exception as error:
            self.store.discard([segment.cache for segment in segments])
            raise PassRefused(f"{type(error).__name__}: {error}") from error

    def check_span(self, span: EmbeddedSpan) -> None:
        if self._staged and span.additions:
            raise InvalidArgument("in a pipeline, a span cannot add to the output of a layer")
        super().check_span(span)

    def finish_replay(self, cache: Cache) -> None:
        """In the serial tier `accept` runs the model, and leaves its collectives to be done."""
        if cache.state_batch:
            mx.eval(arrays_in(cache.state_batch.state), cache.slab.arrays if cache.slab else [])


def pack_shard(link: Link, pack: Callable[..., PackedModel], *, staged: bool) -> Shard:
    """Probe on all ranks at once."""
    shard = pack(build=partial(Shard, link, staged), agree=link.unanimous)
    assert isinstance(shard, Shard)
    if staged and shard.tier == "serial":
        raise LoadError("this model runs a session at a time, which a pipeline cannot do")
    return shard


def describe(segment: Segment) -> list[Any]:
    spans = [
        vars(span)
        | {
            "embeddings": _encode(span.embeddings),
            "positions": None if span.positions is None else span.positions.tolist(),
            "additions": [[layer, _encode(array)] for layer, array in span.additions.items()],
        }
        for span in segment.spans
    ]
    cache = segment.cache
    shape = [segment.length, segment.logits, segment.tentative]
    return [cache.id, cache.length, shape, segment.parents, spans]


def rebuild(described: Sequence[Any], caches: Mapping[int, Cache]) -> Segment:
    """The inverse of `describe`."""
    cache_id, fed, shape, parents, spans = described
    cache = caches[cache_id]
    if cache.length != fed:
        raise EngineFailure(f"a cache has {cache.length} tokens here, and {fed} on rank 0")
    segment = Segment(cache, *shape)
    return replace(segment, parents=parents and tuple(parents), spans=list(map(_span, spans)))


def _span(fields: dict[str, Any]) -> EmbeddedSpan:
    arrays: dict[str, Any] = {
        "embeddings": _decode(*fields["embeddings"]),
        "positions": fields["positions"] and mx.array(fields["positions"]),
        "additions": {layer: _decode(*array) for layer, array in fields["additions"]},
        "axes": tuple(fields["axes"]),
    }
    return EmbeddedSpan(**fields | arrays)


def _encode(rows: mx.array) -> list[Any]:
    return [len(rows), base64.b64encode(np.array(rows.astype(mx.float32)).tobytes()).decode()]


def _decode(count: int, text: str) -> mx.array:
    return mx.array(np.frombuffer(base64.b64decode(text), np.float32).reshape(count, -1))
