"""The real models, through the official SDKs, against what sentence-transformers gives."""

import json
import random
import socket
from dataclasses import replace

import numpy as np
import ollama
import openai
import pytest
from numpy.testing import assert_allclose
from scipy.special import logit

from mlxrt.server.pool import ModelPool
from mlxrt.server.refusal import Refusal
from mlxrt.server.served import ServedModel
from tests.polling import until
from tests.retrieval import checkpoints
from tests.retrieval.checkpoints import E5, MARCO, MINILM, QUERY, TEXTS
from tests.server import wire
from tests.server.bodies import invent
from tests.server.clients import ollama_client, openai_client
from tests.server.process import REAL, serve
from tests.worker.scripted import LISTING

TINY, CHAT, JUDGE = "bert-embedder", "tiny-llama", "qwen3-reranker"


@pytest.fixture(scope="module")
def server(checkpoint, tmp_path_factory):
    parent = tmp_path_factory.mktemp("retrieval")
    tiny = checkpoints.write_embedder(parent, "bert"), checkpoints.write_reranker(parent, "qwen3")
    models = (f"--model={name}" for name in (*tiny, checkpoint(), MINILM, E5, MARCO))
    with serve(*models, "--default-model", CHAT, launcher=REAL) as running:
        yield running
        assert "Traceback" not in running.log


@pytest.mark.parametrize("model", [MINILM, E5, TINY])
def test_vectors_match_through_both_sdks(server, reference, model):
    # E5 takes all 512 tokens of the last text, which is too slow to be worth it.
    texts, step = TEXTS[: 4 if model == E5 else 5], 1 if model == TINY else 8

    def check(vectors):
        assert_allclose(np.array(vectors)[:, ::step], reference[model][: len(vectors)], atol=5e-5)

    for encoding in (openai.omit, "float"):  # left out, the SDK asks for base64
        client = openai_client(server).with_options()
        client._strict_response_validation = encoding == "float"
        made = client.embeddings.create(model=model, input=TEXTS[:4], encoding_format=encoding)
        check([item.embedding for item in made.data])
    check(ollama_client(server).embed(model, texts).embeddings)
    check([ollama_client(server).embeddings(model, TEXTS[0]).embedding])


@pytest.mark.parametrize("model", [MARCO, JUDGE])
def test_scores_match(server, reference, model):
    documents = [*TEXTS[:3], {"text": TEXTS[3]}]
    body = {"model": model, "query": QUERY, "documents": documents, "return_documents": True}
    results = server.http.post("/v1/rerank", json=body | {"top_n": 3}).json()["results"]
    best = np.argsort(-reference[model][:4])[:3]
    assert [(each["index"], each["document"]["text"]) for each in results] == [
        (index, TEXTS[index]) for index in best
    ]
    scores = [each["relevance_score"] for each in results]
    assert_allclose(logit(scores), reference[model][best], atol=2e-4)


def test_token_ids_dimensions_usage_and_many_rows(server):
    def create(**fields):
        return openai_client(server).embeddings.create(
            model=MINILM, encoding_format="float", **fields
        )

    text, ids = create(input="cat", dimensions=16), create(input=[101, 4937, 102], dimensions=16)
    assert text.data == ids.data and text.usage.prompt_tokens == 3
    assert np.linalg.norm(text.data[0].embedding) == pytest.approx(1)
    many = create(input=[[101, 4937, 102]] * 33, dimensions=16).data
    assert [item.index for item in many] == list(range(33))
    assert_allclose(many[-1].embedding, text.data[0].embedding, atol=1e-5)


def test_long_input_follows_each_dialects_rule(server):
    with pytest.raises(openai.BadRequestError, match="input 4 is too long") as refusal:
        openai_client(server).embeddings.create(model=TINY, input=TEXTS)
    assert refusal.value.code == "context_length_exceeded"
    assert ollama_client(server).embed(TINY, TEXTS[-1]).prompt_eval_count == 64
    with pytest.raises(ollama.ResponseError, match="too long"):
        ollama_client(server).embed(TINY, TEXTS[-1], truncate=False)
    body = {"model": JUDGE, "query": QUERY, "documents": ["cat " * 3000]}
    assert server.http.post("/v1/rerank", json=body | {"truncate": False}).status_code == 400


@pytest.mark.parametrize(
    ("path", "model", "status", "words"),
    [
        ("/v1/embeddings", CHAT, 400, "is a language model, and this needs an embedding model"),
        ("/api/embed", MARCO, 400, "is a reranker, and this needs an embedding model"),
        ("/v1/rerank", TINY, 400, "is an embedding model, and this needs a reranker"),
        ("/v1/completions", TINY, 400, "is an embedding model, and this needs a language model"),
        ("/v1/embeddings", "text-embedding-3-small", 404, f"{MINILM}, {E5}"),
    ],
)
def test_a_model_for_another_task_is_refused(server, path, model, status, words):
    body = {"model": model, "input": "a", "prompt": "a", "query": "a", "documents": ["a"]}
    response = server.http.post(path, json=body)
    assert response.status_code == status and words in response.text


