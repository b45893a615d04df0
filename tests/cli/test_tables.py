"""`mlxrt generate --batch` on tables, and the files that people bring."""

import csv
import io
import json
import re
import shlex
import shutil
import sqlite3
import subprocess
import tracemalloc
from contextlib import closing, nullcontext
from pathlib import Path

import pytest

import mlxrt
from mlxrt.api.reply import Chunk, Reply, Timing, Usage
from mlxrt.api.stream import Mailbox, Stream
from mlxrt.cli.arguments import read_schema
from mlxrt.cli.options import LoadFlags
from mlxrt.system.text_files import open_text
from mlxrt.tables import batch, journal, row_requests, rows
from tests import tiny
from tests.adapters import train
from tests.manual import ROOT

CLEAN = 'id,text\n1,"Good, café"\n2,"two\nlines; ""quoted"""\n3,Bad\n'
TEXTS = ["Good, café", 'two\nlines; "quoted"', "Bad"]
TEMPLATE = ("--template", "Of: {text}")
DIGIT = {"type": "object", "properties": {"n": {"enum": [7]}}, "required": ["n"]}


@pytest.fixture
def job(run, model, checkpoint, tmp_path, monkeypatch):
    """Runs the command on a file, with a model that is loaded already."""
    monkeypatch.setattr(LoadFlags, "open", lambda *_: nullcontext(model._backend))
    monkeypatch.chdir(tmp_path)

    def job(content, *flags, name="in.csv"):
        Path(name).write_text(content, "utf-8")
        result = run("generate", "-m", checkpoint(), "--batch", name, "--max-tokens", 4, *flags)
        result.rows = [json.loads(line) for line in result.out.split("\n")[:-1]]
        return result

    return job


def written(name="out.csv", **dialect):
    with Path(name).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file, **dialect))


def prompts(tmp_path, content, name="in.csv"):
    (path := tmp_path / name).write_bytes(
        content if isinstance(content, bytes) else content.encode()
    )
    reader = row_requests.RowReader(row_requests.Template("{text}"), None, {})
    with open_text(path) as file:
        requests = map(reader.request, rows.RowFile(file, path, ["text"]))
        return [request.problem or request.prompt for request in requests]


def separated(separator, **options):
    table = csv.writer(text := io.StringIO(), delimiter=separator, **options)
    table.writerows([("id", "text"), *enumerate(TEXTS, 1)])
    return text.getvalue()


