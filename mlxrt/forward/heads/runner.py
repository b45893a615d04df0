"""Runs a head over the target's own caches, which hold its state as further layers.

So that state is counted, forked, cut, evicted and saved with the target's, and by the same code.
A head that drafts a token at a time keeps, in cell t, the keys of token t with the features at
t - 1. Nothing in a cell then depends on later tokens, and any prefix can be reused. Cell 0 has no
such pair, and is never read. The features themselves are one more layer.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, cast

import mlx.core as mx
import numpy as np

from mlxrt.forward.attention.attend import attend
from mlxrt.forward.batch import ForwardBatch
from mlxrt.forward.heads.base import Head
from mlxrt.forward.patching.shadow import replace_helper
from mlxrt.forward.patching.standins import Fetched, ForwardContext, KVStandIn
from mlxrt.forward.segment import EmbeddedSpan, Segment
from mlxrt.kv.cache import Cache, cells_before
from mlxrt.kv.layout import ArraySpec, KVLayout, LayerCache
from mlxrt.kv.store import Store

# Given rows of logits and the index of the cache that each is for, draws their tokens.
Guess = Callable[[Sequence[int], mx.array], list[int]]


class HeadRunner:
    def __init__(self, head: Head, target: Store, kv_bits: int | None) -> None:
        self.head = head
        for module in head.modules():  # type: ignore[no-untyped-call]
            replace_helper(module, _attend)
        self._dtype = head.dtype
        # The tapped rows, their concatenation, and the features with their shifted copy.
        self.scratch_per_token = (
            (2 * len(head.taps) + 4)
            * max(head.target.hidden_size, head.feature_size)
            * self._dtype.size
        )
        base = target.layout
        layers = list(base.layers)
        for heads, width, window in head.attention:
            part = ArraySpec(heads, width, self._dtype)
            bits = None if width % 32 else kv_bits
            layers.append(LayerCache((part, part), _kept_window(target, window), bits))
        self._keys = {index: layers[index] for index in range(len(base.layers), len(layers))}
        self._features = len(layers)
        if head.feature_size:
            layers.append(
                LayerCache((ArraySpec(1, head.feature_size, self._dtype),), _kept_window(target, 1))
            )
        self._written = range(len(base.layers), len(layers))
        state = base.blank_state, base.state_shapes, base.state_bytes, base.state_bytes_per_token
        self.store = Store(KVLayout(layers, *state), batches=target.batches)

    def taps(self, step: ForwardBatch) -> Sequence[int]:
        """The layers whose output `record` needs, for every row of this pass."""
        # A head without keys needs only each prompt's last row, and a model may skip whole layers
        # for a chunk that needs no logits.
        return self.head.taps if self._keys or step.chosen else ()

    def record(self, step: ForwardBatch, tokens: mx.array) -> list[mx.array]:
        """Bring the head's layers up to date with a pass. Returns what must be evaluated."""
        hidden = [step.hidden[i].reshape(step.size, 1, -1) for i in self.head.taps]
        features = self.head.features([rows.astype(self._dtype) for rows in hidden])
        features = features.astype(self._dtype)
        if self.head.feature_size:
            features = self._shift(step, features)
        if self._keys:
            writers = [_Writer(step, index, layer) for index, layer in self._keys.items()]
            self.head.write(tokens.reshape(-1, 1), features, writers)
        slabs = {group.slab: None for group in step.groups}
        return [array for slab in slabs for index in self._written for array in slab.arrays[index]]

    def chain(
        self, caches: Sequence[Cache], roots: Sequence[int], limits: Sequence[int], guess: Guess
    ) -> None:
        """Draft after each cache's root, the token that it has yet to read, a pass a token."""
        rows = list(range(len(caches)))
        tokens = list(roots)
        with self._ahead(caches, limits):
            features = _joined([cells_before([cache], self._features) for cache in caches])
            if self.head.borrowed:
                for cache in caches:
                    cache.length -= 1  # every query sees what the target's last token saw
            for depth in range(1, max(limits) + 1):
                segments = [Segment(caches[row], 1) for row in rows]
                hidden, features = self._run(segments, tokens, features)
                tokens = guess(rows, self.head.logits(hidden)[:, 0])
                going = [place for place, row in enumerate(rows) if limits[row] > depth]
                if 0 < len(going) < len(rows):
                    features = features[mx.array(going)]
                rows = [rows[p] for p in going]
                tokens = [tokens[p] for p in going]
                mx.synchronize()  # a pass in flight would make the next write copy the layer

    def block(
        self, caches: Sequence[Cache], roots: Sequence[int], limits: Sequence[int]
    ) -> mx.array:
        """The hidden states for `limits[i]` tokens after each root, from one pass."""
        segments = []
        tokens: list[int] = []
        places: list[int] = []
        drafting: list[int] = []
        skipped = 0 if self.head.drafts_from_root else 1
        for cache, root, limit in zip(caches, roots, limits, strict=True):
            length = limit + skipped
            span = EmbeddedSpan(cache.length, cache.length + length, mx.array([]), True)
            segments.append(Segment(cache, length, spans=() if self.head.causal else [span]))
            drafting += range(len(tokens) + skipped, len(tokens) + length)
            tokens += [root, *[self.head.mask_token] * (length - 1)]
            places += range(length)
        with self._ahead(caches, limits):
            hidden, _ = self._run(segments, tokens, np.array(places))
        return cast(mx.array, hidden[mx.array(drafting), 0])

    @contextmanager
    def _ahead(self, caches: Sequence[Cache], limits: Sequence[int]) -> Iterator[None]:
        """Lend the head the cells that the draft will be verified in."""
        lengths = [cache.length for cache in caches]
        self.store.prepare({c: limit + 1 for c, limit in zip(caches, limits, strict=True)}, ())
        try:
            yield
        finally:
            for cache, length in zip(caches, lengths, strict=True):
                cache.length = length

    def _run(self, segments: list[Segment], tokens: list[int], features: Any) -> tuple[Any, Any]:
        context = ForwardContext()
        layers = self.store.layout.layers
        context.step = ForwardBatch(segments, (), "routed", stacked=False)
        kind = _FromSecondCell if self.head.feature_size else KVStandIn
        caches = [kind(context, index, layer) for index, layer in self._keys.items()]
        caches += [_Reader(context, index, layers[index]) for index in self.head.borrowed]
        result = self.head(mx.array(tokens)[:, None], features, caches)
        if self._keys:
            for segment in segments:
                segment.cache.length += segment.length
                segment.cache.reach = max(segment.cache.reach, segment.cache.length)
        return result

    def _shift(self, step: ForwardBatch, features: mx.array) -> mx.array:
        """Store each row's features, and return those of the token before it."""
        index = self._features
        layer = self.store.layout.layers[self._features]

        def read() -> list[mx.array]:
            return [cells_before(group.caches, index) for group in step.groups]

        # A long chunk goes round a ring. Any other array is too large to be read before it is
        # written, which copies it.
        before = read() if layer.ring else []
        _Writer(step, index, layer).write([features[:, None]])
        before = before or read()
        if not step.runs:
            return _joined(before)
        carried = sum(map(len, before))
        places = np.arange(step.size)
        for place, run in enumerate(step.runs, carried - len(step.runs)):
            parents = np.array(run.segment.parents or range(-1, run.count - 1))
            places[run.first : run.first + run.count] = carried + run.first + parents
            places[run.first] = place
        return mx.concatenate([*before, features])[mx.array(places)]


