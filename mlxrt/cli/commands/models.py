"""`mlxrt list`, `show` and `rm`: the models on disk."""

import json
import shutil
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from mlxrt.checkpoints import names
from mlxrt.cli import settings
from mlxrt.cli.completion import model_names
from mlxrt.cli.options import LoadFlags, parse_size
from mlxrt.client import running
from mlxrt.errors import InvalidArgument, format_bytes
from mlxrt.system.terminal import agrees, can_ask, notice, print_table

if TYPE_CHECKING:
    from mlxrt.checkpoints.checkpoint import Checkpoint

Yes = Annotated[bool, Option("--yes", "-y", help="Do not ask.")]
Budget = Annotated[
    int | None, Option(parser=parse_size, metavar="<size>", help="The budget to judge by.")
]


def budget_for(given: int | None) -> int:
    return LoadFlags(memory_limit=given).over(settings.read().defaults).budget()


def agreed(question: str) -> bool:
    if not can_ask():
        raise InvalidArgument(f"{question} There is no terminal to ask at, so add --yes")
    return agrees(question)


def served_models() -> set[str]:
    return {model for server in running.servers() for model in server.models.values()}


def _facts(name: str, checkpoint: "Checkpoint", budget: int) -> dict[str, Any]:
    from mlxrt.checkpoints.fit import fit

    plan = fit(checkpoint, None, budget)
    fits = "streams" if plan.streams else "yes"
    return {
        "name": name,
        "path": str(checkpoint.path),
        "family": checkpoint.architecture,
        "task": checkpoint.task,
        "parameters": checkpoint.parameters,
        "precision": checkpoint.quantization or checkpoint.stored_dtype,
        "context_length": checkpoint.context_length,
        "vision": checkpoint.has_vision,
        "disk_bytes": checkpoint.disk_bytes,
        "memory_bytes": plan.nbytes,
        "fits": "no" if plan.nbytes > budget else fits,
    }


def models(
    memory_limit: Budget = None,
    as_json: Annotated[bool, Option("--json", help="Print a JSON list, with more facts.")] = False,
) -> None:
    """List the models on disk, and whether they fit in memory."""
    from mlxrt.checkpoints import finding

    budget = budget_for(memory_limit)
    listed = [_facts(each.name, each, budget) | {"source": "mlxrt"} for each in finding.on_disk()]
    elsewhere = {"LM Studio": names.in_lm_studio(), "model_dirs": settings.read().own_models()}
    for source, folders in elsewhere.items():
        for name, folder in folders.items():
            for each in finding.runnable([folder]):
                listed.append(_facts(name, each, budget) | {"source": source})
    if as_json:
        print(json.dumps(listed, indent=2))
    elif listed:
        print_table([("NAME", "FAMILY", "ON DISK", "IN MEMORY", "FITS"), *map(_row, listed)])
    else:
        notice("No models are on disk yet. `mlxrt pull` downloads one.")


def _row(facts: dict[str, Any]) -> tuple[str, ...]:
    name = facts["name"]
    if facts["source"] == "LM Studio":
        name += " (LM Studio)"
    sizes = format_bytes(facts["disk_bytes"]), format_bytes(facts["memory_bytes"])
    return name, facts["family"], *sizes, facts["fits"]


