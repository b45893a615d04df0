"""The chat's commands and saved files, without a terminal."""

import shutil
import stat
from pathlib import Path

import pytest
from prompt_toolkit.history import FileHistory

import mlxrt
from mlxrt.cli.chat import saved
from mlxrt.cli.chat.attachments import attach
from mlxrt.cli.chat.conversation import Conversation
from mlxrt.cli.chat.input_history import InputHistory
from mlxrt.cli.chat.slash_commands import handle
from tests import tiny
from tests.adapters import train

OPTIONS = {"temperature": 0, "max_tokens": 4}


def start(model, *lines, autosave=True):
    return enter(
        Conversation(model._backend, dict(OPTIONS), autosave=autosave, markdown=False), *lines
    )


def enter(conversation, *lines):
    for line in lines:
        handle(conversation, line)
    return conversation


def asked(chat):
    return [message["content"] for message in chat.messages if message["role"] == "user"]


def on_disk(model):
    return {name: asked(model.load_chat(saved.chat_path(name))) for name in saved.names()}


def test_piped_input_gets_one_plain_answer_and_can_be_continued(run, checkpoint, model):
    command = ("chat", "-m", checkpoint(), "--temp", 0, "--max-tokens", 4)
    expected = model.chat(system="Be brief.", **OPTIONS)
    first = run(*command, "--system-prompt", "Be brief.", stdin=b"one\n/exit\n")
    assert (first.code, first.out.rstrip()) == (0, expected.send("one\n/exit").text.rstrip())
    [name] = saved.names()
    assert (
        run(*command, "--continue", stdin=b"two").out.rstrip() == expected.send("two").text.rstrip()
    )
    run(*command, stdin=b"another")
    run(*command, "--resume", name, stdin=b"three")
    run(*command, "--resume", name, "--no-save", stdin=b"private")
    assert list(on_disk(model).values()) == [["one\n/exit", "two", "three"], ["another"]]


def test_a_chat_continues_with_its_own_model(run, checkpoint, tmp_path, monkeypatch):
    flags = ("--temp", 0, "--max-tokens", 4)
    monkeypatch.chdir(checkpoint().parent)
    run("chat", "-m", checkpoint().name, *flags, stdin=b"one")
    monkeypatch.chdir(tmp_path)
    again = ("chat", "--continue", "--no-save", *flags)
    remembered = run(*again, stdin=b"two")
    assert f"Continuing with {checkpoint()};" in remembered.err
    assert remembered.out == run(*again, "-m", checkpoint(), stdin=b"two").out
    assert remembered.out != run(*again, "-m", checkpoint(seed=1), stdin=b"two").out

    [note] = saved.chat_path("any").parent.glob("*.model-v1")
    shutil.copy(Path(__file__).parents[1] / "fixtures/chat.model-v1", note)
    assert "no folder './the-saved-model'" in run(*again, stdin=b"two").err


def test_no_save_writes_nothing(run, checkpoint, home):
    assert run("chat", "-m", checkpoint(), "--no-save", "--max-tokens", 2, stdin=b"Hi").code == 0
    assert not (home / "data").exists()


def test_a_missing_chat_is_refused(run, model):
    assert "no saved chats" in run("chat", "--continue", stdin=b"Hi").err
    start(model, "/save kept")
    assert "the newest are kept" in run("chat", "--resume", "other", stdin=b"Hi").err


def test_files_are_private_and_only_save_writes_kv(model, home):
    conversation = start(model, "Hello there. " * 20)
    small = saved.chat_path(conversation.name).stat().st_size
    enter(conversation, "/save my notes")
    kv_bytes = 20 * model.info.kv_bytes_per_token
    assert small < kv_bytes < (home / "data/chats/my notes.safetensors").stat().st_size
    assert {path.stem for path in (home / "data/chats").iterdir()} == {"my notes"}
    saved.history_path()
    for path in [home / "data", *(home / "data").rglob("*")]:
        assert stat.S_IMODE(path.stat().st_mode) == (0o700 if path.is_dir() else 0o600), path


def test_fork_load_and_clear_lose_no_chat(model):
    conversation = start(model, "one", "/save trunk", "/fork branch", "two", "/load trunk", "three")
    enter(conversation, "/clear", "four")
    expected = {"trunk": ["one", "three"], "branch": ["one", "two"], conversation.name: ["four"]}
    assert on_disk(model) == expected
    for line in ("/save trunk", "/fork trunk"):
        with pytest.raises(mlxrt.MlxrtError, match="another chat"):
            enter(conversation, line)
    assert on_disk(model) == expected


def test_two_programs_on_one_chat_do_not_overwrite_each_other(model):
    first = start(model, "one", "/save shared")
    second = start(model, "/load shared", "two")
    enter(first, "three")
    assert on_disk(model) == {second.name: ["one", "two"], first.name: ["one", "three"]}


@pytest.mark.parametrize("name", ["../out", "/tmp/out", "a/b", "..", ".hidden", "a\x1b", "x" * 300])
def test_a_name_cannot_leave_the_folder(model, home, name):
    for command in ("/save", "/load", "/fork"):
        with pytest.raises(ValueError, match="cannot name a chat"):
            start(model, f"{command} {name}")
    assert not (home / "data").exists()