FORMS = {
    "clean": CLEAN,
    "semicolons": separated(";"),
    "tabs, as Excel's Unicode text": separated("\t").encode("utf-16"),
    "all quoted, after a mark": "\ufeff" + separated(",", quoting=csv.QUOTE_ALL),
    "old Mac line ends": CLEAN.replace("\n", "\r"),
    "letter case and spaces": CLEAN.replace("id,text", "ID , Text ").replace("3,", "3, "),
    "empty rows": CLEAN.replace("\n3", "\n\n  \n,\n3") + ",,\n",
    "a title": 'Text,\n"Reviews", May\n\n' + CLEAN,
    "a line for Excel": "sep=;\n" + separated(";"),
    "an unnamed index and a trailing separator": CLEAN.replace("id,text", ",text,"),
    "decomposed accents": CLEAN.replace("é", "e\u0301"),
    "two files joined": CLEAN.replace("3,", "\ufeffid,text\n3,"),
    "one column": 'text\nGood, café\n"two\nlines; ""quoted"""\nBad',
    "JSON lines": "\n".join(json.dumps({"Text": text}) for text in TEXTS),
    "a JSON array": json.dumps([{"text": text} for text in TEXTS], indent=2),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_clean_files_prompts(tmp_path, form, monkeypatch):
    monkeypatch.setattr(rows, "_BLOCK", 16)
    assert prompts(tmp_path, FORMS[form]) == TEXTS


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("id,review\n1,a\n", "no column 'text'.*id, review"),
        ("text,Text\na,b\n", "two columns named"),
        ('id,text\n1,a\n2,"open\n3,c\n', "starts on line 3"),
        ("id,text\n1,café\n".encode("cp1252"), "line 2 .* save it as UTF-8"),
        ('[{"text": "a"}, {"text": ', "not valid JSON: Expecting value .column 25"),
        ('[{"text": "a"} {"text": "b"}]', "Expecting ',' delimiter .column 16"),
        ('[{"text": "a"}]\n[{"text": "b"}]', "Extra data .line 2"),
        ('{\n"rows": []}', "one JSON object"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused_with_the_cause(tmp_path, content, cause):
    with pytest.raises(mlxrt.InvalidArgument, match=cause):
        prompts(tmp_path, content)


def test_rows_keep_their_columns_and_order_and_have_seeds_of_their_own(job, model):
    result = job(CLEAN + "4,a,b\n5,\n6,Bad\n", *TEMPLATE, "--temp", 2, "--output", "out.tsv")
    table = written("out.tsv", delimiter="\t")
    assert list(table[0]) == ["id", "text", "reply", "finish_reason", "error"]
    assert [row["text"] for row in table] == [*TEXTS, "a,b", "", "Bad"]
    for index in (0, 1, 2, 5):
        prompt = f"Of: {table[index]['text']}"
        alone = model.generate(prompt, max_tokens=4, temperature=2, seed=index).text
        assert table[index]["reply"] in (alone, f"'{alone}")
    assert table[2]["reply"] != table[5]["reply"]
    assert "3 cells" in table[3]["error"] and "is empty" in table[4]["error"]
    assert result.code == 1 and "mlxrt: line 6: " in result.err


def test_parsed_fields_are_columns_and_none_is_a_formula(job):
    values = {"text": "=1+1", "note": " @SUM(A1)", "n": -3, "tags": ["a"]}
    schema = {"properties": {k: {"const": v} for k, v in values.items()}, "required": [*values]}
    wrapped = json.dumps({"name": "row", "schema": {"type": "object", **schema}})
    flags = (*TEMPLATE, "--schema", wrapped, "--max-tokens", 99, "--output")
    assert job("text\n-mine\n", *flags, "out.csv").code == 0
    [row] = written()
    cells = [row[name] for name in ("text", "model_text", "note", "n", "tags")]
    assert cells == ["-mine", "'=1+1", "' @SUM(A1)", "-3", '["a"]']
    job("text\n-mine\n", *flags, "out.json")
    [row] = json.loads(Path("out.json").read_text())
    assert (row["model_text"], row["n"], row["error"]) == ("=1+1", -3, None)


def test_without_a_template_a_row_is_a_request(job):
    table = job('Prompt,choices,label\n"two\nlines","[""y""]",a\nHi,,b\n', "--choices", "n")
    assert [(row["label"], row["reply"]) for row in table.rows] == [("a", "y"), ("b", "n")]
    assert "--template" in job("Hello\nGoodbye\n").err


def test_arrays_own_columns_and_openai_lines(job, model):
    chat = {"model": "gpt", "messages": [{"role": "user", "content": "Hi"}], "temperature": 0}
    lines = [
        {"prompt": "Hi", "temperature": 0, "label": "a", "text": "mine", "self": float("nan")},
        {"custom_id": "b", "method": "POST", "url": "/v1/chat/completions", "body": chat},
        {"prompt": "Hi", "max-tokens": 1},
        {"custom_id": "d", "url": "/v1/embeddings", "body": {}},
    ]
    records = job(json.dumps(lines), name="in.json").rows
    own, theirs, miss, other = sorted(records, key=lambda record: record["line"])
    assert own["text"] == theirs["text"] == model.generate("Hi", temperature=0, max_tokens=4).text
    assert (own["label"], own["input_text"], own["self"]) == ("a", "mine", None)
    assert list(theirs) == ["line", "custom_id", "text", "finish_reason", "usage"]
    assert "did you mean max_tokens" in miss["error"] and "url must be" in other["error"]


class Echo:
    """A backend that answers at once with the prompt, but holds back those in `slow`."""

    name = "echo"

    def __init__(self, info, slow=(), interrupt_at=None):
        self.info, self.slow, self.interrupt_at = info, slow, interrupt_at
        self.count = 0

    def submit(self, prompts, options, streaming):
        if self.count == self.interrupt_at:
            raise KeyboardInterrupt
        self.count += 1
        mailbox = Mailbox()
        if prompts[0] not in self.slow:
            mailbox.put(Chunk(reply=Reply(prompts[0], [], "stop", Usage(1, 0, 0), Timing(0, 0))))
        return [Stream(mailbox, 1, lambda: None)]


def echo(backend, source, output, **defaults):
    with batch.open_batch(source, "#{text}", output) as opened:
        return opened.run(backend, None, defaults, None)


def numbers(path, count):
    path.write_text("text\n" + "".join(f"{n}\n" for n in range(count)))
    return path


def test_a_job_that_is_stopped_twice_answers_each_row_once(model, tmp_path):
    source, output = numbers(tmp_path / "in.csv", 30), tmp_path / "out.csv"
    for backend in (Echo(model.info, ["#2"], 10), Echo(model.info, [], 10)):
        with pytest.raises(KeyboardInterrupt):
            echo(backend, source, output)
    with output.open("a") as file:
        file.write("19,#1")  # as a kill leaves it
    with pytest.raises(mlxrt.InvalidArgument, match="whose max_tokens was not given"):
        echo(Echo(model.info), source, output, max_tokens=1)
    source.write_text(source.read_text().replace("\n0\n", "\nchanged\n"))
    last = Echo(model.info)
    assert echo(last, source, output) == 0
    assert last.count == 30 - 9 - 10 + 1
    assert [row["reply"] for row in written(output)] == [f"#{n or 'changed'}" for n in range(30)]
    assert sorted(path.name for path in tmp_path.glob("out*")) == ["out.csv"]
    with pytest.raises(mlxrt.InvalidArgument, match="exists"):
        echo(last, source, output)


def test_a_journal_of_version_1_opens_and_serves_one_job_at_a_time(model, tmp_path):
    source, output = numbers(tmp_path / "in.csv", 3), tmp_path / "out.csv"
    path = shutil.copy(ROOT / "tests/fixtures/table-v1.resume", journal.path_for(output))
    with closing(sqlite3.connect(path)) as other:
        other.execute("BEGIN EXCLUSIVE")
        with pytest.raises(mlxrt.StorageError, match="another job"):
            echo(Echo(model.info), source, output)
    echo(backend := Echo(model.info), source, output)
    assert backend.count == 1
    assert [row["reply"] for row in written(output)] == ["#0", "#1", "#2"]


def test_memory_does_not_grow_with_the_file_even_behind_a_slow_row(model, tmp_path):
    def peak(count):
        source = tmp_path / f"{count}.csv"
        source.write_text("text,notes\n" + "".join(f"{n},{'x' * 9999}\n" for n in range(count)))
        tracemalloc.start()
        try:
            with pytest.raises(KeyboardInterrupt):
                echo(Echo(model.info, ["#0"], count - 1), source, source.with_suffix(".tsv"))
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(220) < peak(110) + 100_000


@pytest.mark.parametrize(
    "wrapped",
    [
        {"name": "n", "strict": True, "schema": DIGIT},
        {"response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": DIGIT}}},
        {"type": "function", "function": {"name": "n", "description": "d", "parameters": DIGIT}},
        {"name": "n", "input_schema": DIGIT},
    ],
)
def test_a_wrapped_schema_is_the_one_inside(wrapped, model, tmp_path):
    (tmp_path / "schema.json").write_text(json.dumps(wrapped))
    assert read_schema(str(tmp_path / "schema.json")) == read_schema(json.dumps(wrapped)) == DIGIT
    assert model.generate("Hi", schema=wrapped, max_tokens=20).parsed == {"n": 7}


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"name": {"type": "string"}, "schema": {"type": "string"}}, "list of properties"),
        ({"type": "object", "name": {"type": "string"}}, "list of properties"),
        ({"title": {"type": "string"}}, "list of properties"),
        ({"name": "Ada", "age": 36}, "an example"),
        ({"name": "n", "schema": {"age": "integer"}}, "an example"),
        ({"title": "Dune"}, "only a title"),
    ],
)
def test_what_would_allow_any_json_is_refused(schema, cause):
    with pytest.raises(mlxrt.InvalidArgument, match=cause):
        read_schema(json.dumps(schema))


