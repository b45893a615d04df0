"""What the store allocates and copies, as MLX's allocator sees it."""

import gc
import random
from contextlib import contextmanager
from types import SimpleNamespace

import mlx.core as mx
import pytest
from mlx_lm.models.cache import KVCache

from mlxrt.forward.packed import pack
from mlxrt.forward.segment import Segment
from tests import tiny
from tests.forward.harness import feed, lines_run, ops
from tests.kv.support import exported

ROUNDING = 3 * 16384  # MLX lets each array keep a buffer that is up to 16 KiB too large


@pytest.fixture(autouse=True)
def exact_allocations():
    """From its pool, MLX hands out buffers that are larger than was asked for."""
    limit = mx.set_cache_limit(0)
    mx.clear_cache()
    yield
    mx.set_cache_limit(limit)


def active():
    mx.synchronize()
    return mx.get_active_memory()


@contextmanager
def allocations():
    gc.collect()
    seen, before = SimpleNamespace(), active()
    mx.reset_peak_memory()
    yield seen
    seen.kept, seen.peak = active() - before, mx.get_peak_memory() - before


def wide_model(architecture="llama", kv_bits=None, **overrides):
    """Large keys and small everything else, so that a copy of any buffer stands out."""
    model = tiny.build_model(architecture, head_dim=256, num_key_value_heads=4, **overrides)
    return pack(model, fingerprint=None, kv_bits=kv_bits)


def grown(packed, *lengths):
    """Caches of these lengths, made by padding an export: long prefills would be slow."""
    seed = packed.store.new()
    feed(packed, {seed: [5]})
    arrays, meta = exported(packed.store, seed)
    packed.store.release(seed)
    caches = []
    for length in lengths:
        meta["points"][0].update(length=length, reach=length)
        longer = {name: mx.repeat(array, length, axis=2) for name, array in arrays.items()}
        caches.append(packed.store.restore(longer, meta))
    return caches


def decode(packed, caches):
    feed(packed, {cache: [5] for cache in caches})
    mx.synchronize()


@pytest.mark.parametrize("kv_bits", [None, 8])
@pytest.mark.parametrize("lengths", [[900], [900] * 4, [900, 800, 850, 700, 750]], ids=len)
def test_steady_decode_copies_no_buffer(lengths, kv_bits):
    packed = wide_model(kv_bits=kv_bits)
    caches = grown(packed, *lengths)
    decode(packed, caches)
    assert len({cache.slab for cache in caches}) == 1
    with allocations() as seen:
        for _ in range(2):
            decode(packed, caches)
            decode(packed, caches[::2])
    assert seen.peak < 0.5 * caches[0].slab.arrays[0][0].nbytes


def test_a_draft_in_a_shared_slab_copies_no_buffer():
    packed = wide_model("gemma3_text", sliding_window=1000)
    caches = grown(packed, *[1025] * 4)
    decode(packed, caches)
    with allocations() as seen:
        for _ in range(4):  # round the end of the ring
            segments = [Segment(caches[0], 1), Segment(caches[2], 4, 4, tentative=True)]
            output = packed.run(segments, mx.array([5] * 5))
            mx.eval(output.logits, output.state)
            mx.synchronize()
            packed.store.accept(caches[2], [0, 1, 2])
    assert seen.peak < 0.5 * caches[0].slab.arrays[0][0].nbytes


def test_forking_leaving_and_joining_copy_nobody_else():
    packed = wide_model()
    caches = grown(packed, *[500] * 12)
    decode(packed, caches)
    slab, own = caches[0].slab, caches[0].nbytes
    with allocations() as forking:
        child = packed.store.fork(caches[3], 480)
    with allocations() as joining:
        packed.store.release(caches.pop(5))
        decode(packed, [*caches, child])
    assert child.slab is slab
    assert slab.arrays[0][0].nbytes == 3 * own
    assert forking.kept == pytest.approx(own, rel=0.01)
    assert forking.peak < 2 * own
    assert joining.peak < own


def test_one_long_session_does_not_pad_fifteen_short_ones():
    model = tiny.build_model()
    packed = pack(model, fingerprint=None)
    with allocations() as ours:
        decode(packed, grown(packed, 4095, *[128] * 15))
    solos = [KVCache() for _ in range(16)]
    for cache, length in zip(solos, [4096, *[129] * 15], strict=True):
        cache.update_and_fetch(*[mx.zeros((1, 2, length, 32))] * 2)
    padded = KVCache.merge(solos).nbytes * len(model.layers)
    assert ours.kept == pytest.approx(packed.store.nbytes, rel=0.01)
    assert ours.kept <= padded / 4


