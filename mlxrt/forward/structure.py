"""What a model is made of, learnt by tracing one call that is never evaluated."""

import math
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import make_prompt_cache

from mlxrt.forward.optimise.fusion import Fusion, rows_to_fill
from mlxrt.forward.patching.shadow import hook, shadow
from mlxrt.kv.layout import ArraySpec, KVLayout, LayerCache
from mlxrt.kv.state import arrays_in, detached
from mlxrt.loading.from_vlm import Language

_TOKENS = 3
_HEADS = ("num_attention_heads", "n_heads", "n_head", "num_heads")
_CONTEXT = ("max_position_embeddings", "n_positions", "max_seq_len", "max_sequence_length")


@dataclass
class _Call:
    module: int
    parent: "_Call | None"
    caches: list[Any]
    simple: bool  # given one array and nothing else
    inputs: tuple[Any, ...]
    written: int  # tokens in all attention caches when it began
    shape: tuple[int, ...] = ()


def leaves_of(caches: Iterable[Any]) -> list[Any]:
    """The cache objects in `caches`, with each CacheList opened."""
    return [leaf for c in caches for leaf in (leaves_of(c.caches) if is_list(c) else [c])]


def is_list(cache: Any) -> bool:
    return type(cache).__name__ == "CacheList"


def is_plain_kv(cache: Any) -> bool:
    """Does `cache` hand back the very arrays that it writes to?"""
    return type(cache).__name__ in ("KVCache", "RotatingKVCache", "ChunkedKVCache")


def nest(template: Iterable[Any], leaves: Iterator[Any]) -> list[Any]:
    """The inverse of `leaves_of`."""
    return [type(c)(*nest(c.caches, leaves)) if is_list(c) else next(leaves) for c in template]