def test_a_count_may_have_a_decimal_point(model):
    schema = {"type": "string", "minLength": 2.0, "maxLength": 2.0}
    assert len(model.generate("Hi", schema=schema, temperature=0).parsed) == 2


def test_the_manuals_recipe(job, run, checkpoint):
    recipe = re.search(r"```sh\n(.*?)```", (ROOT / "docs/data.md").read_text(), re.DOTALL)[1]
    make_file, command = recipe.replace("\\\n", "").splitlines()
    subprocess.run(make_file, shell=True, check=True)
    assert run(*shlex.split(command)[1:], "-m", checkpoint()).code == 0
    table = written("labelled.csv")
    assert [row["text"] for row in table] == ["Lovely, and quick.", "It broke in a day."]
    assert {row["reply"] for row in table} <= {"Good", "Bad"}


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("text\na\nb\nvideo, text\nc\n", ["a", "b", "video, text", "c"]),
        ("text\nvideo, text\n", ["video, text"]),
        ("text\nvideo;text\na\nb\n", ["video;text", "a", "b"]),
        ("Text\n\nid,text\n1,a\n2,b\n", ["a", "b"]),
        ("Reviews\ntext\na, b\nc\n", ["a, b", "c"]),
        ('id\ttext\n1\t"Waterproof" it is not.\n2\tb\n', ['"Waterproof" it is not.', "b"]),
        ('text\n"Waterproof" it is not.\n"open\nb\n', ['"Waterproof" it is not.', '"open', "b"]),
        ('id\ttext\n1\t"Great\n2\tb\n3\tonly 5"\n', ['"Great', "b", 'only 5"']),
        ('id\ttext\n1\t"Great\n2\t"b" c\n', ['"Great', '"b" c']),
        ('id,text\n1,"Dear Al,\nyes, 1,000 of them"\n', ["Dear Al,\nyes, 1,000 of them"]),
    ],
)
def test_no_row_vanishes_or_merges(tmp_path, content, expected):
    assert prompts(tmp_path, content) == expected


