"""What goes into a pass, and what comes out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import mlx.core as mx

from mlxrt.kv.cache import Cache
from mlxrt.loading.adapters import Adapter


@dataclass(frozen=True, eq=False)
class EmbeddedSpan:
    """Ready embeddings, [n, hidden], that stand for the tokens from `start` up to `end`.

    `positions`, [axes, n], count from the span's first position; text resumes after the largest.
    With several axes, `axes[i]` turns rotary frequency i: channels i and i + len(axes).
    `additions[i]`, [n, hidden], is added to the output of layer i.
    """

    start: int
    end: int
    embeddings: mx.array
    bidirectional: bool = False
    positions: mx.array | None = None
    additions: Mapping[int, mx.array] = field(default_factory=dict)
    axes: tuple[int, ...] = ()
    causal_in_full_layers: bool = False  # bidirectional in sliding layers only


@dataclass(slots=True)
class Segment:
    """A run of tokens for one cache, of which the last `logits` need logits.

    `Store.accept` must follow a tentative segment. With `parents` it is a tree: the parent of row
    i is the earlier row `parents[i]`, and that of row 0 is -1.
    """

    cache: Cache
    length: int
    logits: int = 1
    tentative: bool = False
    parents: tuple[int, ...] | None = None
    spans: Sequence[EmbeddedSpan] = ()
    adapter: Adapter | None = None  # the same in all of a cache's segments


@dataclass(slots=True)
class Output:
    """Lazy results, in segment order. Evaluate `state` together with the logits."""

    logits: mx.array | None
    taps: dict[int, mx.array]
    state: list[mx.array]
    was_traced: bool = False  # as the first of its shape, so its time says nothing of the next
