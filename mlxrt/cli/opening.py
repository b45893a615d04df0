"""The model for a command: a running server's copy if one will do, or else its own."""

import os
import time
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from typer import Option

from mlxrt.checkpoints import names
from mlxrt.cli import settings
from mlxrt.cli.chat.saved import AdapterNote
from mlxrt.cli.offers import offer_drafter
from mlxrt.cli.options import LoadFlags, SamplingFlags, split_adapter
from mlxrt.client import running
from mlxrt.errors import InvalidArgument
from mlxrt.ranks.launch import is_launched
from mlxrt.system.device import default_model
from mlxrt.system.terminal import notice

if TYPE_CHECKING:
    from mlxrt.api.backend import Backend

ServerUrl = Annotated[
    str | None, Option("--server", metavar="<url>", help="Use the mlxrt server at this address.")
]


@dataclass(frozen=True)
class ServerFlags:
    local: Annotated[bool, Option("--local", help="Load the model even if a server has it.")] = (
        False
    )
    server: ServerUrl = None


class Opened(NamedTuple):
    """A model, with what the settings file says for it."""

    backend: "Backend"
    system: str | None
    sampling: dict[str, Any]
    persona: str | None = None  # the alias that it was opened by, if that has settings of its own

    def system_under(self, given: str | None, *, raw: bool) -> str | None:
        return self.system if given is None and not raw else given

    def defaults_under(self, given: dict[str, Any]) -> dict[str, Any]:
        """Raw text has no thought to turn on or off."""
        return self.sampling | {"reasoning": None} if given.get("raw") else self.sampling


def find_servers(url: str | None) -> list[running.Server]:
    """The user's own servers, or the one at `url`."""
    if url is None:
        return running.servers()
    from mlxrt.client.http import NoSuchRoute, ask, checked_url

    url = checked_url(url)
    own = [server for server in running.servers() if server.url == url]
    if own:
        return own
    key = os.environ.get("MLXRT_API_KEY", "").strip()
    try:
        models = ask(running.Server(url, key, {}), "/stats")["models"]
        served = {model["name"]: model["name"] for model in models}
        served |= {each["name"]: m["name"] for m in models for each in m.get("personas", ())}
        able = [m for m in sorted(models, key=lambda m: not m["loaded"]) if m["task"] == "generate"]
    except (KeyError, TypeError):
        raise NoSuchRoute(f"the server at {url} is not this version of mlxrt") from None
    return [running.Server(url, key, served, able[0]["name"] if able else None)]


def wait_for(server: running.Server) -> bool:
    """Wait while one of the user's servers starts or ends. Returns whether it now answers."""
    from mlxrt.client.http import Unreachable, ask

    told = False
    while running.is_alive(server):
        try:
            return bool(ask(server, "/api/version"))
        except Unreachable:
            if not told:
                notice(f"Waiting for the server at {server.url}.")
            told = True
            time.sleep(0.1)
    return server.pid is None


def choose(
    typed: str | None,
    kept: settings.Settings,
    servers: list[running.Server],
    *,
    adapted: bool = False,
) -> tuple[str, list[tuple[running.Server, str]]]:
    """The model that the user means, and the servers that offer it, with their names for it."""
    offers = [(server, name) for server in servers for name in server.models]
    if typed is None and (kept.model is None or (servers and servers[0].pid is None)):
        for server in servers:
            if server.default is not None:
                return server.models[server.default], [(server, server.default)]
        return default_model(), []
    typed = (kept.model or "") if typed is None else typed
    model = kept.resolve(typed, (server.models[name] for server, name in offers))
    if model != typed:
        notice(f"{typed} is {model}.")
    alike = [(server, name) for server, name in offers if server.adapted == adapted]
    same = [(s, name) for s, name in alike if s.models[name] == names.in_full(model)]
    as_persona = [(server, name) for server, name in same if name == typed.lower()]
    if as_persona or "adapter" in kept.persona(typed):
        return model, as_persona
    # A server lists a model before its personas.
    firsts = {id(server): (server, name) for server, name in reversed(same)}
    return model, list(reversed(firsts.values()))