class _Writer:
    """A cache that only stores. The attention that follows is never evaluated."""

    def __init__(self, step: ForwardBatch, index: int, layer: LayerCache) -> None:
        self._step = step
        self._index = index
        self._layer = layer
        self.offset = mx.array(step.positions[0]) if step.axis else step.offset

    def write(self, parts: Sequence[mx.array]) -> None:
        for group in self._step.groups:
            group.write(self._index, self._layer, [group.cut(part, 2) for part in parts])

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[None, None]:
        self.write(self._layer.encode(keys, values))
        return None, None


class _FromSecondCell(KVStandIn):
    def update(self, keys: mx.array, values: mx.array) -> None:
        super().update(keys, values)
        fetched = self.fetch()
        for group, shared in enumerate(fetched.shared):
            if shared:
                shared[0] = [part[:, :, 1:] for part in shared[0]]
            else:
                fetched.parts[group] = [part[:, :, 1:] for part in fetched.parts[group]]


class _Reader(KVStandIn):
    def fetch(self) -> Fetched:
        return Fetched.read(self.context.step.groups, self.index, self.layer)


def _attend(queries: mx.array, keys: Any, *args: Any, **kwargs: Any) -> mx.array:
    return queries if keys is None else attend(queries, keys, *args, **kwargs)


def _kept_window(target: Store, window: int | None) -> int | None:
    """How far back a layer is kept. It must not stop a cut that the target's own layers allow."""
    if window is None or not target.needs_snapshots:
        return None
    return max(
        window, min(filter(None, (layer.window for layer in target.layout.layers)), default=0)
    )


def _joined(arrays: list[mx.array]) -> mx.array:
    return arrays[0] if len(arrays) == 1 else mx.concatenate(arrays)
