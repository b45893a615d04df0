"""`cache_dir` with little memory, many files, crashes and other processes."""

import os
import random
import subprocess
import sys
import threading
from contextlib import contextmanager

import mlx.core as mx
import numpy as np
import pytest
from safetensors.numpy import load_file

from mlxrt.kv.disk import file_format, folder
from mlxrt.kv.disk.folder import SUFFIX, CacheFolder
from mlxrt.kv.layout import ArraySpec, KVLayout, LayerCache
from mlxrt.kv.store import Store
from tests.engine import fuzzing
from tests.engine.support import (
    FULL,
    RECURRENT,
    SLIDING,
    engine_of,
    greedy,
    held_engine,
    ids,
    lines_run,
    settled,
    solo,
    watch_tasks,
)
from tests.polling import until


def written(model):
    """As after some idle seconds."""
    model._backend.call(lambda engine: engine.rest())
    until(lambda: settled(model) and not engine_of(model).prefix_cache.writes_under_way)


def saved(path):
    return sorted(path.glob(f"[!.]*{SUFFIX}"))


@contextmanager
def slow_disk(monkeypatch):
    """No write gets past its first block until this ends."""
    free = threading.Event()
    monkeypatch.setattr(file_format, "note_progress", lambda: free.wait(60))
    try:
        yield
    finally:
        free.set()


def room_for(load, checkpoint, *lengths):
    ledger = engine_of(load(checkpoint())).ledger
    step = ledger.step_bytes(16 + len(lengths), len(lengths), lengths)
    return ledger.weights + sum(map(ledger.sequence_bytes, lengths)) + step


def test_with_no_prefix_cache_in_memory_prefixes_come_from_disk(load, checkpoint, tmp_path):
    model = load(checkpoint(), cache_dir=tmp_path, prefix_cache_limit=0)
    model.generate(ids(1, 90), **greedy(3))
    written(model)
    assert settled(model).prefix_bytes == 0
    reply = model.generate(ids(1, 90), **greedy(3))
    assert (reply.usage.cached_tokens, reply.tokens) == (89, solo(checkpoint(), ids(1, 90), 3))


def test_with_room_for_one_prefix_the_next_request_waits_until_it_is_saved(
    load, checkpoint, tmp_path, monkeypatch
):
    limit = room_for(load, checkpoint, 500)
    model = load(checkpoint(), cache_dir=tmp_path, memory_limit=limit)
    with slow_disk(monkeypatch):
        model.generate(ids(1, 400), **greedy(1))
        second = model.stream(ids(2, 400), **greedy(1))
        for _ in range(3):  # and the engine's thread goes on answering
            assert settled(model).waiting == 1
    second.result()
    for seed in (1, 2):
        assert model.generate(ids(seed, 400), **greedy(1)).usage.cached_tokens == 399


def test_a_prefix_that_must_go_at_once_is_saved_first(load, checkpoint, tmp_path, monkeypatch):
    model = load(checkpoint(), cache_dir=tmp_path)
    budget = engine_of(model).budget
    with slow_disk(monkeypatch):
        model.generate(ids(1, 90), **greedy(1))
        model._backend.post(lambda _: budget.make_room(budget.obtainable))
    assert settled(model).prefix_bytes == 0 and len(saved(tmp_path)) == 1


def test_the_next_turn_does_not_wait_for_the_last_ones_file(
    load, checkpoint, tmp_path, monkeypatch
):
    model = load(checkpoint(), cache_dir=tmp_path)
    with slow_disk(monkeypatch):
        model.generate(ids(1, 90), **greedy(1))
        assert model.generate(ids(1, 95), **greedy(1)).usage.cached_tokens == 90
    written(model)
    [path] = tmp_path.iterdir()
    assert load_file(path)["keys"].tolist() == ids(1, 95)


def test_streams_go_on_while_a_file_is_read(load, checkpoint, tmp_path, monkeypatch):
    model = load(checkpoint(), cache_dir=tmp_path, prefix_cache_limit=0)
    model.generate(ids(1, 90), **greedy(1))
    written(model)
    steps = watch_tasks(monkeypatch, lambda: model.stats().steps)
    with held_engine():
        streams = [model.stream([5, 6], **greedy(20)), model.stream(ids(1, 90), **greedy(1))]
    assert [stream.result().usage.cached_tokens for stream in streams] == [0, 89]
    assert len(set(steps)) > 2


