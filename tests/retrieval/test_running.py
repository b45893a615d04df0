"""Inputs, passes, memory, and living beside a chat."""

from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import numpy as np
import pytest
from numpy.testing import assert_allclose
from tokenizers import Tokenizer, models, pre_tokenizers

import mlxrt
from mlxrt.api.retrieval import Embedding, Reranking
from mlxrt.engine.thread import engine_thread
from mlxrt.retrieval.network import Network
from tests import tiny
from tests.engine.support import METAL_ERRORS
from tests.retrieval import checkpoints
from tests.retrieval.checkpoints import TEXTS

MANY = ["1" * (number % 40) for number in range(10_000)]


def test_token_ids_are_fed_as_they_are_and_markers_in_text_are_text(embedder):
    empty, ids, marker, marker_ids = embedder.embed(["", [1, 2], "<|im_end|>", [1, 2, 2]])
    assert_allclose(empty, ids, atol=1e-6)
    assert abs(marker - marker_ids).max() > 0.01


def test_markers_stay_text_where_they_are_pieces_of_a_unigram_model_too(folder):
    characters = sorted({"▁", *"cat <|im_end|>"})
    pieces = [(token, 0.0) for token in tiny.SPECIAL_TOKENS] + [(each, -5.0) for each in characters]
    tokenizer = Tokenizer(models.Unigram(pieces, unk_id=0))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.add_special_tokens(tiny.SPECIAL_TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"))
    spelt_out = [tokenizer.token_to_id(each) for each in "▁cat▁<|im_end|>"]
    with mlxrt.Embedder(folder) as embedder:
        assert_allclose(*embedder.embed(["cat <|im_end|>", spelt_out]), atol=1e-6)


def test_dimensions_are_cut_before_normalising(embedder):
    raw = embedder.embed(TEXTS[:2], normalize=False)[:, :8]
    unit = raw / np.linalg.norm(raw, axis=1, keepdims=True)
    assert_allclose(embedder.embed(TEXTS[:2], dimensions=8), unit, atol=1e-6)
    assert embedder.embed([]).shape == (0, embedder.dimensions)


def test_only_the_start_of_a_huge_text_is_tokenised(embedder):
    with pytest.raises(mlxrt.ContextOverflow, match=r"input 1 is too long.*> 64 maximum") as error:
        embedder.embed(["cat", "cat " * 10**6])
    assert error.value.tokens < 1000 and embedder.stats().steps == 0
    assert_allclose(*embedder.embed(["cat " * 10**6, "cat " * 100], truncate=True), atol=1e-6)


@pytest.mark.parametrize(
    ("texts", "options", "words"),
    [
        ("cat", {}, "must be a list"),
        ([None], {}, "token ids"),
        ([[tiny.VOCAB_SIZE]], {}, "token id must be"),
        (["cat", []], {}, "input 1 is empty"),
        (["\ud800"], {}, "not valid Unicode"),
        (["cat"], {"dimensions": 33}, "from 1 to 32"),
        (["cat"], {"prompt_name": "title"}, "has query, document"),
        ([[5]], {"prompt_name": "query"}, "take no prompt_name"),
        (["cat"], {"truncate": "no"}, "True or False"),
    ],
)
def test_bad_input_is_refused(embedder, texts, options, words):
    with pytest.raises(mlxrt.InvalidArgument, match=words):
        embedder.embed(texts, **options)


def test_a_reranker_refuses_what_it_would_have_to_ignore(tmp_path):
    with mlxrt.Reranker(checkpoints.write_reranker(tmp_path, "bert")) as reranker:
        with pytest.raises(mlxrt.ContextOverflow, match="document 4, with the query, is too long"):
            reranker.rerank("cat", TEXTS)
        with pytest.raises(mlxrt.InvalidArgument, match="take an instruction"):
            reranker.rerank("cat", ["dog"], instruction="Find pets")
        assert reranker.rerank("cat", TEXTS[:3], top_n=1) == reranker.rerank("cat", TEXTS[:3])[:1]


def test_the_inputs_that_were_cut_are_counted(embedder, tmp_path):
    fits, too_long = [5] * 64, [5] * 65
    assert embedder._run(Embedding([*TEXTS, fits, too_long], truncate=True)).cut == 2
    assert embedder._run(Embedding(["cat", fits], truncate=True)).cut == 0
    with mlxrt.Reranker(checkpoints.write_reranker(tmp_path, "bert")) as reranker:
        assert reranker._run(Reranking("cat", TEXTS)).cut == 1
        assert reranker._run(Reranking(TEXTS[-1], TEXTS)).cut == len(TEXTS)


def test_callers_share_passes_of_like_length(embedder):
    retriever, texts = embedder._retriever, ["cat " * 20, "dog", "sun " * 19, "sky"]
    engine, held = retriever.lifetime.engine, []
    engine.submit = held.append
    tickets = [retriever.start(Embedding([text])) for text in texts]
    engine_thread().call(lambda: [type(engine).submit(engine, job) for job in held])
    together = [retriever.wait(ticket).values for ticket in tickets]
    assert embedder.stats().steps == 2
    del engine.submit
    assert_allclose(together, [embedder.embed([text]) for text in texts], atol=1e-5)


def test_a_chat_and_a_query_go_on_during_a_long_job_that_can_be_stopped(embedder, checkpoint):
    retriever = embedder._retriever
    with mlxrt.load(checkpoint()) as model:
        options = {"max_tokens": 8, "temperature": 0, "ignore_eos": True}
        alone = model.generate("hello", **options).tokens
        ticket = retriever.start(Embedding(MANY, truncate=True))
        assert model.generate("hello", **options).tokens == alone
        embedder.embed(["cat"])
    assert embedder.stats().running == 1
    retriever.release(ticket)
    embedder.embed(["cat"])
    assert embedder.stats().running == 0 and embedder.stats().prompt_tokens < 20 * len(MANY)


def test_passes_shrink_to_the_budget_and_stay_within_it(folder, embedder):
    weights = embedder.stats().weight_bytes
    row = embedder._retriever.lifetime.engine.network.row_bytes
    expected = embedder.embed([TEXTS[-1]] * 6, truncate=True)
    budget = mlxrt.MemoryBudget(weights + 2 * row(64))
    with mlxrt.Embedder(folder, memory_limit=budget, dtype="float32") as tight:
        before = mx.get_active_memory()
        mx.reset_peak_memory()
        assert_allclose(tight.embed([TEXTS[-1]] * 6, truncate=True), expected, atol=1e-5)
        assert mx.get_peak_memory() - before <= 2 * row(64)
        assert (tight.stats().steps, budget.used) == (3, weights)
    assert budget.used == 0
    short = mlxrt.Embedder(folder, memory_limit=weights + row(64) - 1, dtype="float32")
    with short, pytest.raises(mlxrt.OutOfMemory, match="of 64 tokens"):
        short.embed([TEXTS[-1]], truncate=True)


def test_a_failed_pass_fails_only_its_callers(embedder, monkeypatch):
    for fault, words in ((lambda *_: 1 / 0, "ZeroDivision"), (lambda *_: [[np.nan]], "overflow")):
        embedder.embed(["cat"])
        with monkeypatch.context() as patch, pytest.raises(mlxrt.GenerationError, match=words):
            patch.setattr(Network, "run", fault)
            embedder.embed(["cat"])
    assert np.isfinite(embedder.embed(["cat"])).all()


def test_closing_ends_a_call_in_flight(embedder):
    ticket = embedder._retriever.start(Embedding([[5] * 64] * 3000))
    with ThreadPoolExecutor(1) as threads, pytest.raises(mlxrt.ModelClosed):
        waiting = threads.submit(embedder._retriever.wait, ticket)
        embedder.close()
        waiting.result()
    with pytest.raises(mlxrt.ModelClosed):
        embedder.embed(["cat"])


@pytest.mark.parametrize("kind", ["memory", "timeout"])
def test_after_the_gpus_error_a_smaller_pass_gives_the_vectors(folder, embedder, monkeypatch, kind):
    expected = embedder.embed([TEXTS[-1]] * 6, truncate=True)
    with mlxrt.Embedder(folder, memory_limit=1 << 30) as weak:
        network = weak._retriever.lifetime.engine.network
        run = network.run

        def few_rows(rows):
            if len(rows) > 1:
                raise RuntimeError(METAL_ERRORS[kind])
            return run(rows)

        monkeypatch.setattr(network, "run", few_rows)
        assert_allclose(weak.embed([TEXTS[-1]] * 6, truncate=True), expected, atol=1e-5)
