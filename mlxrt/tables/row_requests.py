"""From a row of a batch file to a request, and from a reply to plain data."""

import difflib
import json
import re
import unicodedata
from collections.abc import Generator, Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from mlxrt.api.backend import Backend
from mlxrt.api.defaults import with_defaults
from mlxrt.api.messages import with_system
from mlxrt.api.options import ROWS, Options
from mlxrt.api.reply import Reply
from mlxrt.api.stream import InFlight, Stream
from mlxrt.errors import InvalidArgument, MlxrtError
from mlxrt.tables.delimited import folded
from mlxrt.tables.rows import Record, Row

if TYPE_CHECKING:
    from mlxrt.server.job import Generation

K = TypeVar("K")
IN_FLIGHT = 64
_TOKEN_ID = re.compile(r"[0-9]{1,18}")
_PLACEHOLDER = re.compile(r'\{(\{[^{}"\n]+\})\}|\{([^{}"\n]+)\}')
_REQUEST_FIELDS = ("prompt", "messages", "system", *ROWS)
_ALWAYS_TEXT = ("prompt", "system", "regex", "grammar", "suffix")
_OTHER_SPELLINGS = {
    "temp": "temperature",
    "max_completion_tokens": "max_tokens",
    "num_predict": "max_tokens",
    "repeat_penalty": "repetition_penalty",
    "response_format": "schema",
    "json_schema": "schema",
    "stop_sequences": "stop",
    "system_prompt": "system",
}


class Template:
    """A prompt in which `{name}` stands for a column, and `{{name}}` for the text `{name}`."""

    def __init__(self, text: str, image_column: str | None = None, folder: Path = Path()) -> None:
        """The paths in `image_column` start from `folder`."""
        self.text = text
        self.image_column = image_column
        self._folder = folder
        self.columns = [match[2] for match in _PLACEHOLDER.finditer(text) if match[2]]
        if image_column is not None:
            self.columns.append(image_column)
        if not self.columns:
            raise InvalidArgument("--template names no column; write one in single braces: {text}")

    def fill(self, fields: Record) -> Record:
        """The row's prompt, and any image."""
        cells = {folded(name): value for name, value in fields.items()}
        values = {}
        for column in self.columns:
            if folded(column) not in cells:
                raise InvalidArgument(f"the row has no {column!r}, only {', '.join(fields):.200}")
            values[column] = _tidy(as_text(cells[folded(column)]))
        if not any(values.values()):
            raise InvalidArgument(f"the row's {' and '.join(values)} is empty")
        prompt = _PLACEHOLDER.sub(lambda match: match[1] or values[match[2]], self.text)
        if self.image_column is None:
            return {"prompt": prompt}
        # Not tidied: on Linux, a name in another Unicode form is another file.
        name = as_text(cells[folded(self.image_column)]).strip()
        if not name:
            raise InvalidArgument(f"the row's {self.image_column} is empty")
        path = Path(name).expanduser() if name.startswith("~/") else self._folder / name
        return {"prompt": prompt, "images": [path]}


@dataclass(frozen=True)
class RowRequest:
    """`columns` are the user's own, which the model does not see unless a template shows them."""

    line: int
    columns: Record
    prompt: Any = None
    options: Record = field(default_factory=dict)
    problem: str | None = None
    body: "Generation | None" = None  # of an OpenAI Batch line

    def start(self, backend: Backend) -> Stream:
        if self.problem:
            raise InvalidArgument(self.problem)
        if self.body:
            options = replace(self.body, options=self.options).options_for(backend, {})
        else:
            options = Options.of(self.options)
        return backend.submit([self.prompt], options, streaming=False)[0]


