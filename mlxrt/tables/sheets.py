"""Parquet and Excel files, as the text that the other readers take."""

import csv
import datetime
import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from mlxrt.errors import InvalidArgument, MlxrtError
from mlxrt.system.extras import how_to_install
from mlxrt.system.text_files import open_text
from mlxrt.tables.row_requests import whole_if_integral

_FORMATS = {".parquet": "Parquet", ".xlsx": "Excel", ".xlsm": "Excel", ".xls": "Excel"}
_ROWS_AT_A_TIME = 1024


@contextmanager
def open_rows(path: Path) -> Iterator[tuple[TextIO, str]]:
    """A text file, and the suffix that says how to read it."""
    kind = _FORMATS.get(path.suffix.lower())
    if kind is None:
        with open_text(path) as file:
            yield file, path.suffix.lower()
        return
    with tempfile.TemporaryFile("w+", encoding="utf-8") as spool:
        try:
            suffix = _write_parquet(path, spool) if kind == "Parquet" else _write_excel(path, spool)
        except ImportError:
            raise InvalidArgument(
                f"{path} is in {kind}'s format, which needs the tables extra: "
                f"{how_to_install('tables')}"
            ) from None
        except MlxrtError:
            raise
        except Exception as error:  # Each library has errors of its own.
            raise InvalidArgument(f"cannot read {path} as {kind}: {error}") from error
        spool.seek(0)
        yield spool, suffix


def _write_parquet(path: Path, spool: TextIO) -> str:
    from pyarrow import parquet

    for batch in parquet.ParquetFile(path).iter_batches(_ROWS_AT_A_TIME):
        spool.writelines(f"{json.dumps(row, default=str)}\n" for row in batch.to_pylist())
    return ".jsonl"


def _write_excel(path: Path, spool: TextIO) -> str:
    from python_calamine import CalamineWorkbook

    with CalamineWorkbook.from_path(path) as book:
        sheets = {name: book.get_sheet_by_name(name) for name in book.sheet_names}
        filled = [name for name, sheet in sheets.items() if sheet.start is not None]
        if len(filled) > 1:
            raise InvalidArgument(
                f"{path} has several sheets ({', '.join(filled)}): save the one to read by itself"
            )
        writer = csv.writer(spool, lineterminator="\n", quoting=csv.QUOTE_ALL)
        for name in filled:
            writer.writerows(map(_as_shown, row) for row in sheets[name].iter_rows())
    return ".csv"


def _as_shown(cell: object) -> object:
    """Excel stores every number as a float."""
    return cell.isoformat() if isinstance(cell, datetime.date) else whole_if_integral(cell)
