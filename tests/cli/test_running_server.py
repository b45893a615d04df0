"""The commands with a server running: one that `mlxrt launch` starts for a stand-in agent."""

import fcntl
import json
import os
import shutil
import signal
import stat
import subprocess
import sys
import tomllib
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest

from mlxrt.cli.chat import saved
from mlxrt.cli.chat.conversation import Conversation
from mlxrt.cli.chat.slash_commands import handle
from mlxrt.cli.opening import ModelSlot, ServerFlags
from mlxrt.cli.options import LoadFlags
from mlxrt.client import running
from mlxrt.system import paths
from tests.polling import until
from tests.server.process import has_ended

FIXTURES = Path(__file__).parents[1] / "fixtures"
GREEDY = {"temperature": 0, "max_tokens": 5}
STAND_IN = f"""#!{sys.executable}
import json, os, sys
print(json.dumps({{"arguments": sys.argv[1:], "environment": dict(os.environ)}}))
sys.exit(7)
"""


@pytest.fixture(scope="module")
def launched(checkpoint, tmp_path_factory):
    home = tmp_path_factory.mktemp("launched")
    (home / "bin").mkdir()
    for agent in ("claude", "codex", "opencode"):
        (home / "bin" / agent).write_text(STAND_IN)
        (home / "bin" / agent).chmod(0o700)
    paths.cache_dir().mkdir(parents=True, exist_ok=True)
    (home / "cache").symlink_to(paths.cache_dir())
    shutil.copy(FIXTURES / "settings-v1.toml", home / "settings.toml")
    changes = {
        "MLXRT_HOME": str(home),
        "PATH": f"{home / 'bin'}{os.pathsep}{os.environ['PATH']}",
        "ANTHROPIC_API_KEY": "the user's own",
    }
    command = [
        sys.executable,
        "-m",
        "mlxrt",
        "launch",
        "claude",
        "-m",
        checkpoint(),
        "--",
        "-p",
        "x",
    ]
    result = subprocess.run(command, env=os.environ | changes, capture_output=True, text=True)
    assert result.returncode == 7, result.stderr
    assert "compacts without end" in " ".join(result.stderr.split())
    [file] = (home / "state").glob("server-*.json")
    state = json.loads(file.read_text())
    try:
        yield SimpleNamespace(home=home, file=file, agent=json.loads(result.stdout), **state)
    finally:
        if file.exists():
            with suppress(ProcessLookupError):
                os.kill(state["pid"], signal.SIGTERM)


@pytest.fixture
def server(launched, home, monkeypatch):
    """Makes it this test's own, in a process where no model can be loaded."""
    for name in ("state", "settings.toml"):
        (home / name).symlink_to(launched.home / name)
    monkeypatch.setenv("PATH", str(launched.home / "bin"))
    monkeypatch.setattr("mlxrt.runtime.build.build", lambda *_: pytest.fail("a second copy"))
    return launched


def ask(url, path, key, **body):
    headers = {"authorization": f"Bearer {key}"}
    method = "POST" if body else "GET"
    answer = httpx.request(
        method, url + path, json=body or None, headers=headers, timeout=120, trust_env=False
    )
    return answer.raise_for_status().json()


def test_claude_gets_a_working_server_by_its_environment(launched):
    given = launched.agent["environment"]
    assert (launched.agent["arguments"], given["ANTHROPIC_API_KEY"]) == (["-p", "x"], "")
    assert given["CLAUDE_CODE_MAX_CONTEXT_TOKENS"] == "512"
    body = {"model": given["ANTHROPIC_MODEL"], "messages": [{"role": "user", "content": "Hi"}]}
    url, key = given["ANTHROPIC_BASE_URL"], given["ANTHROPIC_AUTH_TOKEN"]
    assert ask(url, "/v1/messages", key, max_tokens=2, **body)["usage"]["output_tokens"] == 2


def test_codex_and_opencode_get_the_server_that_runs(server, run, monkeypatch):
    seen = {}

    def execve(program, arguments, environment):
        child = subprocess.run([program, *arguments[1:]], env=environment, capture_output=True)
        seen.update(json.loads(child.stdout))

    monkeypatch.setattr(os, "execve", execve)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    assert "Starting" not in run("launch", "codex", "exec", "--json").err
    *flags, command, flag = seen["arguments"]
    assert (set(flags[::2]), command, flag) == ({"-c"}, "exec", "--json")
    assert "sesame" not in " ".join(flags)
    config = tomllib.loads("\n".join(flags[1::2]))
    provider = config["model_providers"][config["model_provider"]]
    key = seen["environment"][provider["env_key"]]
    assert ask(provider["base_url"], "/responses", key, model=config["model"], input="Hi")["output"]

    monkeypatch.setenv("OPENCODE_CONFIG_CONTENT", '{"permission": {"bash": "ask"}}')
    run("launch", "opencode", "-m", "small")
    config = json.loads(seen["environment"]["OPENCODE_CONFIG_CONTENT"])
    name, _, model = config["model"].partition("/")
    options = config["provider"][name]["options"]
    assert model in config["provider"][name]["models"] and config["permission"] == {"bash": "ask"}
    assert ask(options["baseURL"], f"/models/{model}", options["apiKey"])["id"] == "small"
    assert "set kv_bits in" in " ".join(run("launch", "claude", "--kv-bits", "8").err.split())
    monkeypatch.setenv("PATH", "")
    assert "not on PATH" in run("launch", "claude").err


