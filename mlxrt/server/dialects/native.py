"""The routes by which `mlxrt chat` and `generate` use this server's copy of a model."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Self, cast

from fastapi import APIRouter
from pydantic import ConfigDict, Field, TypeAdapter, create_model, field_validator, model_validator
from starlette.requests import Request
from starlette.responses import Response

from mlxrt.api.backend import Backend
from mlxrt.api.messages import map_images, turn_starts
from mlxrt.api.options import ROWS, Options
from mlxrt.api.reply import Begun, Chunk, Progress
from mlxrt.client import wire
from mlxrt.server import limits
from mlxrt.server.dialects.common import Image, Settings
from mlxrt.server.generating import respond
from mlxrt.server.job import Generation, LineWriter, Started, check_countable
from mlxrt.server.parsing import (
    Body,
    Count,
    Many,
    Messages,
    Schema,
    Stops,
    Tools,
    Unsupported,
    post,
)
from mlxrt.server.refusal import Json, Refusal, json_response
from mlxrt.server.remarks import Remarks
from mlxrt.server.service import service_of

router = APIRouter(include_in_schema=False)
_IMAGE = TypeAdapter[Any](Image)


class _LimitedOptions(Settings):
    """The options that need a limit or decoding. An image is never a path."""

    model_config = ConfigDict(extra="forbid")
    stop: Stops | None = None
    tools: Tools[Schema] | None = None
    images: Many[Image] | None = None
    json_schema: Schema | None = Field(None, alias="schema")
    choices: Many[str] | None = None

    unsupported: ClassVar[Unsupported] = {}

    @field_validator("choices")
    @classmethod
    def _within_limit(cls, choices: list[str]) -> list[str]:
        if sum(map(len, choices)) + len(choices) > limits.SCHEMA_BYTES:
            raise ValueError(f"are over the limit of {limits.SCHEMA_BYTES:,} characters")
        return choices

    def keywords(self) -> Json:
        known = type(self).model_fields
        given = {known[name].alias or name: getattr(self, name) for name in self.model_fields_set}
        return given | {"logit_bias": self.settings()["logit_bias"]}  # JSON's keys are strings


if TYPE_CHECKING:
    RequestOptions = _LimitedOptions
else:
    # Every other row that JSON can hold. `Options.of` checks them.
    _OTHERS = ROWS.keys() - {"sampling", "sampler", "schema", *_LimitedOptions.model_fields}
    RequestOptions = create_model(
        "RequestOptions", __base__=_LimitedOptions, **dict.fromkeys(_OTHERS, (Any, None))
    )


class ModelRequest(Body):
    model: str


class TurnOptions(Body):
    dropped_turns: Count | None = None


class SubmitRequest(ModelRequest):
    prompt: str | Many[Count] | Messages[Json]
    options: RequestOptions
    n: int = Field(1, ge=1, le=limits.CHOICES)
    streaming: bool = True  # somebody watches its tokens
    turn: TurnOptions | None = None  # for a chat, which may lose its oldest turns

    @field_validator("prompt")
    @classmethod
    def _decode_images(cls, prompt: Any) -> Any:
        return map_images(prompt, _IMAGE.validate_python) if wire.is_messages(prompt) else prompt

    @model_validator(mode="after")
    def _check_turn(self) -> Self:
        if self.turn is not None:
            if self.n > 1 or not wire.is_messages(self.prompt):
                raise ValueError("a turn needs messages, and has one choice")
            if (self.turn.dropped_turns or 0) >= max(len(turn_starts(list(self.prompt))), 1):
                raise ValueError("a turn cannot drop its own message")
        return self


@dataclass(frozen=True, kw_only=True)
class _Job(Generation):
    turn: TurnOptions | None
    is_watched: bool
    accepted: list[wire.Accepted] = field(default_factory=list)  # until the client is told

    def submit(self, backend: Backend, defaults: Json, begun: Sequence[Begun]) -> Started:
        """Without the server's defaults: a command samples the same with a server or without."""
        options = Options.of(self.options, {"adapter": defaults.get("adapter")})
        dropped = 0
        if self.turn is None:
            streams = backend.submit(self.prompts, options, self.n, self.is_watched, begun)
        else:
            messages = cast(list[Json], self.prompts[0])
            stream, dropped, _ = backend.submit_turn(
                messages, options, self.turn.dropped_turns, self.is_watched, begun
            )
            streams = [stream]
        tokens = streams[0].prompt_tokens
        self.accepted.append(wire.Accepted(prompt_tokens=tokens, dropped_turns=dropped))
        return Started(streams, Remarks(dropped, unenforced=streams[0].unenforced))


class _Writer(LineWriter):
    def __init__(self, body: SubmitRequest) -> None:
        job = _Job(
            body.model,
            [body.prompt],
            body.options.keywords(),
            True,
            body.n,
            turn=body.turn,
            is_watched=body.streaming,
        )
        super().__init__(job)
        self._accepted = job.accepted

    def start(self) -> list[Json]:
        """Heartbeats may begin while the model loads, so acceptance goes with any event."""
        return [_event(accepted=self._accepted.pop())] if self._accepted else []

    def progress(self, index: int, progress: Progress) -> list[Json]:
        return self.feed(index, Chunk(progress=progress))

    def feed(self, index: int, chunk: Chunk) -> list[Json]:
        return [*self.start(), _event(choice=index, chunk=chunk)]

    def heartbeat(self) -> list[Json]:
        return [*self.start(), {}]

    def finish(self) -> list[Json]:
        return []

    def fail(self, refusal: Refusal) -> list[Json]:
        return [_event(error=str(refusal))]

    def result(self) -> Json:
        raise AssertionError("these replies always stream")


def _event(**content: Any) -> Json:
    return wire.Event(**content).model_dump(mode="json", exclude_defaults=True)


@post(router, f"{wire.PREFIX}/describe", ModelRequest)
async def describe(request: Request, body: ModelRequest) -> Response:
    def read(backend: Backend) -> Response:
        description = wire.Description(
            info=backend.info,
            context_length=backend.context_length,
            defaults=backend.defaults.given(),
        )
        return json_response(description.model_dump(mode="json"))

    pool = service_of(request).pool
    return await pool.use(pool.find(body.model, exactly=True), read)


@post(router, f"{wire.PREFIX}/submit", SubmitRequest)
async def submit(request: Request, body: SubmitRequest) -> Response:
    service_of(request).pool.find(body.model, exactly=True)  # never the default in its place
    return await respond(request, lambda: _Writer(body))


@post(router, f"{wire.PREFIX}/tokenize", SubmitRequest)
async def tokenize(request: Request, body: SubmitRequest) -> Response:
    def run(backend: Backend) -> Response:
        check_countable(body.prompt, backend)
        options = Options.of(body.options.keywords())
        return json_response({"tokens": backend.tokenize(body.prompt, options)})

    pool = service_of(request).pool
    return await pool.use(pool.find(body.model, exactly=True), run)