@pytest.mark.parametrize("shared", [0, 1000])
def test_neither_writing_nor_reading_holds_a_second_copy(tmp_path, shared):
    store = Store(KVLayout([LayerCache((ArraySpec(4, 32, mx.bfloat16),) * 2)] * 16), batches=False)
    cache, cells = store.new(), mx.random.normal((1, 4, 2000, 32)).astype(mx.bfloat16)
    store.prepare({cache: 2000}, [])
    for index in range(16):
        cache.slab.write(index, 0, 0, [cells + index, -cells])
    cache.length = cache.reach = 2000
    if shared:
        store.share(cache, shared)
    store.shrink(cache)

    def peak_of(work):
        before = mx.get_active_memory()
        mx.reset_peak_memory()
        result = work()
        return (mx.get_peak_memory() - before) / cache.nbytes, result

    contents = file_format.Contents()
    assert peak_of(lambda: contents.add_cache(store, cache, "me"))[0] < 0.01
    contents.write(tmp_path / "file", "prefix")
    peak, twin = peak_of(lambda: file_format.StoredFile(tmp_path / "file", "prefix").cache(store))
    assert 0.9 < peak < 1.2
    assert mx.array_equal(twin.slab.arrays[15][0][:, :, :2000], cells + 15)
    official = load_file(tmp_path / "file")["kv.1"]
    assert np.array_equal(official, np.array((-cells).view(mx.uint16)))


def add(cache_folder, name, size):
    with cache_folder.adding(name + SUFFIX, size, []):
        (cache_folder.path / (name + SUFFIX)).write_bytes(bytes(size))


def test_the_default_limit_leaves_room_for_a_larger_file(tmp_path, monkeypatch):
    monkeypatch.setattr(folder, "DEFAULT_LIMIT", 100)
    cache_folder = CacheFolder(tmp_path, None)
    for name, size in [("a", 60), ("b", 500), ("c", 60)]:
        add(cache_folder, name, size)
    assert [path.stem for path in saved(tmp_path)] == ["b", "c"]


def test_a_prefix_beyond_a_given_limit_is_named_in_the_log(load, checkpoint, tmp_path, caplog):
    with load(checkpoint(), cache_dir=tmp_path, cache_dir_limit=1000) as model:
        model.generate(ids(1, 90), **greedy(1))
    assert "cache_dir_limit is 1000" in caplog.text and not saved(tmp_path)


WRITER = """
import sys
from pathlib import Path
from mlxrt.system.paths import write_atomically
write_atomically(Path(sys.argv[1]), lambda path: (path.write_bytes(bytes(80)), print(), input()))
"""


def test_a_file_being_written_counts_and_goes_when_its_writer_is_killed(tmp_path):
    command = [sys.executable, "-u", "-c", WRITER, tmp_path / f"theirs{SUFFIX}"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        [partial] = tmp_path.iterdir()
        cache_folder = CacheFolder(tmp_path, 100)
        add(cache_folder, "a", 15)
        add(cache_folder, "b", 15)
        assert set(tmp_path.iterdir()) == {partial, tmp_path / f"b{SUFFIX}"}
        writer.kill()
    CacheFolder(tmp_path, 100)
    assert not partial.exists()


def test_two_users_of_a_folder_see_each_others_new_files(load, checkpoint, tmp_path):
    one, other = (load(checkpoint(), cache_dir=tmp_path) for _ in range(2))
    for seed, (writer, reader) in enumerate([(one, other), (other, one)]):
        writer.generate(ids(seed, 90), **greedy(1))
        written(writer)
        assert reader.generate(ids(seed, 90), **greedy(1)).usage.cached_tokens == 89


@pytest.mark.parametrize(("architecture", "count"), [(FULL, 1), (SLIDING, 2), (RECURRENT, 2)])
def test_a_longer_file_replaces_only_what_it_can_be_cut_back_to(
    load, checkpoint, tmp_path, architecture, count
):
    def run(folder, length):
        with load(checkpoint(architecture), cache_dir=folder) as model:
            return model.generate(ids(1, length), **greedy(1)).usage.cached_tokens

    run(tmp_path, 100)
    assert run(tmp_path, 200) == 100
    assert len(saved(tmp_path)) == count
    assert run(tmp_path, 100) == 99


def test_a_request_costs_the_same_however_many_files_there_are(
    load, checkpoint, tmp_path, monkeypatch
):
    monkeypatch.setattr(folder, "LISTING_SECONDS", 1e9)
    model = load(checkpoint(), cache_dir=tmp_path)
    engine, header = engine_of(model), ids(0, 20)
    model.generate(header, **greedy(1))
    written(model)
    disk, [sequence] = engine.prefix_cache._files.disk, engine.prefix_cache._entries.finished
    monkeypatch.setattr(os, "fsync", lambda _: None)
    monkeypatch.setattr(disk._writer, "submit", lambda *_: (_ for _ in ()).throw(RuntimeError))

    def request(number):
        keys = np.array([*header, number, number])
        disk.find(keys, len(keys))
        disk.write(keys, sequence.cache).finish()  # on this thread, as there is no writer

    def costs(_):
        for number in range(300):
            if number in (10, 299):
                yield lines_run(lambda: request(number))  # noqa: B023
            else:
                request(number)

    few, many = model._backend.call(lambda _: list(costs(_)))
    assert len(saved(tmp_path)) == 300 and many < 1.1 * few


def test_a_short_fuzz_of_stored_files_finds_nothing():
    for seed in range(40):
        fuzzing.trial(random.Random(seed), [FULL])
    fuzzing.originals(FULL)[0].close()
