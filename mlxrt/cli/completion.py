"""What the shell offers for Tab."""

from collections.abc import Callable, Iterable
from contextlib import suppress

import typer

from mlxrt.checkpoints import names
from mlxrt.errors import MlxrtError


def model_names(context: typer.Context, incomplete: str) -> list[str]:
    """The settings are made of the flags that use this, so their names come by the context."""
    return matching_models(incomplete, context.obj)


def matching_models(incomplete: str, other_names: Callable[[], Iterable[str]]) -> list[str]:
    """Aliases and the models on disk, with or without their owners."""
    known = list(names.downloaded())
    with suppress(MlxrtError):  # the command itself will say what is wrong with the settings
        known += other_names()
    short = [name.rpartition("/")[2] for name in known] if incomplete else []
    return sorted({name for name in (*known, *short) if name.startswith(incomplete)})
