"""`mlxrt serve`: models behind the OpenAI, Anthropic and Ollama APIs."""

import math
import os
import re
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mlxrt.api.load_options import LoadOptions
from mlxrt.checkpoints import names
from mlxrt.cli import settings
from mlxrt.cli.options import LoadFlags, SamplingFlags, with_flag_groups, without_collecting
from mlxrt.cli.serve_flags import ServeFlags
from mlxrt.client import running
from mlxrt.errors import InvalidArgument
from mlxrt.ranks.launch import is_launched

if TYPE_CHECKING:
    from mlxrt.api.loader import Listing, Loader
    from mlxrt.server.guard import Access
    from mlxrt.server.pool import ModelPool
    from mlxrt.server.served import ServedModel

_ORIGIN = re.compile(r"\*|null|[a-z][a-z0-9+.-]*://(\*|[^/*\s]*)")


@with_flag_groups
def serve(
    *,
    serving: ServeFlags,
    sampling: SamplingFlags,
    loading: LoadFlags,
) -> None:
    """Serve the OpenAI, Anthropic and Ollama APIs. Sampling flags set defaults for requests."""
    from mlxrt.server.pool import ModelPool
    from mlxrt.server.port import Port
    from mlxrt.server.run import run
    from mlxrt.server.service import Service

    defaults = sampling.keywords() | {"show_schema": serving.show_schema}
    kept = settings.read()
    kept.export_limits()
    typed = _typed(serving, kept)
    wanted = [kept.resolve(name) for name in typed]
    flags = [kept.loading(loading, name) for name in wanted]
    if is_launched():
        _join_ranks(wanted, serving.cached_models or serving.idle_unload is not None, flags)
    shared = loading.over(kept.defaults)
    shared_options = LoadOptions(  # each model is then loaded by its own flags
        memory_limit=shared.get("memory_limit"),
        trust_remote_code=any(each.get("trust_remote_code") for each in flags),
        progress=shared.get("progress", True),
    )
    with Port(serving.host, serving.port) as port:
        access = _access(serving, port.host)
        with closing(_loader(shared_options)) as loader:
            with names.suggesting(wanted, kept.other_names):
                listings = _find(loader, wanted, serving.cached_models, kept)
            pool = ModelPool(
                loader,
                _served(listings, loading, kept),
                default=_default(serving.default_model, typed, listings, kept),
                idle_unload=math.inf if serving.idle_unload is None else serving.idle_unload,
                pinned=is_launched(),
            )
            is_adapted = "adapter" in loading.keywords()
            server = _announcement(pool, port.url, serving.api_key, is_adapted)
            with running.announced(server):
                run(Service(pool, defaults), access, port, preload=bool(wanted))


def _access(serving: ServeFlags, host: str) -> "Access":
    from mlxrt.server.guard import Access, is_loopback

    loopback = is_loopback(host)
    _check_key(serving.api_key, waived=serving.no_api_key, loopback=loopback)
    origins = frozenset(origin.lower().rstrip("/") for origin in serving.allow_origin or ())
    for origin in origins:
        if not _ORIGIN.fullmatch(origin):
            raise InvalidArgument(f"{origin!r} is no origin; write it like https://app.example")
    hosts = frozenset(host.lower() for host in serving.allow_host or ())
    return Access(serving.api_key, loopback, origins, hosts)


def _typed(serving: ServeFlags, kept: settings.Settings) -> list[str]:
    from mlxrt.system.device import default_model

    if serving.models or serving.cached_models:
        return serving.models or []
    return [kept.model or default_model()]


def _default(
    given: str | None, typed: list[str], listings: Sequence["Listing"], kept: settings.Settings
) -> str | None:
    """The pool knows aliases and adapters, but not parts of names."""
    if not given:
        is_one_persona = len(typed) == len(listings) == 1 and kept.persona(typed[0])
        return typed[0] if is_one_persona else None
    known = {listing.name: listing.name for listing in listings}
    return given if given.lower() in kept.aliases else names.pick(given, known) or given


def _announcement(pool: "ModelPool", url: str, key: str | None, adapted: bool) -> running.Server:
    from mlxrt.server.served import RERANK_TAG

    able = [m for m in (pool.default, *pool.models) if m and m.listing.task == "generate"]
    served = (each.name for each in (*able, *pool.models))  # a reranker comes after its source
    sources = {name: names.in_full(name.removesuffix(RERANK_TAG)) for name in served}
    sources |= {name: sources[each.name] for each in able for name in each.personas}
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


def _loader(shared_options: LoadOptions) -> "Loader":
    from mlxrt.worker.supervisor import Supervisor

    make = partial(_local_loader, shared_options)
    # Ranks meet once, so rank 0 cannot be replaced: it keeps its model in this process.
    return make() if is_launched() else Supervisor(make)


def _local_loader(shared_options: LoadOptions) -> "Loader":
    with without_collecting():
        from mlxrt.runtime.loader import LocalLoader
    return LocalLoader(shared_options)


def _find(
    loader: "Loader", models: list[str], cached: bool, kept: settings.Settings
) -> list["Listing"]:
    listings = {listing.name: listing for listing in map(loader.locate, models)}
    for found in loader.on_disk(list(kept.own_models().values())) if cached else ():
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
    adapted = "adapter" in loading.over(kept.defaults)
    if adapted and sum(listing.task == "generate" for listing in listings) != 1:
        raise InvalidArgument("an adapter fits one model: serve only that one with --adapter")
    sources = [names.in_full(listing.name) for listing in listings]
    meant = {a: names.in_full(kept.resolve(a, sources)) for a in kept.aliases}
    served = []
    for listing, source in zip(listings, sources, strict=True):
        options = kept.loading(loading, source).keywords()
        if adapted and listing.task != "generate":
            options = {k: v for k, v in options.items() if k not in ("adapter", "adapters")}
        if not alone and "max_context" in options:
            options["max_context"] = min(options["max_context"], listing.context_length)
        if "cache_dir" in options:  # a later worker may start in another folder
            options["cache_dir"] = Path(options["cache_dir"]).expanduser().absolute()
        defaults = SamplingFlags().over(kept.of(source)).keywords()
        aliases = [alias for alias in meant if meant[alias] == source]
        personas = _personas(aliases, options, kept) if listing.task == "generate" else {}
        served.append(ServedModel(listing, options, alone, defaults, aliases, personas))
    return served


def _personas(
    aliases: list[str], load_options: dict[str, Any], kept: settings.Settings
) -> dict[str, dict[str, Any]]:
    """The defaults of each alias that has its own. Their adapters are added to `load_options`."""
    personas = {}
    for alias in filter(kept.persona, aliases):
        own = kept.persona(alias)
        personas[alias] = SamplingFlags().over(own).keywords() | {"system": own.get("system")}
        if "adapter" not in own:
            continue
        if "adapter" in load_options:
            raise InvalidArgument(
                f"the alias {alias} has an adapter, and so has its model: give that one a name, "
                "as NAME=FOLDER, or an alias of its own"
            )
        load_options.setdefault("adapters", {})[alias] = own["adapter"][0]
        personas[alias]["adapter"] = alias
    return personas
