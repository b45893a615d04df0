"""Streaming tagged arguments as JSON. Values are not quoted, so the tool's schema types them.

All but the final brace goes to `write`, so arguments that are cut short never look complete.
"""

from mlxrt.text.formats.families import CallFormat, Tags
from mlxrt.text.formats.markup import closers
from mlxrt.text.formats.schemas import to_json, typed
from mlxrt.text.replies.literals import Write, escape
from mlxrt.text.replies.scanner import Reading, Scanner

_QUOTES = ('"', "'", "`", "\\")


class TagReader:
    """Reads one call's arguments.

    Nothing is escaped in a value, so what follows a tag decides whether it is markup. Under a
    grammar, which is what `exact` says, no tag is missing and a value ends at its first close.
    """

    def __init__(
        self,
        scanner: Scanner,
        calls: CallFormat,
        tags: Tags,
        types: dict[str, set[str]],
        *,
        exact: bool,
    ) -> None:
        self._scanner = scanner
        self._tags = tags
        self._types = types
        self._exact = exact
        self._open = tags.open.partition("KEY")[0].rstrip('="')
        self._close = tags.close.strip()
        self._closers = closers(calls.closing + calls.section[1])
        self._starts = [start for start in calls.starts if start[0] == "<"]
        self._seen: set[str] = set()

    def read(self, write: Write, *, may_stop: bool) -> Reading[bool]:
        """Whether the arguments ended: at a closing, another call or, if `may_stop`, the turn's."""
        scanner = self._scanner
        write("{")
        comma = ""
        while tag := (yield from scanner.match(self._tags.pattern)):
            key = tag["key"].strip()
            self._seen.add(key)
            types = self._types.get(key, set())
            flag = tag.groupdict().get("string")
            if flag:
                types = {"string"} if flag == "true" else types - {"string"}
            if types == {"string"}:
                write(f'{comma}{to_json(key)}: "')
                if not (yield from self._value(lambda text: write(escape(text)))):
                    return False
                write('"')
            else:
                parts: list[str] = []
                if not (yield from self._value(parts.append)):
                    return False
                text = "".join(parts)
                if types and "string" not in types and not text.strip():
                    continue  # Models leave an optional argument empty to leave it out.
                write(f"{comma}{to_json(key)}: {to_json(typed(text, types))}")
            comma = ", "
        if (yield from scanner.ahead([*self._closers, *self._starts])):
            return True
        return may_stop and (yield from self._turn_ends())

    def _value(self, sink: Write) -> Reading[bool]:
        """Pass a value to `sink` and read its close, if it has one."""
        scanner = self._scanner
        padding = self._tags.padding
        padded = yield from scanner.skip(padding, spaces=False)
        others = [] if self._exact else [self._open, *self._closers, *self._starts]
        ends = [self._close, padding + self._close, *others, *("\n" + other for other in others)]
        previous = "\n"
        quoted_tags = 0
        quotes_a_call = False  # those that are open within the value

        def keep(text: str) -> None:
            nonlocal previous
            previous = text[-1]
            sink(text)

        while end := (yield from scanner.until(ends, keep)):
            if end.strip() == self._close:
                scanner.take(len(end))
                if self._exact or (yield from self._closes(quoted_tags > 0)):
                    return True
                quoted_tags = max(quoted_tags - 1, 0)
                keep(end)
                continue
            if end.strip() == self._open and (tag := (yield from scanner.peek(self._tags.pattern))):
                placed = "\n" in (end[0], previous) or (not padded and previous.isalnum())
                if placed and self._is_next(tag["key"]) and not (quoted_tags or quotes_a_call):
                    return True
                quoted_tags += 1
            elif end.strip() in self._closers and (yield from self._call_ends(certainly=True)):
                return True
            quotes_a_call |= end.strip() in self._starts
            keep(scanner.take(len(end)))
        return False

    def _closes(self, in_doubt: bool) -> Reading[bool]:
        """Whether the close that was just read is the value's own."""
        scanner = self._scanner
        tag = yield from scanner.peek(self._tags.pattern)
        if tag:
            return not in_doubt or self._is_next(tag["key"])
        if (yield from scanner.ahead(self._closers)):
            return (yield from self._call_ends(certainly=in_doubt))
        return bool((yield from scanner.ahead(self._starts))) or (yield from scanner.at_end())

    def _call_ends(self, *, certainly: bool) -> Reading[bool]:
        """Whether the closing ahead is this call's. That is certain only if no text follows."""
        scanner = self._scanner
        mark = scanner.mark()
        for closer in self._closers[:3]:
            yield from scanner.skip(closer)
        if certainly:
            ends = (yield from scanner.ahead(self._starts)) or (yield from self._turn_ends())
        else:
            quoted = yield from scanner.ahead(_QUOTES, spaces=False)
            ends = not (quoted or (yield from scanner.ahead([self._close])))
        scanner.rewind(mark)
        return bool(ends)

    def _turn_ends(self) -> Reading[bool]:
        scanner = self._scanner
        return (yield from scanner.at_end()) and not scanner.was_cut()

    def _is_next(self, key: str) -> bool:
        return key not in self._seen and (key in self._types or not self._types)
