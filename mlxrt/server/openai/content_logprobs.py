"""Picks out the logprobs of the tokens that spell a reply's text, which is what OpenAI reports."""

import codecs

from mlxrt.api.reply import Chunk, TokenLogprob


class ContentLogprobs:
    """A token's text may be released some chunks after the token, or turn out to be markup."""

    def __init__(self) -> None:
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._text = ""  # all that the held tokens spell
        self._held: list[tuple[int, TokenLogprob]] = []  # each with where in that it starts
        self._follows_text = True  # nothing but the reply's text has come since the last of it

    def feed(self, chunk: Chunk) -> list[TokenLogprob]:
        """Those for `chunk.text`."""
        for entry in chunk.logprobs:
            self._held.append((len(self._text), entry))
            self._text += self._utf8.decode(entry.bytes)
        if chunk.reply:
            self._text += self._utf8.decode(b"", final=True)
        if chunk.reasoning or chunk.tool_calls:
            self._follows_text = False
        if not (chunk.text and self._text):
            return []
        start = 0
        if not (self._follows_text and self._text.startswith(chunk.text)):
            start = max(self._text.rfind(chunk.text), 0)
        self._follows_text = True
        return self._take(start, start + len(chunk.text))

    def _take(self, start: int, end: int) -> list[TokenLogprob]:
        """Give the tokens that overlap this part of the text, and forget those before it."""
        starts = [place for place, _ in self._held]
        first = max((place for place in starts if place <= start), default=0)
        taken = [entry for place, entry in self._held if first <= place < end]
        self._held = [(place - end, entry) for place, entry in self._held if place >= end]
        self._text = self._text[end:]
        return taken