def test_a_failed_save_or_load_keeps_the_conversation(model, home, capsys):
    (home / "data").write_text("a file where the folder should be")
    conversation = start(model, "one", "two")
    assert "the chat was not saved" in capsys.readouterr().err
    for line in ("/save notes", "/fork", "/load notes"):
        with pytest.raises(mlxrt.MlxrtError):
            enter(conversation, line)
    (home / "data").unlink()
    enter(conversation, "three")
    assert list(on_disk(model).values()) == [["one", "two", "three"]]
    saved.chat_path("damaged").write_bytes(b"rubbish")
    with pytest.raises(mlxrt.MlxrtError):
        enter(conversation, "/load damaged")
    assert asked(conversation.chat) == ["one", "two", "three"]


def test_undo_retry_system_and_set(model):
    conversation = start(
        model, "one", "two", "/undo", "/system Be brief.", "/set max-tokens 9", "/retry"
    )
    expected = model.chat(system="Be brief.")
    expected.send("one", temperature=0, max_tokens=9)
    assert conversation.chat.messages == expected.messages
    enter(conversation, "/system -", "/undo")
    assert model.load_chat(saved.chat_path(conversation.name)).messages == []


def test_a_failed_retry_keeps_the_old_reply(model):
    conversation = start(model, "one", "/system " + "long " * 9000)
    before = conversation.chat.messages
    with pytest.raises(mlxrt.ContextOverflow):
        enter(conversation, "/retry")
    assert conversation.chat.messages == before
    assert list(on_disk(model).values()) == [["one"]]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("/nonsense", "not a command"),
        ("/undo", "no turn"),
        ("/retry", "no turn"),
        ("/clear the table", "takes nothing"),
        ("/set colour 1", "not a setting"),
        ("/set temperature", "NAME VALUE"),
        ("/set temperature -1", "temperature"),
        ("/set max_tokens 1.5", "max_tokens"),
        ("/set reasoning 3", "on or off"),
        ("/set reasoning on", "does not reason"),
        ("/image a.png", "cannot see"),
    ],
)
def test_a_bad_command_changes_nothing(model, line, cause):
    conversation = start(model)
    with pytest.raises(ValueError, match=cause):
        enter(conversation, line)
    assert (conversation.options, conversation.chat.messages) == (OPTIONS, [])


def test_a_path_or_a_comment_is_a_message(model):
    lines = ["/usr/bin/env is what?", "// comment", " /help"]
    assert asked(start(model, *lines).chat) == lines


def test_a_chat_that_outgrows_the_context_says_so(checkpoint, capsys):
    with mlxrt.load(checkpoint(), max_context=128) as model:
        conversation = start(model, "one")
        assert "dropped" not in capsys.readouterr().err
        enter(conversation, *["Say a few more words, please."] * 6)
        assert "dropped the oldest" in capsys.readouterr().err
        assert len(asked(conversation.chat)) == 7


def test_a_resumed_chat_keeps_its_adapter(run, checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train(tiny.build_model(), Path("tuned"), 8)
    flags = ("--temp", 0, "--max-tokens", 8)
    run("chat", "-m", checkpoint(), "--adapter", "tuned", *flags, stdin=b"Hi")
    monkeypatch.chdir("/")
    again = ("chat", "-c", "--no-save", *flags)
    tuned = run(*again, "-m", checkpoint(), "--adapter", tmp_path / "tuned", stdin=b"Why?").out
    assert (
        run(*again, stdin=b"Why?").out
        == tuned
        != run(*again, "-m", checkpoint(), stdin=b"Why?").out
    )

    [note] = saved.chat_path("any").parent.glob("*.adapter-v1")
    shutil.copy(Path(__file__).parents[1] / "fixtures/chat.adapter-v1", note)
    assert "had a server's adapter" in run(*again, stdin=b"Why?").err


def test_deleting_a_chat_deletes_what_was_typed_in_it(model):
    def typing(*lines):
        for line in lines:
            chat.history.append_string(line)
            handle(chat, line)

    FileHistory(saved.history_path()).store_string("an old\nsecret")  # with no chat's name
    chat = start(model, "an old\nsecret")
    chat.history = InputHistory(lambda: chat.name, on_disk=True)
    typing("/system secret", "an undone secret", "/undo", "/save mine", "/clear", "kept\n+ in all")
    typing("/delete mine")
    assert "secret" not in saved.history_path().read_text()
    left = ["/delete mine", "kept\n+ in all"]
    assert chat.history.load_history_strings() == left
    assert list(FileHistory(saved.history_path()).load_history_strings()) == left


@pytest.mark.parametrize("spell", [lambda path: path.replace(" ", "\\ "), "'{}'".format])
def test_a_dragged_screenshot_is_attached(tmp_path, capsys, spell):
    path = tmp_path / "Screenshot 2026-12-31 at 1.02.03\u202fPM.png"
    assert attach(f"What? {spell(str(path))} ", context_length=9, vision=True)[1] == []
    assert "There is no file" in capsys.readouterr().err
    path.touch()
    assert attach(f"What? {spell(str(path))} ", context_length=9, vision=True)[1] == [path]
