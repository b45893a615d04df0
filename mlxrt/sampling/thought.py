"""A limit on a reply's reasoning. Like a grammar it is a mask, so drafts and batches obey it."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from mlxrt.text.formats.families import Thinking

_LONGEST_TAIL = 3  # bytes of a character after its first
_UNFINISHED = re.compile(rb"(?:[\xc0-\xdf]|[\xe0-\xef][\x80-\xbf]?|[\xf0-\xf7][\x80-\xbf]{0,2})\Z")


class ThoughtMarkers:
    """One model's way to open and close a thought, in bytes and in tokens."""

    def __init__(
        self,
        thinking: Thinking,
        encode: Callable[[str], list[int]],
        token_bytes: Callable[[int], bytes],
        vocab_size: int,
    ) -> None:
        self.token_bytes = token_bytes
        self.open = thinking.open.strip().encode()
        self.close = thinking.close.encode()
        self.channels = bool(thinking.headers)  # such a model may think again later
        self.closing = tuple(encode(thinking.close))
        self.closing_for_good = tuple(encode(thinking.close + "".join(thinking.headers[:1])))
        whole = [not _UNFINISHED.search(token_bytes(token)) for token in range(vocab_size)]
        self.whole_characters = np.packbits(whole, bitorder="little").tobytes()


@dataclass(frozen=True)
class ThoughtBudget:
    """Where a reply stands in its reasoning, of which `left` more tokens may come."""

    markers: ThoughtMarkers
    left: int
    phase: Literal["possible", "open", "closed"]
    tail: bytes = b""  # the latest text, in which a marker may have begun
    closing: tuple[int, ...] = ()  # if not the usual tokens
    written: int = 0  # of the closing tokens

    def after(self, token: int) -> "ThoughtBudget":
        if self.phase == "closed":
            return self
        text = self.tail + self.markers.token_bytes(token)
        return self._in_thought(token, text) if self.phase == "open" else self._outside(text)

    def narrow(self, mask: bytes | None) -> bytes | None:
        """A grammar's `mask`, or None for any token, without what the budget rules out."""
        if self.phase != "open" or self.left > _LONGEST_TAIL:
            return mask
        # The last tokens begin no character that the budget could cut in two.
        own = self.markers.whole_characters
        bits = int.from_bytes(own, "little") if self.left else 1 << self._closing[self.written]
        if mask is not None:
            bits &= int.from_bytes(mask, "little")
        # With none in common, the grammar is already within the closing marker.
        return bits.to_bytes(len(own), "little") if bits else mask

    @property
    def _closing(self) -> tuple[int, ...]:
        return self.closing or self.markers.closing

    def _in_thought(self, token: int, text: bytes) -> "ThoughtBudget":
        markers = self.markers
        closing = self._closing
        written = self.written + 1 if token == closing[self.written] else int(token == closing[0])
        if written == len(closing) or (markers.close in text and not self.closing):
            return ThoughtBudget(markers, self.left, "possible" if markers.channels else "closed")
        tail = text[-len(markers.close) :]
        left = max(self.left - 1, 0)
        return replace(self, left=left, tail=tail, written=written)

    def _outside(self, text: bytes) -> "ThoughtBudget":
        markers = self.markers
        if markers.open in text if markers.channels else text.lstrip().startswith(markers.open):
            # With nothing left, it is led to its answer, or it might open thoughts for ever.
            closing = markers.closing_for_good if markers.channels and not self.left else ()
            return ThoughtBudget(markers, self.left, "open", closing=closing)
        if markers.channels or markers.open.startswith(text := text.lstrip()):
            return replace(self, tail=text[-len(markers.open) :])
        return replace(self, phase="closed")
