"""Files named in a chat's message: `@notes.txt`, or a path that was dragged onto the terminal."""

import logging
import re
from contextlib import suppress
from pathlib import Path

from mlxrt.checkpoints.files import one_line
from mlxrt.errors import InvalidArgument, format_bytes
from mlxrt.system.terminal import notice
from mlxrt.system.text_files import read_text

_IMAGES = {".png", ".jpg", ".jpeg", ".gif", ".webp", ".bmp", ".tif", ".tiff", ".heic", ".avif"}
_BYTES_PER_TOKEN = 16  # more than any text has, so a larger file cannot fit
# A terminal writes a dragged file's path in quotes, or with a backslash before each space.
# It leaves other spaces bare, such as the narrow one before "PM" in a screenshot's name.
_WORD = re.compile(r"""(?<![^\s(])(@?)(?:'([^'\n]+)'|"([^"\n]+)"|((?:\\.|[^ \t\r\n\\])+))""")
_UNFINISHED = re.compile(r"(?<![^\s(])@((?:\\.|[^\s\\])*)\Z")


def _file(name: str) -> Path | None:
    for spelling in (name, name.rstrip(".,;:?!)"), *name.split()[:1]):
        with suppress(OSError, RuntimeError, ValueError):
            if (path := Path(spelling).expanduser()).is_file():
                return path
    return None


def _text_of(path: Path, context_length: int) -> str:
    if path.suffix.lower() == ".pdf":
        return _text_of_pdf(path, context_length)
    size = path.stat().st_size
    if size > _BYTES_PER_TOKEN * context_length:
        raise InvalidArgument(
            f"{path} is {format_bytes(size)}, too long for a context of {context_length:,} tokens"
        )
    return read_text(path).removesuffix("\n")


def _text_of_pdf(path: Path, context_length: int) -> str:
    from pypdf import PdfReader

    logging.getLogger("pypdf").setLevel(logging.ERROR)  # it reports every flaw that it mends
    pages = []
    room = _BYTES_PER_TOKEN * context_length
    try:
        for page in PdfReader(path).pages:
            pages.append(page.extract_text().strip())
            room -= len(pages[-1])
            if room < 0:
                break
    except Exception as error:  # a damaged file leads it to any error
        raise InvalidArgument(f"cannot read {path} as a PDF: {one_line(error)}") from error
    if room < 0:
        raise InvalidArgument(f"{path} is too long for a context of {context_length:,} tokens")
    if not any(pages):
        raise InvalidArgument(f"{path} holds no text: give a scan's pages as images")
    if not all(pages):
        notice(f"{pages.count('')} of the {len(pages)} pages of {path.name} hold no text.")
    return "\n\n".join(filter(None, pages))


def completions(line: str) -> tuple[int, list[str]]:
    """For a line that ends in `@` and the start of a path: that start's length, and the paths."""
    word = _UNFINISHED.search(line)
    if word is None:
        return 0, []
    folder, slash, start = _unescaped(word[1]).rpartition("/")
    found = []
    with suppress(OSError, RuntimeError, ValueError):
        for path in sorted(Path(folder + slash).expanduser().iterdir()):
            is_hidden = path.name.startswith(".") and not start
            if path.name.startswith(start) and not is_hidden:
                name = folder + slash + path.name + ("/" if path.is_dir() else "")
                found.append(re.sub(r"""([ \\'"])""", r"\\\1", name))
    return len(word[1]), found


def _unescaped(word: str) -> str:
    return re.sub(r"\\(.)", r"\1", word)


def attach(message: str, *, context_length: int, vision: bool) -> tuple[str, list[Path]]:
    """The message after the text of its files, and its images."""
    texts: dict[Path, str] = {}
    images: dict[Path, None] = {}
    for word in _WORD.finditer(message):
        name = word[2] or word[3] or _unescaped(word[4])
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
