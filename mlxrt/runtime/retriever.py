"""The `Retriever` in this process: loading and tokenising, on the caller's thread."""

from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from mlxrt.api.backend import ModelInfo
from mlxrt.api.checks import checked_count
from mlxrt.api.load_options import LoadOptions
from mlxrt.api.retrieval import Embedding, Outputs, PartlyDone, Reranking
from mlxrt.api.stats import Stats
from mlxrt.checkpoints import hub
from mlxrt.checkpoints import recipe as recipes
from mlxrt.checkpoints.config import text_section
from mlxrt.engine.retrieval_loop import RetrievalEngine, RowJob
from mlxrt.engine.thread import engine_thread, fail_future
from mlxrt.errors import InvalidArgument, LoadError, ModelClosed, wrong_task
from mlxrt.loading.tokenizer import load_tokenizer
from mlxrt.loading.weights import Weights, load_weights
from mlxrt.memory.arbiter import Demand
from mlxrt.ranks.launch import is_launched
from mlxrt.retrieval import modules
from mlxrt.retrieval.network import Network
from mlxrt.retrieval.rows import RowMaker
from mlxrt.runtime.lifetime import Lifetime, refuse_on_engine_thread
from mlxrt.runtime.pipeline import Pipeline


class LocalRetriever:
    defaults = None  # It samples nothing.

    def __init__(
        self,
        name: str,
        info: ModelInfo,
        recipe: recipes.Recipe,
        rows: RowMaker,
        lifetime: Lifetime[RetrievalEngine],
    ) -> None:
        self.name = name
        self.info = info
        self.context_length = recipe.max_tokens
        self.recipe = recipe
        self.width = lifetime.engine.network.width
        self.dimensions = min(self.width, recipe.dimensions or self.width)  # by default
        self._rows = rows
        self.lifetime = lifetime
        self._tickets = count()
        self._started: dict[int, tuple[RowJob, Embedding | Reranking]] = {}

    def start(self, work: Embedding | Reranking, begun: PartlyDone | None = None) -> int:
        refuse_on_engine_thread()
        engine_thread().check_serving()
        if isinstance(work, Reranking):
            rows = self._rows.for_reranking(work)
        else:
            if work.dimensions is not None:
                checked_count("dimensions", work.dimensions, 1, self.width)
            rows = self._rows.for_embedding(work)
        job = RowJob(rows, self.width, begun)
        with self.lifetime.in_use():
            refusal = self.lifetime.engine.refusal(job)
            if refusal:
                raise refusal
            ticket = next(self._tickets)
            self._started[ticket] = (job, work)
            engine_thread().post(partial(self._submit, job))
        return ticket

    def wait(self, ticket: int) -> Outputs:
        job, work = self._started[ticket]
        values, tokens, _ = job.outcome.result()
        if isinstance(work, Embedding):
            values = np.ascontiguousarray(self._finish(values, work))
        cut_rows = [row for row in job.rows if row.is_cut]
        return Outputs(values, tokens, len(cut_rows))

    def release(self, ticket: int) -> None:
        job, _ = self._started.pop(ticket)
        engine_thread().post(partial(fail_future, job.outcome, ModelClosed("it was cancelled")))

    def stats(self) -> Stats:
        with self.lifetime.in_use():
            return self.lifetime.engine.stats()

    def close(self) -> None:
        self.lifetime.close()

    def _submit(self, job: RowJob) -> None:
        try:
            self.lifetime.engine.submit(job)
        except ModelClosed as error:
            fail_future(job.outcome, error)

    def _finish(self, vectors: NDArray[np.float32], work: Embedding) -> NDArray[np.float32]:
        normalize = self.recipe.normalize if work.normalize is None else work.normalize
        if work.dimensions is None and work.normalize is None:
            # sentence-transformers cuts to `truncate_dim` last, which leaves a length below 1.
            whole = _normalized(vectors) if normalize else vectors
            return whole[:, : self.dimensions]
        kept = vectors[:, : work.dimensions or self.dimensions]
        return _normalized(kept) if normalize else kept


def _normalized(vectors: NDArray[np.float32]) -> NDArray[np.float32]:
    lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
    return np.asarray(vectors / np.maximum(lengths, 1e-12), np.float32)


def load_retriever(
    name: str | Path, task: str, options: LoadOptions, demand: Demand | None = None
) -> LocalRetriever:
    """The options for KV, drafts and prefixes have nothing to act on here."""
    modules.require_extra()
    if is_launched() or options.adapter is not None or options.adapters:
        raise InvalidArgument("an embedding model or reranker takes no adapter, and has no ranks")
    pipeline = Pipeline(options, demand)
    checkpoint = pipeline.find(name, retrieval=True)
    has_grown = hub.fetch_modules(checkpoint.name, checkpoint.path)
    if has_grown:
        checkpoint = pipeline.find(name, retrieval=True)
    if checkpoint.task != task:
        raise LoadError(wrong_task(checkpoint.name, checkpoint.task, task))
    pipeline.check_context(checkpoint)
    recipe = recipes.read(checkpoint.name, checkpoint.path, checkpoint.config)
    recipe = replace(recipe, max_tokens=options.max_context or recipe.max_tokens)
    vocab_size = text_section(checkpoint.config).get("vocab_size", 0)
    rows = RowMaker(checkpoint.name, load_tokenizer(checkpoint)._tokenizer, recipe, vocab_size)
    modules.package_for(checkpoint)

    def read(dtype: str) -> Weights:
        build = partial(modules.build, recipe=recipe, answers=rows.answers)
        return load_weights(checkpoint, dtype=dtype, build=build)

    def load() -> LocalRetriever:
        weights = pipeline.load(checkpoint, read)
        network = Network(checkpoint, recipe, weights)
        engine = pipeline.start(partial(RetrievalEngine, network, pipeline.budget))
        info = ModelInfo(
            architecture=checkpoint.architecture,
            tier="padded",
            tier_reason="inputs of like length share a pass",
            dtype=weights.dtype,
            quantization=checkpoint.quantization,
            parameters=weights.parameters,
            weight_bytes=weights.nbytes,
            kv_bytes_per_token=0,
            vocab_size=vocab_size,
            vision=False,
            reasoning=False,
            has_template=False,
        )
        return LocalRetriever(checkpoint.name, info, recipe, rows, pipeline.lifetime(engine))

    return pipeline.run(load)
