"""`mlxrt doctor`: what this machine has, and how a model would run on it."""

import platform
import sys
from typing import TYPE_CHECKING, Annotated

from typer import Option

from mlxrt.cli import settings
from mlxrt.cli.completion import model_names
from mlxrt.cli.opening import ModelSlot, ServerFlags
from mlxrt.cli.options import LoadFlags, with_flag_groups
from mlxrt.errors import InvalidArgument, format_bytes
from mlxrt.system.terminal import print_table, write

if TYPE_CHECKING:
    from mlxrt.api.backend import Backend

_COPIED = "copied for each session: only routed attention over full-length keys can share them"


def _version(package: str) -> str:
    from importlib.metadata import PackageNotFoundError, version

    try:
        return version(package)
    except PackageNotFoundError:
        return "not installed"


def _describe_machine() -> list[tuple[str, str]]:
    from mlxrt.system import blas, device, paths, pressure

    memory = pressure.memory()
    settings_file = paths.settings_path()
    absent = "" if settings_file.exists() else " (not there yet)"
    return [
        ("Device", device.name()),
        ("System", platform.platform()),
        ("Memory", f"{format_bytes(memory.total)}, {format_bytes(memory.available)} free"),
        ("Memory budget", format_bytes(device.memory_limit())),
        ("BLAS", blas.describe()),
        ("Default model", device.default_model()),
        ("Data folder", str(paths.data_dir())),
        ("Cache folder", str(paths.cache_dir())),
        ("State folder", str(paths.state_dir())),
        ("Settings file", f"{settings_file}{absent}"),
        ("Python", platform.python_version()),
        *((name, _version(name)) for name in ("mlxrt", "mlx", "mlx-lm", "mlx-vlm", "transformers")),
    ]


def _describe_model(model: "Backend") -> list[tuple[str, str]]:
    info = model.info
    abilities = {"chat": info.has_template, "reasoning": info.reasoning, "images": info.vision}
    drafter = [("Trained drafter", info.drafter)] if info.drafter else []
    streamed = f"{format_bytes(info.streamed_bytes)} of experts stay on disk"
    context_note = f": {info.context_note}" if info.context_note else ""
    return [
        ("Model", model.name),
        ("Architecture", f"{info.architecture}, {info.parameters:,} parameters"),
        ("Weights", f"{format_bytes(info.weight_bytes)}, {info.quantization or info.dtype}"),
        ("Memory", f"streams: {streamed}" if info.streamed_bytes else "fits"),
        ("Tier", f"{info.tier}: {info.tier_reason}"),
        ("Context length", f"{model.context_length:,} tokens{context_note}"),
        ("KV per token", f"{info.kv_bytes_per_token:,} bytes"),
        ("Shared prefixes", "held once" if info.shares_prefixes else _COPIED),
        ("Abilities", ", ".join(name for name, has in abilities.items() if has) or "plain text"),
        *drafter,
    ]


@with_flag_groups
def doctor(
    *,
    model: Annotated[
        str | None,
        Option("--model", "-m", help="Also check this model.", autocompletion=model_names),
    ] = None,
    loading: LoadFlags,
) -> None:
    """Show the device, memory, versions and settings, and how a model would run."""
    if model is None and loading != LoadFlags():
        raise InvalidArgument("flags for loading need --model")
    print_table(_describe_machine())
    rows = settings.read().rows()
    if rows:
        write(sys.stdout, "\n")
        print_table(rows)
    if model is not None:
        with ModelSlot(ServerFlags(local=True), loading) as slot:
            backend = slot.open(model).backend
            write(sys.stdout, "\n")
            print_table(_describe_model(backend))
