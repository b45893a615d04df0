"""Loading beside other work, and finalisers."""

import gc
import threading

import mlxrt
from mlxrt.engine import thread
from tests.engine.support import engine_of, greedy, settled, watch_tasks


def test_a_model_streams_while_another_loads_into_room_set_aside(load, checkpoint, monkeypatch):
    budget = mlxrt.MemoryBudget(1 << 30)
    model, folder = load(checkpoint(), memory_limit=budget), checkpoint(seed=1)
    seen = watch_tasks(monkeypatch, lambda: (model.stats().steps, budget.weights))
    run, stream = thread.EngineThread.call_as_task, []

    def start_streaming_then_load(self, work):
        stream.append(model.stream([5, 6], **greedy(200)))
        return run(self, work)

    monkeypatch.setattr(thread.EngineThread, "call_as_task", start_streaming_then_load)
    other = load(folder, memory_limit=budget)
    steps, weights = zip(*seen[:], strict=True)
    assert len(set(steps)) > 8
    assert min(weights) >= budget.weights == 2 * engine_of(other).ledger.weights


def test_finalisers_take_no_lock(load, checkpoint):
    model = load(checkpoint())
    dropped = mlxrt.load(checkpoint(), progress=False)
    stream = model.stream([5, 6], ignore_eos=True)
    loop = iter(model.stream([5, 7], ignore_eos=True))
    next(loop)
    garbage = [stream, loop, model.session(), dropped]
    garbage.append(garbage)
    locks = [thread._creating, model._backend.lifetime._closing, dropped._backend.lifetime._closing]
    mailbox, engines = stream._mailbox, len(thread.engine_thread().engines)
    del stream, loop, garbage, dropped

    def collect():
        with locks[0], locks[1], locks[2]:
            gc.collect()

    with mailbox._changed:
        collector = threading.Thread(target=collect, daemon=True)
        collector.start()
        collector.join(30)
        assert not collector.is_alive()
    stats = settled(model)
    assert (stats.running, stats.sessions) == (0, 0)
    assert len(thread.engine_thread().engines) < engines
