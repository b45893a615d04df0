"""A tower runs between the steps of other requests."""

import time
from types import SimpleNamespace

import mlx.core as mx
import pytest

import mlxrt
from mlxrt.engine import loop
from mlxrt.system import tasks
from mlxrt.vision import layers
from tests.engine.support import greedy, held_engine, settled, watch_tasks
from tests.vision.seeing import picture


@pytest.fixture(scope="module")
def model(sighted):
    with mlxrt.load(sighted("gemma3"), speculation="off") as loaded:
        loaded.generate("a", images=[picture(0)], max_tokens=1)  # reads the tower's weights
        yield loaded


def beside_a_stream(model, seed):
    """A text request, and an image request that comes with it."""
    with held_engine():
        text = model.stream("b", **greedy(20))
        return text, model.stream("a", images=[picture(seed)], **greedy(1))


def test_the_same_model_takes_a_step_after_each_layer(model, monkeypatch):
    steps = watch_tasks(monkeypatch, lambda: model.stats().steps)
    text, image = beside_a_stream(model, 1)
    assert len(image.result().tokens) == 1 and len(text.result().tokens) == 20
    assert len(steps) > 2 and len(set(steps)) >= len(steps) - 1


def test_each_layer_counts_as_progress(model, monkeypatch):
    now = [time.monotonic()]
    for module in (loop, tasks):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: now[0]))
    monkeypatch.setattr(tasks, "_progressed", 0)

    def slow_layer():
        now[0] += 1000
        tasks.give_way()

    monkeypatch.setattr(layers, "give_way", slow_layer)
    silences = watch_tasks(monkeypatch, lambda: model.stats().seconds_since_progress)
    model.generate("a", images=[picture(2)], max_tokens=1)
    assert len(silences) > 2 and not any(silences)


def test_a_fault_in_a_tower_costs_the_others_nothing(model, monkeypatch):
    expected, before = model.generate("b", **greedy(20)).tokens, settled(model)
    singular = lambda: mx.eval(mx.linalg.inv(mx.zeros((2, 2)), stream=mx.cpu))  # noqa: E731
    monkeypatch.setattr(layers, "give_way", singular)
    text, image = beside_a_stream(model, 3)
    with pytest.raises(mlxrt.GenerationError, match="failed on this request"):
        image.result()
    assert text.result().tokens == expected
    assert settled(model).faults == before.faults  # so no KV was dropped
    monkeypatch.undo()
    assert model.generate("a", images=[picture(3)], **greedy(1)).tokens


def test_cancelling_stops_a_tower_at_its_next_layer(model, monkeypatch):
    turns = watch_tasks(monkeypatch, lambda: image.close())
    with held_engine():
        image = model.stream("a", images=[picture(4)], **greedy(1))
    image._mailbox.ended.wait(60)
    assert image.result().finish_reason == "cancelled"
    assert settled(model).kv_bytes == 0 and len(turns) == 1 and not tasks.pending()
