"""A reply's tokens in, deltas out: detokenising, parsing and stop strings."""

import codecs
from collections.abc import Callable, Sequence
from dataclasses import replace

from mlxrt.api.types import Delta, ToolCall, ToolCallDelta
from mlxrt.text.formats.families import Layout
from mlxrt.text.replies.parser import Parser
from mlxrt.text.replies.scanner import unfinished


class ReplyReader:
    """Reads one reply. `stopped` is the stop string that ended it; nothing follows that."""

    def __init__(
        self,
        token_bytes: Callable[[int], bytes],
        layout: Layout,
        stop: Sequence[str] = (),
        constrained: bool = False,
    ) -> None:
        self.stopped: str | None = None
        self.tool_calls: list[ToolCall] = []
        self._token_bytes = token_bytes
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._parser = Parser(layout, self, verbatim=constrained)
        self._parallel = layout.parallel
        self._stop = stop
        self._held = ""  # answer text that may be the start of a stop string
        self._calls_started = 0
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._call_deltas: list[tuple[ToolCallDelta, list[str]]] = []  # each with its fragments

    def feed(self, token: int, *, padded: bool = False) -> Delta:
        """A `padded` token begins with the template's space, which is no part of the answer."""
        text = self._utf8.decode(self._token_bytes(token))
        self._parser.feed(text.removeprefix(" ") if padded else text)
        return self._delta()

    def finish(self, cut: bool) -> Delta:
        """Release all held text. `cut` says that a limit ended the reply, not the model."""
        self._parser.feed(self._utf8.decode(b"", final=True))
        self._parser.finish(cut)
        self._release()
        return self._delta()

    def on_answer(self, text: str) -> None:
        if self.stopped is not None:
            return
        text = self._held + text
        # The stop that is complete first wins, however the text was split into tokens.
        found = [(at + len(stop), at, stop) for stop in self._stop if (at := text.find(stop)) >= 0]
        if found:
            _, end, self.stopped = min(found)
            self._held = ""
        else:
            end = unfinished(text, self._stop)
            self._held = text[end:]
        self._text.append(text[:end])

    def on_reasoning(self, text: str) -> None:
        if self.stopped is None:
            self._reasoning.append(text)

    def on_call_start(self, call_id: str, name: str) -> None:
        if self._takes_calls():
            self._release()
            self._call_deltas.append((ToolCallDelta(self._calls_started, call_id, name, ""), []))
            self._calls_started += 1

    def on_arguments(self, fragment: str) -> None:
        if not self._takes_calls():
            return
        if not self._call_deltas:
            self._call_deltas.append((ToolCallDelta(self._calls_started - 1, None, None, ""), []))
        self._call_deltas[-1][1].append(fragment)

    def on_call(self, call: ToolCall) -> None:
        if self._takes_calls():
            self.tool_calls.append(call)

    def _takes_calls(self) -> bool:
        return self.stopped is None and (self._parallel or not self.tool_calls)

    def _release(self) -> None:
        self._text.append(self._held)
        self._held = ""

    def _delta(self) -> Delta:
        calls = (replace(call, arguments="".join(parts)) for call, parts in self._call_deltas)
        delta = Delta("".join(self._text), "".join(self._reasoning), tuple(calls))
        self._text = []
        self._reasoning = []
        self._call_deltas = []
        return delta
