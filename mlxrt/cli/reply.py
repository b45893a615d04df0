"""Showing a reply as it streams: the answer on stdout, reasoning and remarks on stderr."""

import sys
from typing import TYPE_CHECKING, Any, Protocol, TextIO

from mlxrt.system.progress import Bar
from mlxrt.system.terminal import notice, write

if TYPE_CHECKING:
    from mlxrt.api.backend import Backend
    from mlxrt.api.reply import Reply
    from mlxrt.api.stream import Stream

_LONG_PROMPT = 256  # tokens to read; a bar for fewer would only flicker


class TextWriter(Protocol):
    def write(self, text: str) -> None: ...

    def close(self) -> None: ...


class PlainWriter:
    """Text as it comes, with its last line ended."""

    def __init__(self, file: TextIO, *, dim: bool = False) -> None:
        self._file = file
        self._dim = dim
        self._mid_line = False

    def write(self, text: str) -> None:
        self._mid_line = not text.endswith("\n")
        write(self._file, text, dim=self._dim)

    def close(self) -> None:
        if self._mid_line:
            self.write("\n")


def show(stream: "Stream", answer: TextWriter) -> "Reply":
    """Write the stream out. Any exception, Ctrl-C included, cancels it."""
    reasoning = PlainWriter(sys.stderr, dim=True)
    bar = Bar("Reading", "tokens")
    try:
        for chunk in stream:
            if chunk.progress:
                if chunk.progress.total - chunk.progress.cached >= _LONG_PROMPT:
                    bar.show(chunk.progress.processed, chunk.progress.total)
                continue
            bar.hide()
            if chunk.reasoning:
                reasoning.write(chunk.reasoning)
            if chunk.text:
                reasoning.close()
                answer.write(chunk.text)
    finally:
        stream.close()
        bar.hide()
        reasoning.close()
        answer.close()
    return stream.result()


def describe_sampling(backend: "Backend", keywords: dict[str, Any]) -> str:
    """The temperature and cut-offs that a request with these keywords gets."""
    from mlxrt.api.options import Options

    used = Options.of(keywords).sampling.completed(backend.defaults)
    shown = ["temperature"] if used.greedy else ["temperature", "top_k", "top_p", "min_p"]
    values = {name: getattr(used, name) for name in shown}
    return " · ".join(f"{name} {value:g}" for name, value in values.items() if value is not None)


def summarise(reply: "Reply", backend: "Backend", max_tokens: int | None) -> None:
    """Say why a reply was cut and, to a person at a terminal, how fast it came."""
    context_length = backend.context_length
    count = reply.usage.completion_tokens
    used = reply.usage.prompt_tokens + count
    if reply.finish_reason == "length":
        if reply.repeated:
            notice("The reply was ended, as it kept repeating itself.")
        elif max_tokens is not None and count >= max_tokens:
            notice(f"The reply was cut at the limit of {max_tokens} tokens (--max-tokens).")
        elif used >= context_length:
            note = f": {backend.info.context_note}" if backend.info.context_note else ""
            notice(f"The reply was cut at the context limit of {context_length:,} tokens{note}.")
        else:
            notice("The reply was cut at the memory limit (--memory-limit).")
    if sys.stderr.isatty():
        parts = [f"{count:,} tokens", f"context {used:,}/{context_length:,}"]
        if count > 1 and (seconds := reply.timing.total - reply.timing.first_token) > 0:
            parts.insert(1, f"{(count - 1) / seconds:.1f} tok/s")
        if reply.speculation and reply.speculation.proposed:
            parts.append(f"drafts {reply.speculation.accepted}/{reply.speculation.proposed}")
        if reply.speculation and {"trained", "draft-model"} & {*reply.speculation.turned_off}:
            parts.append("drafter turned off, as it did not pay")
        notice(" · ".join(parts))
