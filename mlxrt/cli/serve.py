"""`mlxrt serve`: models behind the OpenAI, Anthropic and Ollama APIs."""

import math
import os
import re
import socket
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from mlxrt.cli import names, settings
from mlxrt.cli.opening import for_loading
from mlxrt.cli.options import LoadFlags, SamplingFlags, with_flag_groups, without_collecting
from mlxrt.errors import InvalidArgument
from mlxrt.ranks.launch import is_launched
from mlxrt.remote import running

if TYPE_CHECKING:
    from mlxrt.api.loader import Listing, Loader
    from mlxrt.server.pool import ModelPool
    from mlxrt.server.served import ServedModel

_ORIGIN = re.compile(r"\*|null|[a-z][a-z0-9+.-]*://[^/*\s]*")


def _duration(text: str) -> float:
    from mlxrt.server.durations import seconds

    try:
        return seconds(text)
    except ValueError as error:
        raise typer.BadParameter(f"{text!r} {error}") from None


@with_flag_groups
def serve(
    *,
    models: Annotated[
        list[str] | None,
        typer.Option(
            "--model",
            "-m",
            help="A Hugging Face id, a folder or a part of a name. Repeat it for several.",
            metavar="<model>",
        ),
    ] = None,
    cached_models: Annotated[
        bool, typer.Option("--cached-models", help="Also offer every model in the hub's cache.")
    ] = False,
    default_model: Annotated[
        str | None, typer.Option(help="The served model that unknown names reach.")
    ] = None,
    idle_unload: Annotated[
        float | None,
        typer.Option(
            help="Unload a model after this long unused, like 300 or 5m.",
            parser=_duration,
            metavar="<duration>",
        ),
    ] = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(help="0 picks a free one.", min=0, max=65535)] = 8080,
    api_key: Annotated[
        str | None,
        typer.Option(
            help="The key that clients must send.", envvar="MLXRT_API_KEY", show_default=False
        ),
    ] = None,
    no_api_key: Annotated[
        bool, typer.Option("--no-api-key", help="Serve the network without a key.")
    ] = False,
    allow_origin: Annotated[
        list[str] | None,
        typer.Option(
            help="A web origin that may call, like https://app.example. Repeatable.",
            metavar="<origin>",
        ),
    ] = None,
    allow_host: Annotated[
        list[str] | None,
        typer.Option(
            help="Another Host that a loopback server answers to. Repeatable.", metavar="<host>"
        ),
    ] = None,
    show_schema: Annotated[
        bool | None,
        typer.Option(help="Put a response format's schema in the prompt. Unset: if described."),
    ] = None,
    sampling: SamplingFlags,
    loading: LoadFlags,
) -> None:
    """Serve the OpenAI, Anthropic and Ollama APIs. Sampling flags set defaults for requests."""
    from mlxrt.server.exchange import Service
    from mlxrt.server.guard import Access, is_loopback
    from mlxrt.server.pool import ModelPool
    from mlxrt.server.run import bind, run

    defaults = sampling.keywords() | {"show_schema": show_schema}
    kept = settings.read()
    kept.export_limits()
    wanted = _wanted(models or [], cached_models, kept)
    flags = [for_loading(loading, name, kept) for name in wanted]
    if is_launched():
        _join_ranks(wanted, cached_models or idle_unload is not None, flags)
    shared = settings.filled(loading, kept.defaults)
    trusted = any(each.trust_remote_code for each in flags)  # to find; each loads by its own flags
    with bind(host, port) as listener:
        loopback = is_loopback(listener.getsockname()[0])
        _check_key(api_key, waived=no_api_key, loopback=loopback)
        origins = frozenset(origin.lower().rstrip("/") for origin in allow_origin or ())
        if wrong := [each for each in origins if not _ORIGIN.fullmatch(each)]:
            raise InvalidArgument(f"{wrong[0]!r} is no origin; write it like https://app.example")
        access = Access(api_key, loopback, origins, frozenset(map(str.lower, allow_host or ())))
        with closing(_loader(shared.memory_limit, trusted)) as loader:
            with names.suggesting(wanted, kept.aliases):
                listings = _find(loader, wanted, cached_models)
            pool = ModelPool(
                loader,
                _served(listings, loading, kept),
                default=default_model and _default(default_model, listings, kept),
                idle_unload=math.inf if idle_unload is None else idle_unload,
                pinned=is_launched(),
            )
            server = _announcement(pool, _url(listener), api_key, "adapter" in loading.keywords())
            with running.announced(server):
                run(Service(pool, defaults), access, listener, preload=bool(wanted))


