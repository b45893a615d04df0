"""`mlxrt pull`: download or update a model or an adapter, or make a quantised copy."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option

from mlxrt.checkpoints import files, names
from mlxrt.cli import settings
from mlxrt.cli.commands.models import Budget, Yes, agreed, budget_for, served_models
from mlxrt.cli.completion import model_names
from mlxrt.cli.offers import offer_drafter
from mlxrt.errors import InvalidArgument, LoadError, MlxrtError, OutOfMemory, format_bytes
from mlxrt.system.progress import Bar
from mlxrt.system.terminal import notice

if TYPE_CHECKING:
    from mlxrt.checkpoints.checkpoint import Checkpoint

_LEAST_AGREEMENT = 0.6  # below it, a copy's replies are plainly worse


def pull(
    model: Annotated[
        str,
        Argument(
            help="A Hugging Face id or address, with @revision to pin it.",
            autocompletion=model_names,
        ),
    ],
    bits: Annotated[
        Literal[2, 3, 4, 5, 6, 8] | None,
        Option(help="Also make a quantised copy, MODEL-Nbit. MODEL may then be a folder."),
    ] = None,
    memory_limit: Budget = None,
    trust_remote_code: Annotated[
        bool, Option("--trust-remote-code", help="With --bits, let it run its own code.")
    ] = False,
    yes: Yes = False,
) -> None:
    """Download or update a model or an adapter, without loading it."""
    from mlxrt.checkpoints import finding
    from mlxrt.checkpoints.fit import fit

    kept = settings.read()
    name = kept.resolve(model)
    budget = budget_for(memory_limit)
    needs_hub = not finding.is_on_disk(name) if bits else not finding.is_local(name)
    if needs_hub:
        with names.suggesting([name], kept.other_names):
            folder = _download(name, None if bits else budget, yes)
        if folder is None:
            return
        if not (folder / "config.json").exists():
            notice(f"The adapter {name} is on disk. Use it with --adapter {name}.")
            return
    found = finding.locate_any(name)
    if bits:
        found = _quantise(found, bits, trust_remote_code)
    notice(f"{found.name} is on disk: {format_bytes(found.disk_bytes)}.")
    plan = fit(found, None, budget)
    if plan.streams and plan.nbytes <= budget:
        notice("It is larger than memory, so it streams: its experts are read as they are needed.")
    elif not plan.streams:
        offer_drafter(found.name, once=False)


def _download(name: str, budget: int | None, yes: bool) -> Path | None:
    """None if it would not fit, and is not wanted then."""
    from mlxrt.checkpoints import finding, hub_cache

    before = hub_cache.model(name)
    try:
        folder = finding.update(name, budget)
    except OutOfMemory as error:
        sizes = f"{format_bytes(error.needed)}, and the budget is {format_bytes(error.available)}"
        notice(f"{name} will not fit in memory: it needs {sizes}.")
        if error.cure:
            notice(f"You can {error.cure}.")
        if not (yes or agreed("Download it anyway?")):
            return None
        folder = finding.update(name, None)
    if before == folder:
        notice(f"{name} is up to date.")
    elif before:
        notice(f"Updated {name} from {before.name[:7]} to {folder.name[:7]}.")
    repository = hub_cache.split(name)[0]
    # A server loads its models again by their folders, and so the adapters that it may have.
    is_adapter = files.adapter_weights(folder) is not None
    served = {hub_cache.split(each)[0] for each in served_models()}
    if repository not in served and not (is_adapter and served):
        hub_cache.delete_spare(repository)
    elif before not in (None, folder):
        notice("A server has the earlier one, which stays on disk until a later pull. Restart it.")
    return folder


def _quantise(original: "Checkpoint", bits: int, trust_remote_code: bool) -> "Checkpoint":
    from mlxrt.checkpoints import finding
    from mlxrt.loading import quantisation_loss, quantising
    from mlxrt.system.awake import Wakefulness

    if original.quantization:
        raise InvalidArgument(f"{original.name} is {original.quantization}: give its original")
    finding.locate(original.path, trust_remote_code=trust_remote_code)  # refuses other kinds
    name = _name_of_copy(original.name, bits)
    bar = Bar("Quantising", "tensors")
    with Wakefulness(), _replacing(names.copies_dir() / name) as folder:
        try:
            quantising.write_quantised(original, folder, bits, trust_remote_code, bar.show)
            bar.hide()
            notice("Comparing the copy with its original.")
            copy = finding.locate_any(folder)
            loss = quantisation_loss.measure(original, copy, trust_remote_code)
        except MlxrtError:
            raise
        except Exception as error:  # a model's file raises what it likes, and MLX a full disk
            raise LoadError(f"cannot quantise {original.name}: {files.one_line(error)}") from error
        finally:
            bar.hide()
    notice(
        f"On {loss.tokens} tokens of prose and code, its KL divergence from the original is "
        f"{loss.kl:.3f}, and the best token agrees {loss.agreement:.0%} of the time."
    )
    if loss.agreement < _LEAST_AGREEMENT:
        notice("That is a great loss: try more bits.")
    if not finding.is_local(original.name):
        notice(f"The original stays on disk, until `mlxrt rm {original.name}`.")
    return finding.locate_any(name)


def _name_of_copy(original: str, bits: int) -> str:
    if Path(names.in_full(original)).is_absolute():
        original = Path(names.in_full(original)).name
    owner, _, model = original.partition("@")[0].rpartition("/")
    return f"{owner or 'local'}/{names.as_hub_id(model)}-{bits}bit"


@contextmanager
def _replacing(target: Path) -> Iterator[Path]:
    """An empty folder, which takes the place of `target` if the block ends well."""
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(".partial")
    earlier = target.with_name(".earlier")
    lock = os.open(target.parent, os.O_RDONLY)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)  # so that these two are nobody else's
        for leftover in (partial, earlier):
            shutil.rmtree(leftover, ignore_errors=True)
        partial.mkdir()
        yield partial
        if target.exists():
            target.rename(earlier)
        partial.rename(target)
    finally:
        for leftover in (partial, earlier):
            shutil.rmtree(leftover, ignore_errors=True)
        os.close(lock)
