"""Streamed Markdown, as an emulated terminal shows it."""

import io
import random

import pytest

from mlxrt.cli.chat import markdown
from tests.cli.support import Screen

DOCUMENT = """\
# Title
Some **bold**, *slanted* and `a*b*c` text, 2 * 3 * 4, <b>tags</b> and [a link](https://example.org).

- one
  - two
1. three
> quoted

````python
def __init__(*a, **b):  # | not a table
```
````
    __main__ indented

| Name | Age |
|---|--:|
| Ada | 36 |
The end."""


@pytest.fixture(autouse=True)
def small_terminal(monkeypatch):
    monkeypatch.setenv("COLUMNS", "40")
    monkeypatch.setenv("LINES", "6")
    monkeypatch.setattr(markdown, "_REDRAW_SECONDS", -1)


def stream(text, sizes=(1, 2, 5, 9)):
    file, pick, at = io.StringIO(), random.Random(0), 0
    writer = markdown.MarkdownWriter(file)
    while at < len(text):
        writer.write(text[at : (at := at + pick.choice(sizes))])
    writer.close()
    return file.getvalue()


def seen(output):
    screen = Screen(40, 6)
    screen.feed(output.replace("\n", "\r\n"))
    return screen.lines()


@pytest.mark.parametrize("sizes", [(1,), (3, 7), (10_000,)])
def test_any_split_draws_the_same_document(sizes):
    assert seen(stream(DOCUMENT, sizes)) == [
        "Title",
        "Some bold, slanted and a*b*c text, 2 *",
        "3 * 4, <b>tags</b> and a link",
        "(https://example.org).",
        "",
        "• one",
        "  • two",
        "1. three",
        "│ quoted",
        "",
        "````python",
        "def __init__(*a, **b):  # | not a table",
        "```",
        "````",
        "    __main__ indented",
        "",
        "Name   Age",
        "──────────",
        "Ada    36",
        "The end.",
    ]


def test_text_shows_in_its_style_before_its_line_ends():
    file, screen = io.StringIO(), Screen(40, 6)
    markdown.MarkdownWriter(file).write("a **b** c")
    screen.feed(file.getvalue())
    cells = [screen.emulator.buffer[0][x] for x in (0, 2, 4)]
    assert [(cell.data, cell.bold) for cell in cells] == [("a", False), ("b", True), ("c", False)]


LONG = {
    "paragraph": lambda words: " ".join(words),
    "list item": lambda words: "1. " + " ".join(words),
    "one word": lambda words: "".join(words),
    "wide characters": lambda words: "漢字".join(words),
    "lines": lambda words: "\n".join(words),
    "code": lambda words: "```c\n" + "\n".join(words),
    "one line of code": lambda words: "```c\n" + " ".join(words),
    "stray bars": lambda words: "|" + "\n|".join(words),
}


@pytest.mark.parametrize("shape", LONG)
def test_a_reply_taller_than_the_screen_appears_once_at_linear_cost(shape, monkeypatch):
    wrapped = []
    wrap = markdown.MarkdownWriter._wrap
    monkeypatch.setattr(
        markdown.MarkdownWriter,
        "_wrap",
        lambda self, marker, body: wrapped.append(len(body)) or wrap(self, marker, body),
    )
    words = [f"w{number:03}" for number in range(400)]
    stream(LONG[shape](words[:100]), sizes=(9, 14))
    short = sum(wrapped)
    text = LONG[shape](words)
    assert "".join("".join(seen(stream(text, sizes=(9, 14)))).split()) == "".join(text.split())
    assert sum(wrapped) - short < 6 * short


def test_a_long_paragraph_wraps_as_if_it_came_whole():
    rows = seen(stream(" ".join(["word"] * 200)))
    assert rows == [" ".join(["word"] * 8)] * 25


def test_escape_codes_are_shown_as_text():
    output = stream("a\x1b[2J \x9b1m &#27;\n```\n\x1b]0;title\x07\n")
    assert seen(output) == [r"a\x1b[2J \x9b1m &#27;", "```", r"\x1b]0;title\x07"]


def test_random_markup_never_loses_a_word():
    pick = random.Random(1)
    pieces = ["*", "**", "_", "`", "\n", "\n", " ", "\t", "|", "-", "> ", "# ", "[", "]", "\\", "Q"]
    for _ in range(60):
        text = "".join(pick.choices([*pieces, " " * 30, "\n|-|\n", "\n```\n"], k=40))
        assert "".join(seen(stream(text))).count("Q") == text.count("Q"), text
