"""`mlxrt serve`: models behind the OpenAI, Anthropic and Ollama APIs."""

import math
import re
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from mlxrt.cli.options import LoadFlags, SamplingFlags, with_flag_groups, without_collecting
from mlxrt.errors import InvalidArgument
from mlxrt.ranks.launch import is_launched

if TYPE_CHECKING:
    from mlxrt.api.loader import Listing, Loader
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
            help="A Hugging Face id or a folder. Repeat it for several.",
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
        str | None, typer.Option(help="The key that clients must send.", envvar="MLXRT_API_KEY")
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
        bool, typer.Option("--show-schema", help="Put a response format's schema in the prompt.")
    ] = False,
    sampling: SamplingFlags,
    loading: LoadFlags,
) -> None:
    """Serve the OpenAI, Anthropic and Ollama APIs. Sampling flags set defaults for requests."""
    from mlxrt.server.exchange import Service
    from mlxrt.server.guard import Access, is_loopback
    from mlxrt.server.pool import ModelPool
    from mlxrt.server.run import bind, run

    defaults = sampling.keywords() | {"show_schema": show_schema}
    if is_launched():
        _join_ranks(models or [], cached_models or idle_unload is not None, loading)
    with bind(host, port) as listener:
        loopback = is_loopback(listener.getsockname()[0])
        _check_key(api_key, waived=no_api_key, loopback=loopback)
        origins = frozenset(origin.lower().rstrip("/") for origin in allow_origin or ())
        if wrong := [each for each in origins if not _ORIGIN.fullmatch(each)]:
            raise InvalidArgument(f"{wrong[0]!r} is no origin; write it like https://app.example")
        access = Access(api_key, loopback, origins, frozenset(map(str.lower, allow_host or ())))
        with closing(_loader(loading)) as loader:
            pool = ModelPool(
                loader,
                _served(_find(loader, models or [], cached_models), loading),
                default=default_model,
                idle_unload=math.inf if idle_unload is None else idle_unload,
                pinned=is_launched(),
            )
            preload = bool(models) or not cached_models
            run(Service(pool, defaults), access, listener, preload=preload)


def _join_ranks(names: list[str], swaps: bool, loading: LoadFlags) -> None:
    """Returns on rank 0 only: the others need no port."""
    from mlxrt.ranks.link import join

    if len(set(names)) > 1 or swaps:
        raise InvalidArgument(
            "ranks serve one model and keep it loaded: give one --model, and neither "
            "--cached-models nor --idle-unload"
        )
    if join().rank:
        with loading.open(names[0] if names else None):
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


def _loader(loading: LoadFlags) -> "Loader":
    from mlxrt.remote.supervisor import Supervisor

    make = partial(_local_loader, loading.memory_limit, loading.trust_remote_code)
    # Ranks meet once, so rank 0 cannot be replaced: it keeps its model in this process.
    return make() if is_launched() else Supervisor(make)


def _local_loader(memory_limit: int | None, trust_remote_code: bool) -> "Loader":
    with without_collecting():
        from mlxrt.local.loader import LocalLoader
    return LocalLoader(memory_limit, trust_remote_code)


def _find(loader: "Loader", names: list[str], cached: bool) -> list["Listing"]:
    from mlxrt.loading.device import default_model

    named = [loader.locate(name) for name in names or ([] if cached else [default_model()])]
    listings = {listing.name: listing for listing in named}
    for found in loader.on_disk() if cached else ():
        listings.setdefault(found.name, found)
    if not listings:
        raise InvalidArgument("the hub's cache holds no models: name one with --model")
    return list(listings.values())


def _served(listings: Sequence["Listing"], loading: LoadFlags) -> list["ServedModel"]:
    """Among several models, --max-context and --draft-model apply to those that they fit."""
    from mlxrt.server.served import ServedModel

    if len(listings) == 1:
        return [ServedModel(listings[0], loading.keywords())]
    if loading.adapter is not None:
        raise InvalidArgument("an adapter fits one model: serve only that one with --adapter")
    served = []
    for listing in listings:
        context = loading.max_context and min(loading.max_context, listing.context_length)
        options = loading.keywords() | {"max_context": context}
        served.append(ServedModel(listing, options, needs_drafter=False))
    return served