def test_8_bit_kv_takes_at_most_three_fifths_of_16_bit():
    model, kept = tiny.build_model(dtype="bfloat16"), {}
    for bits in (None, 8, 4):
        packed = pack(model, fingerprint=None, kv_bits=bits)
        with allocations() as seen:
            decode(packed, grown(packed, 1000))
        kept[bits] = seen.kept
    assert kept[8] <= 0.6 * kept[None]
    assert kept[4] <= 0.35 * kept[None]


@pytest.mark.parametrize("architecture", ["llama", "gpt_oss", "qwen3_5", "mamba2", "deepseek_v3"])
@pytest.mark.parametrize("slack", [1, 1.5])
def test_peak_memory_stays_within_the_limit_and_the_scratch(architecture, slack):
    overrides = {"num_hidden_layers": 8} if architecture == "llama" else {}
    packed = pack(tiny.build_model(architecture, **overrides), fingerprint=None)
    store = packed.store
    caches = [store.new() for _ in range(5)]
    gc.collect()
    base = active()
    for lengths in ([255, 126, 125, 120, 60], *[[1] * 5] * 4, [1, 1, 70, 1, 1], [1] * 5):
        ends = [cache.length + length for cache, length in zip(caches, lengths, strict=True)]
        store.limit = int(slack * sum(map(store.bytes_for, ends)))
        scratch = packed.scratch_bytes(sum(lengths), 5, ends)
        mx.reset_peak_memory()
        feed(packed, {cache: [5] * length for cache, length in zip(caches, lengths, strict=True)})
        assert active() - base <= store.nbytes + ROUNDING
        assert store.nbytes <= store.limit
        assert mx.get_peak_memory() - base <= store.limit + scratch
    for cache in caches[2:]:
        store.release(cache)
    store.limit = sum(cache.nbytes for cache in caches)
    store.fit()
    assert active() - base <= store.limit + ROUNDING


def test_an_idle_session_pins_neither_a_slab_nor_a_stack():
    packed = pack(tiny.build_model("qwen3_5"), fingerprint=None)
    with allocations() as seen:
        caches = [packed.store.new() for _ in range(8)]
        feed(packed, {cache: [5] * 30 for cache in caches})
        decode(packed, caches)
        packed.store.shrink(caches[0])
        for cache in caches[1:]:
            packed.store.release(cache)
    assert packed.store.nbytes == caches[0].nbytes
    assert seen.kept <= 1.2 * caches[0].nbytes


@pytest.mark.parametrize("architecture", ["gemma3_text", "lfm2"])
def test_memory_and_graphs_stay_flat_while_rows_come_and_go(architecture):
    packed = pack(tiny.build_model(architecture), fingerprint=None)
    chance, caches, sizes, memory = random.Random(0), [], [], []
    gc.collect()
    base = active()
    for step in range(300):
        if len(caches) == 6 and step % 4 == 0:
            packed.store.release(caches.pop(chance.randrange(6)))
        elif len(caches) < 6:
            caches.append(packed.store.new())
        segments = [Segment(cache, 1 if cache.length else 3) for cache in caches]
        output = packed.run(segments, mx.array([5] * sum(s.length for s in segments)))
        sizes.append(ops(output.logits, *output.state).total())
        del output
        memory.append(active() - base - packed.store.nbytes)
    assert max(sizes[200:]) <= 1.2 * max(sizes[:100])
    assert max(memory[200:]) <= max(memory[:100]) + 4096
    assert packed.store.nbytes <= 2 * sum(cache.nbytes for cache in caches)


def test_long_sessions_attend_apart_and_unmasked():
    packed = pack(tiny.build_model(num_hidden_layers=1), fingerprint=None)
    caches = grown(packed, 8189, 8190, 20_000, 20_001)
    decode(packed, caches)
    slabs = [cache.slab for cache in caches]
    assert slabs[0] is slabs[1]
    for _ in range(3):
        decode(packed, caches)
    assert len({cache.slab for cache in caches}) == 4
    assert [cache.slab for cache in caches[2:]] == slabs[2:]
    output = packed.run([Segment(cache, 1) for cache in caches], mx.array([5] * 4))
    assert "Select" not in ops(output.logits)


@pytest.mark.parametrize("architecture", ["gemma3_text", "lfm2"])
def test_idle_and_waiting_caches_cost_a_step_nothing(architecture):
    packed = pack(tiny.build_model(architecture), fingerprint=None)
    store, running = packed.store, packed.store.new()
    feed(packed, {running: [5] * 4})
    store.snapshot(running)
    store.limit = 0  # so that every step looks for something to give back

    def work():
        decode(packed, [running])
        return lines_run(lambda: decode(packed, [running]))

    alone = work()
    others = [store.new() for _ in range(600)] + [store.fork(running, 4) for _ in range(50)]
    assert work() == alone
    assert store.nbytes == 51 * store.bytes_for(4) + running.snapshots[0].nbytes
    for cache in (*others, running):
        store.release(cache)
    assert store.nbytes == 0
