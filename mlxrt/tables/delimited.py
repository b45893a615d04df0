"""CSV and TSV, as spreadsheets save them and as people type them."""

import csv
import re
import unicodedata
from collections import deque
from collections.abc import Collection, Iterator
from itertools import islice
from typing import NamedTuple, Self, TextIO

from mlxrt.errors import InvalidArgument
from mlxrt.system.terminal import notice
from mlxrt.system.text_files import check_decoded

MAX_ROW = 1 << 24  # characters in a cell
HEADER_WITHIN = 50  # rows
SEPARATORS = ",;\t|"
# Files joined end to end have a byte order mark at each seam, and DOS ends one with Ctrl-Z.
SEAM = "\ufeff\x1a"
_ONE_COLUMN = "\x1f"  # a separator that text does not hold
# With these no cell needs quotation marks, so many programs write them as they are in the text.
_UNQUOTED = ("\t", _ONE_COLUMN)


def folded(name: str) -> str:
    """A column's name, without the differences that a reader would not notice."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


class _Record(NamedTuple):
    line: int  # where it starts
    cells: list[str]
    lines: list[str]  # as they are in the file


class _Header(NamedTuple):
    record: _Record
    separator: str
    above: list[_Record]
    below: list[_Record]  # the first few

    @property
    def is_lone_cell(self) -> bool:
        return sum(bool(cell.strip()) for cell in self.record.cells) < 2


class Table:
    """`named` are the columns that a template uses."""

    def __init__(self, file: TextIO, name: str, named: Collection[str]) -> None:
        self._file = file
        self._name = name
        header = _find_header(file, name, named)
        self._header = header.record
        self._separator = header.separator if len(header.record.cells) > 1 else _ONE_COLUMN
        self._columns = _column_names(header.record.cells, name)
        self._has_told_of_lines = False
        if header.above:
            line = header.record.line
            notice(f"The header of {name} is on line {line}; what is above it is skipped.")

    def rows(self) -> Iterator[tuple[int, dict[str, str], str | None]]:
        """Each row's line, its cells by column, and why it cannot be run, if so."""
        columns = self._columns
        for record in _records(self._file, self._separator, width=len(self._header.cells)):
            line, cells, _ = record
            repeats_header = len(columns) > 1 and cells == self._header.cells
            if line <= self._header.line or repeats_header or cells == ["```"]:
                continue
            check_decoded("".join(cells), f"line {line} of {self._name}")
            while len(cells) > len(columns) and not cells[-1].strip():
                cells.pop()
            self._tell_of_lines(record)
            problem = self._problem(record)
            if len(cells) > len(columns):
                last = len(columns) - 1
                cells[last:] = [self._separator.join(cells[last:])]
            yield line, dict(zip(columns, cells, strict=False)), problem

    def _problem(self, record: _Record) -> str | None:
        if _holds_rows(record, self._separator, len(self._columns)):
            return (
                f"quotation marks join {len(record.lines)} lines into this row, but each looks "
                'like a row of its own; write a mark that is text as "" inside a quoted cell, or '
                "use JSON Lines if they are one cell"
            )
        if len(record.cells) != len(self._columns):
            return (
                f"the row has {len(record.cells)} cells and the header {len(self._columns)}; a "
                f"cell that holds {self._separator!r} or a line break needs quotation marks"
            )
        return None

    def _tell_of_lines(self, record: _Record) -> None:
        """With one column, nothing tells a cell of several lines from two stray marks."""
        if len(self._columns) == 1 and len(record.lines) > 1 and not self._has_told_of_lines:
            self._has_told_of_lines = True
            last = record.line + len(record.lines) - 1
            notice(
                f"Quotation marks make one row of lines {record.line} to {last} of {self._name}, "
                "and of any others that they enclose."
            )