def test_an_unknown_name_reaches_the_only_model_for_the_task_unless_it_embeds():
    def pool(*tasks, default=None):
        listings = [replace(LISTING, name=task, task=task) for task in tasks]
        return ModelPool(None, [ServedModel(listing, {}) for listing in listings], default=default)

    tasks = ("embed", "generate", "rerank")
    for task in tasks[1:]:
        assert pool(*tasks).find("unknown", task=task).name == task
    for each in (pool("embed"), pool(*tasks), pool(*tasks, default="generate")):
        assert each.find("", task="embed").name == "embed"
        with pytest.raises(Refusal, match="'text-embedding-3-small' is not served") as refusal:
            each.find("text-embedding-3-small", task="embed")
        assert refusal.value.status == 404
    assert pool(*tasks, default="embed").find("unknown", task="embed").name == "embed"
    with pytest.raises(Refusal, match="needs an embedding model, which this server lacks"):
        pool("generate").find("unknown", task="embed")


def test_qwen3s_reranker_still_completes(server):
    body = {"model": JUDGE, "prompt": [5, 6], "max_tokens": 1}
    assert server.http.post(wire.COMPLETIONS, json=body).json()["usage"]["completion_tokens"] == 1


def test_ollama_lists_loads_and_unloads_an_embedder(server):
    client = ollama_client(server)

    def is_loaded():
        return any(each.model.endswith(TINY) for each in client.ps().models)

    assert client.show(TINY).capabilities == ["embedding"]
    assert client.embed(TINY, "").embeddings == [] and is_loaded()
    client.generate(TINY, keep_alive=0)
    assert not is_loaded()


def test_a_chat_goes_on_during_a_long_job_which_stops_when_its_client_leaves(server):
    def stats():
        return server.models()[0].get("stats", {})

    body = json.dumps({"model": TINY, "input": ["1" * 62] * 10_000})
    head = f"POST /api/embed HTTP/1.1\r\nhost: localhost\r\ncontent-length: {len(body)}\r\n\r\n"
    wire.ask(server, wire.CHAT)
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall((head + body).encode())
        until(lambda: stats().get("running"))
        assert wire.ask(server, wire.CHAT) and stats()["running"]
    until(lambda: not stats()["running"])
    assert stats()["prompt_tokens"] < 64 * 10_000


def test_requests_generated_from_the_schemas_give_no_5xx(server):
    rng, paths = random.Random(7), server.http.get("/openapi.json").json()["paths"]
    for path in wire.RETRIEVAL_PATHS:
        schema = paths[path]["post"]["requestBody"]["content"]["application/json"]["schema"]
        model, statuses = JUDGE if path == "/v1/rerank" else TINY, set()
        for _ in range(20):
            if isinstance(body := invent(schema, schema, rng), dict):
                body |= {"model": model, "keep_alive": None}
            statuses.add((response := server.http.post(path, json=body)).status_code)
            assert response.status_code == 200 or wire.error_of(path, response.json())
        assert statuses == {200, 400}, path


def test_openais_token_ids_are_refused_with_the_cure(server):
    with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
        openai_client(server).embeddings.create(model=MINILM, input=[[15339, 1917]])


def test_a_header_counts_the_inputs_that_were_cut(server):
    long = "cat " * 2000
    for path, body, cut in (
        ("/v1/embeddings", {"model": TINY, "input": [long, "a", long], "truncate": True}, "2"),
        ("/api/embed", {"model": TINY, "input": [long]}, "1"),
        ("/api/embeddings", {"model": TINY, "prompt": long}, "1"),
        ("/v1/rerank", {"model": MARCO, "query": "a", "documents": ["a", long]}, "1"),
        ("/api/embed", {"model": TINY, "input": ["a"]}, None),
    ):
        response = server.http.post(path, json=body).raise_for_status()
        assert response.headers.get("mlxrt-truncated-inputs") == cut


def test_num_ctx_is_named_as_ignored(server):
    for path, text in (("/api/embed", "input"), ("/api/embeddings", "prompt")):
        body = {"model": TINY, text: "a", "options": {"num_ctx": 8192}}
        assert server.http.post(path, json=body).headers["mlxrt-ignored"] == "num_ctx"


def test_the_recipe_for_open_webui_takes_a_chunk_of_technical_text(server):
    chunk = "x[i]=f(0x1F,&p->q);" * 52  # under its 1,000 characters
    with pytest.raises(openai.BadRequestError, match="too long"):
        openai_client(server).embeddings.create(model=MINILM, input=[chunk])
    assert len(ollama_client(server).embed(MINILM, [chunk]).embeddings) == 1
