"""Parquet and Excel files give the rows of the same table in CSV."""

import csv
import datetime
import json
import sys

import openpyxl
import pyarrow
import pytest
from pyarrow import parquet

ROWS = [
    ["id", "text", "day"],
    [1, 'a "good", long\nday', datetime.date(2026, 1, 2)],
    [2, "café", datetime.date(2026, 3, 4)],
]


def write(path):
    if path.suffix == ".parquet":
        records = [dict(zip(ROWS[0], row, strict=True)) for row in ROWS[1:]]
        parquet.write_table(pyarrow.Table.from_pylist(records), path)
    elif path.suffix == ".xlsx":
        book = openpyxl.Workbook()
        book.create_sheet("Empty")
        for row in ROWS:
            book.active.append(row)
        book.save(path)
    else:
        with path.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows(ROWS)
    return path


@pytest.fixture
def job(run, checkpoint):
    flags = ("--template", "{id} {text} {day}", "--choices", "yes,no")
    return lambda file, *more: run("generate", "-m", checkpoint(), "--batch", file, *flags, *more)


@pytest.mark.parametrize("suffix", [".parquet", ".xlsx"])
def test_the_result_is_that_of_the_csv(job, tmp_path, suffix):
    outputs = []
    for each in (".csv", suffix):
        output = tmp_path / f"out{each}.csv"
        assert job(write(tmp_path / f"in{each}"), "--output", output).code == 0
        outputs.append(output.read_text("utf-8-sig"))
    assert outputs[0] == outputs[1]
    row = next(csv.DictReader(outputs[1].splitlines(keepends=True)))
    probabilities = json.loads(row["probabilities"])
    assert max(probabilities, key=probabilities.get) == row["reply"]


def test_a_missing_library_or_a_damaged_file_is_named(job, tmp_path, monkeypatch):
    (tmp_path / "bad.parquet").write_text("id,text")
    assert "as Parquet" in job(tmp_path / "bad.parquet").err
    monkeypatch.setitem(sys.modules, "python_calamine", None)
    assert "Excel's format, which needs the tables extra" in job(write(tmp_path / "in.xlsx")).err
