"""Reading the tool calls that begin at a marker, in the model's format or a sibling's."""

import re
import uuid
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Protocol

from mlxrt.api.types import ToolCall
from mlxrt.text.formats.families import CallFormat, Layout, Pairs, Tags, is_marker
from mlxrt.text.formats.markup import LATE_ASIDE, MARKER, TOOL_NAME, closers
from mlxrt.text.formats.schemas import argument_types, from_json, to_json
from mlxrt.text.replies.literals import JSON, LiteralReader, Write
from mlxrt.text.replies.scanner import Reading, Scanner
from mlxrt.text.replies.tags import TagReader

# Kimi names a call by its id, and copies the spelling that a client gave to earlier ids.
_RESPELT_ID = re.compile(r"functions[._](.+?)(?:[:_]\d+)?")


class CallListener(Protocol):
    def on_call_start(self, call_id: str, name: str) -> None: ...
    def on_arguments(self, fragment: str) -> None: ...
    def on_call(self, call: ToolCall) -> None: ...


@dataclass
class Run:
    """Calls that follow one another. `broken` is the text of a last one that did not parse."""

    listener: CallListener | None  # without one, the calls are only collected
    any_name: bool
    calls: list[ToolCall] = field(default_factory=list)
    broken: str = ""


class CallReader:
    """`exact` says that every call is under a grammar."""

    def __init__(self, scanner: Scanner, layout: Layout, own: CallFormat, *, exact: bool) -> None:
        self._scanner = scanner
        self._layout = layout
        self._exact = exact
        # A grammar knows only the model's own format, and no other may be a way round it.
        self._formats = [own] if exact or layout.strict else [own, *own.siblings]
        self.starts = [start for one in self._formats for start in one.starts_for(layout.tools)]
        closings = "".join(one.closing + one.section[1] for one in self._formats)
        self._end_markers = [closer for closer in closers(closings) if closer[0] == "<"]
        self._types: dict[str, dict[str, set[str]]] = {}

    def read(self, start: str, listener: CallListener | None) -> Reading[Run]:
        """Read calls from `start`, which is next. If it opens nothing, it stays unread."""
        scanner = self._scanner
        run = Run(listener, any_name=listener is not None and is_marker(start))
        calls = yield from self._next(run, self._formats, start)
        while calls:
            while (yield from scanner.match(LATE_ASIDE)):
                pass
            yield from self._skip(closers(calls.closing))
            if (yield from self._next(run, [calls], None)):
                continue
            if not run.broken:
                yield from self._skip([*closers(calls.section[1]), *self._end_markers])
            again = None if run.broken else (yield from scanner.ahead(self.starts))
            calls = (yield from self._next(run, self._formats, again)) if again else None
        return run

    def _next(
        self, run: Run, formats: list[CallFormat], start: str | None
    ) -> Reading[CallFormat | None]:
        """Read a call, and give its format. A start allows for a call that cannot stream."""
        scanner = self._scanner
        mark = self._scanner.mark()
        for calls in formats:
            for pattern in calls.patterns:
                opening = yield from scanner.match(pattern)
                if opening and (name := self._name(opening["name"], run, opening[0])):
                    fragments: list[str] = []
                    if (yield from self._stream(run, calls, name, fragments)):
                        return calls
                    if len(fragments) > 1 or scanner.was_cut() or not scanner.rewind(mark):
                        return self._give_up(run, mark)
                scanner.rewind(mark)
        if scanner.was_cut() and any(map(self._begins_an_opening, formats)):
            return self._give_up(run, mark)
        if start not in self.starts or not is_marker(start):
            return None
        own = formats[0]
        scanner.take(len(start))
        is_block = own.read_block is not None
        if not is_block and not (yield from scanner.ahead(["{", "["])):
            scanner.rewind(mark)
            return None
        found = yield from (self._block(own) if is_block else self._objects())
        found = [call for call in found if self._name(call.name, run)]
        for call in found:
            run.calls.append(call)
            if run.listener:
                announce(run.listener, call)
        if found:
            return own
        return self._give_up(run, mark)

    def _name(self, written: str, run: Run, opening: str = "") -> str | None:
        """Without a marker, only a known name tells a call from an answer."""
        if written in self._layout.tools:
            return written
        name = re.sub(r"^functions\.|:\d+$", "", written)
        respelt = _RESPELT_ID.fullmatch(written)
        if name not in self._layout.tools and respelt and respelt[1] in self._layout.tools:
            return respelt[1]
        is_marked = run.any_name or (run.listener and MARKER.search(opening))
        return name if is_marked or name in self._layout.tools else None

    def _stream(
        self, run: Run, calls: CallFormat, name: str, fragments: list[str]
    ) -> Reading[bool]:
        call_id = _new_id()
        listener = run.listener

        def write(fragment: str) -> None:
            if not fragment:
                return
            # A brace alone is too little to announce a call on: it may yet prove to be text.
            fragments.append(fragment)
            if listener and len(fragments) == 2:
                listener.on_call_start(call_id, name)
                listener.on_arguments("".join(fragments))
            elif listener and len(fragments) > 2:
                listener.on_arguments(fragment)

        if not (yield from self._arguments(calls, name, write)):
            return False
        text = "".join(fragments) + "}"
        try:
            call = ToolCall(call_id, name, from_json(text), text)
        except ValueError:
            return False
        write("}")
        run.calls.append(call)
        if listener:
            listener.on_call(call)
        return True

    def _arguments(self, calls: CallFormat, name: str, write: Write) -> Reading[bool]:
        spelling = calls.arguments
        layout = self._layout
        if not isinstance(spelling, Tags):
            pairs = spelling if isinstance(spelling, Pairs) else JSON
            return (yield from LiteralReader(self._scanner, pairs, self._end_markers).read(write))
        if name not in self._types:
            self._types[name] = argument_types(layout.tools.get(name, {}))
        exact = self._exact or name in layout.strict
        tags = TagReader(self._scanner, calls, spelling, self._types[name], exact=exact)
        return (yield from tags.read(write, may_stop=name in layout.tools))

    def _objects(self) -> Reading[list[ToolCall]]:
        """Calls as a JSON object or a list of them, with their members in any order."""
        scanner = self._scanner
        is_list = yield from scanner.skip("[")
        reader = LiteralReader(scanner, JSON, self._end_markers)
        parsed = list[str]()
        while not parsed or (is_list and (yield from scanner.skip(","))):
            fragments: list[str] = []
            if not (yield from reader.read(fragments.append)):
                return []
            parsed.append("".join(fragments) + "}")
        if is_list:
            yield from scanner.skip("]")
        with suppress(ValueError):
            return [_whole_call(from_json(text)) for text in parsed]
        return []

    def _block(self, calls: CallFormat) -> Reading[list[ToolCall]]:
        """Calls in a format that only mlx-lm's parser knows."""
        scanner = self._scanner
        parts = list[str]()
        yield from scanner.until([calls.closing] if calls.closing else [], parts.append)
        if not (yield from scanner.skip(calls.closing)) and scanner.cut and calls.closing:
            return []
        tools = [
            {"type": "function", "function": {"name": name, "parameters": parameters}}
            for name, parameters in self._layout.tools.items()
        ]
        with suppress(Exception):  # mlx-lm's parsers raise all sorts on malformed text.
            parsed = calls.read_block and calls.read_block("".join(parts), tools)
            return [_whole_call(one) for one in (parsed if isinstance(parsed, list) else [parsed])]
        return []

    def _give_up(self, run: Run, mark: int) -> CallFormat | None:
        if self._scanner.was_cut():
            self._scanner.take(len(self._scanner.text))  # Half a call is not an answer.
        else:
            run.broken = self._scanner.since(mark)
        return None

    def _begins_an_opening(self, calls: CallFormat) -> bool:
        """Whether the unread text could only have gone on to call one of the tools."""
        text = re.sub(r"\d+", "0", self._scanner.text)
        layout = self._layout
        if not text or (text[0] == "{" and not (layout.must_call or layout.strict)):
            return False
        openings = (o.replace("NAME", name) for o in calls.openings for name in layout.tools)
        return any(
            re.sub(r"\d+|№", "0", lead + opening).lstrip().startswith(text)
            for opening in openings
            for lead in (calls.section[0], calls.separator or "")
        )

    def _skip(self, markers: list[str]) -> Reading[None]:
        """Read whitespace and any of `markers`, even one that the reply ends inside."""
        scanner = self._scanner
        yield from scanner.skip_spaces()
        while marker := (yield from scanner.ahead(markers)):
            if (yield from scanner.ahead(self.starts)):  # A code fence may close or open a call.
                return
            scanner.take(len(marker))
            yield from scanner.skip_spaces()
        if any(marker.startswith(scanner.text) for marker in markers):
            scanner.take(len(scanner.text))


def announce(listener: CallListener, call: ToolCall) -> None:
    listener.on_call_start(call.id, call.name)
    listener.on_arguments(call.arguments_json)
    listener.on_call(call)


def _whole_call(parsed: Any) -> ToolCall:
    """A call from an object that has a name and arguments, under any of their usual keys."""
    members = dict(parsed["function"] if isinstance(parsed.get("function"), dict) else parsed)
    name = next((members.pop(k) for k in ("name", "tool_name", "function") if k in members), None)
    rest = {k: v for k, v in members.items() if not re.fullmatch(r"(\w*_)?(id|type|index)", k)}
    keys = [key for key in ("arguments", "parameters", "args", "input") if key in rest]
    arguments = (rest[keys[0]] or {}) if keys else rest
    arguments = from_json(arguments if isinstance(arguments, str) else to_json(arguments))
    if not (isinstance(name, str) and re.fullmatch(TOOL_NAME, name) and type(arguments) is dict):
        raise ValueError("not a call")
    return ToolCall(_new_id(), name, arguments)


def _new_id() -> str:
    return f"call_{uuid.uuid4().hex[:24]}"
