"""A model that runs the segments of many sessions in one pass."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import compress
from typing import Any

import mlx.core as mx

from mlxrt.errors import InvalidArgument, LoadError
from mlxrt.forward import probe
from mlxrt.forward.batch import ForwardBatch
from mlxrt.forward.heads.base import Head
from mlxrt.forward.heads.runner import HeadRunner
from mlxrt.forward.optimise.compiled import LAYER_TRACE_BYTES
from mlxrt.forward.optimise.fusion import stack_up
from mlxrt.forward.patching.hooks import Packing, Shadow
from mlxrt.forward.patching.standins import ForwardContext, KVStandIn, StateStandIn, View
from mlxrt.forward.scratch import Scratch
from mlxrt.forward.segment import EmbeddedSpan, Output, Segment
from mlxrt.forward.structure import ModelStructure, is_plain_kv, nest
from mlxrt.kv.state import arrays_in, detached
from mlxrt.kv.store import Cache, Store
from mlxrt.loading.adapters import Adapter

# A split model's drafting session stays out of shared slabs for this many tokens.
_APART_AFTER_DRAFT = 32


@contextmanager
def _blaming_the_model() -> Iterator[None]:
    """The probe survives the failure of any tier, so what fails here is the stock model."""
    try:
        yield
    except Exception as error:
        cause = str(error).partition("\n")[0]
        cure = '; load it with dtype="float32" (--dtype float32)' if "float32" in cause else ""
        raise LoadError(f"the model does not run on this device: {cause}{cure}") from error


def read_stacked(module: Any) -> None:
    """Stack projections as they are read. Left to `pack`, they would take fresh memory twice."""
    with _blaming_the_model():
        siblings = ModelStructure(module).siblings
    list(stack_up(siblings))


def pack(
    module: Any,
    *,
    fingerprint: str | None,
    kv_bits: int | None = None,
    may_compile: bool = True,
    build: "Callable[..., PackedModel] | None" = None,
    agree: Callable[[bool], bool] = bool,
) -> "PackedModel":
    """Find the fastest tier that gives `module`'s own logits. It goes on working by itself.

    Ranks `build` a subclass, and take a tier only if all of them `agree` that it passed.
    """
    build = build or PackedModel
    if kv_bits not in (None, 4, 8):
        raise InvalidArgument(f"kv_bits must be 4 or 8, not {kv_bits!r}")
    with _blaming_the_model():
        structure = ModelStructure(module)
        structure.fuse()
        packing, reason = probe.choose(
            structure, partial(build, structure), fingerprint, agree, may_compile
        )
    if kv_bits is not None:
        widths = {
            part.width
            for layer in structure.layout(packing.slabs, kv_bits).layers
            for part in layer.plain
            if layer.bits
        }
        if not widths or any(width % 32 or not width for width in widths):
            cause = "it keeps no plain keys and values"
            if widths:
                cause = f"its head sizes, {sorted(widths)}, are not all positive multiples of 32"
            raise LoadError(f"this model cannot have kv_bits, since {cause}; load it without")
    return build(structure, packing, reason, kv_bits)


def pack_unprobed(module: Any, kv_bits: int | None, may_compile: bool) -> "PackedModel":
    """In the first tier whose graph can be built. It is good for its sizes, not for its logits."""
    with _blaming_the_model():
        structure = ModelStructure(module)
    for packing in probe.candidates_for(structure):
        model = PackedModel(structure, packing, kv_bits=kv_bits)
        with suppress(Exception):  # as in the probe, a tier may fail in any way
            model.rehearse()
            compiles = may_compile and packing.tier != "serial"
            return PackedModel(structure, packing._replace(compiles=compiles), kv_bits=kv_bits)
    return PackedModel(structure, probe.UNTOUCHED)


class PackedModel:
    """A shadow of one model, with the store that holds its sessions' caches."""

    def __init__(
        self,
        structure: ModelStructure,
        packing: Packing,
        reason: str = "",
        kv_bits: int | None = None,
    ) -> None:
        layout = structure.layout(packing.slabs, kv_bits)
        self.store = Store(layout, batches=packing.batches)
        self.tier = packing.tier
        self.reason = reason
        self.vocab_size: int = structure.vocab_size
        self.hidden_size: int = structure.hidden_size
        self.layer_count = len(structure.layers)
        self.bytes_per_trace = self.layer_count * LAYER_TRACE_BYTES if packing.compiles else 0
        # A shorter prompt chunk misses Metal's fast kernel for a mixture of experts.
        self.min_prefill_chunk = structure.min_prefill_chunk
        # Only our own attention can read keys that lie in several arrays.
        self.shares_prefixes = packing.tier in ("routed", "hybrid") and bool(layout.full)
        self.verifies_trees = packing.tier == "routed" and not layout.rings
        kv_heads = min((layer.plain[0].heads for layer in layout.layers if layer.plain), default=0)
        # Metal's fast attention takes 8 queries at most, and 32 counting the heads that share keys.
        self.max_verify_length = 8
        if kv_heads:
            self.max_verify_length = max(min(8, 32 * kv_heads // structure.heads), 1)
        self.structure = structure
        self._packing = packing
        self._kv_bits = kv_bits
        self.adapters: dict[str, Adapter] = {}
        self._head: HeadRunner | None = None
        self._scratch = Scratch(structure, packing, layout)
        context = self._context = ForwardContext()
        self._shadow = Shadow(structure, packing, context)
        layers = enumerate(layout.layers)
        states = iter(range(len(layout.blank_state)))
        self._stand_ins = [
            KVStandIn(context, *next(layers))
            if slabbed and packing.slabs
            else StateStandIn(context, next(states))
            for slabbed in structure.slabbed
        ]
        self._caches = nest(structure.template, iter(self._stand_ins))
        indexes = list(compress(self._stand_ins, structure.is_index))
        self._unread_layers = {each.index for each in indexes if isinstance(each, KVStandIn)}
        self._unread_states = {each.index for each in indexes if isinstance(each, StateStandIn)}

    @property
    def compiles(self) -> bool:
        """Do decode steps run as compiled stretches?"""
        return bool(self._shadow.compiler and not self._shadow.compiler.gave_up)

    @property
    def trace_count(self) -> int:
        return self._shadow.compiler.trace_count if self._shadow.compiler else 0

    def evict_trace(self) -> None:
        assert self._shadow.compiler
        self._shadow.compiler.evict_trace()

    def attach(self, head: Head) -> HeadRunner:
        """Have every pass keep a trained drafter up to date. This replaces the store."""
        self._head = HeadRunner(head, self.store, self._kv_bits)
        self.store = self._head.store
        return self._head

    def adapt(self, adapters: Sequence[Adapter]) -> None:
        """Let segments have these adapters. A model that cannot mix them raises now."""
        self.adapters = {adapter.name: adapter for adapter in adapters}
        self._shadow = Shadow(self.structure, self._packing, self._context, adapters)
        for adapter in adapters:
            try:
                self.rehearse(adapter)
            except TypeError as error:
                raise LoadError(
                    f"the adapter {adapter.name} cannot share a pass: {error}"
                ) from None

    def rehearse(self, adapter: Adapter | None = None) -> None:
        """Build a pass over two sessions, and never evaluate it."""
        caches = [self.store.new() for _ in range(2)]
        try:
            segments = [Segment(caches[0], 6, adapter=adapter), Segment(caches[1], 5)]
            self.run(segments, mx.zeros(11, mx.int32))
        finally:
            self.store.discard(caches)

    def run(
        self, segments: Sequence[Segment], tokens: mx.array, taps: Sequence[int] = ()
    ) -> Output:
        """Build the lazy graph of a pass and advance the caches. If it fails, discard them."""
        decoding = self._prepare(segments, tokens, taps)
        if self.tier != "serial":
            return self._call(segments, decoding, tokens, taps)
        outputs = []
        first = 0
        for segment in segments:
            own = tokens[first : first + segment.length]
            if segment.cache.draft is not None and self.store.layout.blank_state:
                segment.cache.draft.replays.append(partial(self._replay, segment, own))
            outputs.append(self._call([segment], (), own, taps))
            first += segment.length
        logits = [output.logits for output in outputs if output.logits is not None]
        return Output(
            mx.concatenate(logits) if logits else None,
            {i: mx.concatenate([o.taps[i] for o in outputs if o.taps]) for i in taps if logits},
            [array for output in outputs for array in output.state],
        )

    def scratch_bytes(
        self, tokens: int, logit_rows: int, lengths: Sequence[int], sharing: Sequence[int] = ()
    ) -> int:
        """A bound on what a pass takes beyond the store.

        `lengths` leave out shared prefixes; `sharing` has the whole lengths of sessions with one.
        """
        held_twice = self.store.working_bytes(lengths)
        held_twice += self._scratch.bytes_for_sharing(tokens, sharing)
        tapped = tokens * self._head.scratch_per_token if self._head else 0
        context = max([*lengths, *sharing])
        activations = self._scratch.bytes_for(tokens, logit_rows, context)
        return activations + held_twice + tapped + self.bytes_per_trace

    def check_span(self, span: EmbeddedSpan) -> None:
        """Raise InvalidArgument unless this model can take `span`."""
        count = span.end - span.start
        if span.start < 0 or count < 1:
            raise InvalidArgument(f"a span from {span.start} to {span.end} covers no tokens")
        if self.structure.embedding is None:
            raise InvalidArgument("this model cannot take embeddings in place of tokens")
        arrays = {"embeddings": (span.embeddings, self.hidden_size)}
        for layer, addition in span.additions.items():
            if not 0 <= layer < self.layer_count:
                raise InvalidArgument(f"a span adds to layer {layer} of {self.layer_count}")
            arrays[f"additions for layer {layer}"] = (addition, self.hidden_size)
        for name, (array, width) in arrays.items():
            if tuple(array.shape) != (count, width):
                raise InvalidArgument(f"a span's {name} are {array.shape}, not {(count, width)}")
        if span.bidirectional and (self.store.layout.blank_state or not self._packing.slabs):
            raise InvalidArgument(
                "this model reads tokens in order: a span cannot be bidirectional"
            )
        if span.positions is not None:
            self._check_positions(span.positions, span.axes, count)
        elif span.axes:
            raise InvalidArgument("a span with axes needs positions")

    def _check_positions(self, positions: mx.array, axes: Sequence[int], count: int) -> None:
        widths = [layer.plain[0].width for layer in self.store.layout.layers if layer.plain]
        structure = self.structure
        has_packed_ropes = self.tier in ("routed", "hybrid") or (
            self.tier == "split" and structure.ropes_are_packed
        )
        if not (has_packed_ropes or (structure.takes_positions and self._packing.slabs)):
            raise InvalidArgument(f"in the {self.tier} tier, a span cannot have its own positions")
        has_frequencies = bool(structure.ropes) and 2 * len(axes) <= min(widths, default=0)
        fits = has_frequencies or structure.takes_positions
        if axes and (not fits or min(axes) < 0):
            raise InvalidArgument("a span's axes do not match this model's rotary frequencies")
        shape = (max(axes, default=0) + 1, count)
        if tuple(positions.shape) != shape or not mx.issubdtype(positions.dtype, mx.integer):
            found = f"{positions.dtype} of shape {positions.shape}"
            raise InvalidArgument(f"a span's positions are {found}, not integers of shape {shape}")

    def _prepare(
        self, segments: Sequence[Segment], tokens: mx.array, taps: Sequence[int]
    ) -> list[Cache]:
        """Check everything, then make room. Returns the caches that decode as batches."""
        lengths = {segment.cache: segment.length for segment in segments}
        if not 0 < len(lengths) == len(segments) or tokens.shape != (sum(lengths.values()),):
            raise InvalidArgument("a pass takes one segment a cache, and one token a row")
        if any(not 0 <= tap < self.layer_count for tap in taps):
            raise InvalidArgument(f"taps must be layers from 0 to {self.layer_count - 1}")
        decoding = []
        others = []
        for segment in segments:
            if not 0 <= segment.logits <= segment.length or not segment.length:
                raise InvalidArgument(
                    f"a segment of {segment.length} cannot give {segment.logits} logits"
                )
            if (
                segment.length == 1
                and segment.cache.length
                and not (segment.tentative or segment.spans or segment.parents)
            ):
                decoding.append(segment.cache)
            else:
                self._check(segment)
                others.append(segment)
        if self.tier == "split":
            for segment in others:
                # Its write would follow another group's read, and so copy the whole slab.
                self.store.keep_apart(segment.cache, _APART_AFTER_DRAFT if segment.tentative else 0)
        decoding = self.store.prepare(lengths, decoding)
        for segment in others:
            if segment.tentative:
                self.store.begin_draft(segment.cache, segment.length)
        return decoding

    def _check(self, segment: Segment) -> None:
        start = segment.cache.length
        end = segment.cache.length + segment.length
        parents = segment.parents
        if parents is not None:
            if not self.verifies_trees or not segment.tentative:
                raise InvalidArgument("a tree must be tentative, on a model that verifies trees")
            ordered = all(0 <= parent <= row for row, parent in enumerate(parents[1:]))
            if len(parents) != segment.length or parents[0] != -1 or not ordered:
                raise InvalidArgument(f"{parents} is not a tree of {segment.length} rows")
        for span in segment.spans:
            self.check_span(span)
            if segment.tentative or span.end <= start or end <= span.start:
                raise InvalidArgument("a span must overlap its segment, which cannot be tentative")
            if span.bidirectional and not start <= span.start < span.end <= end:
                raise InvalidArgument("a bidirectional span must lie within one segment")

    def _call(
        self,
        segments: Sequence[Segment],
        decoding: Sequence[Cache],
        tokens: mx.array,
        taps: Sequence[int],
    ) -> Output:
        step = ForwardBatch(segments, decoding, self.tier, self._packing.batches)
        step.taps = dict.fromkeys(taps if step.chosen else ())
        caches = self._own_caches(step) if self.tier == "serial" else list(self._caches)
        step.hidden = dict.fromkeys(self._head.taps(step) if self._head else ())
        tokens = step.arrange(tokens)
        logits = self._shadow(step, tokens, caches)
        if self._head and step.hidden:
            step.kept += self._head.record(step, tokens)
        state = step.kept + self._unread_kv(step) + self._unread_state(step)
        for segment in segments:
            cache = segment.cache
            cache.length += segment.length
            cache.reach = max(cache.reach, cache.length)
        if not step.chosen:
            return Output(None, {}, state)
        logits = logits if step.narrowed else step.choose(logits)
        tapped = {layer: rows for layer, rows in step.taps.items() if rows is not None}
        return Output(logits.squeeze(1 - step.axis), tapped, state, step.was_traced)

    def _unread_kv(self, step: ForwardBatch) -> list[mx.array]:
        """The slabs' arrays that the logits may not depend on.

        MLX holds what it is asked to evaluate until the pass ends, and the next pass's write to
        an array that is held copies it. So the other arrays must not be asked for.
        """
        arrays = []
        for group in step.groups:
            every = range(len(group.slab.arrays))
            unread = sorted({*self._unread_layers, *group.joined}) if step.chosen else every
            arrays += [array for index in unread for array in group.slab.arrays[index]]
        return arrays

    def _unread_state(self, step: ForwardBatch) -> list[mx.array]:
        """Likewise, for the model's own cache objects."""
        if not self.store.layout.blank_state:
            return []
        arrays = []
        for rows in step.state_groups:
            if rows.length > 1:
                rows.state[:] = detached(rows.state)
            decodes = rows.length == 1 and step.chosen
            for index, item in enumerate(rows.state):
                if not (decodes and is_plain_kv(item)) or index in self._unread_states:
                    arrays += arrays_in([item])
        return arrays

    def _own_caches(self, step: ForwardBatch) -> list[Any]:
        run = step.runs[0]
        own = (
            View(stand_in, run) if isinstance(stand_in, KVStandIn) else run.state[stand_in.index]
            for stand_in in self._stand_ins
        )
        return nest(self.structure.template, own)

    def _replay(self, segment: Segment, tokens: mx.array, count: int) -> None:
        accepted = Segment(segment.cache, count, logits=0, adapter=segment.adapter)
        self._call([accepted], (), tokens[:count], ())
