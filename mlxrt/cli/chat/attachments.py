"""Files named in a chat's message: `@notes.txt`, or a path that was dragged onto the terminal."""

import re
from contextlib import suppress
from pathlib import Path

from mlxrt.errors import InvalidArgument, format_bytes
from mlxrt.system.terminal import notice
from mlxrt.system.text_files import read_text

_IMAGES = {".png", ".jpg", ".jpeg", ".gif", ".webp", ".bmp", ".tif", ".tiff", ".heic", ".avif"}
_BYTES_PER_TOKEN = 16  # more than any text has, so a larger file cannot fit
# A terminal writes a dragged file's path in quotes, or with a backslash before each space.
# It leaves other spaces bare, such as the narrow one before "PM" in a screenshot's name.
_WORD = re.compile(r"""(?<![^\s(])(@?)(?:'([^'\n]+)'|"([^"\n]+)"|((?:\\.|[^ \t\r\n\\])+))""")


def _file(name: str) -> Path | None:
    for spelling in (name, name.rstrip(".,;:?!)"), *name.split()[:1]):
        with suppress(OSError, RuntimeError, ValueError):
            if (path := Path(spelling).expanduser()).is_file():
                return path
    return None


def _text_of(path: Path, context_length: int) -> str:
    size = path.stat().st_size
    if size > _BYTES_PER_TOKEN * context_length:
        raise InvalidArgument(
            f"{path} is {format_bytes(size)}, too long for a context of {context_length:,} tokens"
        )
    return read_text(path).removesuffix("\n")


def attach(message: str, *, context_length: int, vision: bool) -> tuple[str, list[Path]]:
    """The message after the text of its files, and its images."""
    texts: dict[Path, str] = {}
    images: dict[Path, None] = {}
    for word in _WORD.finditer(message):
        name = word[2] or word[3] or re.sub(r"\\(.)", r"\1", word[4])
        asked = bool(word[1])
        # A pasted log or traceback is full of paths that nobody means to attach.
        dragged = name.startswith("/") and "\n" not in message.strip()
        if not (asked or dragged):
            continue
        path = _file(name)
        if path is None:
            if asked and re.search(r"/|\.\w", name) and "\n" not in message:
                notice(f"There is no file {name}, so @{name} is sent as text.")
            elif not asked and Path(name).suffix.lower() in _IMAGES:
                notice(f"There is no file {name}, so it is sent as text.")
        elif path.suffix.lower() in _IMAGES:
            if not vision:
                raise InvalidArgument(f"this model cannot see {path.name}; use a vision model")
            images[path] = None
        else:
            try:
                texts[path] = _text_of(path, context_length)
            except InvalidArgument as error:
                if asked:
                    raise
                notice(f"Not attached: {error}.")
    for path in images:
        notice(f"Attached {path.name}.")
    blocks = []
    for path, text in texts.items():
        notice(f"Attached {path.name}: {len(text.splitlines()):,} line(s).")
        fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
        blocks.append(f"{path.name}:\n{fence}\n{text}\n{fence}")
    return "\n\n".join([*blocks, message]), list(images)
