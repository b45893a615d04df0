"""The one streaming parser: a reply's text in; answer, reasoning and tool calls out."""

from collections.abc import Callable
from typing import Protocol

from mlxrt.text.formats.families import Layout, Thinking
from mlxrt.text.formats.markup import MARKER
from mlxrt.text.replies.calls import CallListener, CallReader, announce
from mlxrt.text.replies.scanner import PIECE, Reading, Scanner


class Listener(CallListener, Protocol):
    def on_answer(self, text: str) -> None: ...
    def on_reasoning(self, text: str) -> None: ...


class _Trimmed:
    """Passes text on, but holds whitespace until it is known not to be padding round a marker."""

    def __init__(self, sink: Callable[[str], None]) -> None:
        self._sink = sink
        self.spaces: list[str] = []

    def write(self, text: str) -> None:
        body = text.rstrip()
        if body:
            self._sink("".join(self.spaces) + body)
            self.spaces.clear()
        self.spaces.append(text[len(body) :])

    def flush(self) -> None:
        self._sink("".join(self.spaces))
        self.spaces.clear()


class _Answer(_Trimmed):
    """Also knows whether its next words would be in mid-sentence or in a code block."""

    def __init__(self, sink: Callable[[str], None]) -> None:
        super().__init__(sink)
        self._line_start = self._last = ""
        self._has_prose = self._fenced = False

    def write(self, text: str) -> None:
        super().write(text)
        for line in text.splitlines(keepends=True):
            self._line_start = (self._line_start + line).lstrip()[:3]
            self._last = line[-1]
            if self._last == "\n":
                self._fenced ^= self._line_start == "```"
                self._has_prose |= self._line_start not in ("", "```")
                self._line_start = ""

    def start_line(self) -> None:
        self.spaces.clear()
        self._line_start = ""

    @property
    def in_example(self) -> bool:
        """Small models fence their real calls, but then with no words before."""
        return self._fenced and self._has_prose

    @property
    def in_sentence(self) -> bool:
        return bool(self._line_start) and self._last in " \t`\"'(“‘«"  # noqa: RUF001


class Parser:
    """`verbatim` is for an answer under a grammar: once it starts, nothing in it is markup."""

    def __init__(self, layout: Layout, listener: Listener, *, verbatim: bool) -> None:
        self._layout = layout
        self._listener = listener
        self._verbatim = verbatim and not layout.must_call
        self._exact = verbatim or layout.must_call
        self._scanner = Scanner()
        self._calls = self._call_reader(self._scanner)
        # A forced reply has no text, though a limit may leave it half a marker.
        self._answer = _Answer((lambda _: None) if layout.must_call else listener.on_answer)
        self._steps = self._reply()

    def feed(self, text: str) -> None:
        for start in range(0, len(text), PIECE):
            self._scanner.text += text[start : start + PIECE]
            next(self._steps, None)

    def finish(self, cut: bool) -> None:
        self._scanner.ended = True
        self._scanner.cut = cut
        next(self._steps, None)

    def _call_reader(self, scanner: Scanner) -> CallReader | None:
        calls = self._layout.calls
        return CallReader(scanner, self._layout, calls, exact=self._exact) if calls else None

    def _reply(self) -> Reading[None]:
        layout = self._layout
        scanner = self._scanner
        thinking = layout.thinking
        if layout.leading_space and not self._verbatim:
            yield from scanner.skip(" ", spaces=False)
        # Reasoning comes first or not at all: later, its marker is only being talked about.
        if thinking and (layout.thought == "open" or (yield from self._opens(thinking))):
            yield from self._thought(thinking)
        answering = yield from scanner.skip(layout.header.lstrip())
        if self._verbatim:
            # Beside a grammar a call always has a marker, so bare JSON is the answer.
            starts = [s for s in self._calls.starts if s[0] != "{"] if self._calls else []
            if not answering and starts and (yield from scanner.ahead(starts)):
                yield from self._marked_answer()
        elif self._calls or layout.footer or (thinking and thinking.headers):
            yield from self._marked_answer()
        yield from scanner.until((), self._listener.on_answer)

    def _opens(self, thinking: Thinking) -> Reading[bool]:
        if self._verbatim and self._layout.thought == "closed":
            return False
        return (yield from self._scanner.skip(thinking.open.strip()))

    def _thought(self, thinking: Thinking) -> Reading[None]:
        scanner = self._scanner
        yield from scanner.skip_spaces()
        # The thought has a scanner of its own, so that no call begun in it can run past its end.
        inner = Scanner()
        steps = self._thought_text(inner)

        def feed(text: str) -> None:
            inner.text += text
            next(steps, None)

        yield from scanner.until([thinking.close], feed)
        inner.ended = True
        next(steps, None)
        yield from scanner.skip(thinking.close)
        if self._verbatim:
            yield from scanner.skip(thinking.gap, spaces=False)
        else:
            yield from scanner.skip_spaces()

    def _thought_text(self, inner: Scanner) -> Reading[None]:
        """Calls in a thought are reasoning, unless the model ends its turn on them."""
        outer = self._scanner
        write = _Trimmed(self._listener.on_reasoning).write
        reader = self._call_reader(inner)
        while reader and (start := (yield from inner.until(reader.starts, write))):
            inner.taken.clear()
            run = yield from reader.read(start, None)
            is_last = run.calls and not run.broken and not (yield from inner.more())
            if is_last and outer.ended and not (outer.text or outer.cut):
                for call in run.calls:
                    announce(self._listener, call)
            else:
                write(inner.since(0) or inner.take(len(start)))
        yield from inner.until((), write)

    def _marked_answer(self) -> Reading[None]:
        scanner = self._scanner
        answer = self._answer
        layout = self._layout
        starts = self._calls.starts if self._calls else []
        switches = layout.thinking.switches if layout.thinking else {}
        markers = [*starts, *map(_first_marker, switches), *filter(None, [layout.footer.strip()])]
        while marker := (yield from scanner.until(markers, answer.write)):
            scanner.taken.clear()
            if self._calls and (yield from self._read_calls(self._calls, marker)):
                continue
            if layout.thinking and (yield from self._switch_channel(layout.thinking)):
                continue
            scanner.take(len(marker))
            if marker == layout.footer.strip():
                answer.start_line()
                yield from scanner.skip_spaces()
            else:
                answer.write(marker)
        answer.flush()

    def _switch_channel(self, thinking: Thinking) -> Reading[bool]:
        for marker, pattern in thinking.switches.items():
            if (yield from self._scanner.match(pattern)):
                self._answer.start_line()
                if marker == thinking.open:
                    yield from self._thought(thinking)
                return True
        return False

    def _read_calls(self, reader: CallReader, start: str) -> Reading[bool]:
        """Whether anything was read. Calls that may only be quoted are held until that is known."""
        scanner = self._scanner
        answer = self._answer
        in_doubt = (answer.in_example or answer.in_sentence) and not self._exact
        run = yield from reader.read(start, None if in_doubt else self._listener)
        text = scanner.since(0)
        if in_doubt and run.calls:
            ends_line = "\n" in text[len(text.rstrip()) :] and not answer.in_example
            if run.broken or (not ends_line and (yield from scanner.more())):
                answer.write(text)
                return True
            for call in run.calls:
                announce(self._listener, call)
        if run.calls:
            answer.start_line()
        answer.write(run.broken)
        return bool(text)


def _first_marker(markup: str) -> str:
    marker = MARKER.match(markup)
    return marker[0] if marker else markup.strip()
