"""Streaming JSON, Python keywords or Gemma's pairs as JSON, mending slips of plain meaning.

All but the final bracket goes to `write`, so arguments that are cut short never look complete.
"""

import re
from collections.abc import Callable, Sequence

import regex

from mlxrt.text.formats.families import Pairs
from mlxrt.text.formats.schemas import to_json, typed
from mlxrt.text.replies.scanner import Reading, Scanner

Write = Callable[[str], None]

JSON = Pairs("{", ":", ",", "}")
_CLOSERS = {"{": "}", "[": "]", "(": ")"}
_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_SCALAR = regex.compile(r"(?:[-\d][-+.\deE]*+|[Tt]rue|[Ff]alse|null|None)(?=\W)")
_BARE_KEY = regex.compile(r'[^{}\[\](),:=<"\n]++(?=[:=])')
_BARE_VALUE = regex.compile(r'[^{}\[\],:<"]++(?=[,}\]])')
_PLAIN = re.compile(r"""[^"'\\]+""")
_HEX = "[0-9a-fA-F]"
_ESCAPE = regex.compile(
    rf'\\(?:["\\/bfnrt]|u[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}}'
    rf"|u(?:[0-9a-ce-fA-CE-F]{_HEX}|[dD][0-7]){_HEX}{{2}})"
)
_BYTE_ESCAPE = regex.compile(rf"\\x({_HEX}{{2}})")
_PUNCTUATION = list(",:=}])")


class LiteralReader:
    """Reads one object. `ends` are markers that show it to be over, even with no last bracket."""

    def __init__(self, scanner: Scanner, pairs: Pairs, ends: Sequence[str] = ()) -> None:
        self._scanner = scanner
        self._pairs = pairs
        self._ends = list(ends)

    def read(self, write: Write) -> Reading[bool]:
        """Whether the object ended properly."""
        scanner = self._scanner
        opener = yield from scanner.ahead([self._pairs.open, "{"])
        if not opener:
            return False
        yield from scanner.skip(opener)
        write("{")
        nesting = [(_CLOSERS[opener], "key")]  # each level's closer, and what follows its commas
        expected = "key"
        comma = ""
        held: list[str] = []  # whitespace and keys, until what follows shows that they belong
        while (yield from scanner.more()):
            character = scanner.text[0]
            (closer, member) = nesting[-1]
            if character.isspace():
                held.append(character if character in "\t\r\n" else " ")
                scanner.take(1)
                continue
            if character == closer and expected in (member, "comma"):
                scanner.take(1)
                nesting.pop()
                if not nesting:
                    return True
                write("".join(held) + ("}" if member == "key" else "]"))
                expected = "comma"
            elif expected == "comma":
                if character != ",":
                    return len(nesting) == 1 and bool((yield from scanner.ahead(self._ends)))
                expected = member
                comma = scanner.take(1)
                continue
            elif expected == "key":
                if not (yield from self._key(held.append)):
                    return False
                expected = "colon"
                continue
            elif expected == "colon":
                if character not in ":=":
                    return False
                scanner.take(1)
                write(comma + "".join(held) + ":")
                expected = "value"
            elif character in _CLOSERS:
                expected = "key" if character == "{" else "item"
                nesting.append((_CLOSERS[scanner.take(1)], expected))
                write(comma + "".join(held) + ("{" if expected == "key" else "["))
            else:
                write(comma + "".join(held))
                if not (yield from self._scalar(write)):
                    return False
                expected = "comma"
            comma = ""
            held = []
        return False

    def _key(self, write: Write) -> Reading[bool]:
        quote = yield from self._opening_quote()
        if quote:
            return (yield from self._string(quote, write))
        word = yield from self._scanner.match(_BARE_KEY)
        if word:
            write(to_json(word[0].strip()))
        return word is not None

    def _scalar(self, write: Write) -> Reading[bool]:
        quote = yield from self._opening_quote()
        if quote:
            return (yield from self._string(quote, write))
        if self._pairs.quote:  # Gemma leaves short strings bare.
            word = yield from self._scanner.match(_BARE_VALUE)
            if word:
                write(to_json(typed(word[0], set())))
        elif word := (yield from self._scanner.match(_SCALAR)):
            write(_CONSTANTS.get(word[0], word[0]))
        return word is not None

    def _opening_quote(self) -> Reading[str | None]:
        for quote in (self._pairs.quote, '"""', "'''", '"', "'"):
            if (yield from self._scanner.skip(quote, spaces=False)):
                return quote
        return None

    def _string(self, quote: str, write: Write) -> Reading[bool]:
        scanner = self._scanner
        write('"')
        if quote == self._pairs.quote:
            yield from scanner.until([quote], lambda text: write(escape(text)))
            closed = yield from scanner.skip(quote)
        else:
            closed = yield from self._escaped_text(quote, write)
        if closed:
            write('"')
        return closed

    def _escaped_text(self, quote: str, write: Write) -> Reading[bool]:
        """A quote ends the string only before punctuation, and inner ones are taken in pairs."""
        scanner = self._scanner
        unpaired = False
        text = ""
        while (yield from scanner.more()):
            run = _PLAIN.match(scanner.text)
            if run:
                text = scanner.take(run.end())
            elif scanner.text[0] == "\\":
                write((yield from self._escape(quote)))
                continue
            elif (yield from scanner.skip(quote, spaces=False)):
                if not unpaired and (
                    (yield from scanner.ahead([*_PUNCTUATION, *self._ends]))
                    or (yield from scanner.at_end())
                ):
                    return True
                yield from scanner.more()
                is_apostrophe = quote == "'" and text[-1:].isalpha() and scanner.text[:1].isalpha()
                unpaired = unpaired == is_apostrophe
                text = quote
            else:
                text = scanner.take(1)
            write(escape(text))
        return False

    def _escape(self, quote: str) -> Reading[str]:
        """An escape as JSON. A backslash that starts none is meant as it stands, as in a regex."""
        scanner = self._scanner
        is_python = self._pairs.equals == "="
        known = yield from scanner.match(_ESCAPE)
        if known:
            return known[0]
        if (is_python or "'" in quote) and (yield from scanner.skip("\\'", spaces=False)):
            return "'"
        if is_python and (byte := (yield from scanner.match(_BYTE_ESCAPE))):
            return f"\\u00{byte[1]}"
        return escape(scanner.take(1))


def escape(text: str) -> str:
    """`text` as part of a JSON string."""
    return to_json(text)[1:-1]
