"""The one streaming parser: a reply's text in; answer, reasoning and tool calls out."""

import re
import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Protocol

from mlxrt.text.arguments import read_object, read_tags
from mlxrt.text.formats import CallFormat, Layout, Tags, Thinking
from mlxrt.text.scanner import Reading, Scanner
from mlxrt.text.schemas import from_json, to_json
from mlxrt.text.types import ToolCall


class Listener(Protocol):
    def on_answer(self, text: str) -> None: ...
    def on_reasoning(self, text: str) -> None: ...
    def on_call_start(self, call_id: str, name: str) -> None: ...
    def on_arguments(self, fragment: str) -> None: ...
    def on_call(self, call: ToolCall) -> None: ...


class _Trimmed:
    """Passes text on, but holds whitespace until it is known not to be padding round a marker."""

    def __init__(self, sink: Callable[[str], None]) -> None:
        self._sink = sink
        self.spaces: list[str] = []

    def write(self, text: str) -> None:
        if body := text.rstrip():
            self._sink("".join(self.spaces) + body)
            self.spaces.clear()
        self.spaces.append(text[len(body) :])

    def flush(self) -> None:
        self._sink("".join(self.spaces))
        self.spaces.clear()


class Parser:
    """`verbatim` is for an answer under a grammar: once it starts, nothing in it is markup."""

    def __init__(self, layout: Layout, listener: Listener, *, verbatim: bool) -> None:
        self._layout = layout
        self._listener = listener
        self._verbatim = verbatim and not layout.must_call
        self._scanner = Scanner()
        self._answer = _Trimmed(listener.on_answer)
        self._cut = False
        self._steps = self._reply()

    def feed(self, text: str) -> None:
        self._scanner.text += text
        next(self._steps, None)

    def finish(self, cut: bool) -> None:
        self._scanner.ended, self._cut = True, cut
        next(self._steps, None)

    def _reply(self) -> Reading[None]:
        layout, scanner = self._layout, self._scanner
        thinking = layout.thinking
        if layout.leading_space and not self._verbatim:
            yield from scanner.skip(" ", spaces=False)
        # Reasoning comes first or not at all: later, its marker is only being talked about.
        if thinking and (layout.thought == "open" or (yield from self._opens(thinking))):
            yield from self._thought(thinking)
        if self._verbatim:
            yield from self._verbatim_answer()
        elif layout.calls or (thinking and thinking.headers):
            yield from self._marked_answer()
        yield from scanner.until((), self._listener.on_answer)

    def _opens(self, thinking: Thinking) -> Reading[bool]:
        if self._verbatim and self._layout.thought == "closed":
            return False
        return (yield from self._scanner.skip(thinking.open.strip()))

    def _thought(self, thinking: Thinking) -> Reading[None]:
        scanner = self._scanner
        yield from scanner.skip_spaces()
        yield from scanner.until([thinking.close], _Trimmed(self._listener.on_reasoning).write)
        yield from scanner.skip(thinking.close)
        if self._verbatim:
            yield from scanner.skip(thinking.gap, spaces=False)
        else:
            yield from scanner.skip_spaces()

    def _verbatim_answer(self) -> Reading[None]:
        calls, thinking = self._layout.calls, self._layout.thinking
        if (
            thinking
            and thinking.headers
            and (yield from self._scanner.skip(thinking.headers[0].strip()))
        ):
            return
        # Beside a grammar a call always has a marker, so bare JSON is the answer.
        if calls and (yield from self._scanner.ahead([s for s in calls.starts if s[0] != "{"])):
            yield from self._marked_answer()

    def _marked_answer(self) -> Reading[None]:
        scanner, calls, thinking = self._scanner, self._layout.calls, self._layout.thinking
        markers = list(calls.starts if calls else ())
        if thinking and thinking.headers:
            markers += [part.strip() for part in (thinking.open, thinking.close, *thinking.headers)]
        # A forced reply has no text, though a limit may leave it half a marker.
        sink = (lambda _: None) if self._layout.must_call else self._answer.write
        while marker := (yield from scanner.until(markers, sink)):
            if calls and marker in calls.starts:
                yield from self._call_or_text(calls, marker)
                continue
            scanner.take(len(marker))
            self._answer.spaces.clear()
            if thinking and marker == thinking.open.strip():
                yield from self._thought(thinking)
        self._answer.flush()

    def _call_or_text(self, calls: CallFormat, start: str) -> Reading[None]:
        scanner = self._scanner
        scanner.taken.clear()
        if opening := (yield from scanner.match(calls.pattern)):
            name = opening[opening.lastindex or 0]
            # Without a marker, only a known name tells a call from an answer in JSON.
            is_call = name in self._layout.tools or start[0] != "{"
            if is_call and (yield from self._call(calls, name)):
                return (yield from self._after_call(calls))
            if is_call and self._cut and scanner.ended:
                scanner.take(len(scanner.text))  # Half a call is not an answer.
                return None
        elif self._cut and scanner.ended and self._begins_an_opening(calls):
            scanner.take(len(scanner.text))
            return None
        else:
            scanner.take(len(start))
        if (yield from self._block(calls, start)):
            return (yield from self._after_call(calls))
        return self._answer.write("".join(scanner.taken))

    def _begins_an_opening(self, calls: CallFormat) -> bool:
        """Whether the unread text could only have gone on to call one of the tools."""
        text = self._scanner.text
        openings = (o.replace("NAME", name) for o in calls.openings for name in self._layout.tools)
        may_be_json = text.startswith("{") and not (self._layout.must_call or self._layout.strict)
        return not may_be_json and any(
            (calls.section[0] + opening).lstrip().startswith(text) for opening in openings
        )

    def _call(self, calls: CallFormat, name: str) -> Reading[bool]:
        scanner, listener = self._scanner, self._listener
        call_id = _new_id()
        fragments: list[str] = []

        def write(fragment: str) -> None:
            # A brace alone is too little to announce a call on: it may yet prove to be text.
            fragments.append(fragment)
            if len(fragments) == 2:
                listener.on_call_start(call_id, name)
                listener.on_arguments("".join(fragments))
            elif len(fragments) > 2:
                listener.on_arguments(fragment)

        if isinstance(calls.arguments, Tags):
            parameters = self._layout.tools.get(name, {})
            whole = yield from read_tags(scanner, write, calls.arguments, parameters)
            whole = whole and (yield from self._tags_end(calls, name))
        else:
            whole = yield from read_object(scanner, write, gemma=calls.arguments == "gemma")
        text = "".join(fragments) + "}"
        try:
            arguments = from_json(text) if whole else None
        except ValueError:
            return False
        if arguments is not None:
            write("}")
            listener.on_call(ToolCall(call_id, name, arguments, text))
        return whole

    def _tags_end(self, calls: CallFormat, name: str) -> Reading[bool]:
        """Tags have no last brace: they end at a closing, another call or the end of turn."""
        scanner = self._scanner
        if (yield from scanner.ahead([*_pieces(calls.closing), *calls.starts])):
            return True
        return (
            scanner.ended and not (scanner.text.strip() or self._cut) and name in self._layout.tools
        )

    def _block(self, calls: CallFormat, start: str) -> Reading[bool]:
        """Read on to the end marker and parse it all at once, if the format has a way to."""
        scanner = self._scanner
        if calls.read_block is None:
            return False
        if calls.openings and not (yield from scanner.ahead(["{", '"'])):
            return False
        ends = [calls.block_end] if calls.block_end else []
        yield from scanner.until(ends, lambda _: None)
        block = "".join(scanner.taken).removeprefix(start)
        if not (yield from scanner.skip(calls.block_end)) and self._cut and ends:
            return False
        tools = [
            {"type": "function", "function": {"name": name, "parameters": parameters}}
            for name, parameters in self._layout.tools.items()
        ]
        found: list[ToolCall] = []
        with suppress(Exception):  # mlx-lm's parsers raise all sorts on malformed text.
            parsed = calls.read_block(block, tools)
            found = [
                _whole_call(call) for call in (parsed if isinstance(parsed, list) else [parsed])
            ]
        for call in found:
            self._listener.on_call_start(call.id, call.name)
            self._listener.on_arguments(call.arguments_json)
            self._listener.on_call(call)
        return bool(found)

    def _after_call(self, calls: CallFormat) -> Reading[None]:
        scanner = self._scanner
        self._answer.spaces.clear()
        for piece in _pieces(calls.closing + calls.section[1]):
            yield from scanner.skip_spaces()
            if not (yield from scanner.skip(piece)) and piece.startswith(scanner.text):
                scanner.take(len(scanner.text))  # The reply ended inside the closing.
        yield from scanner.skip_spaces()


def _pieces(closing: str) -> list[str]:
    return re.findall(r"<[^>]*>|[^<\s]+", closing)


def _whole_call(parsed: dict[str, Any]) -> ToolCall:
    name = parsed["name"]
    arguments = parsed.get("arguments", parsed.get("parameters")) or {}
    arguments = from_json(arguments if isinstance(arguments, str) else to_json(arguments))
    if not (name and isinstance(name, str) and isinstance(arguments, dict)):
        raise ValueError("not a call")
    return ToolCall(str(parsed.get("id") or _new_id()), name, arguments)


def _new_id() -> str:
    return f"call_{uuid.uuid4().hex[:24]}"
