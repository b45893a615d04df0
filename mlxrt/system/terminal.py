"""Writing to a terminal without letting the text drive it."""

import re
import sys
from collections.abc import Sequence
from typing import TextIO

# C0 and C1 controls other than tab and newline, and lone surrogates, which cannot be encoded.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    r"""The text with its control characters spelt out, so that ESC reads `\x1b`."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def write(file: TextIO, text: str, *, dim: bool = False) -> None:
    """A terminal gets printable text; a pipe or a file gets the text unchanged."""
    if not text:
        return
    if file.isatty():
        text = printable(text)
        if dim:
            text = f"\x1b[2m{text}\x1b[0m"
    file.write(text)
    file.flush()


def notice(message: str) -> None:
    write(sys.stderr, printable(message) + "\n", dim=True)


def complain(error: object) -> None:
    """One line on stderr, however many the error has."""
    write(sys.stderr, f"mlxrt: {printable(' '.join(str(error).splitlines()))}\n")


def can_ask() -> bool:
    return sys.stdin is not None and sys.stdin.isatty()


def agrees(question: str) -> bool:
    from typer import confirm

    return confirm(printable(question), err=True)


def print_table(rows: Sequence[Sequence[str]]) -> None:
    """Aligned columns that are never cut or wrapped, so a name can be copied."""
    cells = [[printable(" ".join(cell.splitlines())) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        write(sys.stdout, "  ".join(map(str.ljust, row, widths)).rstrip() + "\n")
