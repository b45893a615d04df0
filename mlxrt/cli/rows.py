"""The rows of a batch file, read one at a time: lines of text or JSON, a JSON array, or a table."""

import csv
import json
import math
import re
import unicodedata
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import count, islice
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from mlxrt.cli.files import STDIN, check_decoded, parse_object
from mlxrt.cli.terminal import notice
from mlxrt.errors import InvalidArgument

MAX_ROW = 1 << 24  # characters in a cell, or in an element of an array
HEADER_WITHIN = 50  # rows
SEPARATORS = ",;\t|"
_ONE_COLUMN = "\x1f"  # a separator that text does not hold
_BLOCK = 1 << 16
# Files joined end to end have a byte order mark at each seam, and DOS ends one with Ctrl-Z.
_SEAM = "\ufeff\x1a"
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_SPACE = re.compile(r"[\s\x1a]*")

Record = dict[str, Any]


@dataclass(frozen=True)
class Row:
    """`line` is where it starts, or its place in an array. With a `problem`, it cannot be run."""

    line: int
    fields: Record
    problem: str | None = None


def folded(name: str) -> str:
    """A column's name, without the differences that a reader would not notice."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


class RowFile:
    """Each loop over it reads the file anew. `named` are the columns that a template uses."""

    def __init__(self, file: TextIO, path: Path, named: Collection[str] = ()) -> None:
        self.name = "stdin" if path == STDIN else str(path)
        self._file = file
        self._header: _Header | None = None
        start, suffix = file.read(_BLOCK).lstrip(), path.suffix.lower()
        self._all_json = suffix in _JSON_SUFFIXES or (bool(named) and start.startswith("{"))
        openers = r'[{"\]]' if self._all_json else r'\{\s*"'
        self._is_array = bool(re.match(rf"\[\s*{openers}", start))
        if self._all_json and re.match(r"\{ *\n", start):
            raise InvalidArgument(
                f"{self.name} is one JSON object over several lines; "
                "write the rows as an array, or one on each line"
            )
        is_table = named or suffix in (".csv", ".tsv") or _looks_like_header(start)
        is_json = self._all_json or self._is_array or start.startswith('{"')
        if start and is_table and not is_json:
            self._header = _find_header(file, self.name, named)

    @property
    def is_table(self) -> bool:
        """Whether it is CSV or TSV, in which every value is text."""
        return self._header is not None

    def __iter__(self) -> Iterator[Row]:
        self._file.seek(0)
        if self._header:
            return _table_rows(self._file, self.name, self._header)
        if self._is_array:
            return _array_rows(self._file, self.name)
        return _line_rows(self._file, self._all_json)


def _line_rows(file: TextIO, all_json: bool) -> Iterator[Row]:
    for number, line in enumerate(file, 1):
        if text := line.strip().strip(_SEAM).strip():
            try:
                check_decoded(text, "the line")
                is_json = all_json or text.startswith("{")
                fields = parse_object(text, "the line") if is_json else {"prompt": text}
            except InvalidArgument as error:
                yield Row(number, {}, str(error))
            else:
                yield _json_row(number, fields)


def _json_row(number: int, value: object) -> Row:
    if isinstance(value, str):
        return Row(number, {"prompt": value})
    if not isinstance(value, dict):
        return Row(number, {}, "the row must be a JSON object, in braces")
    if isinstance(label := value.get("id"), float) and not math.isfinite(label):
        return Row(number, {}, f"id is {label}, which a JSON result cannot hold")
    return Row(number, value)


def _array_rows(file: TextIO, name: str) -> Iterator[Row]:
    """`json` reads only whole documents, so it is given the elements one by one."""
    text, at, decode = "", 0, json.JSONDecoder().raw_decode

    def read_more() -> bool:
        nonlocal text, at
        more = check_decoded(file.read(max(_BLOCK, len(text) - at)), name)
        text, at = text[at:] + more, 0
        return bool(more)

    def peek() -> str:
        nonlocal at
        while True:
            at = space.end() if (space := _SPACE.match(text, at)) else at
            if at < len(text) or not read_more():
                return text[at : at + 1]

    for number in count(1):
        if peek() != ("[" if number == 1 else ","):
            break
        at += 1
        if peek() == "]":
            break
        while True:
            try:
                value, at = decode(text, at)
                break
            except (ValueError, RecursionError) as error:
                too_long = len(text) - at > MAX_ROW
                if too_long or not read_more():
                    limit = f", or is over {MAX_ROW:,} characters" * too_long
                    cause = getattr(error, "msg", error)
                    message = f"row {number} of {name} is not valid JSON{limit}: {cause}"
                    raise InvalidArgument(message) from None
        yield _json_row(number, value)
    if peek() != "]":
        raise InvalidArgument(f"{name} is not valid JSON: no , or ] follows row {number - 1}")
    at += 1
    if peek():
        raise InvalidArgument(f"{name} is not valid JSON: it goes on after the array's closing ]")


class _Header(NamedTuple):
    line: int
    cells: list[str]
    separator: str
    rows_above: int


def _looks_like_header(start: str) -> bool:
    """For a file whose name does not tell: two or more bare words, of which one is `prompt`."""
    first = folded(re.sub(f"[{SEPARATORS}]", ",", start.partition("\n")[0]).replace('"', ""))
    names = [name.strip() for name in first.split(",")]
    return len(names) > 1 and "prompt" in names and all(re.fullmatch(r"\w*", n) for n in names)


def _records(file: TextIO, separator: str, *, strict: bool) -> Iterator[tuple[int, list[str]]]:
    """Each record that has any text, with the line on which it starts."""
    csv.field_size_limit(MAX_ROW)
    file.seek(0)
    lines = (line.strip(_SEAM) for line in file)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)
    line = 1
    try:
        for cells in reader:
            if "".join(cells).strip():
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise InvalidArgument(
            f"cannot read the row that starts on line {line}: {error}. A cell that starts with a "
            "quotation mark must end with one, and have those inside it doubled"
        ) from None


def _find_header(file: TextIO, name: str, named: Collection[str]) -> _Header:
    """The first row with the wanted columns, under whichever separator gives them."""
    wanted = {folded(column) for column in named}
    candidates = [
        _Header(line, cells, separator, above)
        for separator in SEPARATORS
        for above, (line, cells) in enumerate(
            islice(_records(file, separator, strict=False), HEADER_WITHIN)
        )
    ]

    def fits(header: _Header) -> bool:
        names = set(map(folded, header.cells))
        return wanted <= names if wanted else bool(names & {"prompt", "messages"})

    found = [header for header in candidates if fits(header)]
    if not found:
        widest = max(candidates, key=lambda each: (len(each.cells), -each.line), default=None)
        cells = [check_decoded(cell, name).strip() for cell in widest.cells] if widest else []
        missing = [column for column in named if folded(column) not in map(folded, cells)]
        hint = "" if named else "; name a column in --template, or save plain prompts as .txt"
        raise InvalidArgument(
            f"{name} has no column {(missing or ['prompt'])[0]!r}: "
            f"its header seems to be {', '.join(cells)!r:.200}{hint}"
        )
    # A title may be just the name of a column, so a lone cell gives way to a wider row.
    header = min(found, key=lambda each: (sum(map(bool, each.cells)) < 2, each.line))
    if header.rows_above:
        notice(f"The header of {name} is on line {header.line}; what is above it is skipped.")
    return header if len(header.cells) > 1 else header._replace(separator=_ONE_COLUMN)


def _column_names(cells: list[str], file_name: str) -> list[str]:
    names = [check_decoded(cell, file_name).strip() for cell in cells]
    while not names[-1]:
        names.pop()
    names = [name or f"column {number}" for number, name in enumerate(names, 1)]
    seen = set()
    for name in names:
        if folded(name) in seen:
            raise InvalidArgument(f"{file_name} has two columns named {name!r}: rename one")
        seen.add(folded(name))
    return names


def _table_rows(file: TextIO, name: str, header: _Header) -> Iterator[Row]:
    names = _column_names(header.cells, name)
    for line, cells in _records(file, header.separator, strict=True):
        repeats_header = len(names) > 1 and cells == header.cells
        if line <= header.line or repeats_header or cells == ["```"]:
            continue
        check_decoded("".join(cells), f"line {line} of {name}")
        while len(cells) > len(names) and not cells[-1].strip():
            cells.pop()
        problem = None
        if len(cells) != len(names):
            problem = (
                f"the row has {len(cells)} cells and the header {len(names)}; a cell that holds "
                f"{header.separator!r} or a line break needs quotation marks"
            )
            cells[len(names) - 1 :] = [header.separator.join(cells[len(names) - 1 :])]
        yield Row(line, dict(zip(names, cells, strict=False)), problem)
