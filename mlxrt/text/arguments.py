"""Streaming a call's arguments as JSON, whichever way the model spells them.

Each reader sends JSON text to `write`, all but the final brace, and returns whether the arguments
ended properly. So a call that is cut short never looks complete.
"""

import re
from collections.abc import Callable

from mlxrt.text.formats import GEMMA_QUOTE, Tags
from mlxrt.text.scanner import Reading, Scanner
from mlxrt.text.schemas import Schema, to_json, typed, types_of

Write = Callable[[str], None]

_STRING_RUN = re.compile(r'[^"\\\x00-\x1f]+')
_BARE_WORD = re.compile(r'[^{}\[\],:<"]+(?=([{}\[\],:]))')
_JSON_SCALAR = frozenset("0123456789+-.eEtruefalsn,: \t\r\n")


def read_object(scanner: Scanner, write: Write, *, gemma: bool) -> Reading[bool]:
    """A JSON object, or Gemma's variant with bare keys and its own quotation mark."""
    if not (yield from scanner.skip("{")):
        return False
    write("{")
    depth = 1
    while (yield from scanner.more()):
        character = scanner.text[0]
        if character in "{[]}":
            scanner.take(1)
            depth += 1 if character in "{[" else -1
            if depth == 0:
                return character == "}"
            write(character)
        elif character == '"':
            yield from _json_string(scanner, write)
        elif gemma and character not in ",:" and not character.isspace():
            if not (yield from _gemma_scalar(scanner, write)):
                return False
        elif character in _JSON_SCALAR:
            write(scanner.take(1))
        else:
            return False
    return False


def read_tags(scanner: Scanner, write: Write, tags: Tags, parameters: Schema) -> Reading[bool]:
    """Values between tags. They are not quoted, so their types come from the tool's schema."""
    write("{")
    comma = ""
    close = tags.close.strip()
    while (yield from scanner.ahead([tags.open.partition("KEY")[0]])):
        yield from scanner.skip_spaces()
        if not (tag := (yield from scanner.match(tags.pattern))):
            return False
        write(f"{comma}{to_json(tag['key'])}: ")
        comma = ", "
        types = types_of(tag["key"], parameters)
        if flag := tag.groupdict().get("string"):
            types = {"string"} if flag == "true" else set()
        yield from scanner.skip(tags.padding, spaces=False)
        ends = [tags.padding + close, close]
        if types == {"string"}:
            yield from _raw_string(scanner, write, ends)
        else:
            pieces: list[str] = []
            if (yield from scanner.until(ends, pieces.append)):
                write(to_json(typed("".join(pieces), types)))
        if not (yield from scanner.skip(close)):
            return False
    return True


def _json_string(scanner: Scanner, write: Write) -> Reading[None]:
    write(scanner.take(1))
    while (yield from scanner.more()):
        if run := _STRING_RUN.match(scanner.text):
            write(scanner.take(run.end()))
        elif scanner.text[0] == '"':
            write(scanner.take(1))
            return
        elif scanner.text[0] == "\\":
            write(scanner.take(1))
            yield from scanner.more()
            write(scanner.take(1))
        else:  # Models often leave a newline in a string unescaped.
            write(to_json(scanner.take(1))[1:-1])


def _raw_string(scanner: Scanner, write: Write, ends: list[str]) -> Reading[None]:
    write('"')
    if (yield from scanner.until(ends, lambda text: write(to_json(text)[1:-1]))):
        write('"')


def _gemma_scalar(scanner: Scanner, write: Write) -> Reading[bool]:
    if (yield from scanner.skip(GEMMA_QUOTE)):
        yield from _raw_string(scanner, write, [GEMMA_QUOTE])
        return (yield from scanner.skip(GEMMA_QUOTE))
    if word := (yield from scanner.match(_BARE_WORD)):
        is_key = word[1] == ":"
        write(to_json(word[0].strip() if is_key else typed(word[0], set())))
    return word is not None
