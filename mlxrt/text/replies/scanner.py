"""Reading text that has not all arrived: each method yields until it can answer."""

from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

import regex

T = TypeVar("T")
Reading = Generator[None, None, T]

# How far a pattern or a run of whitespace may look ahead, which bounds the work for each token.
_LOOK_AHEAD = 400
PIECE = 256  # Feed no more at once: reading copies the unread text.


class Scanner:
    """The unread text. Answers never depend on how it was split on arrival."""

    def __init__(self) -> None:
        self.text = ""
        self.ended = False
        self.cut = False  # a limit ended the text, not the model
        self.taken: list[str] = []  # what was read since the owner last cleared it

    def take(self, count: int) -> str:
        taken = self.text[:count]
        self.text = self.text[count:]
        self.taken.append(taken)
        return taken

    def mark(self) -> int:
        return len(self.taken)

    def since(self, mark: int) -> str:
        return "".join(self.taken[mark:])

    def rewind(self, mark: int) -> bool:
        """Unread what was read since `mark`, unless it is too long to read again and again."""
        text = self.since(mark)
        if len(text) > 4 * _LOOK_AHEAD:
            return False
        self.text = text + self.text
        del self.taken[mark:]
        return True

    def at_end(self) -> Reading[bool]:
        """Whether only whitespace is left, as far as can be seen."""
        while not (rest := self.text[:_LOOK_AHEAD].strip()) and not self._out_of_reach():
            yield
        return not rest

    def was_cut(self) -> bool:
        """Whether a limit ended the text within sight."""
        return self.cut and len(self.text) < _LOOK_AHEAD

    def more(self) -> Reading[bool]:
        """Whether there is anything left to read."""
        while not self.text and not self.ended:
            yield
        return bool(self.text)

    def until(self, markers: Sequence[str], sink: Callable[[str], object]) -> Reading[str | None]:
        """Pass text to `sink` up to the first marker, and return that marker, still unread."""
        while True:
            found = [(self.text.find(marker), -len(marker), marker) for marker in markers]
            first = min((place for place in found if place[0] >= 0), default=None)
            safe = len(self.text) if self.ended else unfinished(self.text, markers)
            settled = first is not None and first[0] < safe
            count = first[0] if first and settled else safe
            if count:
                sink(self.take(count))
            if first and settled:
                return first[2]
            if self.ended:
                return None
            yield

    def ahead(self, literals: Sequence[str], *, spaces: bool = True) -> Reading[str | None]:
        """The literal that comes next, after any whitespace. Reads nothing."""
        while True:
            rest = self.text[:_LOOK_AHEAD].lstrip() if spaces else self.text
            found = next((literal for literal in literals if rest.startswith(literal)), None)
            if found:
                return found
            if self._out_of_reach() or not any(literal.startswith(rest) for literal in literals):
                return None
            yield

    def skip(self, literal: str, *, spaces: bool = True) -> Reading[bool]:
        """Read `literal` if it comes next."""
        if not literal or not (yield from self.ahead([literal], spaces=spaces)):
            return False
        self.take(self.text.index(literal) + len(literal))
        return True

    def skip_spaces(self) -> Reading[None]:
        while (yield from self.more()) and self.text[0].isspace():
            self.take(len(self.text) - len(self.text.lstrip()))

    def peek(self, pattern: regex.Pattern[str]) -> Reading[regex.Match[str] | None]:
        """`pattern`, if it comes next. More text must not be able to change its match."""
        while (match := pattern.match(self.text[:_LOOK_AHEAD], partial=True)) and match.partial:
            if self._out_of_reach():
                return None
            yield
        return match

    def match(self, pattern: regex.Pattern[str]) -> Reading[regex.Match[str] | None]:
        """Read `pattern` if it comes next."""
        match = yield from self.peek(pattern)
        if match:
            self.take(match.end())
        return match

    def _out_of_reach(self) -> bool:
        return self.ended or len(self.text) >= _LOOK_AHEAD


def unfinished(text: str, markers: Sequence[str]) -> int:
    """Where the longest tail of `text` that more text could make into a marker starts."""
    earliest = len(text)
    for marker in markers:
        start = text.find(marker[0], max(len(text) - len(marker) + 1, 0), earliest)
        while start >= 0 and not marker.startswith(text[start:]):
            start = text.find(marker[0], start + 1, earliest)
        if start >= 0:
            earliest = start
    return earliest