def not_offered(model: str, servers: list[running.Server]) -> InvalidArgument:
    served = ", ".join(name for server in servers for name in server.models)
    adapted = ", with an adapter" if servers[0].adapted else ""
    return InvalidArgument(f"the server does not offer {model}; it has {served}{adapted}")


class ModelSlot(ExitStack):
    """Holds one model at a time, until its block ends."""

    def __init__(self, where: ServerFlags, loading: LoadFlags) -> None:
        super().__init__()
        self.is_empty = True
        self._where = where
        self._is_adapted_server = False
        self.name = ""  # by which the model can be opened again, as the same persona
        self._loading = loading
        flags = ["local", *loading] if where.local else list(loading)
        self._local_flag = f"--{flags[0].replace('_', '-')}" if flags else None
        if where.server is not None and flags:
            raise InvalidArgument(f"{self._local_flag} is for a local model: drop it or --server")

    @property
    def adapter(self) -> AdapterNote:
        """That of the open model, unless it comes from the settings, which give it again."""
        flags = []
        for name, folder in map(split_adapter, self._loading.get("adapter", ())):
            path = names.in_full(str(folder))
            flags.append(path if name is None else f"{name}={path}")
        return AdapterNote(tuple(flags), self._is_adapted_server)

    def open(
        self, typed: str | None, *, adapted: bool = False, offers_drafter: bool = False
    ) -> Opened:
        """If this fails, `is_empty` tells whether the last model was closed for it.

        An `adapted` model must come from a server that applies an adapter to it.
        """
        kept = settings.read()
        url = self._where.server
        flag = self._local_flag
        kept.export_limits()
        servers = [] if self._where.local or is_launched() else find_servers(url)
        # A flag such as --adapter is meant for the default model, not for what a server has.
        usable = [] if flag and typed is None else servers
        model, offers = choose(typed, kept, usable, adapted=adapted)
        alias = ((kept.model or "") if typed is None else typed).lower()
        # With no name, a server that was given by its address chooses the model.
        persona = alias if kept.persona(alias) and not (url and typed is None) else None
        if adapted and (flag or not offers):
            raise InvalidArgument(
                f"this chat had a server's adapter on {model}: start that server again, give "
                "--adapter, or give --model to go on without it"
            )
        if url is not None and not offers:
            raise not_offered(model, servers)
        if servers and (flag or not offers):
            reason = f"{flag} was given" if flag else "the server does not offer it"
            notice(f"Loading {model} here, since {reason}.")
        backend = None if flag else _connect(offers, required=url is not None)
        is_served = backend is not None
        if backend is not None:
            self.close()
        else:
            if offers_drafter and "draft_model" not in self._loading.over(kept.of(model)):
                offer_drafter(model, once=True)
            with names.suggesting([model], kept.other_names):
                backend = self._load(model, kept.loading(self._loading, model, persona))
        self._is_adapted_server = is_served and offers[0][0].adapted
        self.is_empty = False
        self.name = persona or backend.name
        values = kept.of(model, persona)
        sampling = SamplingFlags().over(values).keywords()
        if not backend.info.reasoning:
            sampling.pop("reasoning", None)
        named = self._loading.over(values).keywords().get("adapters", ())
        first = next(iter(named), None)
        if first:
            sampling["adapter"] = first
        return Opened(backend, values.get("system"), sampling, persona)

    def _load(self, model: str, loading: LoadFlags) -> "Backend":
        if not self.is_empty:
            from mlxrt.checkpoints.finding import locate

            # A mistyped name must not cost the model that is loaded.
            locate(
                model,
                trust_remote_code=loading.get("trust_remote_code", False),
                budget=loading.budget(),
            )
            self.is_empty = True
            self.close()
        return self.enter_context(loading.open(model))


def _connect(offers: list[tuple[running.Server, str]], *, required: bool) -> "Backend | None":
    for server, name in offers:
        from mlxrt.client.http import NoSuchRoute
        from mlxrt.client.server_backend import ServerBackend

        notice(f"Using {name} on the server at {server.url}.")
        try:
            if wait_for(server):
                return ServerBackend(server, name)
            notice("That server has ended.")
        except NoSuchRoute as error:
            if required:
                raise
            notice(f"It cannot be used: {error}.")
    return None