class ModelStructure:
    """Modules are identified by the ids of the originals, which key any shadow's copies."""

    def __init__(self, module: Any) -> None:
        self.module = module
        self._modules = {id(m): m for m in module.modules()}
        self.is_borrowed = isinstance(module, Language)
        self.takes_positions = self.is_borrowed and bool(module.takes_positions)
        self.template = make_prompt_cache(module)
        self.layers = [None if layer is None else id(layer) for layer in module.layers]
        self.context: int | None = self._setting(_CONTEXT)
        self.ropes = {id(m["rope"]) for m in self._modules.values() if callable(m.get("rope"))}
        caches = make_prompt_cache(module)
        self._used = leaves_of(caches)
        calls, logits = self._trace(caches)
        self.vocab_size = logits.shape[-1]
        self.dtype = logits.dtype

        embedding = next((c for c in calls if self._is(c.module, "Embedding")), None)
        in_layers = [c for c in calls if c.parent and c.parent.module in self.layers]
        self.embedding = embedding.module if embedding else None
        self.hidden_size = embedding.shape[-1] if embedding else self._setting(["hidden_size"])
        self.heads: int = self._setting(_HEADS) or max(self.hidden_size // 64, 1)
        self.widest = max(self._size(c) for c in calls if c.shape != logits.shape) // _TOKENS
        self.mixers = {c.module: any(map(_is_recurrent, c.caches)) for c in in_layers if c.caches}
        self.is_index = self._find_indexes(in_layers)
        attention = [self._modules[key] for key, recurrent in self.mixers.items() if not recurrent]
        self.is_made_for_packing = bool(attention) and all(
            getattr(mixer, "is_made_for_packing", False) for mixer in attention
        )
        self.min_prefill_chunk = max(map(self._tokens_to_batch_experts, calls))
        scans = [m["D"] for m in self._modules.values() if "D" in m and "dt_bias" in m]
        self.scan_heads: int = max((heads.size for heads in scans), default=0)
        self.trunk = next(
            (c.parent.module for c in calls if c.module in self.layers and c.parent), None
        )
        last = calls[-1]
        ends_in_head = self._is(last.module, "Linear") and last.shape == logits.shape
        self.head = last.module if ends_in_head else None
        self.ropes_are_packed = not any(
            _is_inside(call, self.mixers) for call in calls if call.module in self.ropes
        )
        self.last_mlp = self._last_mlp(calls, in_layers)
        self.siblings = [[self._modules[key] for key in keys] for keys in _siblings(calls)]
        self._simple = {c.module for c in calls} - {c.module for c in calls if not c.simple}
        self.fusion: Fusion | None = None
        self.slabbed = [_layer_cache(cache, None) is not None for cache in self._used]
        self.packable = all(
            fits or _is_recurrent(cache)
            for fits, cache in zip(self.slabbed, self._used, strict=True)
        )
        self._layouts = {
            (slabs, bits): self._layout(slabs, bits)
            for slabs, bits in ((False, None), (True, None), (True, 8), (True, 4))
        }
        del self._used

    def fuse(self) -> None:
        """Prepare the weights, so that later shadows take fewer dispatches."""
        simple = (self._modules[key] for key in self._simple)
        self.fusion = Fusion(self._modules.values(), self.siblings, simple)

    def layout(self, slabs: bool, bits: int | None) -> KVLayout:
        return self._layouts[slabs, bits]

    def projections(self, mixer: int) -> list[int]:
        children = self._modules[mixer].values()
        return [id(c) for c in children if id(c) in self._modules and self._is(id(c), "Linear")]

    def _find_indexes(self, in_layers: list[_Call]) -> list[bool]:
        """A mixer's second cache is an index that picks keys, at lengths that no probe reaches."""
        indexes: set[int] = set()
        for call in in_layers:
            attention_caches = [cache for cache in call.caches if not _is_recurrent(cache)]
            indexes.update(map(id, attention_caches[1:]))
        return [id(cache) in indexes or _has_no_values(cache) for cache in self._used]

    def _is(self, module: int, kind: str) -> bool:
        names = [base.__name__ for base in type(self._modules[module]).__mro__]
        batched = any(word in names[0] for word in ("Multi", "Switch", "Rotary"))
        return not batched and any(name.endswith(kind) for name in names)

    def _size(self, call: _Call) -> int:
        """Of its output or, for experts whose parts are not traced, of what lies between them."""
        inner_width: int = getattr(self._modules[call.module], "inner_width", 0)
        return max(math.prod(call.shape), math.prod(call.shape[:-1]) * inner_width)

    def _tokens_to_batch_experts(self, call: _Call) -> int:
        module = self._modules[call.module]
        if not type(module).__name__.endswith("SwitchLinear") or "weight" not in module:
            return 1
        experts_per_token = math.prod(call.shape[:-1]) / _TOKENS
        return math.ceil(rows_to_fill(module) / experts_per_token)

    def _setting(self, names: Sequence[str]) -> Any:
        for module in self._modules.values():
            for holder in (getattr(module, "args", None), getattr(module, "config", None)):
                for name in names:
                    value = getattr(holder, name, None)
                    if isinstance(value, int) and value:
                        return value
        return None

    def _trace(self, caches: list[Any]) -> tuple[list[_Call], mx.array]:
        calls: list[_Call] = []
        active: list[_Call] = []
        known = set(map(id, self._used))
        attended = [*filter(is_plain_kv, self._used)]

        def record(key: int, original: Callable[..., Any], me: Any, *args: Any, **kw: Any) -> Any:
            given = [leaf for leaf in leaves_of([*args, *kw.values()]) if id(leaf) in known]
            simple = not kw and len(args) == 1 and isinstance(args[0], mx.array)
            written = sum(cache.offset for cache in attended)
            call = _Call(key, active[-1] if active else None, given, simple, args, written)
            calls.append(call)
            active.append(call)
            result = original(me, *args, **kw)
            active.pop().shape = tuple(getattr(result, "shape", ()))
            return result

        copies = shadow(self.module)
        for key, twin in copies.items():
            if callable(twin):
                hook(twin, partial(record, key))
        tokens = mx.zeros((1, _TOKENS), mx.int32)
        logits = copies[id(self.module)](tokens, cache=caches)
        traced = calls.copy()
        # The hooks outlive this call, and its graph would keep the weights that are stacked next.
        calls.clear()
        attended.clear()
        return traced, logits

    def _last_mlp(self, calls: list[_Call], in_layers: list[_Call]) -> int | None:
        """The last layer's MLP, if what it makes of a row matters only to that row's logits."""
        stages = [vars(module).get("pipeline_size", 1) for module in self._modules.values()]
        if not in_layers or max(stages) > 1:
            return None
        for call in reversed(calls):
            if call.caches:
                break
            if (
                call.parent is in_layers[-1].parent
                and call.simple
                and call.shape == (1, _TOKENS, self.hidden_size)
                and any(c.parent is call for c in calls)
                and sum(c.module == call.module for c in calls) == 1
            ):
                return call.module
        return None

    def _layout(self, slabs: bool, bits: int | None) -> KVLayout:
        leaves = []
        blank = []
        used = []
        fresh_caches = leaves_of(self.template)
        for fresh, cache, is_index in zip(fresh_caches, self._used, self.is_index, strict=True):
            # Rounding an index would change which keys it picks.
            leaf = _layer_cache(cache, None if is_index else bits) if slabs else None
            if leaf is not None:
                leaves.append(leaf)
            else:
                blank.append(fresh)
                used.append(cache)
        sizes = [_state_bytes(cache) for cache in used]
        shapes = [(tuple(array.shape), array.dtype) for array in arrays_in(used)]
        fixed = sum(size[0] for size in sizes)
        growing = sum(size[1] for size in sizes)
        return KVLayout(leaves, detached(blank), shapes, fixed, growing)


def _siblings(calls: Sequence[_Call]) -> list[list[int]]:
    """Modules that run once, by their caller and inputs. No compiled stretch spans attention."""
    counts = Counter(call.module for call in calls)
    groups: dict[tuple[int, ...], list[int]] = {}
    for call in calls:
        if call.inputs and counts[call.module] == 1:
            key = (id(call.parent), call.written, *map(id, call.inputs))
            groups.setdefault(key, []).append(call.module)
    return [group for group in groups.values() if len(group) > 1]


def _is_inside(call: _Call, modules: Container[int]) -> bool:
    parent = call.parent
    return parent is not None and (parent.module in modules or _is_inside(parent, modules))


def _has_no_values(cache: Any) -> bool:
    values = getattr(cache, "values", None)
    return isinstance(values, mx.array) and values.size == 0


def _is_recurrent(cache: Any) -> bool:
    return type(cache).__name__ == "ArraysCache"


def _layer_cache(cache: Any, bits: int | None) -> LayerCache | None:
    """The layer cache that can stand for `cache`, if it is a plain or a sliding one."""
    if type(cache).__name__ not in ("KVCache", "RotatingKVCache") or vars(cache).get("keep"):
        return None
    if cache.keys is None:
        return LayerCache(())
    if cache.offset != _TOKENS or cache.keys.ndim != 4 or cache.keys.shape[0] != 1:
        return None
    plain = tuple(ArraySpec(x.shape[1], x.shape[3], x.dtype) for x in (cache.keys, cache.values))
    return LayerCache(plain, getattr(cache, "max_size", None), bits)


def _state_bytes(cache: Any) -> tuple[int, int]:
    """Upper bounds on the fixed bytes of a model's own cache object, and on its bytes a token."""
    size = sum(array.nbytes for array in arrays_in([cache]))
    if _is_recurrent(cache):
        return size, 0
    keys = getattr(cache, "keys", None)
    if isinstance(keys, mx.array):
        per_token = size // keys.shape[-2]
        return per_token * getattr(cache, "step", 1), per_token
    return size, size
