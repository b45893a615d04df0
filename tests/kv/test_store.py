"""Snapshots, failures, and caches that travel."""

import copy
import json
from pathlib import Path

import mlx.core as mx
import pytest

from mlxrt.errors import InvalidArgument
from mlxrt.forward.packed import pack
from mlxrt.forward.segment import EmbeddedSpan, Segment
from tests import tiny
from tests.forward.harness import cache_free, distance, feed
from tests.kv.support import exported

TOKENS = list(range(10, 310))
FIXTURE = Path(__file__).parent.parent / "fixtures" / "kv-export-v1.json"


def filled(architecture, snapshots=(), length=100, **options):
    model = tiny.build_model(architecture)
    packed = pack(model, fingerprint=None, **options)
    cache = packed.store.new()
    for end in (*snapshots, length):
        feed(packed, {cache: TOKENS[cache.length : end]})
        if end < length:
            packed.store.snapshot(cache)
    return model, packed, cache


@pytest.mark.parametrize(
    ("architecture", "reusable"),
    [
        ("llama", {200: 150, 149: 149, 30: 30}),
        ("gemma3_text", {150: 150, 117: 117, 116: 90, 90: 90, 57: 57, 56: 0}),
        ("qwen3_5", {150: 150, 149: 90, 90: 90, 89: 0}),
    ],
)
def test_a_fork_at_any_reusable_length_continues_correctly(architecture, reusable):
    model, packed, cache = filled(architecture, snapshots=[90], length=150)
    assert {length: cache.reusable(length) for length in reusable} == reusable
    for length in set(reusable.values()):
        child = packed.store.fork(cache, length)
        expected = cache_free(model, [*TOKENS[:length], 7])[-1]
        assert distance(feed(packed, {child: [7]})[0], expected) < 1e-4


def test_a_length_that_is_gone_is_refused():
    _, packed, cache = filled("lfm2", length=9)
    for operation in (packed.store.cut, packed.store.fork):
        with pytest.raises(InvalidArgument, match="cannot return to 5"):
            operation(cache, 5)
    assert cache.length == 9


def test_snapshots_are_few_and_keep_the_first_and_the_latest():
    _, packed, cache = filled("lfm2", snapshots=range(10, 200, 10), length=200)
    kept = sorted({cache.reusable(length) for length in range(10, 200)})
    assert (len(kept), kept[0], kept[-1]) == (4, 10, 190)
    assert cache.nbytes == packed.store.bytes_for(200) + 4 * packed.store.snapshot_bytes


def test_a_draft_must_be_settled_before_the_cache_is_used_again():
    _, packed, cache = filled("llama", length=5)
    feed(packed, {cache: [5, 6]}, tentative=True)
    with pytest.raises(InvalidArgument, match="draft"):
        feed(packed, {cache: [7]})
    packed.store.accept(cache, [0])
    with pytest.raises(InvalidArgument, match="no tentative"):
        packed.store.accept(cache, [0])
    assert cache.length == 6


def test_discarding_empties_those_who_shared_storage_and_nobody_else():
    model, packed, bystander = filled("qwen3_5", length=5)
    a, b = packed.store.fork(bystander, 5), packed.store.fork(bystander, 5)
    packed.run([Segment(a, 1), Segment(b, 1)], mx.array([5, 6]))
    packed.store.discard([a])
    assert (a.length, b.length, packed.store.nbytes) == (0, 0, bystander.nbytes)
    logits = feed(packed, {b: TOKENS[:6], bystander: TOKENS[5:6]})
    assert distance(logits, cache_free(model, TOKENS[:6])[-1]) < 1e-4


def test_a_nan_harms_neither_neighbours_nor_the_slots_next_owner():
    model, packed, healthy = filled("llama", length=40)
    sick, heir = packed.store.new(), packed.store.new()
    feed(packed, {sick: TOKENS[:30]}, spans=[EmbeddedSpan(20, 22, mx.full((2, 64), mx.nan))])
    logits = feed(packed, {healthy: [7], sick: [7]})
    assert (logits[1] != logits[1]).all()
    assert distance(logits[0], cache_free(model, [*TOKENS[:40], 7])[-1]) < 1e-4
    packed.store.release(sick)
    feed(packed, {heir: [5, 6]})
    logits = feed(packed, {healthy: [7], heir: [7]})
    assert heir.slab is healthy.slab
    assert distance(logits[1], cache_free(model, [5, 6, 7])[-1]) < 1e-4


@pytest.mark.parametrize("architecture", ["gemma3_text", "minimax_m3_vl", "deepseek_v41"])
def test_an_export_survives_a_file_with_its_snapshots(architecture, tmp_path):
    _, packed, cache = filled(architecture, snapshots=[20], length=60)
    arrays, meta = exported(packed.store, cache)
    mx.save_safetensors(tmp_path / "kv.safetensors", arrays)
    twin = packed.store.restore(mx.load(tmp_path / "kv.safetensors"), json.loads(json.dumps(meta)))
    for length in (60, 20):
        packed.store.cut(cache, length)
        packed.store.cut(twin, length)
        assert distance(*feed(packed, {cache: [7], twin: [7]})) < 1e-4


def test_version_1_exports_still_load():
    _, packed, cache = filled("lfm2", snapshots=[2], length=3)
    arrays, meta = exported(packed.store, cache)
    saved = json.loads(FIXTURE.read_text())
    assert {name: list(array.shape) for name, array in arrays.items()} == saved["shapes"]
    twin = packed.store.restore(arrays, saved["meta"])
    assert (twin.length, twin.reusable(2), meta) == (3, 2, saved["meta"])


@pytest.mark.parametrize(
    "damage",
    [
        lambda arrays, meta: arrays.pop("1"),
        lambda arrays, meta: arrays.update({"0": arrays["0"][:, :1]}),
        lambda arrays, meta: arrays.update({"1": arrays["1"].astype(mx.float16)}),
        lambda arrays, meta: meta.update(format="kv2"),
        lambda arrays, meta: meta.update(points=[]),
        lambda arrays, meta: meta["points"][-1].update(length=4),
        lambda arrays, meta: meta["points"][-1].update(state=[]),
        lambda arrays, meta: meta.clear(),
    ],
)
def test_a_damaged_export_is_refused(damage):
    _, packed, cache = filled("lfm2", snapshots=[2], length=5)
    arrays, meta = exported(packed.store, cache)
    before, meta = packed.store.nbytes, copy.deepcopy(meta)
    damage(arrays, meta)
    with pytest.raises(ValueError):
        packed.store.restore(arrays, meta)
    assert packed.store.nbytes == before


def test_an_export_with_other_kv_bits_is_refused():
    _, plain, cache = filled("llama", length=5)
    _, quantised, _ = filled("llama", length=5, kv_bits=8)
    with pytest.raises(ValueError, match="format"):
        quantised.store.restore(*exported(plain.store, cache))
