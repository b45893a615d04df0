"""Reading text as people's editors and shells save it."""

import codecs
import json
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from mlxrt.errors import InvalidArgument

STDIN = Path("-")
_UNDECODED = re.compile("[\udc80-\udcff]")


def _encoding(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    # Without a mark, UTF-16 shows by the zero half of each ASCII character.
    even, odd = data[0::2].count(0), data[1::2].count(0)
    if max(even, odd) > len(data) // 8:
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8-sig"


def read_leniently(path: Path) -> str:
    """The text with Unix line ends. Bytes that are not UTF-8 are left for `check_decoded`."""
    try:
        data = sys.stdin.buffer.read() if path == STDIN else path.read_bytes()
        text = data.decode(_encoding(data), "surrogateescape")
    except OSError as error:
        raise InvalidArgument(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InvalidArgument(f"{path} is not whole {error.encoding} text") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def check_decoded(text: str, what: object) -> str:
    if _UNDECODED.search(text):
        raise InvalidArgument(f"{what} is not UTF-8 or UTF-16 text; save it as UTF-8")
    return text


def read_text(path: Path) -> str:
    return check_decoded(read_leniently(path), "stdin" if path == STDIN else path)


def parse_object(text: str, what: object) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, " * ("\n" in text) + f"column {error.colno}"
        raise InvalidArgument(f"{what} is not valid JSON: {error.msg} ({place})") from error
    except (ValueError, RecursionError) as error:  # A huge number, or deep nesting.
        raise InvalidArgument(f"{what} is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise InvalidArgument(f"{what} must be a JSON object, in braces")
    return value


def check_image(path: Path) -> Path:
    with suppress(OSError, RuntimeError):  # A name too long, or `~` before an unknown user.
        if path.expanduser().is_file():
            return path.expanduser()
    raise InvalidArgument(f"there is no image file at {path}")
