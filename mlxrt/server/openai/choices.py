"""What OpenAI's Chat Completions and Completions share: a list of choices, and usage."""

import time
from abc import abstractmethod
from typing import Annotated, Literal

from pydantic import Field

from mlxrt.server import limits
from mlxrt.server.dialects.common import ANY_OBJECT
from mlxrt.server.dialects.reasoning import OpenAISettings
from mlxrt.server.dialects.timings import timings
from mlxrt.server.job import EventWriter, Generation, new_id
from mlxrt.server.parsing import Body, Limit, Schema, Stops
from mlxrt.server.refusal import Json, Refusal


class StreamOptions(Body):
    include_usage: bool = False


class NamedSchema(Body):
    json_schema: Schema = Field(default=ANY_OBJECT, alias="schema")
    strict: bool = False


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    # Responses has these here.
    bare_schema: Schema | None = Field(default=None, alias="schema")
    name: str = "response"
    description: str | None = None
    strict: bool = False

    def options(self, field: str) -> Json:
        given = self.json_schema.json_schema if self.json_schema else self.bare_schema
        if self.type == "json_schema" and given is None:
            raise Refusal("a format of type json_schema needs a schema", field=field)
        schema = None if self.type == "text" else ANY_OBJECT if given is None else given
        return {"schema": schema, "strict_schema": self.strict or (self.json_schema or self).strict}


class ChoicesRequest(OpenAISettings):
    model: str = ""
    max_tokens: Limit | None = None
    n: Annotated[int, Field(ge=1, le=limits.CHOICES)] = 1
    stop: str | Stops = Field(default_factory=list)
    response_format: ResponseFormat = ResponseFormat(type="text")
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    def settings(self) -> Json:
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        return super().settings() | {
            "max_tokens": self.max_tokens,
            "stop": [stop for stop in stops if stop] or None,
            **self.response_format.options("response_format"),
        }


class ChoicesWriter(EventWriter):
    trailer = "data: [DONE]\n\n"
    id_prefix: str
    chunk_object: str
    whole_object: str

    def __init__(self, job: Generation, request: ChoicesRequest) -> None:
        super().__init__(job)
        self._include_usage = request.stream_options.include_usage
        self._id = new_id(self.id_prefix)
        self._created = int(time.time())

    @abstractmethod
    def empty_choice(self, index: int) -> Json: ...

    @abstractmethod
    def whole_choice(self, index: int) -> Json: ...

    def event(self, *choices: Json) -> Json:
        event = {
            "id": self._id,
            "object": self.chunk_object,
            "created": self._created,
            "model": self.model,
            "choices": choices,
        }
        has_ended = len(self.replies) == self.job.choices
        return event | {"timings": timings(self.replies[0])} if has_ended else event

    def empty_event(self, index: int) -> Json:
        return self.event(self.empty_choice(index))

    def heartbeat(self) -> list[Json]:
        unfinished = [index for index in range(self.job.choices) if index not in self.replies]
        return [self.empty_event(index) for index in unfinished[:1]]

    def finish(self) -> list[Json]:
        return [self.event() | {"usage": self._usage()}] if self._include_usage else []

    def fail(self, refusal: Refusal) -> list[Json]:
        return [refusal.openai()]

    def result(self) -> Json:
        whole = self.event(*map(self.whole_choice, range(self.job.choices)))
        return whole | {"object": self.whole_object, "usage": self._usage()}

    def _usage(self) -> Json:
        usage = self.usage()
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        }