def _wanted(typed: list[str], cached: bool, kept: settings.Settings) -> list[str]:
    from mlxrt.loading.device import default_model

    typed = typed or ([] if cached else [kept.model or default_model()])
    return [names.resolve(name, kept.aliases) for name in typed]


def _default(typed: str, listings: Sequence["Listing"], kept: settings.Settings) -> str:
    """The pool knows aliases and adapters, but not parts of names."""
    known = {listing.name: listing.name for listing in listings}
    return typed if typed.lower() in kept.aliases else names.pick(typed, known) or typed


def _url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _announcement(pool: "ModelPool", url: str, key: str | None, adapted: bool) -> running.Server:
    from mlxrt.server.served import RERANK_TAG

    able = [m for m in (pool.default, *pool.models) if m and m.listing.task == "generate"]
    served = (each.name for each in (*able, *pool.models))  # a reranker comes after its source
    sources = {name: names.in_full(name.removesuffix(RERANK_TAG)) for name in served}
    return running.Server(url, key, sources, able[0].name if able else None, adapted, os.getpid())


def _join_ranks(models: list[str], swaps: bool, loading: list[LoadFlags]) -> None:
    """Returns on rank 0 only: the others need no port."""
    from mlxrt.ranks.link import join

    if len(set(models)) > 1 or swaps:
        raise InvalidArgument(
            "ranks serve one model and keep it loaded: give one --model, and neither "
            "--cached-models nor --idle-unload"
        )
    if join().rank:
        with loading[0].open(models[0]):
            pass  # loading follows rank 0, and then exits


def _check_key(key: str | None, *, waived: bool, loopback: bool) -> None:
    if key is not None and not key.strip():
        raise InvalidArgument("the API key is empty")
    if key is not None and not (key == key.strip() and key.isprintable()):
        raise InvalidArgument("no client could send this API key: remove its line break or padding")
    if key is not None and waived:
        raise InvalidArgument("--no-api-key contradicts --api-key (or MLXRT_API_KEY)")
    if key is None and not (loopback or waived):
        raise InvalidArgument(
            "anyone on the network could use this server: set --api-key (or MLXRT_API_KEY), "
            "or accept that with --no-api-key"
        )


def _loader(memory_limit: int | None, trust_remote_code: bool) -> "Loader":
    from mlxrt.remote.supervisor import Supervisor

    make = partial(_local_loader, memory_limit, trust_remote_code)
    # Ranks meet once, so rank 0 cannot be replaced: it keeps its model in this process.
    return make() if is_launched() else Supervisor(make)


def _local_loader(memory_limit: int | None, trust_remote_code: bool) -> "Loader":
    with without_collecting():
        from mlxrt.local.loader import LocalLoader
    return LocalLoader(memory_limit, trust_remote_code)


def _find(loader: "Loader", models: list[str], cached: bool) -> list["Listing"]:
    listings = {listing.name: listing for listing in map(loader.locate, models)}
    for found in loader.on_disk() if cached else ():
        listings.setdefault(found.name, found)
    if not listings:
        raise InvalidArgument("the hub's cache holds no models: name one with --model")
    return list(listings.values())


def _served(
    listings: Sequence["Listing"], loading: LoadFlags, kept: settings.Settings
) -> list["ServedModel"]:
    """Among several models, --max-context and --draft-model apply to those that they fit."""
    from mlxrt.server.served import ServedModel

    alone = len(listings) == 1
    adapted = settings.filled(loading, kept.defaults).adapter is not None
    if adapted and sum(listing.task == "generate" for listing in listings) != 1:
        raise InvalidArgument("an adapter fits one model: serve only that one with --adapter")
    sources = [names.in_full(listing.name) for listing in listings]
    meant = {a: names.in_full(names.resolve(a, kept.aliases, sources)) for a in kept.aliases}
    served = []
    for listing, source in zip(listings, sources, strict=True):
        options = for_loading(loading, source, kept).keywords()
        if adapted and listing.task != "generate":
            options = {k: v for k, v in options.items() if k not in ("adapter", "adapters")}
        if not alone and "max_context" in options:
            options["max_context"] = min(options["max_context"], listing.context_length)
        defaults = settings.filled(SamplingFlags(), kept.of(source)).keywords()
        aliases = [alias for alias in meant if meant[alias] == source]
        served.append(ServedModel(listing, options, alone, defaults, aliases))
    return served
