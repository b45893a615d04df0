"""EAGLE-3: one decoder layer over three of the target's, with a small vocabulary of its own."""

from collections.abc import Collection, Sequence
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.nn.layers.embedding import Embedding
from mlx.nn.layers.linear import Linear
from mlx.nn.layers.normalization import RMSNorm
from mlx_lm.models import llama, qwen3

from mlxrt.forward.heads.base import UNLIKELY, Attention, Head, Mismatch, Target, Tensors
from mlxrt.loading.normalise import normalise

_LAYER_IDS = "eagle_aux_hidden_state_layer_ids"


class Eagle3(Head):
    name = "EAGLE-3"

    def __init__(self, config: dict[str, Any], target: Target, stored: Collection[str]) -> None:
        super().__init__(target)
        stated = config.get("transformer_layer_config", config)
        family = qwen3 if stated.get("model_type") == "qwen3" else llama
        model_type = family.__name__.rpartition(".")[2]
        settings = normalise({"num_hidden_layers": 1, **stated, "model_type": model_type})[0]
        size = settings["hidden_size"]
        eps = settings["rms_norm_eps"]
        target_size = config.get("target_hidden_size") or size
        target.expect(hidden_size=target_size, vocab_size=settings["vocab_size"])
        layers = settings["num_hidden_layers"]
        if layers != 1:
            raise Mismatch(f"it has {layers} layers, and only heads of one are run")
        self._norm_before_residual = bool(config.get("norm_before_residual"))
        self._norm_output = bool(config.get("norm_output"))
        self.taps = target.checked_taps(_taps(config, target.layer_count))
        self.feature_size = size

        self.midlayer = layer = family.TransformerBlock(family.ModelArgs.from_dict(settings))
        layer.hidden_norm = RMSNorm(size, eps)
        for name in ("q_proj", "k_proj", "v_proj"):  # they read the embedding and the features
            old = layer.self_attn[name]
            layer.self_attn[name] = Linear(2 * size, len(old.weight), bias="bias" in old)
        self.attention = [Attention(layer.self_attn.n_kv_heads, settings["head_dim"])]
        self.fc = Linear(len(self.taps) * target_size, size, bias=False)
        if config.get("norm_before_fc"):
            self.input_norm = RMSNorm(len(self.taps) * target_size, eps)
        self.norm = RMSNorm(size, eps)
        # A stored embedding is mostly a frozen copy of the target's, and as large as all the rest.
        if size != target_size or config.get("embed_requires_grad"):
            self.embed_tokens = Embedding(target.vocab_size, size)
        vocab_size = config.get("draft_vocab_size") or target.vocab_size
        if "lm_head.weight" in stored or vocab_size != target.vocab_size:
            self.lm_head = Linear(size, vocab_size, bias=False)
        if vocab_size != target.vocab_size:
            self.columns = mx.zeros(target.vocab_size, mx.int32)  # each token's place in `lm_head`

    def sanitize(self, tensors: Tensors) -> Tensors:
        kept = {}
        for name, array in tensors.items():
            module = name.partition(".")[0]
            spare = module in ("embed_tokens", "input_norm") and module not in self
            if not (spare or module in ("d2t", "t2d") or module.startswith("verifier_")):
                kept[name.replace("layers.0.", "midlayer.")] = array
        if "columns" in self:
            kept["columns"] = self._columns_of(tensors["d2t"])
        return kept

    def features(self, hidden: Sequence[mx.array]) -> Any:
        joined = self.target.joined(hidden)
        return self.fc(self.input_norm(joined) if "input_norm" in self else joined)

    def write(self, tokens: mx.array, features: mx.array, caches: Sequence[Any]) -> None:
        self._attend(tokens, self.midlayer.hidden_norm(features), caches[0])

    def __call__(
        self, tokens: mx.array, features: Any, caches: Sequence[Any], mask: str | None = None
    ) -> tuple[Any, Any]:
        layer = self.midlayer
        normed = layer.hidden_norm(features)
        hidden = normed if self._norm_before_residual else features
        hidden = hidden + self._attend(tokens, normed, caches[0], mask)
        hidden = hidden + layer.mlp(layer.post_attention_layernorm(hidden))
        output = self.norm(hidden)
        return output, output if self._norm_output else hidden

    def logits(self, hidden: mx.array) -> Any:
        logits = self.get("lm_head", self.target.logits)(hidden)
        if "columns" not in self:
            return logits
        rest = mx.full((*logits.shape[:-1], 1), UNLIKELY, logits.dtype)
        return mx.take(mx.concatenate([logits, rest], axis=-1), self.columns, axis=-1)

    def _attend(self, tokens: mx.array, normed: Any, cache: Any, mask: str | None = None) -> Any:
        embed = self.get("embed_tokens", self.target.embedding)
        layer = self.midlayer
        both = mx.concatenate([layer.input_layernorm(embed(tokens)), normed], axis=-1)
        return layer.self_attn(both, mask, cache)

    def _columns_of(self, offsets: mx.array) -> mx.array:
        """`d2t` holds, for each of the head's tokens, what to add to get the target's id."""
        count = len(self.lm_head.weight)
        total = self.target.vocab_size
        ids = np.array(offsets.astype(mx.int32)) + np.arange(offsets.size)
        if len(ids) != count or ids.min() < 0 or ids.max() >= total:
            raise Mismatch(f"its d2t does not map {count} tokens into a vocabulary of {total}")
        columns = np.full(total, count, np.int32)
        columns[ids] = np.arange(count)
        return mx.array(columns)


def _taps(config: dict[str, Any], layer_count: int) -> list[int]:
    """The flat layout names layers by their output. The other, like the paper, by their input."""
    outputs = (config.get("eagle_config") or {}).get(_LAYER_IDS)
    if outputs:
        return list(outputs)
    inputs = config.get(_LAYER_IDS) or (2, layer_count // 2, layer_count - 3)
    return [layer - 1 for layer in inputs]
