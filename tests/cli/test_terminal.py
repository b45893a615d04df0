"""`mlxrt chat` through a pseudo-terminal."""

import re
import shutil
from pathlib import Path

from mlxrt.cli.chat import saved
from tests import tiny


def last_chat(model):
    return [
        message["content"]
        for message in model.load_chat(saved.chat_path(saved.find(None))).messages
    ]


def test_editing_history_paste_and_interrupts(terminal, checkpoint, model, tmp_path):
    shutil.copy(Path(__file__).parents[1] / "fixtures/history-v1", saved.history_path())
    chat = terminal("chat", "-m", checkpoint(), "--max-tokens", "4")
    assert "temperature = 0" in chat.enter("\x1b[A")
    assert "cut at the limit of 4 tokens" in chat.enter("\x1b[A\x1b[A")
    assert chat.enter("") == ""
    chat.enter("hllo\x1b[D\x1b[D\x1b[De")
    chat.enter("\x1b[200~one\rtwo\rthree\x1b[201~")
    chat.enter("up\x1b\rdown")
    chat.enter('"""left\rright"""')
    assert last_chat(model)[::2] == [
        "first line\nsecond line",
        "hello",
        "one\ntwo\nthree",
        "up\ndown",
        "left\nright",
    ]
    assert "/retry" in chat.enter("/help")
    (tmp_path / "my notes.txt").write_text("a note")
    chat.wait_for_prompt()
    chat.child.send(f"@{tmp_path}/my\t")
    chat.wait(lambda: "notes.txt" in "".join(chat.lines()[-2:]))
    chat.child.send("\r")
    chat.wait(lambda: "Attached my notes.txt" in chat.text)
    assert "not a command" in chat.enter("/nonsense")

    chat.enter("/set max_tokens default")
    before = len(chat.text)
    chat.child.send("go on\r")
    chat.wait(lambda: len(chat.text) > before + 40)
    chat.child.sendintr()
    chat.wait(lambda: "Stopped." in chat.text)
    question, partial = last_chat(model)[-2:]
    assert (question, 20 < len(partial) < 4000) == ("go on", True)

    chat.wait_for_prompt()
    chat.child.send("discarded\x03")
    chat.wait(lambda: "/exit leaves" in chat.text)
    chat.enter("/set max_tokens 4")
    assert "4 tokens" in chat.enter("still here")
    assert last_chat(model)[-4::2] == ["go on", "still here"]
    chat.child.sendeof()
    assert chat.exit_status() == 0


def test_a_conversation_with_a_real_model(terminal):
    chat = terminal("chat", "-m", tiny.SMOL, "--temp", "0", "--max-tokens", "20")
    assert "Paris" in chat.enter("What is the capital of France?")
    assert "Instruct · temperature 0\n" in chat.text
    second = chat.enter("And of Italy?")
    assert "capital of Italy is Rome" in second
    assert re.search(r"\d+ tokens · [\d.]+ tok/s · context \d+/8,192", second)
    chat.child.send("/exit\r")
    assert chat.exit_status() == 0
