"""A table job: the user's rows come out in order, with the replies as more columns."""

import csv
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import chain, repeat
from pathlib import Path

from mlxrt.api.backend import Backend
from mlxrt.api.options import Options
from mlxrt.api.reply import Reply
from mlxrt.checkpoints.names import in_full
from mlxrt.errors import EngineFailure, InvalidArgument, MlxrtError, ModelClosed
from mlxrt.grammar.given_schemas import unwrapped
from mlxrt.system.terminal import notice, write
from mlxrt.tables import journal as journals
from mlxrt.tables.delimited import folded
from mlxrt.tables.row_requests import (
    RowReader,
    RowRequest,
    answers,
    as_text,
    extras,
    to_json,
    without_nan,
)
from mlxrt.tables.rows import Record, RowFile
from mlxrt.tables.tally import Tally
from mlxrt.text.formats.schemas import target_of

_ASKED_BY = {
    "choices": "probabilities",
    "tools": "tool_calls",
    "logprobs": "logprobs",
    "prompt_logprobs": "prompt_logprobs",
}
_SEPARATORS = {".csv": ",", ".tsv": "\t"}
_FORMATS = (*_SEPARATORS, ".jsonl", ".ndjson", ".json")
_FORMULA = re.compile(r"[\t\r]|\s*[-=+@\uff0d\uff1d\uff0b\uff20]")
_NUMBER = re.compile(r"[-+]?[0-9]+(\.[0-9]+)?([eE][-+]?[0-9]+)?")


class _Columns:
    """The output's columns. The user's keep their names, and the job's make way for them."""

    def __init__(self, rows: RowFile, reader: RowReader, reasons: bool) -> None:
        self.own: dict[str, None] = {}
        fields: dict[str, None] = {}
        optional = dict.fromkeys(["reasoning"] * reasons)
        for row in rows:
            self.own |= dict.fromkeys(row.fields)
            options = reader.request(row).options
            fields |= dict.fromkeys(_properties(options.get("schema")))
            optional |= {part: None for name, part in _ASKED_BY.items() if name in options}
        self._taken = set(map(folded, self.own))
        parts = {name: self._free(name) for name in ("reply", *optional, "finish_reason", "error")}
        self._fields = {name: self._free(name) for name in fields}
        self._parts = parts
        self.names = [*self.own, parts["reply"], *self._fields.values(), *[*parts.values()][1:]]

    def of(self, result: Record) -> Record:
        """The job's cells for one row."""
        parsed = result["parsed"] if isinstance(result.get("parsed"), dict) else {}
        cells = {column: parsed.get(name) for name, column in self._fields.items()}
        return cells | {column: result.get(name) for name, column in self._parts.items()}

    def _free(self, name: str) -> str:
        while folded(name) in self._taken:
            name = f"model_{name}"
        self._taken.add(folded(name))
        return name


def check_output(output: Path, source: Path) -> None:
    if output.suffix.lower() not in _FORMATS:
        raise InvalidArgument(f"--output must end in one of {', '.join(_FORMATS)}")
    if not output.parent.is_dir():
        raise InvalidArgument(f"there is no folder {output.parent} for --output")
    if output.exists() and source.exists() and output.samefile(source):
        raise InvalidArgument("--output must be another file than --batch")
    _check_free(output)


def _check_free(output: Path) -> None:
    if output.exists() and output.stat().st_size and not journals.path_for(output).exists():
        raise InvalidArgument(
            f"{output} exists, and is no unfinished job's: delete it, or choose another name"
        )


def run(
    backend: Backend,
    rows: RowFile,
    reader: RowReader,
    output: Path | None,
    adapter: object,
    tally: Tally,
) -> None:
    """Answer the rows that the journal lacks. The output is written from its start every time."""
    Options.of(reader.defaults)
    settings = _settings(backend, reader, adapter)
    columns = _Columns(rows, reader, backend.info.reasoning)
    path = output and journals.path_for(output)
    if output:
        _check_free(output)  # again, as loading the model may have taken minutes
    with (
        journals.opened(path, settings, _contents(backend)) as journal,
        _writer(output, columns, tally) as put,
    ):
        finished = len(journal)
        if finished:
            tally.hide()
            notice(f"Going on from {path}, which has {finished} finished rows.")

        def requests() -> Iterator[tuple[bytes, RowRequest | None]]:
            for index, row in enumerate(rows):
                key = journal.queue(index, row)
                yield key, None if key in journal else _for_row(reader, index).request(row)

        with closing(answers(backend, requests())) as outcomes:
            for key, outcome in outcomes:
                if outcome is not None:
                    journal.put(key, _result(outcome))
                for row, result in journal.ready():
                    put(row.fields, columns.of(result))
                    tally.add(row.line, result)
    if path and tally.failed:
        tally.hide()
        notice(f"Run this again for the rows that failed, or that you change; {path} has the rest.")
    elif path:
        path.unlink()


