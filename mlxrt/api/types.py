"""Plain data: a gap to fill, and a reply's parts as it streams and once it is whole."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, slots=True)
class Gap:
    """The text on each side of what is to be written, and other files as (name, text)."""

    prefix: str
    suffix: str
    files: Sequence[tuple[str, str]] = ()


@dataclass(frozen=True, slots=True)
class ToolCallDelta:
    """A fragment of call number `index`'s JSON arguments. The first also has its id and name."""

    index: int
    id: str | None
    name: str | None
    arguments: str


@dataclass(frozen=True, slots=True)
class Delta:
    """What one token added to a reply."""

    text: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCallDelta, ...] = ()


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A complete call. `arguments_json` is the text that its streamed fragments join to."""

    id: str
    name: str
    arguments: dict[str, Any]
    arguments_json: str = field(default="", compare=False, repr=False)

    def __post_init__(self) -> None:
        if not self.arguments_json:
            text = json.dumps(self.arguments, ensure_ascii=False)
            object.__setattr__(self, "arguments_json", text)

    def to_message(self) -> dict[str, Any]:
        """The call as an entry of an assistant message's `tool_calls`."""
        function = {"name": self.name, "arguments": self.arguments_json}
        return {"id": self.id, "type": "function", "function": function}
