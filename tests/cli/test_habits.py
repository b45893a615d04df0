"""What people type out of habit: Ollama's commands, pipes, and files in place of text."""

import os
import re
import sys

import pytest
from pypdf import PdfWriter
from pypdf.generic import DecodedStreamObject, DictionaryObject, NameObject

from mlxrt.api.options import Options
from mlxrt.cli import main
from mlxrt.cli.chat import attachments, saved
from mlxrt.cli.chat.conversation import Conversation
from mlxrt.cli.opening import ModelSlot, ServerFlags
from mlxrt.cli.options import LoadFlags
from mlxrt.errors import InvalidArgument, MlxrtError
from tests.cli.test_chat import OPTIONS, asked, enter, start

GREEDY = ("--temp", "0", "--max-tokens", "4")


def test_ollamas_commands(model, capsys):
    lines = ["/set parameter temperature 0.5", "/set parameter num_predict 2", "/set nothink"]
    chat = start(model, "/?", *lines, '/set system """Be\nbrief."""', '"""\n/one\ntwo"""')
    assert chat.options == {"temperature": 0.5, "max_tokens": 2, "reasoning": False}
    assert (chat.chat.system, asked(chat.chat)) == ("Be\nbrief.", ["/one\ntwo"])
    assert "/retry" in capsys.readouterr().err
    enter(chat, "/SAVE Notes", '/set system "Go on."', "/Users is a folder")
    assert (saved.names(), chat.chat.system) == (["Notes"], "Go on.")
    for line in ("/bye", "/quit", "/Exit"):
        with pytest.raises(EOFError):
            enter(chat, line)


