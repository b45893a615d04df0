"""Picks the fastest packing whose logits match the model's own, and remembers the verdict."""

import contextlib
import hashlib
import json
import logging
from collections.abc import Callable, Iterator, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import mlx.core as mx
import numpy as np
from mlx_lm.models.cache import make_prompt_cache

from mlxrt.forward.patching.hooks import Packing
from mlxrt.forward.segment import Output, Segment
from mlxrt.forward.structure import ModelStructure, leaves_of, nest
from mlxrt.kv.state import arrays_in
from mlxrt.kv.store import Store
from mlxrt.system import device, paths

log = logging.getLogger("mlxrt")

VERSION = 3
UNTOUCHED = Packing("serial", False, False)
PACKINGS = {
    Packing("routed", True): "attention is routed to each session's keys",
    Packing("hybrid", True): "attention is routed, and recurrent layers are split",
    Packing("split", True): "mixers run once for each group of sessions",
    Packing("split", False): "mixers run once for each session",
    Packing("serial", False): "the model runs once for each session",
    UNTOUCHED: "the model runs once for each session, on its own caches",
}
# Tokens by session: a prefill, a mixed step, and decode steps. Each size of those comes twice, to
# show what a trace has wrongly taken for a constant. Each session's last token is the same, so the
# last logits differ by just what a wrong context does.
_SCRIPT = (
    {0: (41, 97, 58), 1: (112, 73)},
    {0: (66,), 1: (105,), 2: (84, 35, 120, 49)},
    {1: (52,)},
    {0: (77,)},
    {0: (38,), 1: (91,), 2: (63,)},
    {0: (101,), 1: (101,), 2: (101,)},
)
# Session 0 starts here, since faults in positions hide at small ones.
_FAR = 40_000
# An error of up to this many times the bound may be rounding, which differs from run to run.
_NEAR_MISS = 2
# What MLX raises when the device fails, as for want of memory. The next load may fare better.
_DEVICE_ERRORS = (RuntimeError, MemoryError)


class _Verdict(NamedTuple):
    packing: Packing
    reason: str
    has_fallen: bool = False  # a faster tier ran, and was turned down
    is_certain: bool = True  # another try would end the same way


class _Runner(Protocol):
    store: Store
    vocab_size: int

    def run(self, segments: Sequence[Segment], tokens: mx.array) -> Output: ...


def choose(
    structure: ModelStructure,
    build: Callable[[Packing], _Runner],
    fingerprint: str | None,
    agree: Callable[[bool], bool] = bool,
    may_compile: bool = True,
) -> tuple[Packing, str]:
    """The packing and the reason for it."""
    if fingerprint and not may_compile:
        fingerprint += " uncompiled"
    path = verdict_path(fingerprint) if fingerprint else None
    verdict = _read(path) if path else None
    if verdict is None:
        verdict = _probe(structure, build, agree, may_compile)
        if verdict.has_fallen:
            log.warning("this model gets a slower tier than most: %s", verdict.reason)
        if path and verdict.is_certain:
            _write(path, verdict)
    return verdict.packing, verdict.reason


def _read(path: Path) -> _Verdict | None:
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        saved = json.loads(path.read_text())
        packing = Packing(**saved["plan"])
        if saved["version"] == VERSION and packing._replace(compiles=False) in PACKINGS:
            return _Verdict(packing, str(saved["reason"]))
    return None


def _write(path: Path, verdict: _Verdict) -> None:
    saved = {"version": VERSION, "plan": verdict.packing._asdict(), "reason": verdict.reason}
    with contextlib.suppress(OSError):  # without the file, the next load probes again
        paths.write_atomically(path, lambda target: target.write_text(json.dumps(saved)))


def verdict_path(fingerprint: str) -> Path:
    key = [fingerprint, device.name(), *map(metadata.version, ("mlxrt", "mlx", "mlx-lm"))]
    return paths.cache_dir() / "probes" / f"{hashlib.sha256(repr(key).encode()).hexdigest()}.json"


def candidates_for(structure: ModelStructure) -> list[Packing]:
    """The packings that are worth a try, fastest first."""
    unsuited = "routed" if not all(structure.slabbed) else "hybrid"
    candidates = [each for each in PACKINGS if each.tier != unsuited and each != UNTOUCHED]
    if any(structure.is_index) and not structure.is_made_for_packing:
        # Padding could change what it picks.
        candidates.remove(Packing("split", True))
    if not structure.packable:
        candidates = candidates[-1:]
    if structure.is_borrowed:
        candidates = [each for each in candidates if each.tier in _provable_tiers(structure)]
    return candidates


def _provable_tiers(structure: ModelStructure) -> tuple[str, ...]:
    """For a family that nobody has swept. Some of its code runs only in longer contexts."""
    layout = structure.layout(True, None)
    if not all(layer.plain for layer in layout.layers):  # a cache that is only written later
        return ()
    if layout.rings:  # which it might read in the wrong order, once they have wrapped
        return ("routed", "hybrid")
    if any(structure.is_index):  # whose picks it might hand from one mixer to another
        return ("serial",)
    return ("routed", "hybrid", "split", "serial")


