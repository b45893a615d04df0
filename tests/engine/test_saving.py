import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import mlxrt
from mlxrt.kv.disk.file_format import StoredFile
from tests import tiny
from tests.engine.support import GREEDY, KINDS, engine_of, greedy, ids, settled, solo

FIXTURES = Path(__file__).parents[1] / "fixtures"


def go_on(model, session, count, sampling=GREEDY):
    for _ in range(count):
        model.decode([mlxrt.DecodeInput(session, session.pending.token, sampling)])
    return session.tokens[-count:]


def flip_a_kv_byte(path):
    with safe_open(path, "numpy") as file:
        metadata = file.metadata()
    tensors = load_file(path)
    next(t for name, t in tensors.items() if name.startswith("kv.")).reshape(-1)[0] += 1
    save_file(tensors, path, metadata)


@pytest.mark.parametrize(
    ("architecture", "options"),
    [*((kind, {}) for kind in KINDS), ("llama", {"kv_bits": 8, "dtype": "bfloat16"})],
)
def test_a_restored_session_continues_exactly(load, checkpoint, tmp_path, architecture, options):
    first, second = (load(checkpoint(architecture), **options) for _ in range(2))
    sampling = mlxrt.Sampling(temperature=2, seed=5, presence_penalty=1)
    original = first.session()
    first.prefill({original: ids(1, 70)})
    original.constrain(regex="[a-f]{6}[0-9]{20}")
    go_on(first, original, 4, sampling)
    original.save(tmp_path / "session")
    restored = second.load_session(tmp_path / "session")
    assert np.array_equal(restored.pending.logits, original.pending.logits)
    assert settled(second).steps == 0
    assert go_on(second, restored, 12, sampling) == go_on(first, original, 12, sampling)


@pytest.mark.parametrize("cause", ["other weights", "damage"])
def test_kv_that_does_not_match_is_recomputed(load, model, checkpoint, tmp_path, cause):
    session = model.session()
    model.prefill({session: ids(1, 30)})
    session.save(tmp_path / "session")
    folder = checkpoint(seed=int(cause == "other weights"))
    if cause == "damage":
        flip_a_kv_byte(tmp_path / "session")
    other = load(folder)
    assert go_on(other, other.load_session(tmp_path / "session"), 5) == solo(folder, ids(1, 30), 5)
    assert other.stats().recent[0].prefill_tokens == 30


def test_a_saved_session_keeps_its_spans(load, model, checkpoint, tmp_path):
    span = mlxrt.Span(1, 4, np.ones((3, engine_of(model).packed.hidden_size)), bidirectional=True)
    session = model.session()
    model.prefill({session: ids(1, 8)}, spans={session: [span]})
    session.save(tmp_path / "session")
    flip_a_kv_byte(tmp_path / "session")
    restored = load(checkpoint()).load_session(tmp_path / "session")
    assert np.allclose(restored.pending.logits, session.pending.logits, atol=1e-4)


@pytest.mark.parametrize("architecture", KINDS)
def test_a_saved_chat_goes_on_without_a_prefill(load, checkpoint, tmp_path, architecture):
    options = {"regex": "[0-9]{12}", "temperature": 0}
    chat = load(checkpoint(architecture)).chat(system="the sun \N{SUN WITH FACE}", **options)
    first = chat.send("hello")
    chat.save(tmp_path / "chat")
    restored = load(checkpoint(architecture)).load_chat(tmp_path / "chat", **options)
    assert restored.messages == chat.messages
    reply = restored.send("why")
    assert reply.usage.cached_tokens >= first.usage.prompt_tokens + 11
    assert reply.tokens == chat.send("why").tokens


@pytest.mark.parametrize("cause", ["other model", "damage", "no kv"])
def test_a_chats_messages_always_open(load, model, checkpoint, tmp_path, cause):
    chat = model.chat(**greedy(5))
    chat.send("hello")
    chat.save(tmp_path / "chat", kv=cause != "no kv")
    if cause == "damage":
        flip_a_kv_byte(tmp_path / "chat")
    other = load(checkpoint("qwen3_5" if cause == "other model" else "llama"))
    restored = other.load_chat(tmp_path / "chat")
    assert restored.messages == chat.messages
    assert restored.send("why", max_tokens=1).usage.cached_tokens == 0


def test_a_saved_chat_holds_nothing_of_its_forks(model, tmp_path):
    chat = model.chat(regex="[0-9]{12}", temperature=0)
    first = chat.send("hello")
    chat.fork().send("a secret")
    chat.save(tmp_path / "chat")
    assert len(load_file(tmp_path / "chat")["keys"]) == first.usage.prompt_tokens + 12


def test_files_that_cannot_be_opened_say_why(load, model, tmp_path):
    model.session().save(tmp_path / "session")
    assert model.load_session(tmp_path / "session").pending is None
    (tmp_path / "text").write_text("hello")
    save_file({}, tmp_path / "newer", {"mlxrt": "chat", "version": "2"})
    for name, cause in [
        ("missing", "does not exist"),
        ("session", "not a saved mlxrt chat"),
        ("text", "cannot read"),
        ("newer", "newer mlxrt"),
    ]:
        with pytest.raises(mlxrt.StorageError, match=cause):
            model.load_chat(tmp_path / name)
    with pytest.raises(mlxrt.StorageError, match="cannot write"):
        model.chat().save(tmp_path / "text" / "chat")
    with pytest.raises(mlxrt.StorageError, match="another tokenizer"):
        load(tiny.GPT2).load_session(FIXTURES / "session-v1.safetensors")


KILLED_WHILE_SAVING = """
import os, signal, sys
import mlxrt
from mlxrt.kv.disk import file_format as files

def die_half_way():
    os.kill(os.getpid(), signal.SIGKILL)

chat = mlxrt.load(sys.argv[1]).load_chat(sys.argv[2])
chat.send("why", max_tokens=2)
files.note_progress = die_half_way  # called after each block that is written
chat.save(sys.argv[2])
"""


def test_kill_during_a_save_leaves_the_previous_file_whole(model, checkpoint, tmp_path):
    chat, path = model.chat(), tmp_path / "chat"
    chat.send("hello", max_tokens=3)
    chat.save(path)
    before = path.read_bytes()
    killed = subprocess.run([sys.executable, "-c", KILLED_WHILE_SAVING, checkpoint(), path])
    assert killed.returncode == -9
    assert path.read_bytes() == before
    assert model.load_chat(path).messages == chat.messages


def test_version_1_files_open(model, checkpoint):
    chat = model.load_chat(FIXTURES / "chat-v1.safetensors")
    assert [message["role"] for message in chat.messages] == ["system", "user", "assistant"]
    assert chat.messages[1]["content"] == [
        {"type": "image", "image": b"not decoded until it is sent"},
        {"type": "text", "text": "h\N{LATIN SMALL LETTER E WITH ACUTE}llo"},
    ]
    session = model.load_session(FIXTURES / "session-v1.safetensors")
    assert session.tokens == [5, 6, 7]
    assert go_on(model, session, 3) == solo(checkpoint(), [5, 6, 7], 3)


def test_version_1_kv_opens(model):
    for name, kind in [("session-v1.safetensors", "session"), ("prefix-v1.safetensors", "prefix")]:
        file = StoredFile(FIXTURES / name, kind)
        assert model._backend.call(lambda engine, file=file: file.cache(engine.store).length) == 3