def _settings(backend: Backend, reader: RowReader, adapter: object) -> Record:
    shared = {
        "model": in_full(backend.name),
        "adapter_path": adapter,
        "template": reader.template and reader.template.text,
        "image_column": reader.template and reader.template.image_column,
        "system": reader.system,
    }
    return {name: value for name, value in (shared | reader.defaults).items() if value is not None}


def _contents(backend: Backend) -> dict[str, str]:
    """A folder keeps its name when it is trained again."""
    info = backend.info
    adapters = zip(info.adapters, info.adapter_ids, strict=False)  # an older server gives no ids
    contents = {f"adapter {name}": content for name, content in adapters}
    if info.content_id:
        contents["model or its adapter"] = info.content_id
    return contents


def _for_row(reader: RowReader, index: int) -> RowReader:
    """A seed for each row makes a job repeat, and gives two like rows a draw each."""
    seed = (reader.defaults.get("seed", 0) << 32) + index
    return replace(reader, defaults=reader.defaults | {"seed": seed, "priority": "batch"})


def _result(outcome: Reply | MlxrtError) -> Record:
    if isinstance(outcome, EngineFailure | ModelClosed):
        raise outcome  # no fault of this row's, and every other would fail too
    if isinstance(outcome, MlxrtError):
        return {"error": str(outcome)}
    result = {"reply": outcome.text, "finish_reason": outcome.finish_reason}
    return result | {"parsed": outcome.parsed} | extras(outcome)


def _properties(schema: object) -> list[str]:
    """The fields of the object that a schema describes, in any of its branches."""
    names: list[str] = []
    root = unwrapped(schema) if isinstance(schema, dict) else {}
    nodes: list[object] = [root]
    for node in nodes:
        if not isinstance(node, dict):
            continue
        names += fields if isinstance(fields := node.get("properties"), dict) else ()
        target = target_of(node.get("$ref"), root)
        lists = (node.get(keyword) for keyword in ("allOf", "anyOf", "oneOf"))
        branches = [each for listed in lists if isinstance(listed, list) for each in listed]
        nodes += [each for each in (target, *branches) if each not in nodes]
    return names


def _inert(value: object) -> str:
    """A spreadsheet shows a cell that starts with an apostrophe as text, and never runs it."""
    text = as_text(value)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text.strip()) else text


@contextmanager
def _writer(
    output: Path | None, columns: _Columns, tally: Tally
) -> Iterator[Callable[[Record, Record], None]]:
    """Gives a function that writes one row, from the user's cells and the job's."""

    def as_json(own: Record, cells: Record) -> str:
        row = without_nan(own) | cells
        return to_json({name: row[name] for name in columns.names if name in row})

    def to_stdout(own: Record, cells: Record) -> None:
        tally.hide()
        write(sys.stdout, as_json(own, cells) + "\n")

    if output is None:
        yield to_stdout
        return
    suffix = output.suffix.lower()
    with output.open("w", 1, "utf-8", "backslashreplace", newline="") as file:
        separator = _SEPARATORS.get(suffix)
        if separator:
            table = csv.DictWriter(file, columns.names, delimiter=separator)
            table.writeheader()
            yield lambda own, cells: table.writerow(
                {name: as_text(value) for name, value in without_nan(own).items()}
                | {name: _inert(value) for name, value in cells.items()}
            )
        elif suffix == ".json":
            before = chain(["["], repeat(","))
            yield lambda *row: print(next(before), as_json(*row), file=file)
            print("]", file=file)
        else:
            yield lambda *row: print(as_json(*row), file=file)
