"""What the server's loader does for several models, and for /health."""

import json
import shutil
import threading
import time
from contextlib import closing

import mlx.core as mx
import pytest

import mlxrt
from mlxrt.api.load_options import LoadOptions
from mlxrt.api.options import Options
from mlxrt.checkpoints import hub
from mlxrt.cli.commands.serve import _served
from mlxrt.cli.options import LoadFlags
from mlxrt.cli.settings import Settings
from mlxrt.engine.thread import engine_thread
from mlxrt.runtime.loader import LocalLoader


@pytest.fixture
def loader():
    with closing(LocalLoader(LoadOptions())) as loader:
        yield loader


def test_a_context_and_a_draft_model_apply_to_the_models_they_fit(loader, checkpoint, stranger):
    flags = LoadFlags(max_context=5000, draft_model=str(checkpoint(seed=1)))
    listings = [loader.locate(str(folder)) for folder in (checkpoint(), stranger)]
    served = _served(listings, flags, Settings())
    short, long = [each.load(loader) for each in served]
    assert [each.context.length for each in (*served, short, long)] == [4096, 5000] * 2
    drafted = Options.of({"max_tokens": 3, "speculation": "draft-model"})
    assert short.submit(["hello"], drafted)[0].result().speculation.proposed
    with pytest.raises(mlxrt.InvalidArgument, match="draft"):
        long.submit(["hello"], drafted)
    with pytest.raises(mlxrt.LoadError, match="tokenizer"):  # alone, it was meant for it
        _served(listings[1:], flags, Settings())[0].load(loader)


@pytest.fixture
def stranger(checkpoint, tmp_path):
    """A long context, and a tokenizer in which two ids have changed places."""
    folder = shutil.copytree(checkpoint(max_position_embeddings=2**17), tmp_path / "stranger")
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    ids = tokenizer["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder


def test_computing_between_steps_is_progress_and_waiting_is_not(loader, checkpoint):
    backend = loader.load(loader.locate(str(checkpoint())), {})
    [stream] = backend.submit(["hello"], Options.of({"ignore_eos": True}))
    next(stream)
    turn, held = threading.Barrier(2, timeout=60), []

    def slow_image():
        backend.engine.pause()
        turn.wait(), turn.wait()
        mx.eval(layer := mx.zeros(2**16))
        held.append(layer)
        turn.wait(), turn.wait()
        held.clear()

    engine_thread().post(slow_image)
    turn.wait()
    loader.status()
    time.sleep(0.05)
    waited = loader.status()
    turn.wait(), turn.wait()
    computed = loader.status()
    turn.wait()
    assert waited.seconds_since_progress >= 0.05 and computed.seconds_since_progress == 0
    assert all(each.seconds_since_progress > 0.05 for each in computed.models.values())


def test_replies_go_on_while_another_model_downloads(loader, checkpoint, monkeypatch):
    backend, replies = loader.load(loader.locate(str(checkpoint())), {}), []

    def download(*_, **__):
        [stream] = backend.submit(["hello"], Options.of({"max_tokens": 3, "ignore_eos": True}))
        replies.append(len(stream.result().tokens))
        return checkpoint(seed=1)

    monkeypatch.setattr(hub, "download", download)
    mlxrt.load("nobody/not-on-disk").close()
    assert replies == [3]
