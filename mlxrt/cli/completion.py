"""What the shell offers for Tab."""

from contextlib import suppress

from mlxrt.checkpoints import names
from mlxrt.errors import MlxrtError


def model_names(incomplete: str) -> list[str]:
    """Aliases and the models on disk, with or without their owners."""
    from mlxrt.cli import settings  # it imports the flags that use this

    known = list(names.downloaded())
    with suppress(MlxrtError):  # the command itself will say what is wrong with the file
        known += settings.read().other_names
    short = [name.rpartition("/")[2] for name in known] if incomplete else []
    return sorted({name for name in (*known, *short) if name.startswith(incomplete)})
