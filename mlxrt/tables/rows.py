"""The rows of a batch file: lines of text or JSON, a JSON array, or a table."""

import math
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from mlxrt.errors import InvalidArgument
from mlxrt.system.text_files import STDIN, check_decoded, parse_json, parse_object
from mlxrt.tables.delimited import SEAM, SEPARATORS, Table, folded

_BLOCK = 1 << 16
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")

Record = dict[str, Any]


@dataclass(frozen=True)
class Row:
    """`line` is where it starts, or its place in an array. With a `problem`, it cannot be run."""

    line: int
    fields: Record
    problem: str | None = None


class RowFile:
    """Each loop over it reads the file anew. `named` are the columns that a template uses."""

    def __init__(
        self, file: TextIO, path: Path, named: Collection[str] = (), suffix: str = ""
    ) -> None:
        self.name = "stdin" if path == STDIN else str(path)
        self._file = file
        self._table: Table | None = None
        start = file.read(_BLOCK).lstrip()
        suffix = suffix or path.suffix.lower()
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
            self._table = Table(file, self.name, named)

    @property
    def is_table(self) -> bool:
        """Whether it is CSV or TSV, in which every value is text."""
        return self._table is not None

    def __iter__(self) -> Iterator[Row]:
        self._file.seek(0)
        if self._table:
            return (Row(*row) for row in self._table.rows())
        if self._is_array:
            return _array_rows(self._file, self.name)
        return _line_rows(self._file, self._all_json)


def _line_rows(file: TextIO, all_json: bool) -> Iterator[Row]:
    for number, line in enumerate(file, 1):
        text = line.strip().strip(SEAM).strip()
        if text:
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
    text = check_decoded(file.read(), name).rstrip().rstrip(SEAM)
    for number, value in enumerate(parse_json(text, name), 1):
        yield _json_row(number, value)


def _looks_like_header(start: str) -> bool:
    """For a file whose name does not tell: two or more bare words, of which one is `prompt`."""
    first = folded(re.sub(f"[{SEPARATORS}]", ",", start.partition("\n")[0]).replace('"', ""))
    names = [name.strip() for name in first.split(",")]
    return len(names) > 1 and "prompt" in names and all(re.fullmatch(r"\w*", n) for n in names)