def test_what_may_be_read_in_two_ways_is_told(tmp_path, capsys):
    [problem, other] = prompts(tmp_path, 'id,text\n1,"Great, but\n2,b\n3,only 5"\n4,d\n')
    assert "join 3 lines" in problem and other == "d"
    prompts(tmp_path, 'text\n"Great\nb\nonly 5"\n')
    assert "lines 2 to 4" in capsys.readouterr().err
    with pytest.raises(mlxrt.InvalidArgument, match="may be line 1 or line 2"):
        prompts(tmp_path, "text\nvideo, text\nyes, no\n")


def test_json_lines_are_utf_8_under_any_locale(model, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "sys.stdout", stdout := io.TextIOWrapper(io.BytesIO(), "ascii", "backslashreplace")
    )
    (source := tmp_path / "in.csv").write_text("text\né🙂\n", "utf-8")
    echo(Echo(model.info), source, None)
    assert json.loads(stdout.buffer.getvalue())["reply"] == "#é🙂"


def test_an_output_that_appears_while_the_model_loads_is_kept(model, tmp_path):
    source, output = numbers(tmp_path / "in.csv", 3), tmp_path / "out.csv"
    with batch.open_batch(source, "#{text}", output) as opened:
        output.write_text("mine")
        with pytest.raises(mlxrt.InvalidArgument, match="exists"):
            opened.run(Echo(model.info), None, {}, None)
    assert [path.read_text() for path in tmp_path.glob("out*")] == ["mine"]


@pytest.mark.parametrize("named", [False, True])
def test_a_job_does_not_go_on_with_an_adapter_that_was_trained_again(checkpoint, tmp_path, named):
    def info(rank):
        train(tiny.build_model(), folder := tmp_path / "adapter", rank)
        options = {"adapters": {"sql": folder}} if named else {"adapter": folder}
        with mlxrt.load(checkpoint(), **options) as model:
            return model.info

    source, output = numbers(tmp_path / "in.csv", 9), tmp_path / "out.csv"
    with pytest.raises(KeyboardInterrupt):
        echo(Echo(info(4), [], 5), source, output)
    with pytest.raises(mlxrt.InvalidArgument, match=r"adapter.* has changed"):
        echo(Echo(info(8)), source, output)
    assert echo(Echo(info(4)), source, output) == 0