def test_a_named_or_dragged_file_is_attached(model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name in ("notes.txt", "my notes.txt"):
        (tmp_path / name).write_text("é\r\n```\r\n", "utf-16")
    dragged = str(tmp_path / "my notes.txt")
    lines = {
        "What is in @notes.txt?": "notes.txt",
        f"'{dragged}' ": "my notes.txt",
        "Read " + dragged.replace(" ", "\\ "): "my notes.txt",
    }
    for line, name in lines.items():
        assert asked(start(model, line).chat) == [f"{name}:\n````\né\n```\n````\n\n{line}"]
        assert f"Attached {name}: 2 line(s)" in capsys.readouterr().err
    plain = ["me@notes.txt", "@property", "notes.txt", f'File "{dragged}"\nError', "@gone.txt"]
    assert asked(start(model, *plain).chat) == plain
    assert capsys.readouterr().err.count("There is no file") == 1
    files = {"a.bin": (b"a\0\0b" + b"x" * 99, "not a text"), "a.log": (b"x" * 10**5, "too long")}
    for name, (content, cause) in (files | {"a.png": (b"", "cannot see")}).items():
        (tmp_path / name).write_bytes(content)
        with pytest.raises(ValueError, match=cause):
            start(model, f"@{name}")


def test_chats_are_listed_exported_and_deleted(model, tmp_path, capsys):
    chat = start(model, "Why is\nthe sky blue?", "/save sky", f"/export {tmp_path / 'sky.md'}")
    answer = chat.chat.messages[-1]["content"]
    text = f"## User\n\nWhy is\nthe sky blue?\n\n## Assistant\n\n{answer}\n"
    assert (tmp_path / "sky.md").read_bytes().decode() == text
    with pytest.raises(MlxrtError, match="exists"):
        enter(chat, f"/export {tmp_path / 'sky.md'}")
    saved.chat_path("damaged").write_bytes(b"rubbish")
    enter(chat, "/load")
    assert re.search(r"sky +\d{4}-\d\d-\d\d \d\d:\d\d  Why is the sky", capsys.readouterr().err)
    enter(chat, "/delete damaged", "/delete sky")
    assert (list(saved.chat_path("any").parent.iterdir()), chat.chat.messages) == ([], [])


def test_another_model_takes_over_the_chat(model, checkpoint, tmp_path):
    with ModelSlot(ServerFlags(), LoadFlags()) as slot:
        first = slot.open(str(checkpoint(seed=1))).backend
        chat = Conversation(first, dict(OPTIONS), autosave=True, markdown=False, slot=slot)
        with pytest.raises(MlxrtError, match="no folder"):
            enter(chat, "one", f"/model {tmp_path / 'gone'}")
        assert chat.backend is first
        expected = model.chat(messages=chat.chat.messages, **OPTIONS)
        expected.send("two")
        enter(chat, f"/model {checkpoint()}", "two")
        assert chat.chat.messages == expected.messages
        assert saved.model_of(chat.name) == str(checkpoint())
        with pytest.raises(MlxrtError, match="closed"):
            first.submit(["Hi"], Options.of({}))[0].result()


def test_run_reads_a_pipe_and_generate_says_that_it_does_not(
    run, checkpoint, model, monkeypatch, capsys
):
    expected = model.generate("Notes\n\nA question", **OPTIONS).text.rstrip()
    result = run("run", checkpoint(), "A", "question", *GREEDY, stdin=b"Notes\n")
    assert result.out.rstrip() == expected
    reader, writer = os.pipe()  # never written to or closed, as some scripts leave it
    with os.fdopen(reader) as stdin, os.fdopen(writer, "w"), pytest.raises(SystemExit, match="0"):
        monkeypatch.setattr(sys, "stdin", stdin)
        main(["generate", "A question", "-m", str(checkpoint()), *GREEDY])
    assert "add a - to the prompt" in capsys.readouterr().err


def test_a_system_prompt_from_a_file(run, checkpoint, tmp_path):
    (path := tmp_path / "prompt.txt").write_text("Be brief.\r\n  \r\n", "utf-8-sig")
    command = ("generate", "Hi", "-m", checkpoint(), *GREEDY)
    assert run(*command, "--system-file", path).out == run(*command, "--system", "Be brief.").out
    assert "--system-file" in run(*command, "--system", path).err
    assert "only one of" in run(*command, "--system", "a", "--system-file", path).err
    path.write_text("")
    assert "is empty" in run(*command, "--system-file", path).err


def test_short_help(run):
    assert run("-h").out == run("--help").out
    assert "--temp" in run("run", "-h").out


def write_pdf(path, *pages):
    writer = PdfWriter()
    font = {"/Type": "/Font", "/Subtype": "/Type1", "/BaseFont": "/Helvetica"}

    def as_pdf(value):
        if isinstance(value, str):
            return NameObject(value)
        return DictionaryObject({NameObject(key): as_pdf(each) for key, each in value.items()})

    for text in pages:
        page = writer.add_blank_page(200, 200)
        page[NameObject("/Resources")] = as_pdf({"/Font": {"/F1": font}})
        stream = DecodedStreamObject()
        stream.set_data(f"BT /F1 12 Tf 20 100 Td ({text}) Tj ET".encode())
        page.replace_contents(stream)
    writer.write(path)


def test_a_pdf_gives_its_text(tmp_path):
    def attach(context_length=1000):
        return attachments.attach(f"@{file}", context_length=context_length, vision=False)[0]

    file = tmp_path / "Report.PDF"
    write_pdf(file, "First page.", "Second page.")
    assert "First page.\n\nSecond page." in attach()
    with pytest.raises(InvalidArgument, match="too long"):
        attach(context_length=1)
    write_pdf(file, "")
    with pytest.raises(InvalidArgument, match="holds no text"):
        attach()
    file.write_bytes(b"%PDF-1.7 and no more")
    with pytest.raises(InvalidArgument, match="as a PDF"):
        attach()


def test_chats_help_begins_with_an_example_and_ends_with_the_engine(run):
    text = run("chat", "--help").out
    order = [
        "mlxrt chat -c",
        "--model",
        "--temp",
        "Sampling:",
        "--top-k",
        "the engine:",
        "--kv-bits",
    ]
    assert sorted(order, key=text.index) == order
