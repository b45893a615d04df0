"""Sharing a machine: its memory, its battery and its sleep."""

import os
import platform
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest

import mlxrt
from mlxrt.engine import housekeeping, repetition
from mlxrt.system import awake, pressure
from mlxrt.system.pressure import Pressure, read
from tests.engine.support import greedy, held_engine, ids, settled, solo
from tests.polling import until

GIB = 1 << 30


class Machine:
    """Stands in for what a 16 GB Linux or macOS says of its memory."""

    def __init__(self, monkeypatch, system):
        self.available, self.level = 8 * GIB, 1
        monkeypatch.setattr(pressure, "read", read)
        monkeypatch.setattr(pressure, "platform", SimpleNamespace(system=lambda: system))
        monkeypatch.setattr(pressure, "_CGROUPS", ())
        monkeypatch.setattr(pressure, "_sysctl", lambda _: self.level)
        monkeypatch.setattr(psutil, "virtual_memory", lambda: self)
        monkeypatch.setattr(housekeeping, "INTERVAL", 0.02)
        self.total, self._is_mac = 16 * GIB, system == "Darwin"

    def set(self, state):
        if self._is_mac:
            self.level = {"normal": 1, "warning": 2, "critical": 4}[state]
        else:
            self.available = {"normal": 8 * GIB, "warning": GIB * 3 // 4, "critical": 1}[state]


@pytest.fixture(params=["Linux", "Darwin"])
def machine(request, monkeypatch):
    return Machine(monkeypatch, request.param)


@pytest.mark.parametrize("state", ["warning", "critical"])
def test_pressure_takes_the_caches_and_no_tokens(load, checkpoint, machine, state):
    model = load(checkpoint(), memory_limit=GIB)
    context, session = model.context_length, model.session()
    model.prefill({session: ids(9, 100)})
    model.generate(ids(1, 300), **greedy(1))
    assert settled(model).prefix_bytes

    machine.set(state)
    until(lambda: not (model.stats().prefix_bytes or model.stats().kv_bytes))
    assert (model.stats().memory_pressure, model.context_length) == (state, context)
    prompts = [ids(2, 600), ids(3, 20)]
    with held_engine():
        streams = [model.stream(prompt, **greedy(150)) for prompt in prompts]
    assert [s.result().tokens for s in streams] == [solo(checkpoint(), p, 150) for p in prompts]
    steps = settled(model).recent[-200:]
    assert max(step.decode_rows for step in steps) == (1 if state == "critical" else 2)
    assert max(step.prefill_tokens for step in steps) <= 256
    assert session.pending.logits.argmax() == solo(checkpoint(), ids(9, 100), 1)[0]

    machine.set("normal")
    until(lambda: model.stats().memory_target == GIB)
    cached = [model.generate(ids(4, 99), **greedy(1)).usage.cached_tokens for _ in range(2)]
    assert cached == [0, 98]


def test_with_nothing_to_spare_only_the_latest_conversations_stay(load, checkpoint, monkeypatch):
    machine = Machine(monkeypatch, "Darwin")
    machine.available = GIB  # as when another mlxrt has taken its budget
    model = load(checkpoint(), memory_limit=GIB)
    assert model.stats().memory_target < GIB / 4
    for seed in range(8):
        model.generate(ids(seed, 100), **greedy(1))
        if seed == 3:
            four = settled(model).prefix_bytes
    until(lambda: model.stats().prefix_bytes == four)
    assert model.generate(ids(7, 100), **greedy(1)).usage.cached_tokens == 99


def test_a_reading_that_fails_holds_nothing_back(load, checkpoint, monkeypatch):
    machine = Machine(monkeypatch, "Darwin")
    machine.set("critical")
    model = load(checkpoint(), memory_limit=GIB)
    assert model.stats().memory_target < GIB
    machine.level = 99
    until(lambda: model.stats().memory_target == GIB)


def test_a_containers_limit_counts(monkeypatch, tmp_path):
    (tmp_path / "memory.max").write_text(f"{GIB}\n")
    (tmp_path / "memory.stat").write_text(f"anon {GIB - 1000}\nfile 5\n")
    monkeypatch.setattr(pressure, "_CGROUPS", [(tmp_path / "memory.max", "anon")])
    assert pressure.memory() == (GIB, 1000)
    if platform.system() == "Linux":
        assert read().pressure is Pressure.CRITICAL


def test_a_mac_stays_awake_just_while_there_is_work(model, monkeypatch, tmp_path):
    program = tmp_path / "caffeinate"
    program.write_text(f'#!/bin/sh\necho $$ "$@" >{tmp_path}/0\nmv {tmp_path}/[0] {tmp_path}/1\n')
    program.write_text(program.read_text() + "exec sleep 300\n")
    program.chmod(0o700)
    monkeypatch.setattr(awake, "CAFFEINATE", str(program))
    monkeypatch.setattr(awake, "platform", SimpleNamespace(system=lambda: "Darwin"))
    monkeypatch.setattr(housekeeping, "INTERVAL", 0.05)
    with model.stream([5], **greedy(None)):
        pid, *flags = until(
            lambda: (tmp_path / "1").exists() and (tmp_path / "1").read_text()
        ).split()
    assert flags == ["-i", "-w", str(os.getpid())]
    until(lambda: not psutil.pid_exists(int(pid)))


def test_a_reply_that_only_repeats_is_ended_unless_it_has_a_limit(model, monkeypatch):
    monkeypatch.setattr(repetition, "REPEATED_TOKENS", 384)
    stuck = {"temperature": 0, "logit_bias": {50: 100}}
    ended, obeyed = model.generate_many(
        [[5], [5]], row_options=[stuck, stuck | {"max_tokens": 520}]
    )
    assert (len(ended.tokens), ended.finish_reason, ended.repeated) == (384, "length", True)
    assert (len(obeyed.tokens), obeyed.repeated) == (520, False)


def test_only_an_exact_and_short_repetition_counts():
    looping = [*ids(1, 1024), *ids(2, 200) * 30][:5120]
    assert repetition.is_stuck(looping)
    assert not repetition.is_stuck(looping[:4992])
    assert not repetition.is_stuck([*looping[:3000], 1, *looping[3001:]])
    assert not repetition.is_stuck((ids(3, 300) * 20)[:5120])


def test_a_low_limit_on_open_files_does_not_stop_the_import():
    program = """if True:
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 2048))
        real = resource.setrlimit
        def unprivileged(kind, limits):
            assert limits[1] <= 2048, "not allowed to raise maximum limit"
            real(kind, limits)
        resource.setrlimit = unprivileged
        from mlxrt import load
        assert resource.getrlimit(resource.RLIMIT_NOFILE) == (2048, 2048)
        assert resource.setrlimit is unprivileged
    """
    subprocess.run([sys.executable, "-c", program], check=True)


def test_the_context_follows_the_models_that_share_a_budget(load, model, checkpoint):
    budget = mlxrt.MemoryBudget(model.info.weight_bytes * 2 + (2 << 20))
    first = load(checkpoint(max_position_embeddings=2**17), memory_limit=budget)
    alone = first.context_length
    with mlxrt.load(checkpoint(), memory_limit=budget):
        assert first.context_length < alone < 2**17
    assert first.context_length == alone