class _Lines:
    """A file's lines, which can be handed back to be read again."""

    def __init__(self, file: TextIO) -> None:
        file.seek(0)
        self.taken: list[str] = []
        self._file = file
        self._returned: deque[str] = deque()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        line = self._returned.popleft() if self._returned else next(self._file).strip(SEAM)
        self.taken.append(line)
        return line

    def keep_only_first(self) -> None:
        self._returned.extendleft(reversed(self.taken[1:]))
        del self.taken[1:]


def _records(file: TextIO, separator: str, width: int | None = None) -> Iterator[_Record]:
    """Each record that has any text. Until the header's `width` is known, none is refused."""
    csv.field_size_limit(MAX_ROW)
    lines = _Lines(file)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    line = 1
    while True:
        line += len(lines.taken)
        lines.taken = []
        try:
            record = _Record(line, next(reader), lines.taken)
            is_text = separator == "\t" and _holds_rows(record, separator, width or 0)
        except StopIteration:
            return
        except csv.Error as error:
            if width and (separator not in _UNQUOTED or "field limit" in str(error)):
                raise InvalidArgument(
                    f"cannot read the row that starts on line {line}: {error}. A cell that starts "
                    "with a quotation mark must end with one, and have those inside it doubled"
                ) from None
            is_text = True
        if is_text:  # its quotation marks are the writer's own
            lines.keep_only_first()
            record = _Record(line, lines.taken[0].rstrip("\n").split(separator), lines.taken)
        if "".join(record.cells).strip():
            yield record


def _holds_rows(record: _Record, separator: str, width: int) -> bool:
    """Whether a cell of several lines is likelier to be several rows, between two stray marks."""
    if len(record.lines) < 2 or width < 2 or '""' in "".join(record.lines):
        return False
    # Prose has a space after a comma, and a number three digits.
    between_cells = "\t" if separator == "\t" else rf"{re.escape(separator)}(?! |\d{{3}}\b)"
    lines = filter(str.strip, record.lines)
    return all(len(re.findall(between_cells, line)) >= width - 1 for line in lines)


def _find_header(file: TextIO, name: str, named: Collection[str]) -> _Header:
    """The first row with the wanted columns, under whichever separator gives them."""
    wanted = {folded(column) for column in named}
    candidates = []
    for separator in SEPARATORS:
        records = list(islice(_records(file, separator), HEADER_WITHIN))
        for place, record in enumerate(records):
            candidates.append(_Header(record, separator, records[:place], records[place + 1 :]))

    def fits(header: _Header) -> bool:
        names = set(map(folded, header.record.cells))
        return wanted <= names if wanted else bool(names & {"prompt", "messages"})

    found = sorted(filter(fits, candidates), key=lambda each: (each.record.line, each.is_lone_cell))
    if not found:
        raise _no_header(name, named, candidates)
    first = found[0]
    wider = next((each for each in found if not each.is_lone_cell), None)
    if wider is None or not first.is_lone_cell or not _heads_rows(wider):
        return first
    # The first is a title that happens to be a column's name. Or is the other a row of prose?
    if f"{wider.separator} " in wider.record.lines[0]:
        raise InvalidArgument(
            f"the header of {name} may be line {first.record.line} or line {wider.record.line}: "
            "delete the first if it is a title, or else put the second in quotation marks"
        )
    return wider


def _heads_rows(header: _Header) -> bool:
    """Whether most rows below it have its columns."""
    width = len(header.record.cells)
    alike = [record for record in header.below if len(record.cells) == width]
    return 2 * len(alike) > len(header.below)


def _no_header(name: str, named: Collection[str], candidates: list[_Header]) -> InvalidArgument:
    records = (candidate.record for candidate in candidates)
    widest = max(records, key=lambda record: (len(record.cells), -record.line), default=None)
    cells = [check_decoded(cell, name).strip() for cell in widest.cells] if widest else []
    missing = [column for column in named if folded(column) not in map(folded, cells)]
    hint = "" if named else "; name a column in --template, or save plain prompts as .txt"
    return InvalidArgument(
        f"{name} has no column {(missing or ['prompt'])[0]!r}: "
        f"its header seems to be {', '.join(cells)!r:.200}{hint}"
    )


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
