"""OpenAI's Completions: raw text or token ids in, with echo and logprobs for scoring."""

from collections import defaultdict
from collections.abc import Sequence
from typing import cast

from fastapi import APIRouter
from starlette.requests import Request
from starlette.responses import Response

from mlxrt.api.backend import Backend
from mlxrt.api.reply import Chunk, TokenLogprob
from mlxrt.server import limits
from mlxrt.server.dialects import common
from mlxrt.server.generating import respond
from mlxrt.server.job import Generation
from mlxrt.server.openai.choices import ChoicesRequest, ChoicesWriter
from mlxrt.server.parsing import Limit, Many, TopCount, post
from mlxrt.server.refusal import Json, Refusal

router = APIRouter()
_LOGPROB_COLUMNS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")


class CompletionRequest(ChoicesRequest):
    prompt: str | Many[str] | Many[int] | Many[Many[int]]
    max_tokens: Limit | None = 16
    suffix: str = ""
    echo: bool = False
    logprobs: TopCount | None = None
    best_of: int | None = None

    @property
    def prompts(self) -> list[str | list[int]]:
        single = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        return cast(list[str | list[int]], [self.prompt] if single else self.prompt)

    def job(self) -> Generation:
        if self.best_of not in (None, 1, self.n):
            raise Refusal("is not supported by this server, unless it equals n", field="best_of")
        if len(self.prompts) * self.n > limits.WAITING:
            raise Refusal(f"asks for more than {limits.WAITING:,} choices", field="prompt")
        if self.suffix and self.echo:
            raise Refusal("cannot go with echo", field="suffix")
        logprobs = common.logprob_option(self.logprobs is not None, self.logprobs)
        options = self.settings() | {
            "raw": True,
            "suffix": self.suffix or None,
            "logprobs": logprobs,
            "prompt_logprobs": logprobs if self.echo else None,
        }
        return Generation(self.model, self.prompts, options, self.stream, self.n)


class CompletionWriter(ChoicesWriter):
    id_prefix = "cmpl-"
    chunk_object = whole_object = "text_completion"

    def __init__(self, request: CompletionRequest) -> None:
        super().__init__(request.job(), request)
        self._request = request
        self._prompts: list[tuple[str, str]] = []  # each one's text, and its first token's
        self._echoes: dict[int, Json] = {}  # by prompt, for all its choices
        self._offsets: dict[int, int] = {}
        self._pieces: dict[int, list[Json]] = defaultdict(list)

    def prepare(self, backend: Backend) -> None:
        self._prompts.clear()  # after an interruption it is prepared again
        scored_tokens = 0
        for prompt in self._request.prompts:
            text = prompt if isinstance(prompt, str) else backend.detokenize(prompt)
            first = ""
            if self.job.options["prompt_logprobs"]:
                tokens = backend.encode(prompt) if isinstance(prompt, str) else prompt
                first = backend.detokenize(tokens[:1])
                scored_tokens += len(tokens)
            self._prompts.append((text, first))
        echoed = scored_tokens * self.job.n * (1 + (self._request.logprobs or 0))
        if echoed > limits.ECHOED_LOGPROBS:
            message = f"asks for {echoed:,} logprobs, over the limit of {limits.ECHOED_LOGPROBS:,}"
            raise Refusal(message, field="echo")

    def feed(self, index: int, chunk: Chunk) -> list[Json]:
        pieces = [] if index in self._offsets else self._begin(index, chunk)
        if chunk.text or chunk.logprobs or chunk.reply:
            piece = self._piece(index, chunk.text, chunk.logprobs)
            pieces.append(piece | {"finish_reason": chunk.reply and chunk.reply.finish_reason})
        if not self.job.stream:
            self._pieces[index] += pieces
        return [self.event(piece) for piece in pieces]

    def empty_choice(self, index: int) -> Json:
        return {"index": index, "text": "", "logprobs": None, "finish_reason": None}

    def whole_choice(self, index: int) -> Json:
        pieces = self._pieces[index]
        whole = pieces[-1] | {"text": "".join(piece["text"] for piece in pieces)}
        if self.job.options["logprobs"]:
            whole["logprobs"] = {
                column: [cell for piece in pieces for cell in piece["logprobs"][column]]
                for column in _LOGPROB_COLUMNS
            }
        return whole

    def _begin(self, index: int, chunk: Chunk) -> list[Json]:
        prompt, choice = divmod(index, self.job.n)
        text, first = self._prompts[prompt]
        if self._request.echo and not choice:
            self._echoes[prompt] = self._echo(index, text, first, chunk)
        self._offsets[index] = len(text)
        return [self._echoes[prompt] | {"index": index}] if self._request.echo else []

    def _echo(self, index: int, text: str, first: str, chunk: Chunk) -> Json:
        self._offsets[index] = len(first) if text.startswith(first) else 0  # BOS has no width
        scored = [each for each in chunk.prompt_logprobs or () if each is not None]
        piece = self._piece(index, text, scored)
        table = piece["logprobs"]
        if table:  # nothing predicts the first token
            for column, cell in zip(_LOGPROB_COLUMNS, (first, None, None, 0), strict=True):
                table[column].insert(0, cell)
        return piece

    def _piece(self, index: int, text: str, logprobs: Sequence[TokenLogprob]) -> Json:
        piece = self.empty_choice(index) | {"text": text}
        if self.job.options["logprobs"]:
            table = piece["logprobs"] = {column: [] for column in _LOGPROB_COLUMNS}
            for each in logprobs:
                top: dict[str, float] = {}
                for other in (*each.top, each):  # tokens may share a text: the likeliest keeps it
                    top.setdefault(other.text, common.finite(other.logprob))
                row = (each.text, common.finite(each.logprob), top, self._offsets[index])
                for column, cell in zip(_LOGPROB_COLUMNS, row, strict=True):
                    table[column].append(cell)
                self._offsets[index] += _characters_begun(each.bytes)
        return piece


def _characters_begun(utf8: bytes) -> int:
    return sum(byte & 0xC0 != 0x80 for byte in utf8)


@post(router, "/v1/completions", CompletionRequest)
async def completions(request: Request, body: CompletionRequest) -> Response:
    return await respond(request, lambda: CompletionWriter(body))
