"""Embeddings as OpenAI and Ollama give them, and reranking as Cohere and llama-server do."""

import base64
import time
from collections.abc import Callable, Iterator
from typing import Annotated, ClassVar, Literal, TypeVar

import numpy as np
from fastapi import APIRouter
from numpy.typing import NDArray
from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from mlxrt.api.retrieval import Embedding, Outputs, Reranking
from mlxrt.server import limits
from mlxrt.server.dialects import common
from mlxrt.server.job import new_id
from mlxrt.server.ollama.request import KeepAlive
from mlxrt.server.parsing import Body, Count, Many, Unsupported, post
from mlxrt.server.refusal import Json, json_response, to_json
from mlxrt.server.retrieving import Retrieving
from mlxrt.server.service import service_of

router = APIRouter()
_ROWS_AT_ONCE = 16  # JSON is written under the interpreter lock, which replies need too

T = TypeVar("T")
Inputs = Annotated[list[T], Field(fail_fast=True, max_length=limits.INPUTS)]
Positive = Annotated[int, Field(ge=1)]


class EmbeddingSettings(Body):
    model: str = ""
    prompt_name: str | None = None

    unsupported: ClassVar[Unsupported] = {
        "add_special_tokens": (True,),
        **dict.fromkeys(("dimensions", "input_type", "instruction", "normalize", "task"), ()),
        "truncate_prompt_tokens": (),
    }


class EmbeddingsRequest(EmbeddingSettings):
    input: str | Inputs[str] | Many[Count] | Inputs[Many[Count]]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Positive | None = None
    truncate: bool = False

    @classmethod
    def relevant(cls, given: Json) -> Json:
        if given.get("input") in ("", []):
            raise ValueError("`input` is empty")
        return given


class OllamaSettings(EmbeddingSettings, KeepAlive):
    options: Json = Field(default_factory=dict)

    @property
    def ignored(self) -> tuple[str, ...]:
        """A text is cut at the length that its model was trained for."""
        return common.sent(num_ctx=self.options.get("num_ctx"))


class OllamaEmbedRequest(OllamaSettings):
    input: str | Inputs[str] = ""
    dimensions: Count = 0
    truncate: bool = True


class OllamaEmbeddingsRequest(OllamaSettings):
    prompt: str = ""

    unsupported: ClassVar[Unsupported] = {**EmbeddingSettings.unsupported, "input": ()}


class Document(Body):
    text: str


class RerankRequest(Body):
    model: str = ""
    query: str
    documents: Inputs[str | Document]
    top_n: Positive | None = None
    return_documents: bool = False
    instruction: str | None = None
    truncate: bool = True

    unsupported: ClassVar[Unsupported] = {
        "max_chunks_per_doc": (1,),
        "max_tokens_per_doc": (),
        "rank_fields": (["text"],),
    }


@post(router, "/v1/embeddings", EmbeddingsRequest)
async def embeddings(request: Request, body: EmbeddingsRequest) -> Response:
    served = service_of(request).pool.find(body.model, task="embed")
    is_one = isinstance(body.input, str) or isinstance(body.input[0], int)
    inputs: list[str | list[int]] = [body.input] if is_one else body.input  # type: ignore[list-item, assignment]
    work = Embedding(
        inputs, body.prompt_name, body.dimensions, truncate=body.truncate, doubts_ids=True
    )

    def item(index: int, vector: NDArray[np.float32]) -> Json:
        if body.encoding_format == "base64":
            embedding = base64.b64encode(vector.astype("<f4").tobytes()).decode()
        else:
            embedding = vector.tolist()
        return {"object": "embedding", "index": index, "embedding": embedding}

    def word(outputs: Outputs) -> Response:
        fields = {"object": "list", "model": served.name, "usage": _usage(outputs.tokens)}
        return _with_vectors(fields, "data", outputs.values, item)

    return Retrieving(request, served, work, word)


@post(router, "/api/embed", OllamaEmbedRequest)
async def ollama_embed(request: Request, body: OllamaEmbedRequest) -> Response:
    """With no input it only loads the model, as Ollama does."""
    served = service_of(request).pool.find(body.model, task="embed")
    began = time.monotonic_ns()
    inputs = [body.input] if body.input and isinstance(body.input, str) else body.input
    work = Embedding(inputs, body.prompt_name, body.dimensions or None, True, body.truncate)

    def word(outputs: Outputs) -> Response:
        fields = {
            "model": served.name,
            "total_duration": time.monotonic_ns() - began,
            "prompt_eval_count": outputs.tokens,
        }
        return _with_vectors(fields, "embeddings", outputs.values, lambda _, row: row.tolist())

    return Retrieving(request, served, work, word, body.keep_seconds, body.ignored)


@post(router, "/api/embeddings", OllamaEmbeddingsRequest)
async def ollama_embeddings(request: Request, body: OllamaEmbeddingsRequest) -> Response:
    served = service_of(request).pool.find(body.model, task="embed")
    work = Embedding([body.prompt] if body.prompt else [], body.prompt_name, truncate=True)

    def word(outputs: Outputs) -> Response:
        return json_response({"embedding": outputs.values.ravel().tolist()})

    return Retrieving(request, served, work, word, body.keep_seconds, body.ignored)


@post(router, "/v1/rerank", RerankRequest)
async def rerank(request: Request, body: RerankRequest) -> Response:
    served = service_of(request).pool.find(body.model, task="rerank")
    texts = [each if isinstance(each, str) else each.text for each in body.documents]
    work = Reranking(body.query, texts, body.instruction, body.truncate)

    def word(outputs: Outputs) -> Response:
        results = []
        for index, score in outputs.ranking(body.top_n):
            result: Json = {"index": index, "relevance_score": score}
            if body.return_documents:
                result["document"] = {"text": texts[index]}
            results.append(result)
        fields = {"id": new_id("rerank-"), "object": "list", "model": served.name}
        return json_response(fields | {"results": results, "usage": _usage(outputs.tokens)})

    return Retrieving(request, served, work, word)


def _usage(tokens: int) -> Json:
    return {"prompt_tokens": tokens, "total_tokens": tokens}


def _with_vectors(
    fields: Json,
    key: str,
    vectors: NDArray[np.float32],
    item: Callable[[int, NDArray[np.float32]], object],
) -> Response:
    """Many vectors are written as they are sent: as text they take five times their memory."""
    indices = range(len(vectors))
    if len(indices) <= _ROWS_AT_ONCE:
        return json_response(fields | {key: [item(index, vectors[index]) for index in indices]})

    def pieces() -> Iterator[str]:
        yield to_json(fields | {key: []}).removesuffix("]}")
        separator = ""
        for start in indices[::_ROWS_AT_ONCE]:
            some = indices[start : start + _ROWS_AT_ONCE]
            yield separator + ",".join(to_json(item(index, vectors[index])) for index in some)
            separator = ","
        yield "]}"

    return StreamingResponse(pieces(), media_type="application/json")
