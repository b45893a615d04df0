"""The one request type that dialects produce, and the writer that words its chunks for them."""

import json
import secrets
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

from mlxrt.api.backend import AnyPrompt, Backend
from mlxrt.api.messages import with_system
from mlxrt.api.options import DEFAULT_PRIORITY, PRIORITIES, Options
from mlxrt.api.reply import Begun, Chunk, Progress, Reply, Usage
from mlxrt.api.stream import Stream
from mlxrt.client.wire import is_messages
from mlxrt.errors import ContextOverflow
from mlxrt.server import history, limits
from mlxrt.server.refusal import Json, Refusal, to_json
from mlxrt.server.remarks import Remarks

IF_ABLE = "if able"  # as `reasoning`: on, but no error for a model that cannot


class Started(NamedTuple):
    streams: list[Stream]
    remarks: Remarks


@dataclass(frozen=True)
class Generation:
    """Generates `n` choices for each prompt. `options` are those of `Model.stream`."""

    model: str
    prompts: Sequence[AnyPrompt]
    options: Json
    stream: bool = False
    n: int = 1
    keep_alive: float | None = None
    ignored: tuple[str, ...] = ()  # settings without effect that clients send unasked; our words
    truncates: bool = False  # messages over the context lose their oldest turns

    @property
    def choices(self) -> int:
        return len(self.prompts) * self.n

    @property
    def priority(self) -> int:
        """A name that is none is refused later, with the other options."""
        name = self.options.get("priority")
        return PRIORITIES.index(name) if name in PRIORITIES else DEFAULT_PRIORITY

    def options_for(self, backend: Backend, defaults: Json) -> Options:
        templated = backend.info.has_template and not self.options.get("raw")
        reasons = templated and backend.info.reasoning
        defaults = {name: value for name, value in defaults.items() if name != "system"}
        if not reasons:
            defaults["reasoning"] = None
        if not templated:
            defaults["show_schema"] = None
        given = dict(self.options)
        if given.get("reasoning") == IF_ABLE:
            given["reasoning"] = reasons or None
        if not self.stream:
            given["return_progress"] = False
        return Options.of(given, defaults)

    def with_system(self, prompt: AnyPrompt, backend: Backend, defaults: Json) -> AnyPrompt:
        """Under a persona's system prompt, unless it has its own or is not a chat's start."""
        is_chat = isinstance(prompt, str) or is_messages(prompt)
        if self.options.get("raw") or not (is_chat and backend.info.has_template):
            return prompt
        return cast(AnyPrompt, with_system(prompt, defaults.get("system")))

    def submit(self, backend: Backend, defaults: Json, begun: Sequence[Begun]) -> Started:
        options = self.options_for(backend, defaults)

        def attempt(first: AnyPrompt) -> Started:
            ignored = self.ignored + ("attachments",) * history.has_placeholder(first)
            dropped_turns = 0
            try:
                prompts = [first, *self.prompts[1:]]
                streams = backend.submit(prompts, options, self.n, self.stream, begun)
            except ContextOverflow:
                if not (self.truncates and isinstance(first, list)):
                    raise
                turn = backend.submit_turn(first, options, None, self.stream, begun)
                streams = [turn.stream]
                dropped_turns = turn.dropped_turns
            unenforced = streams[0].unenforced
            return Started(streams, Remarks(dropped_turns, unenforced=unenforced, ignored=ignored))

        prompt = self.with_system(self.prompts[0], backend, defaults)
        return history.with_readable_images(prompt, backend, attempt)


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

    def progress(self, index: int, progress: Progress) -> list[Json]:
        """An event that is otherwise empty, with llama-server's field."""
        report = {
            "total": progress.total,
            "cache": progress.cached,
            "processed": progress.processed,
            "time_ms": round(progress.seconds * 1000),
        }
        return [self.empty_event(index) | {"prompt_progress": report}]

    def empty_event(self, index: int) -> Json:
        return self.heartbeat()[0]

    @abstractmethod
    def heartbeat(self) -> list[Json]:
        """Events that say nothing, but reset a client's idle timer as comments would not."""

    @abstractmethod
    def finish(self) -> list[Json]: ...

    @abstractmethod
    def fail(self, refusal: Refusal) -> list[Json]: ...

    @abstractmethod
    def result(self) -> Json | list[Json]: ...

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


class LineWriter(EventWriter):
    """Sends each event as a line of JSON."""

    media_type = "application/x-ndjson"

    def frame(self, event: Json) -> str:
        return to_json(event) + "\n"


def check_countable(text: object, backend: Backend) -> None:
    """Counting past the context is allowed, but tokenising a whole body could take gigabytes."""
    size = len(json.dumps(text, ensure_ascii=False, default=lambda image: ""))
    if size > (most := limits.COUNTED_CHARACTERS * backend.context_length):
        message = f"the text is far beyond the context: {size:,} characters > {most:,} maximum"
        raise Refusal(message, code="context_length_exceeded")


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)