def show(
    model: Annotated[
        str, Argument(help="A model on disk, or an alias.", autocompletion=model_names)
    ],
    memory_limit: Budget = None,
) -> None:
    """Describe a model on disk, with your settings for it. It is not loaded."""
    from mlxrt.api.load_options import LoadOptions
    from mlxrt.api.sampling import Sampling
    from mlxrt.checkpoints import finding

    kept = settings.read()
    name = kept.resolve(model)
    if not finding.is_on_disk(name):
        hint = names.nearest(name, [*kept.other_names, *names.downloaded()])
        raise InvalidArgument(f"{name} is not on disk{hint or '; `mlxrt pull` downloads it'}")
    checkpoint = finding.locate_any(name)
    budget = budget_for(memory_limit)
    facts = _facts(name, checkpoint, budget)
    values = kept.of(name, alias=model)
    context = f"{facts['context_length']:,} tokens"
    if checkpoint.task == "generate" and facts["fits"] != "no" and checkpoint.head is None:
        from mlxrt.runtime.foresight import foresee_context

        options = LoadOptions(**kept.loading(LoadFlags(memory_limit=budget), name).keywords())
        fitted = foresee_context(checkpoint.path, options)
        context = f"{fitted.length:,} tokens" + (f": {fitted.note}" if fitted.note else "")
    own_sampling = Sampling.from_generation_config(checkpoint.generation_config).given()
    rows = [
        ("Model", name),
        ("Folder", facts["path"]),
        ("Architecture", f"{facts['family']}, {facts['parameters']:,} parameters"),
        ("Task", f"{facts['task']}, also from images" if facts["vision"] else facts["task"]),
        ("On disk", f"{format_bytes(facts['disk_bytes'])}, {facts['precision']}"),
        ("In memory", f"{format_bytes(facts['memory_bytes'])} of {format_bytes(budget)}"),
        ("Fits", facts["fits"]),
        ("Context length", context),
        *((key, settings.shown(value)) for key, value in (own_sampling | values).items()),
    ]
    print_table(rows)


def rm(
    models: Annotated[
        list[str],
        Argument(
            metavar="MODEL", help="A name or, without --yes, a part.", autocompletion=model_names
        ),
    ],
    yes: Yes = False,
) -> None:
    """Delete quantised copies, or models from the Hugging Face cache, which others share."""
    from mlxrt.checkpoints import hub_cache

    kept = settings.read()
    copies = names.in_folder(names.copies_dir())
    cached = hub_cache.repositories()
    pins = [pin for repository in cached for pin in hub_cache.pins(repository)]
    ours = {name: name for name in (*cached, *copies)}
    everywhere = names.in_lm_studio() | kept.own_models() | ours
    chosen = []
    for typed in models:
        meant = kept.aliases.get(typed.lower(), typed)
        known = {pin: pin for pin in pins} if pins and "@" in meant else everywhere
        name = names.pick(meant, known)
        if name is None:
            raise InvalidArgument(f"no downloaded model is {typed!r}{names.nearest(typed, known)}")
        if name not in (*ours, *pins):
            owner = "is in a folder of yours" if name in kept.own_models().values() else ""
            raise InvalidArgument(f"{name} {owner or 'belongs to LM Studio'}: delete it there")
        if any(name in (each, hub_cache.split(each)[0]) for each in served_models()):
            raise InvalidArgument(f"a server offers {name}: end it first, with mlxrt stop --quit")
        if yes and name.lower() != meant.lower():
            raise InvalidArgument(f"--yes needs a model's whole name: is {typed!r} {name}?")
        chosen.append(name)
    for name in dict.fromkeys(chosen):
        if name in copies:
            _delete_copy(name, yes)
        else:
            _delete_download(name, yes)


def _delete_copy(name: str, yes: bool) -> None:
    folder = names.copies_dir() / name
    size = format_bytes(sum(file.stat().st_size for file in folder.rglob("*") if file.is_file()))
    if not (yes or agreed(f"Delete {name} ({size})?")):
        return
    if folder.is_symlink():
        notice(f"Deleted the link to {name}. {size} stay in {folder.resolve()}.")
        folder.unlink()
    else:
        shutil.rmtree(folder)
        notice(f"Deleted {name} ({size}).")


def _delete_download(name: str, yes: bool) -> None:
    from mlxrt.checkpoints import hub_cache

    is_pin = "@" in name
    sizes = hub_cache.file_sizes(hub_cache.split(name)[0])
    size = "" if is_pin else f" ({format_bytes(sum(sizes.values()))})"
    if not (yes or agreed(f"Delete {name}{size}?")):
        return
    hub_cache.delete(name)
    left = {file: nbytes for file, nbytes in sizes.items() if file.exists()}
    notice(f"Deleted {name} ({format_bytes(sum(sizes.values()) - sum(left.values()))}).")
    if left and not is_pin:
        place = max(left, key=left.__getitem__).parent
        notice(f"{format_bytes(sum(left.values()))} that it only linked to stay in {place}.")
