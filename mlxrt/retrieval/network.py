"""One pass of an embedding model or a reranker, a layer at a time.

The layers are mlx-vlm's. Its own calls are not used: they ignore the checkpoint's pooling and
EmbeddingGemma's sliding window, and give a causal model a square mask.
"""

import time
from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from mlxrt.checkpoints.checkpoint import Checkpoint
from mlxrt.checkpoints.recipe import DECODERS, Recipe
from mlxrt.loading.weights import Weights
from mlxrt.retrieval import modules
from mlxrt.retrieval.rows import Row
from mlxrt.system import device
from mlxrt.system.tasks import give_way


class Network:
    """Made and run on the thread that owns MLX."""

    def __init__(self, checkpoint: Checkpoint, recipe: Recipe, weights: Weights) -> None:
        config = modules.config_for(checkpoint)
        self.nbytes = weights.nbytes
        self._config = config
        self._module = weights.module
        self._family = checkpoint.architecture
        self._recipe = recipe
        self._item_bytes: int = getattr(mx, weights.dtype).size
        both_ways = config.get("use_bidirectional_attention") or config.get("is_causal") is False
        self._is_causal = self._family in DECODERS and not both_ways
        head = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
        self._is_fused = device.is_metal() and head in device.FUSED_HEAD_SIZES
        dense = self._module.dense
        self.width: int = dense[-1].weight.shape[0] if dense else config["hidden_size"]
        if checkpoint.task == "rerank":
            self.width = 1
        self.layer_seconds = 0.0  # the mean in the last pass

    def run(self, rows: Sequence[Row]) -> NDArray[np.float32]:
        """`width` numbers for each row. It gives way after each layer."""
        lengths = np.array([len(row.tokens) for row in rows])
        places = np.arange(lengths.max())
        is_real = places < lengths[:, None]
        tokens = np.zeros(is_real.shape, np.int32)  # Padding is on the right, and never attended.
        tokens[is_real] = np.concatenate([row.tokens for row in rows])
        types = (places >= np.array([[row.second] for row in rows])) & is_real
        real = mx.arange(len(places)) < mx.array(lengths.tolist())[:, None]
        hidden = self._embed(mx.array(tokens), mx.array(types.astype(np.int32)))
        full = "causal" if self._is_causal else None if is_real.all() else real[:, None, None, :]
        sliding = self._sliding_mask(real, full)
        seconds = 0.0
        for layer in self._module.layers:
            began = time.perf_counter()
            if self._family == "modernbert":
                hidden = layer(hidden, full, sliding)
            else:
                slides = self._family == "gemma3_text" and layer.self_attn.is_sliding
                hidden = layer(hidden, sliding if slides else full)
            mx.eval(hidden)
            seconds += time.perf_counter() - began
            give_way()
        self.layer_seconds = seconds / len(self._module.layers)
        if self._family in DECODERS:
            hidden = self._module.model.norm(hidden)
        elif self._family == "modernbert":
            hidden = self._module.final_norm(hidden)
        if self._recipe.pooling:
            output = self._vectors(hidden, real)
        elif "score" in self._module:
            output = self._score(hidden, is_real & (tokens != self._config.get("pad_token_id")))
        else:
            output = self._logits(hidden, real)
        return np.array(output.astype(mx.float32))

    def row_bytes(self, length: int) -> int:
        """An upper bound on the memory that each row of a pass needs. Safe on any thread."""
        config = self._config
        states = 8 * config["intermediate_size"] + 24 * config["hidden_size"]
        scores = 0 if self._is_fused else 3 * config["num_attention_heads"] * length
        masks = 6 * length if self._family in ("modernbert", "gemma3_text") else 0
        return int(length * ((states + scores) * self._item_bytes + masks))

    def _embed(self, tokens: mx.array, types: mx.array) -> Any:
        if self._family == "modernbert":
            return self._module.embeddings(tokens)
        if self._family not in DECODERS:
            has_types = self._config["type_vocab_size"] > 1
            return self._module.embeddings(tokens, types if has_types else None)
        hidden = self._module.model.embed_tokens(tokens)
        return hidden * hidden.shape[-1] ** 0.5 if self._family == "gemma3_text" else hidden

    def _sliding_mask(self, real: mx.array, full: mx.array | str | None) -> Any:
        key = {"modernbert": "local_attention", "gemma3_text": "sliding_window"}.get(self._family)
        if key is None:
            return full
        reach = self._config[key] - 1 if self._is_causal else self._config[key] // 2
        if real.shape[1] <= reach + 1:
            return full
        queries = mx.arange(real.shape[1])[:, None]
        keys = mx.arange(real.shape[1])
        is_near = (keys >= queries - reach) & (keys <= queries + (0 if self._is_causal else reach))
        # Padding may see padding: a query with no key at all could give NaN.
        return (is_near & (real[:, None, :] | ~real[:, :, None]))[:, None]

    def _vectors(self, hidden: mx.array, real: mx.array) -> mx.array:
        vectors = _pool(hidden, real, self._recipe.pooling)
        with_tanh = [index for index, dense in enumerate(self._recipe.dense) if dense.tanh]
        for index, projection in enumerate(self._module.dense):
            vectors = mx.tanh(projection(vectors)) if index in with_tanh else projection(vectors)
        return vectors

    def _score(self, hidden: mx.array, is_text: NDArray[np.bool]) -> Any:
        """transformers classifies a decoder's row at its last token that is not the pad token."""
        last = (is_text * np.arange(is_text.shape[1])).argmax(axis=1)
        return self._module.score(hidden[mx.arange(len(hidden)), mx.array(last)])

    def _logits(self, hidden: mx.array, real: mx.array) -> Any:
        module = self._module
        if self._family in DECODERS:
            return _pool(hidden, real, "lasttoken") @ module.verdict[:, None]
        if self._family == "modernbert":
            pooled = _pool(hidden, real, self._config["classifier_pooling"])
            return module.classifier(module.head(pooled))
        return module.classifier(module.pooler(hidden) if self._family == "bert" else hidden)


def _pool(hidden: mx.array, real: mx.array, mode: str) -> mx.array:
    """In float32, since a sum of many half floats loses most of its digits."""
    if mode == "cls":
        return hidden[:, 0].astype(mx.float32)
    if mode == "lasttoken":
        return hidden[mx.arange(len(hidden)), real.sum(axis=1) - 1].astype(mx.float32)
    if mode == "max":
        return mx.where(real[..., None], hidden.astype(mx.float32), -mx.inf).max(axis=1)
    total = mx.where(real[..., None], hidden.astype(mx.float32), 0).sum(axis=1)
    return total / real.sum(axis=1, keepdims=True)
