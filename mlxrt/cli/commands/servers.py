"""`mlxrt ps` and `mlxrt stop`: what the running servers hold, and freeing it."""

import os
import signal
import time
from contextlib import suppress
from typing import Annotated, Any

from typer import Argument, Option

from mlxrt.checkpoints import names
from mlxrt.cli import settings
from mlxrt.cli.completion import model_names
from mlxrt.cli.opening import ServerUrl, find_servers, wait_for
from mlxrt.client import running
from mlxrt.errors import InvalidArgument, format_bytes
from mlxrt.system.terminal import notice, print_table

_NO_SERVER = "No server is running. `mlxrt serve` starts one."


def _models(server: running.Server) -> list[dict[str, Any]]:
    from mlxrt.client.http import ask

    return list(ask(server, "/stats")["models"])


def _row(model: dict[str, Any]) -> tuple[str, ...]:
    context = f"{model['context_length']:,}"
    stats = model.get("stats")
    if stats is None:
        return model["name"], "loading" if model["loading"] else "not loaded", "", "", context
    busy = [f"{stats[state]} {state}" for state in ("running", "waiting") if stats[state]]
    sizes = stats["weight_bytes"], stats["kv_bytes"] + stats["prefix_bytes"]
    state = ", ".join(busy) or "idle"
    if stats.get("memory_pressure", "normal") != "normal":
        state += ", holding back: the system is short of memory"
    return model["name"], state, *map(format_bytes, sizes), context


def ps(url: ServerUrl = None) -> None:
    """Show the running servers' models, and the memory that they hold."""
    from mlxrt.client.http import Unreachable

    rows = []
    for server in find_servers(url):
        try:
            rows += [(*_row(model), server.url) for model in _models(server)]
        except Unreachable:
            rows.append((next(iter(server.models)), "starting", "", "", "", server.url))
    if rows:
        print_table([("NAME", "STATE", "WEIGHTS", "CACHE", "CONTEXT", "SERVER"), *rows])
    else:
        notice(_NO_SERVER)


def stop(
    model: Annotated[
        str | None, Argument(help="With none, every loaded model.", autocompletion=model_names)
    ] = None,
    end: Annotated[bool, Option("--quit", help="End the server too.")] = False,
    url: ServerUrl = None,
) -> None:
    """Unload a model from the running server. Its next request loads it again."""
    chosen = [(server, list(server.models)) for server in find_servers(url)]
    if not chosen:
        notice(_NO_SERVER)
    elif model is not None:
        known = {source: source for server, _ in chosen for source in server.models.values()}
        typed = names.in_full(settings.read().aliases.get(model.lower(), model))
        source = names.pick(typed, known) or names.pick(model, known)
        if source is None:
            raise InvalidArgument(f"no server offers {model!r}{names.nearest(model, known)}")
        chosen = [(s, [name for name in each if s.models[name] == source]) for s, each in chosen]
    for server, served in chosen:
        if served and end:
            _end(server)
        elif served and wait_for(server):
            _unload(server, served)


def _unload(server: running.Server, served: list[str]) -> None:
    from mlxrt.client.http import ask

    loaded = [each["name"] for each in _models(server) if each["loaded"] and each["name"] in served]
    for name in loaded:
        ask(server, "/api/generate", {"model": name, "keep_alive": 0, "stream": False})
    busy = {each["name"] for each in _models(server) if each["loaded"]}
    for name in loaded:
        notice(f"{name} unloads when its requests end." if name in busy else f"Unloaded {name}.")
    if not loaded:
        notice(f"Nothing to unload at {server.url}.")


def _end(server: running.Server) -> None:
    if server.pid is None:
        raise InvalidArgument(f"the server at {server.url} is not yours, so --quit cannot end it")
    if running.is_alive(server):
        os.kill(server.pid, signal.SIGTERM)
        with suppress(ProcessLookupError):
            os.kill(server.pid, signal.SIGCONT)  # a suspended server must run to end
    while running.is_alive(server):
        time.sleep(0.05)
    notice(f"Ended the server at {server.url}.")
