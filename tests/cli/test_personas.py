"""An alias's own system prompt, sampling and adapter at the terminal, with a server and without."""

import pytest

from mlxrt.cli.chat import saved
from mlxrt.cli.chat.conversation import Conversation
from mlxrt.cli.chat.slash_commands import handle
from mlxrt.cli.opening import ModelSlot, ServerFlags
from mlxrt.cli.options import LoadFlags
from tests.adapters import write_adapters
from tests.server.process import serve


@pytest.fixture
def settings(home, checkpoint, tmp_path):
    folders, _ = write_adapters(checkpoint(), tmp_path)
    text = f"""
        temperature = 0
        max_tokens = 8
        aliases = {{pirate = "{checkpoint()}", poet = "{checkpoint()}"}}
        models.pirate = {{system = "Arr.", adapter = "{folders["sql"]}", max_tokens = 6}}
        models.poet = {{system = "In verse."}}
    """
    (home / "settings.toml").write_text(text)
    return text, folders["sql"]


def test_a_persona_answers_alike_here_and_on_a_server(run, settings, checkpoint):
    text, adapter = settings
    base = ("generate", "Hi", "-m", checkpoint())
    expected = {
        "pirate": run(*base, "--system", "Arr.", "--adapter", adapter, "--max-tokens", 6).out,
        "Poet": run(*base, "--system", "In verse.").out,
        checkpoint(): run(*base).out,
    }
    assert len(set(expected.values())) == 3
    assert {name: run("generate", "Hi", "-m", name).out for name in expected} == expected
    with serve("-m", "pirate", settings=text) as server:
        for name, reply in expected.items():
            result = run("generate", "Hi", "-m", name, "--server", server.url)
            assert (result.out, "Using" in result.err) == (reply, True)
        body = {"model": "gpt-5", "messages": [{"role": "user", "content": "Hi"}]}
        assert server.http.post("/v1/chat/completions", json=body).json()["model"] == "pirate"


def test_a_chat_goes_on_as_its_persona_and_can_change_it(run, settings):
    run("chat", "-m", "pirate", stdin=b"Hi")
    assert saved.model_of(saved.find(None)) == "pirate"
    with ModelSlot(ServerFlags(), LoadFlags()) as slot:
        chat = Conversation(
            slot.open("pirate").backend, {}, autosave=False, markdown=False, slot=slot
        )
        handle(chat, "/model poet")
        assert chat.chat.system == "In verse." and chat.describe().startswith("poet")
        handle(chat, "/system Mine.")
        handle(chat, "/model pirate")
        assert (chat.chat.system, chat.setting("max_tokens")) == ("Mine.", 6)
