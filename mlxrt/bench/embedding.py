"""The embedding workload's sides: mlxrt, and mlx-vlm's own loader and model."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np

from mlxrt.bench.jobs import Run, Side, Skipped
from mlxrt.checkpoints.finding import locate
from mlxrt.checkpoints.vlm import mlx_vlm
from mlxrt.errors import LoadError
from mlxrt.retrievers import Embedder

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
PEER_BATCH = 32  # sentence-transformers' default


@contextmanager
def sides() -> Iterator[dict[str, Side]]:
    """Each tokenises and embeds every text. A text's one token is its vector's largest place."""
    from transformers import AutoTokenizer

    try:
        ours = Embedder(MODEL)
    except LoadError as error:  # no extra, or no network
        raise Skipped(str(error)) from error
    with ours:
        folder = locate(MODEL, retrieval=True).path
        with mlx_vlm("embedding_loader") as loader:
            model = loader.load_embedding_model(folder)
        tokenizer = AutoTokenizer.from_pretrained(folder)

        def theirs(texts: list[str]) -> Any:
            batch = tokenizer(texts, padding=True, return_tensors="np")
            mask = mx.array(batch["attention_mask"])
            return np.array(model(mx.array(batch["input_ids"]), attention_mask=mask).text_embeds)

        def side(run: Run, embed: Any, size: int | None = None, by_length: bool = False) -> None:
            traces = [trace for _, trace in run.due()]
            if by_length:
                traces.sort(key=lambda trace: -len(trace.prompt[0]))
            for start in range(0, len(traces), size := size or len(traces)):
                some = traces[start : start + size]
                for trace, vector in zip(some, embed([t.prompt[0] for t in some]), strict=True):
                    trace.receive([int(vector.argmax())])

        in_batches = partial(side, embed=theirs, size=PEER_BATCH)
        yield {
            "mlxrt": partial(side, embed=ours.embed),
            f"mlx-vlm, batches of {PEER_BATCH}": in_batches,
            "mlx-vlm, sorted by length": partial(in_batches, by_length=True),
        }
