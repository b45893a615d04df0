"""`mlxrt launch`: a coding agent, pointed at a server by its environment and flags alone."""

import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument

from mlxrt.checkpoints import names
from mlxrt.cli import settings
from mlxrt.cli.commands import agents
from mlxrt.cli.opening import ServerUrl, choose, find_servers, not_offered, wait_for
from mlxrt.cli.options import LoadFlags, ModelName
from mlxrt.client import running
from mlxrt.errors import InvalidArgument, LoadError
from mlxrt.system.paths import cache_dir, settings_path, state_dir
from mlxrt.system.terminal import notice

_IDLE_UNLOAD = "30m"


def launch(
    agent: Annotated[Literal["claude", "codex", "opencode"], Argument()],
    arguments: Annotated[list[str] | None, Argument(help="For the agent, after --.")] = None,
    model: ModelName = None,
    url: ServerUrl = None,
) -> None:
    """Run a coding agent on a local model. Starts a server if none offers it."""
    from mlxrt.client.http import ask

    program = shutil.which(agent)
    if program is None:
        raise InvalidArgument(f"{agent} is not on PATH: install it first")
    agents.check_local(agent, arguments or [])
    _refuse_loading_flags(arguments or [])
    kept = settings.read()
    servers = find_servers(url)
    source, offers = choose(model, kept, servers)
    if url is not None and not offers:
        raise not_offered(source, servers)
    server, name = next((o for o in offers if wait_for(o[0])), None) or _start(source, model, kept)
    listed = ask(server, "/stats")["models"]
    described = next(each for each in listed if server.models[each["name"]] == server.models[name])
    context = described["context_length"]
    notice(f"Running {agent} with {name} on the server at {server.url}.")
    context_note = described.get("context_note")
    if context_note:
        notice(f"Its context is {context:,} tokens: {context_note}.")
    agents.warn_of_short_context(agent, context, is_cut_by_memory=bool(context_note))
    key = server.api_key or "unused"
    target = agents.Target(server.url, key, name, context, described["vision"])
    words, environment = agents.pointed_at(target, agent, arguments or [])
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, which a child would inherit
    os.execve(program, [agent, *words], environment)


def _refuse_loading_flags(arguments: list[str]) -> None:
    """They would go to the agent. The server outlives this command, so it has the settings'."""
    for word in arguments:
        name = word.partition("=")[0].removeprefix("--").replace("-", "_")
        if word.startswith("--") and name in LoadFlags.flags:
            raise InvalidArgument(f"launch has no {word}: set {name} in {settings_path()}")


def _start(model: str, typed: str | None, kept: settings.Settings) -> tuple[running.Server, str]:
    """The server outlives the agent, so that its next run finds the prefix cache warm."""
    from mlxrt.checkpoints.finding import locate

    with names.suggesting([model], kept.other_names):  # here, where a download shows its progress
        budget = LoadFlags().over(kept.defaults).budget()
        locate(model, trust_remote_code=True, budget=budget)
    alias = (typed or kept.model or "").lower()
    default = alias if kept.persona(alias) else names.in_full(model)
    # With -P, no file in the user's project is imported in place of a library.
    command = [sys.executable, "-P", "-m", "mlxrt", "serve", "--model", names.in_full(model)]
    command += ["--host=127.0.0.1", "--port=0", f"--default-model={default}"]
    command += [] if "idle_unload" in kept.serve else [f"--idle-unload={_IDLE_UNLOAD}"]
    if "cache_dir" not in kept.defaults and "cache_dir" not in kept.serve:
        folder = cache_dir() / "prefixes"
        command += [f"--cache-dir={folder}"]
        notice(f"Prompts are cached in {folder}. Delete that folder to clear them.")
    state_dir().mkdir(0o700, parents=True, exist_ok=True)
    log = state_dir() / "launch.log"
    log.unlink(missing_ok=True)  # an earlier server may still be writing to it
    log.touch(0o600)
    notice(f"Starting a server, which runs until `mlxrt stop --quit`. Its log is {log}.")
    with log.open("ab") as file:
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=file, stderr=file, start_new_session=True
        )
    try:
        while process.poll() is None:
            for server in running.servers():
                if server.pid == process.pid and wait_for(server):
                    first = next(iter(server.models))
                    return server, default if default in server.models else first
            time.sleep(0.1)
    except BaseException:
        process.terminate()
        raise
    raise LoadError(f"the server did not start: {_last_line(log)}")


def _last_line(log: Path) -> str:
    return log.read_text(errors="replace").strip().rpartition("\n")[2].removeprefix("mlxrt: ")