def test_the_server_has_the_settings_and_serves_the_aliases(launched, checkpoint):
    def get(path, **body):
        return ask(launched.url, path, "sesame", **body)

    assert [card["id"] for card in get("/v1/models")["data"]] == [str(checkpoint()), "small"]
    assert [tag["name"] for tag in get("/api/tags")["models"]] == [str(checkpoint()), "small"]
    reply = get("/v1/chat/completions", model="small", messages=[{"role": "user", "content": "Hi"}])
    assert reply["usage"]["completion_tokens"] == 5


def test_generate_and_chat_use_its_copy(model, server, run, checkpoint):
    expected = model.chat(system="Be brief.", **GREEDY)
    first = expected.send("Hi").text.rstrip()
    plain = model.generate("Hi", temperature=0, max_tokens=3).text.rstrip()
    for flags in ([], ["-m", "SMALL"], ["-m", checkpoint()], ["--server", server.url]):
        result = run("generate", "Hi", *flags)
        assert result.out.rstrip() == (first if "SMALL" in flags else plain)
        assert f"on the server at {server.url}" in result.err
    assert run("chat", "-m", "small", stdin=b"Hi").out.rstrip() == first
    assert run("chat", "-c", stdin=b"More").out.rstrip() == expected.send("More").text.rstrip()
    assert model.load_chat(saved.chat_path(saved.find(None))).messages == expected.messages
    lines = b'{"prompt": "Hi"}\n{"prompt": "a", "regex": "("}'
    result = run("generate", "-m", "small", "--batch", "-", stdin=lines)
    answers = {line["line"]: line for line in map(json.loads, result.out.splitlines())}
    assert answers[1]["text"].rstrip() == first and "regex" in answers[2]["error"]


def test_slash_commands_and_a_full_context(model, server, capsys):
    with ModelSlot(ServerFlags(), LoadFlags()) as slot:
        chat = Conversation(slot.open(None).backend, dict(GREEDY), autosave=True, markdown=False)
        lines = ["one", "/save trunk", "/fork", "two", "/load trunk", "three", "/undo", "/retry"]
        for line in lines:
            handle(chat, line)
        expected = model.chat(**GREEDY)
        expected.send("one")
        assert chat.chat.messages == expected.messages
        for _ in range(3):
            handle(chat, "Say a few more words, please. " * 12)
        assert "dropped the oldest" in capsys.readouterr().err


def test_a_flag_or_another_model_loads_locally(server, run, checkpoint, monkeypatch):
    monkeypatch.undo()
    monkeypatch.setenv("MLXRT_HOME", str(server.home))
    reasons = {
        (checkpoint(), "--kv-bits=8"): "here, since --kv-bits was given",
        (checkpoint(seed=1), "--seed=1"): "here, since the server does not offer it",
        (checkpoint(), "--local"): "",
    }
    for (folder, flag), reason in reasons.items():
        result = run("generate", "Hi", "-m", folder, flag)
        assert result.code == 0 and reason in result.err and server.url not in result.err
    for flags in (["--local"], ["--kv-bits=8"], ["-m", checkpoint(seed=1)]):
        assert run("generate", "Hi", "--server", server.url, *flags).code == 1


def test_another_users_server_needs_its_url_and_key(launched, run, monkeypatch):
    assert "No server is running" in run("ps").err
    assert "MLXRT_API_KEY" in run("generate", "Hi", "--server", launched.url).err
    monkeypatch.setenv("MLXRT_API_KEY", "sesame")
    # The server's own limit of 5 tokens is not this command's.
    result = run("generate", "Hi", "--server", launched.url, "--regex", "(red ){8}blue")
    assert result.out == "red " * 8 + "blue\n"
    assert "is not yours" in run("stop", "--quit", "--server", launched.url).err


def test_only_a_locked_private_file_of_a_known_version_counts(launched, home):
    assert stat.S_IMODE(launched.file.stat().st_mode) == 0o600
    assert stat.S_IMODE(launched.file.parent.stat().st_mode) == 0o700
    (home / "state").mkdir()
    path = Path(shutil.copy(FIXTURES / "server-v1.json", home / "state/server-4242.json"))
    path.chmod(0o600)
    assert running.servers() == []
    with path.open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        models = {"acme/tiny": "acme/tiny"}
        expected = running.Server(
            "http://127.0.0.1:8080", "sesame", models, "acme/tiny", False, 4242
        )
        assert running.servers() == [expected]
        path.chmod(0o666)
        assert running.servers() == []
        path.chmod(0o600)
        path.write_text(path.read_text().replace('"version": 1', '"version": 2'))
        assert running.servers() == []
    os.utime(path, (0, 0))
    assert (running.servers(), path.exists()) == ([], False)


def test_ps_and_stop_show_and_free_the_model(server, run):
    """The last test here, since it ends the server."""
    run("generate", "Hi")
    assert " idle " in (shown := run("ps").out) and "iB " in shown and server.url in shown
    assert "did you mean" in run("stop", "tiny-lama").err
    assert "Unloaded" in run("stop", "small").err
    assert "not loaded" in run("ps").out
    assert ask(server.url, "/api/ps", "sesame") == {"models": []}
    assert "Ended" in run("stop", "--quit").err
    until(lambda: has_ended(server.pid))
    assert not server.file.exists()
    assert "Traceback" not in (server.home / "state/launch.log").read_text()
