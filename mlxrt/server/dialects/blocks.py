"""A reply as a run of blocks that open, grow and close, as Messages and Responses have it."""

import json
from abc import abstractmethod
from dataclasses import dataclass, field
from typing import Literal

from mlxrt.api.reply import Chunk
from mlxrt.server.job import EventWriter, Generation, new_id
from mlxrt.server.refusal import Json, to_json

Kind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    kind: Kind
    index: int
    id: str = field(default_factory=lambda: new_id(""))
    call_id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @property
    def arguments(self) -> Json | None:
        """A call's arguments, or None if it was cut short."""
        try:
            arguments = json.loads(self.text)
        except ValueError:
            return None
        return arguments if isinstance(arguments, dict) else None


class BlockWriter(EventWriter):
    def __init__(self, job: Generation) -> None:
        super().__init__(job)
        self.blocks: list[Block] = []

    @abstractmethod
    def opened(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def grew(self, block: Block, piece: str) -> list[Json]: ...

    @abstractmethod
    def closed(self, block: Block) -> list[Json]: ...

    def feed(self, index: int, chunk: Chunk) -> list[Json]:
        events = []
        calls = list(chunk.tool_calls)
        while calls and calls[0].name is None:  # the open call's end comes before any later text
            events += self._add("call", calls.pop(0).arguments)
        events += self._add("reasoning", chunk.reasoning)
        events += self._add("text", chunk.text)
        for call in calls:
            if call.name is not None:
                events += self._open("call", call.id or new_id("call_"), call.name)
            events += self._add("call", call.arguments)
        if chunk.reply:
            if not self.blocks:
                events += self._open("text")
            events += self.closed(self.blocks[-1])
        return events

    def frame(self, event: Json) -> str:
        return f"event: {event['type']}\ndata: {to_json(event)}\n\n"

    def _add(self, kind: Kind, piece: str) -> list[Json]:
        if not piece:
            return []
        events = [] if self.blocks and self.blocks[-1].kind == kind else self._open(kind)
        self.blocks[-1].pieces.append(piece)
        return events + self.grew(self.blocks[-1], piece)

    def _open(self, kind: Kind, call_id: str = "", name: str = "") -> list[Json]:
        events = self.closed(self.blocks[-1]) if self.blocks else []
        self.blocks.append(Block(kind, len(self.blocks), call_id=call_id, name=name))
        return events + self.opened(self.blocks[-1])
