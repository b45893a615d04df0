"""`generate --batch`: each row is a request. Here results are written as they finish."""

import io
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict
from pathlib import Path

from mlxrt.api.backend import Backend
from mlxrt.api.reply import Reply
from mlxrt.errors import InvalidArgument, MlxrtError
from mlxrt.system.terminal import write
from mlxrt.tables import table
from mlxrt.tables.row_requests import (
    RowReader,
    RowRequest,
    Template,
    answers,
    extras,
    to_json,
    whole_if_integral,
    without_nan,
)
from mlxrt.tables.rows import Record, RowFile
from mlxrt.tables.sheets import open_rows
from mlxrt.tables.tally import Tally

_RESULT_KEYS = (
    *("line", "text", "finish_reason", "usage", "error"),
    *("reasoning", "probabilities", "tool_calls", "logprobs", "prompt_logprobs"),
)


class Batch:
    """A file that has been read through once, so that what is wrong with it costs no model load."""

    def __init__(self, rows: RowFile, template: Template | None, output: Path | None) -> None:
        self._rows = rows
        self._template = template
        self._output = output
        self._count = sum(1 for _ in rows)
        if not self._count:
            raise InvalidArgument(f"{rows.name} holds no prompts")

    def run(self, backend: Backend, system: str | None, defaults: Record, adapter: object) -> int:
        """Write a result for each row, and return how many failed."""
        if isinstance(sys.stdout, io.TextIOWrapper):  # JSON is UTF-8, whatever the locale
            sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
        reader = RowReader(self._template, system, defaults, self._rows.is_table)
        is_table = self._rows.is_table or self._template or self._output
        with Tally(self._count, "rows" if is_table else "lines") as tally:
            if is_table:
                table.run(backend, self._rows, reader, self._output, adapter, tally)
            else:
                self._run_lines(backend, reader, tally)
        return tally.failed

    def _run_lines(self, backend: Backend, reader: RowReader, tally: Tally) -> None:
        requests = ((request, request) for request in map(reader.request, self._rows))
        with closing(answers(backend, requests)) as outcomes:
            for request, outcome in outcomes:
                result = _describe(outcome)
                tally.hide()
                write(sys.stdout, to_json(_opening(request) | result) + "\n")
                tally.add(request.line, result)


@contextmanager
def open_batch(
    path: Path, template: str | None, output: Path | None, image_column: str | None = None
) -> Iterator[Batch]:
    parsed = None if template is None else Template(template, image_column, path.parent)
    if output:
        table.check_output(output, path)
    with open_rows(path) as (file, suffix):
        yield Batch(RowFile(file, path, parsed.columns if parsed else (), suffix), parsed, output)


def _opening(request: RowRequest) -> Record:
    record: Record = {"line": request.line}
    for name, value in without_nan(request.columns).items():
        if name != "id":
            record[f"input_{name}" if name in _RESULT_KEYS else name] = value
        elif value is not None:
            record[name] = whole_if_integral(value)
    return record


def _describe(reply: Reply | MlxrtError | None) -> Record:
    if not isinstance(reply, Reply):
        return {"error": str(reply)}
    record = {"text": reply.text, "finish_reason": reply.finish_reason, **extras(reply)}
    return record | {"usage": asdict(reply.usage)}
