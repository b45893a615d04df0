"""Reading text that has not all arrived: each method yields until it can answer."""

import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]

# How far a pattern or a run of whitespace may look ahead, which bounds the work for each token.
_LOOK_AHEAD = 400


class Scanner:
    """The unread text. Answers never depend on how it was split on arrival."""

    def __init__(self) -> None:
        self.text = ""
        self.ended = False
        self.taken: list[str] = []  # what was read since the owner last cleared it

    def take(self, count: int) -> str:
        taken, self.text = self.text[:count], self.text[count:]
        self.taken.append(taken)
        return taken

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
            if count := first[0] if first and settled else safe:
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
            if found := next((literal for literal in literals if rest.startswith(literal)), None):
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

    def match(self, pattern: re.Pattern[str]) -> Reading[re.Match[str] | None]:
        """Read `pattern` if it comes next. More text must not be able to change its match."""
        while not (match := pattern.match(self.text[:_LOOK_AHEAD])):
            if self._out_of_reach():
                return None
            yield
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
