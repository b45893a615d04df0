"""`mlxrt list`, `pull` and `rm`: the models on disk."""

from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from mlxrt.checkpoints import names
from mlxrt.cli import settings
from mlxrt.cli.offers import offer_drafter
from mlxrt.cli.options import LoadFlags, parse_size
from mlxrt.errors import InvalidArgument, MlxrtError, OutOfMemory, format_bytes
from mlxrt.system.terminal import agrees, can_ask, notice, print_table

if TYPE_CHECKING:
    from mlxrt.checkpoints.checkpoint import Checkpoint

Yes = Annotated[bool, Option("--yes", "-y", help="Do not ask.")]
Budget = Annotated[
    int | None, Option(parser=parse_size, metavar="<size>", help="The budget to judge by.")
]


def _budget(given: int | None) -> int:
    return LoadFlags(memory_limit=given).over(settings.read().defaults).budget()


def _locate(name: str, budget: int | None = None) -> "Checkpoint":
    """A checkpoint of any kind. None of its code runs."""
    from mlxrt.checkpoints.finding import locate

    return locate(name, trust_remote_code=True, budget=budget, drafter=True, retrieval=True)


def _agreed(question: str) -> bool:
    if not can_ask():
        raise InvalidArgument(f"{question} There is no terminal to ask at, so add --yes")
    return agrees(question)


def models(memory_limit: Budget = None) -> None:
    """List the models on disk, and whether they fit in memory."""
    from mlxrt.checkpoints import finding
    from mlxrt.checkpoints.fit import fit

    found = {each.name: each for each in finding.on_disk()}
    for name, folder in names.in_lm_studio().items():
        with suppress(MlxrtError):
            found[f"{name} (LM Studio)"] = _locate(folder)
    budget = _budget(memory_limit)
    rows = []
    for name, each in found.items():
        _, needed, streams, _ = fit(each, None, budget)
        sizes = format_bytes(each.disk_bytes), format_bytes(needed)
        verdict = "no" if needed > budget else "streams" if streams else "yes"
        rows.append((name, each.architecture, *sizes, verdict))
    if rows:
        print_table([("NAME", "FAMILY", "ON DISK", "IN MEMORY", "FITS"), *rows])
    else:
        notice("No models are on disk yet. `mlxrt pull` downloads one.")


def pull(
    model: Annotated[str, Argument(help="A Hugging Face id, or an alias.")],
    memory_limit: Budget = None,
    yes: Yes = False,
) -> None:
    """Download a model, without loading it."""
    from mlxrt.checkpoints.fit import fit

    aliases = settings.read().aliases
    name = names.resolve(model, aliases)
    with names.suggesting([name], aliases):
        try:
            found = _locate(name, _budget(memory_limit))
        except OutOfMemory as error:
            needed = format_bytes(error.needed)
            budget = format_bytes(error.available)
            notice(f"{name} will not fit in memory: it needs {needed}, and the budget is {budget}.")
            if not (yes or _agreed("Download it anyway?")):
                return
            found = _locate(name)
    notice(f"{found.name} is on disk: {format_bytes(found.disk_bytes)}.")
    plan = fit(found, None, _budget(memory_limit))
    if plan.streams and plan.nbytes <= _budget(memory_limit):
        notice("It is larger than memory, so it streams: its experts are read as they are needed.")
    elif not plan.streams:
        offer_drafter(found.name, once=False)


def rm(
    models: Annotated[
        list[str], Argument(metavar="MODEL", help="A name or, without --yes, a part.")
    ],
    yes: Yes = False,
) -> None:
    """Delete models from the Hugging Face cache, which other programs share."""
    from mlxrt.checkpoints import hub
    from mlxrt.client import running

    aliases = settings.read().aliases
    cached = hub.cached_repositories()  # with those that were never finished
    known = names.in_lm_studio() | {name: name for name in cached}
    served = {model for server in running.servers() for model in server.models.values()}
    chosen = {}
    for typed in models:
        name = names.pick(aliases.get(typed.lower(), typed), known)
        if name is None:
            raise InvalidArgument(f"no downloaded model is {typed!r}{names.nearest(typed, known)}")
        if name not in cached:
            raise InvalidArgument(f"{name} belongs to LM Studio: delete it there")
        if name in served:
            raise InvalidArgument(f"a server offers {name}: end it first, with mlxrt stop --quit")
        if yes and name.lower() != aliases.get(typed.lower(), typed).lower():
            raise InvalidArgument(f"--yes needs a model's whole name: is {typed!r} {name}?")
        chosen[name] = format_bytes(hub.cached_bytes(name))
    for name, size in chosen.items():
        if yes or _agreed(f"Delete {name} ({size})?"):
            hub.delete(name)
            notice(f"Deleted {name} ({size}).")
