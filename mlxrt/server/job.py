"""The one request type that dialects produce, and the writer that words its chunks for them."""

import json
import secrets
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from mlxrt.api.backend import Backend, PromptLike
from mlxrt.api.options import Options
from mlxrt.api.reply import Chunk, Reply, Usage
from mlxrt.server import limits
from mlxrt.server.refusal import Json, Refusal, to_json


@dataclass(frozen=True)
class Generation:
    """Generates `n` choices for each prompt. `options` are those of `Model.stream`."""

    model: str
    prompts: Sequence[PromptLike]
    options: Json
    stream: bool = False
    n: int = 1
    keep_alive: float | None = None
    ignored: tuple[str, ...] = ()  # settings without effect that clients send unasked; our words

    @property
    def choices(self) -> int:
        return len(self.prompts) * self.n

    def options_for(self, backend: Backend, defaults: Json) -> Options:
        if self.options.get("raw") or not backend.info.reasoning:
            defaults = defaults | {"reasoning": None}
        given = {name: value for name, value in self.options.items() if value is not None}
        return Options.of(defaults | given)


class EventWriter(ABC):
    """Turns a job's chunks into one dialect's events.

    A plain request goes through the same calls, its events are dropped, and `result` is sent.
    """

    media_type = "text/event-stream"
    trailer = ""

    def __init__(self, job: Generation) -> None:
        self.job = job
        self.model = job.model
        self.prompt_tokens = 0  # known once the job has been submitted
        self.replies: dict[int, Reply] = {}

    def prepare(self, backend: Backend) -> None:  # noqa: B027
        """Does any slow work that needs the model. It runs on a worker thread."""

    def start(self) -> list[Json]:
        return []

    @abstractmethod
    def feed(self, index: int, chunk: Chunk) -> list[Json]: ...

    @abstractmethod
    def heartbeat(self) -> list[Json]:
        """Events that say nothing, but reset a client's idle timer as comments would not."""

    @abstractmethod
    def finish(self) -> list[Json]: ...

    @abstractmethod
    def fail(self, refusal: Refusal) -> list[Json]: ...

    @abstractmethod
    def result(self) -> Json: ...

    def refuses_in_stream(self, refusal: Refusal) -> bool:
        """Whether clients expect this refusal as an event, though a status could still be sent."""
        return False

    def frame(self, event: Json) -> str:
        return f"data: {to_json(event)}\n\n"

    def usage(self) -> Usage:
        """Totals over the finished choices. The choices of one prompt share its tokens."""
        firsts = [reply.usage for index, reply in self.replies.items() if index % self.job.n == 0]
        return Usage(
            prompt_tokens=sum(usage.prompt_tokens for usage in firsts),
            cached_tokens=sum(usage.cached_tokens for usage in firsts),
            completion_tokens=sum(reply.usage.completion_tokens for reply in self.replies.values()),
        )


def check_countable(text: object, backend: Backend) -> None:
    """Counting past the context is allowed, but tokenising a whole body could take gigabytes."""
    size = len(json.dumps(text, ensure_ascii=False, default=lambda image: ""))
    if size > (most := limits.COUNTED_CHARACTERS * backend.context_length):
        message = f"the text is far beyond the context: {size:,} characters > {most:,} maximum"
        raise Refusal(message, code="context_length_exceeded")


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)