def _probe(
    structure: ModelStructure,
    build: Callable[[Packing], _Runner],
    agree: Callable[[bool], bool],
    may_compile: bool,
) -> _Verdict:
    is_certain = True
    mismatched: set[str] = set()
    candidates = candidates_for(structure)
    faults: dict[str, str] = {}
    far = max(min(_FAR, (structure.context or _FAR) - 16), 0)
    if not structure.packable:
        far = 0
        faults["packed"] = "it has a kind of cache of its own"
    try:
        expected = _solo(structure, far)
    except Exception as failure:  # some models take their position for the number of their keys
        is_certain &= not isinstance(failure, _DEVICE_ERRORS)
        far = 0
        expected = _solo(structure, far)
    last = expected[-3:]
    control = min(_distance(last[i], last[i - 1]) for i in range(3))
    bound = control * (0.01 if _is_float32(structure) else 0.25)
    if may_compile:
        candidates = list(_compiled_first(candidates))
    for packing in candidates:
        try:
            error = _distance(_packed(build(packing), far), expected)
        except Exception as failure:
            if isinstance(failure, _DEVICE_ERRORS):
                is_certain = False
                mismatched.add(packing.tier)
            faults[packing.tier] = _describe(failure)
            continue
        if agree(error <= bound):
            break
        is_certain &= not error <= _NEAR_MISS * bound  # NaN is no near miss
        mismatched.add(packing.tier)
        faults[packing.tier] = (
            f"logits are off by {error:.2g}, and a wrong context by {control:.2g}"
        )
    else:
        packing = UNTOUCHED
    rejected = [f"not {tier} ({why})" for tier, why in faults.items() if tier != packing.tier]
    reason = "; ".join([PACKINGS[packing._replace(compiles=False)], *rejected])
    return _Verdict(packing, reason, bool(mismatched - {packing.tier}), is_certain)


def _compiled_first(packings: Sequence[Packing]) -> Iterator[Packing]:
    for packing in packings:
        if packing.tier != "serial":
            yield packing._replace(compiles=True)
        yield packing


def _describe(failure: Exception) -> str:
    for stand_in, what in (("KVStandIn", "keys and values"), ("Mask", "mask")):
        if stand_in in str(failure):
            return f"the model works on its {what} itself"
    return f"{type(failure).__name__}: {failure}".splitlines()[0][:100]


def _is_float32(structure: ModelStructure) -> bool:
    """Logits may be float32 although the layers are not."""
    parts = [part for leaf in structure.layout(True, None).layers for part in leaf.plain]
    return all(dtype == mx.float32 for dtype in [structure.dtype, *(part.dtype for part in parts)])


def _distance(a: np.ndarray, b: np.ndarray) -> float:
    """The standard deviation of the worst row's differences.

    Rounding in 16 bits shifts whole rows of logits, which changes no probability.
    """
    with np.errstate(invalid="ignore"):
        difference = np.where(a == b, 0, a - b)  # a token may be ruled out in both
        return float(np.std(difference, axis=-1).max())


class _Shifted:
    """A stock cache that reports a later position than the number of its keys."""

    def __init__(self, cache: Any, shift: int) -> None:
        vars(self).update(_cache=cache, _shift=shift)

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._cache, name)
        return value + self._shift if name == "offset" else value

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._cache, name, value)


def _solo(structure: ModelStructure, far: int) -> np.ndarray:
    """The script's logits from the original model and its own caches, a session at a time."""
    leaves = [leaves_of(make_prompt_cache(structure.module)) for _ in range(3)]
    shifted = [
        _Shifted(leaf, far) if far and slabbed else leaf
        for leaf, slabbed in zip(leaves[0], structure.slabbed, strict=True)
    ]
    caches = [nest(structure.template, iter(own)) for own in (shifted, *leaves[1:])]
    rows = []
    for step in _SCRIPT:
        for session, ids in step.items():
            tokens = mx.array([[token % structure.vocab_size for token in ids]])
            logits = structure.module(tokens, cache=list(caches[session]))
            rows.append(logits[0, -1].astype(mx.float32))
            mx.eval(rows[-1], arrays_in(leaves[session]))
    return np.array(mx.stack(rows))


def _packed(model: _Runner, far: int) -> np.ndarray:
    caches = [model.store.new() for _ in range(3)]
    caches[0].shifts = [(0, far)]
    rows = []
    try:
        for step in _SCRIPT:
            tokens = mx.array([token % model.vocab_size for ids in step.values() for token in ids])
            output = model.run([Segment(caches[s], len(ids)) for s, ids in step.items()], tokens)
            assert output.logits is not None
            rows.append(output.logits.astype(mx.float32))
            mx.eval(rows[-1], output.state)
    finally:
        model.store.discard(caches)
    return np.array(mx.concatenate(rows))