@dataclass(frozen=True)
class RowReader:
    """Makes requests, with what the flags say under each row's own options."""

    template: Template | None
    system: str | None
    defaults: Record
    all_text: bool = False  # the rows come from CSV or TSV

    def request(self, row: Row) -> RowRequest:
        own = {
            name: value
            for name, value in row.fields.items()
            if self.template or folded(name) not in _REQUEST_FIELDS
        }
        request = RowRequest(row.line, own, problem=row.problem)
        try:
            return request if row.problem else self._complete(request, row.fields)
        except MlxrtError as error:
            return replace(request, problem=str(error))

    def _complete(self, request: RowRequest, fields: Record) -> RowRequest:
        given = self.template.fill(fields) if self.template else self._given(fields)
        if "body" in fields and not given.keys() & {"prompt", "messages"}:
            body = _read_body(fields)
            own = {k: v for k, v in request.columns.items() if k not in ("method", "url", "body")}
            request = replace(request, columns=own, body=body)
            given |= {k: v for k, v in body.options.items() if v is not None}
            given["prompt"] = body.prompts[0]
        if ("prompt" in given) == ("messages" in given):
            raise InvalidArgument(
                'the line needs either "prompt" or "messages", or give --template'
            )
        for name in () if self.template else request.columns:
            meant = _near_miss(name)
            if meant:
                raise InvalidArgument(
                    f"unknown option {name!r}; did you mean {meant}? If the column is your own, "
                    "rename it or give --template"
                )
        prompt = given.pop("prompt" if "prompt" in given else "messages")
        system = given.pop("system", self.system)
        options = with_defaults(given, self.defaults)
        prompt = with_system(prompt, system, raw=options.get("raw"))
        return replace(request, prompt=prompt, options=options)

    def _given(self, fields: Record) -> Record:
        given: Record = {}
        for spelt, value in fields.items():
            name = folded(spelt)
            if name in given:
                raise InvalidArgument(f"the line gives {name} twice")
            if name in _REQUEST_FIELDS:
                value = _from_cell(name, value) if self.all_text else value
                if value is not None:
                    given[name] = whole_if_integral(value)
        if isinstance(biases := given.get("logit_bias"), dict):  # JSON's keys are always strings.
            given["logit_bias"] = {
                int(k) if _TOKEN_ID.fullmatch(k) else k: v for k, v in biases.items()
            }
        return given


def answers(
    backend: Backend, requests: Iterable[tuple[K, RowRequest | None]]
) -> Generator[tuple[K, Reply | MlxrtError | None]]:
    """Run a bounded number at once, and give each outcome as it comes. `None` passes through."""
    with InFlight[K]() as running:
        for key, request in requests:
            try:
                if request:
                    running.add(key, request.start(backend))
                else:
                    yield key, None
            except MlxrtError as error:
                yield key, error
            while running.has_ended or len(running) >= IN_FLIGHT:
                yield running.take()
        while running:
            yield running.take()


def extras(reply: Reply) -> Record:
    """The parts that only some replies have."""
    parts = {
        "reasoning": reply.reasoning,
        "probabilities": {key: round(x, 4) for key, x in (reply.probabilities or {}).items()},
        "tool_calls": [call.to_message() for call in reply.tool_calls],
        "logprobs": [entry and asdict(entry) for entry in reply.logprobs or ()],
        "prompt_logprobs": [entry and asdict(entry) for entry in reply.prompt_logprobs or ()],
    }
    return {name: value for name, value in parts.items() if value}


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=list)


def as_text(value: object) -> str:
    return "" if value is None else value if isinstance(value, str) else to_json(value)


def without_nan(columns: Record) -> Record:
    """pandas writes NaN for an empty cell, which JSON cannot hold."""
    return dict(json.loads(json.dumps(columns), parse_constant=lambda _: None))


def whole_if_integral(value: object) -> Any:
    """Exported tables write 4.0 for 4, in a column that has an empty cell."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _tidy(text: str) -> str:
    return unicodedata.normalize("NFC", text).strip()


def _from_cell(name: str, cell: str) -> object:
    text = _tidy(cell)
    if text and name not in _ALWAYS_TEXT:
        with suppress(ValueError, RecursionError):
            return json.loads(text.lower() if text.lower() in ("true", "false") else text)
    if not text and name == "prompt":
        raise InvalidArgument("the prompt is empty")
    return text or None


@lru_cache(1024)
def _near_miss(column: str) -> str | None:
    name = re.sub("[ -]", "_", folded(column))
    close = difflib.get_close_matches(name, _REQUEST_FIELDS, n=1, cutoff=0.82)
    meant = _OTHER_SPELLINGS.get(name) or next(iter(close), None)
    return None if meant in ("prompt", "messages") else meant  # the row has the real one


def _read_body(fields: Record) -> "Generation":
    """An OpenAI Batch line, read as the server reads that request. The flags choose the model."""
    from mlxrt.server.openai.chat_completions import ChatRequest
    from mlxrt.server.openai.completions import CompletionRequest
    from mlxrt.server.openai.responses_request import ResponsesRequest
    from mlxrt.server.parsing import parse

    kinds: Record = {
        "/v1/chat/completions": ChatRequest,
        "/v1/completions": CompletionRequest,
        "/v1/responses": ResponsesRequest,
    }
    if not isinstance(fields["body"], dict):
        raise InvalidArgument('the line needs "prompt" or "messages", or give --template')
    url = str(fields.get("url", "/v1/chat/completions"))
    if url not in kinds:
        raise InvalidArgument(f"url must be one of {', '.join(kinds)}, not {url!r:.40}")
    raw = json.dumps({"model": "any", **fields["body"]}).encode()
    job: Generation = parse(bytearray(raw), kinds[url]).job()
    if job.choices != 1:
        raise InvalidArgument("a line gets one reply: give one prompt, and no n")
    return job
