"""What a request gives back: plain values, safe on any thread."""

from dataclasses import dataclass, field
from typing import Any, Literal

from mlxrt.api.speculation import Speculation
from mlxrt.api.types import ToolCall, ToolCallDelta

FinishReason = Literal["stop", "length", "tool_calls", "cancelled"]


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int


@dataclass(frozen=True)
class Timing:
    """Seconds from submission to the first token, and to the end."""

    first_token: float
    total: float


@dataclass(frozen=True)
class Progress:
    """How many of a prompt's tokens are read, `cached` ones included, after `seconds` of it."""

    total: int
    cached: int
    processed: int
    seconds: float


@dataclass(frozen=True)
class TokenLogprob:
    token: int
    text: str
    bytes: bytes
    logprob: float
    top: tuple["TokenLogprob", ...] = ()


@dataclass(frozen=True)
class Reply:
    """A finished reply. `tokens` leaves out the end token."""

    text: str
    tokens: list[int]
    finish_reason: FinishReason
    usage: Usage
    timing: Timing
    stop_sequence: str | None = None
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    parsed: Any = None
    logprobs: list[TokenLogprob] | None = None
    prompt_logprobs: list[TokenLogprob | None] | None = None
    speculation: Speculation | None = None
    unenforced: tuple[str, ...] = ()  # keywords of schemas that are not strict
    repeated: bool = False  # it was ended, as `length`, because it kept repeating itself
    probabilities: dict[str, float] | None = None  # of each of a list of answers, among them

    def __repr__(self) -> str:
        text = self.text if len(self.text) <= 60 else f"{self.text[:57]}..."
        calls = "".join(f", calls {call.name}" for call in self.tool_calls)
        return f"<mlxrt.Reply {text!r}, {len(self.tokens)} tokens, {self.finish_reason}{calls}>"

    @property
    def message(self) -> dict[str, Any]:
        """The reply as an assistant message, ready to append to a history."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [call.to_message() for call in self.tool_calls]
        return message


@dataclass(frozen=True)
class Chunk:
    """A piece of a streamed reply. The last one carries the whole `reply`."""

    text: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCallDelta, ...] = ()
    tokens: tuple[int, ...] = ()
    logprobs: tuple[TokenLogprob, ...] = ()
    prompt_logprobs: list[TokenLogprob | None] | None = None
    reply: Reply | None = None
    progress: Progress | None = None  # only with `return_progress`, in a chunk of its own


@dataclass
class Begun:
    """What a reader has had of a reply. A model that is loaded anew can go on from there."""

    tokens: list[int] = field(default_factory=list)
    logprobs: list[TokenLogprob] = field(default_factory=list)
    prompt_logprobs: list[TokenLogprob | None] | None = None

    def add(self, chunk: Chunk) -> None:
        self.tokens += chunk.tokens
        self.logprobs += chunk.logprobs
        self.prompt_logprobs = self.prompt_logprobs or chunk.prompt_logprobs
