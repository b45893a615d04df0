"""Markdown drawn on a terminal as it streams.

A finished line is written once. Only the last few rows are ever redrawn, so nothing is repeated
in the scrollback and the cost is linear in the reply's length.
"""

import re
import time
from typing import TextIO

from markdown_it import MarkdownIt
from rich import box
from rich.console import Console, RenderableType
from rich.rule import Rule
from rich.syntax import Syntax
from rich.table import Column, Table
from rich.text import Text

from mlxrt.system.terminal import printable

_LIVE_ROWS = 8
_REDRAW_SECONDS = 0.03
_FENCE = re.compile(r"\s*(`{3,}|~{3,})\s*([^`\s]*)[^`]*")
_BLOCK = re.compile(r"( *)(#{1,6} |[-*+] |\d{1,9}[.)] |> ?)?")
_RULE = re.compile(r" {0,3}([-*_])( ?\1){2,} *")
_TABLE_RULE = re.compile(r"[ |:]*-[ |:-]*")
_STYLES = {"strong": "bold", "em": "italic", "s": "strike", "a": "underline"}
_PARSER = MarkdownIt("zero").enable(["backticks", "emphasis", "escape", "link", "strikethrough"])


def _inline(source: str) -> Text:
    text = Text()
    styles = list[str]()
    address = ""
    for token in _PARSER.parseInline(source)[0].children or ():
        if token.nesting > 0:
            styles.append(_STYLES[token.tag])
            address = str(token.attrs.get("href", address))
        elif token.nesting < 0:
            styles.pop()
            text.append(f" ({address})" if token.tag == "a" else "", "dim")
        else:
            text.append(token.content, "cyan" if token.tag == "code" else " ".join(styles))
    return text


def _highlighter(language: str) -> Syntax:
    # Resolved once: the search for an unknown language reads every package's metadata.
    lexer = Syntax("", language or "text").lexer
    return Syntax("", lexer or "text", theme="ansi_dark")


def _table(lines: list[str]) -> RenderableType:
    if len(lines) < 2 or not _TABLE_RULE.fullmatch(lines[1]):
        return Text("\n".join(lines))
    head, _, *rows = (
        [_inline(cell.strip()) for cell in re.split(r"(?<!\\)\|", line.strip().strip("|"))]
        for line in lines
    )
    columns = (Column(cell, overflow="fold") for cell in head)
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in rows:
        table.add_row(*row)
    return table


class MarkdownWriter:
    def __init__(self, file: TextIO) -> None:
        self._console = Console(file=file, force_terminal=True)
        self._line = ""  # The source of the unfinished line, less what was spilt.
        self._spilt: tuple[int, Text] | None = None  # Its indent and the last, open row spilt.
        self._fence = ""
        self._syntax = _highlighter("")
        self._table: list[str] = []  # Held back, as columns need every row's width.
        self._rows_drawn = 0
        self._drawn_at = 0.0

    def write(self, text: str) -> None:
        *finished, self._line = (self._line + printable(text.replace("\r", ""))).split("\n")
        if finished or time.monotonic() - self._drawn_at > _REDRAW_SECONDS:
            with self._console.capture() as frame:
                for line in finished:
                    self._finish(line)
                rows = self._spill()
                self._console.print(Text("\n").join(rows), end="", soft_wrap=True)
            self._show(frame.get(), len(rows))

    def close(self) -> None:
        with self._console.capture() as frame:
            if self._line or self._spilt:
                self._finish(self._line)
            self._flush_table()
        self._show(frame.get(), 0)

    def _show(self, frame: str, live_rows: int) -> None:
        erase = "\x1b[A".join(["\r\x1b[2K"] * self._rows_drawn)
        self._rows_drawn = live_rows
        self._drawn_at = time.monotonic()
        self._console.file.write(erase + frame)
        self._console.file.flush()

    def _finish(self, line: str) -> None:
        if not (self._fence or self._spilt) and line.lstrip().startswith("|"):
            self._table.append(line)
            return
        self._flush_table()
        fence = _FENCE.fullmatch(line)
        if self._spilt:
            self._print(self._wrap(*self._parse(line)))
        elif fence and fence[1].startswith(self._fence) and not (self._fence and fence[2]):
            self._fence = "" if self._fence else fence[1]
            self._syntax = _highlighter(fence[2])
            self._print([Text(line, "dim")])
        elif self._fence:
            self._print([self._styled(line)])  # Unwrapped, so that code can be copied.
        elif _RULE.fullmatch(line):
            self._console.print(Rule(style="dim"))
        else:
            self._print(self._wrap(*self._parse(line)))
        self._spilt = None

    def _flush_table(self) -> None:
        if self._table:
            self._console.print(_table(self._table))
            self._table = []

    def _spill(self) -> list[Text]:
        """Write out the start of a line too long to redraw, and return the rows still live."""
        limit = max(1, min(_LIVE_ROWS, self._console.height - 1))
        while len(rows := self._wrap(*self._parse(self._line))) > limit and self._line:
            self._flush_table()
            # Emphasis seldom spans the end of a sentence.
            half = len(self._line) // 2
            ends = self._line.rfind(". ", half) + 1, self._line.rfind(" ", half)
            cut = next((end for end in ends if end > 0), len(self._line))
            marker, body = self._parse(self._line[:cut])
            *finished, last = self._wrap(marker, body)
            self._print(finished)
            self._line = self._line[cut:]
            self._spilt = (len(marker), last[len(marker) :])
        return rows

    def _parse(self, line: str) -> tuple[str, Text]:
        """A line's list marker or indent, and its text."""
        if self._spilt:
            return " " * self._spilt[0], self._spilt[1] + self._styled(line)
        block = _BLOCK.match(line.expandtabs(4))
        assert block
        indent = block[1]
        marker = block[2] or ""
        rest = block.string[block.end() :]
        if self._fence:
            return "", self._styled(line)
        if (len(indent) >= 4 and not marker) or block.end() > self._console.width // 2:
            return "", Text(line)  # Perhaps indented code, where `*` and `_` must stay.
        if marker.startswith("#"):
            return indent, Text.assemble(_inline(rest), style="bold underline")
        symbols = {"-": "• ", "*": "• ", "+": "• ", ">": "│ "}
        return indent + symbols.get(marker[:1], marker), _inline(rest)

    def _styled(self, source: str) -> Text:
        if not self._fence:
            return _inline(source)
        code = self._syntax.highlight(source)
        code.remove_suffix("\n")
        return Text.assemble(code)  # Sheds the highlighter's ban on wrapping.

    def _wrap(self, marker: str, body: Text) -> list[Text]:
        # One column short: terminals disagree on where the cursor is after a full row.
        width = max(2, self._console.width - 1 - len(marker))
        first, *rest = body.wrap(self._console, width, tab_size=4)
        return [Text(marker) + first, *(Text(" " * len(marker)) + row for row in rest)]

    def _print(self, rows: list[Text]) -> None:
        for row in rows:
            self._console.print(row, soft_wrap=True)
