"""Arguments that name a file, checked before any model is loaded."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from mlxrt.errors import InvalidArgument
from mlxrt.system.text_files import parse_object, read_text


def read_schema(given: str) -> dict[str, Any]:
    """A JSON Schema from a file or the command line, checked now so that a slip costs no load."""
    from mlxrt.grammar.given_schemas import unwrapped
    from mlxrt.grammar.matcher import Constraint

    if given.lstrip().startswith("{") and not os.path.exists(given):  # noqa: PTH110, never raises
        schema = parse_object(given, "--schema")
    else:
        schema = parse_object(read_text(Path(given)), given)
    Constraint.of(schema=schema)
    inner = unwrapped(schema)
    if inner and inner.keys() <= {"title", "description"}:
        raise InvalidArgument('--schema has only a title or description: give it a "type"')
    return inner


def check_image(path: Path) -> Path:
    with suppress(OSError, RuntimeError):  # A name too long, or `~` before an unknown user.
        if path.expanduser().is_file():
            return path.expanduser()
    raise InvalidArgument(f"there is no image file at {path}")
