"""Reading text as people's editors and shells save it."""

import io
import json
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TextIO

from mlxrt.errors import InvalidArgument

STDIN = Path("-")
_UNDECODED = re.compile("[\0\udc80-\udcff]")


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """A file that can be read more than once, with Unix line ends.

    Bytes that are not UTF-8 are left for `check_decoded`.
    """
    with ExitStack() as files:
        try:
            data = sys.stdin.buffer if path == STDIN else files.enter_context(path.open("rb"))
            if path == STDIN or not data.seekable():
                shutil.copyfileobj(data, spool := files.enter_context(tempfile.TemporaryFile()))
                data = spool
            data.seek(0)
            encoding = json.detect_encoding(data.read(4))  # of any text, not only JSON
            data.seek(0)
        except OSError as error:
            raise InvalidArgument(f"cannot read {path}: {error.strerror}") from error
        try:
            yield files.enter_context(io.TextIOWrapper(data, encoding, "surrogateescape"))
        except UnicodeDecodeError as error:
            raise InvalidArgument(
                f"{path} is not a text, or not whole, in {error.encoding}"
            ) from error


def check_decoded(text: str, what: object) -> str:
    if _UNDECODED.search(text):
        raise InvalidArgument(f"{what} is not a text in UTF-8 or UTF-16; save it as UTF-8")
    return text


def read_text(path: Path) -> str:
    with open_text(path) as file:
        return check_decoded(file.read(), "stdin" if path == STDIN else path)


def parse_json(text: str, what: object) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        place = f"column {error.colno}"
        if "\n" in text:
            place = f"line {error.lineno}, {place}"
        raise InvalidArgument(f"{what} is not valid JSON: {error.msg} ({place})") from error
    except (ValueError, RecursionError) as error:  # A huge number, or deep nesting.
        raise InvalidArgument(f"{what} is not valid JSON: {error}") from error


def parse_object(text: str, what: object) -> dict[str, Any]:
    value = parse_json(text, what)
    if not isinstance(value, dict):
        raise InvalidArgument(f"{what} must be a JSON object, in braces")
    return value
