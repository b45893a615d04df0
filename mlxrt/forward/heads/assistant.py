"""Gemma 4's assistant: a few narrow layers that attend to the target's own keys and values."""

from collections.abc import Collection, Sequence
from typing import Any

import mlx.core as mx
from mlx.nn.layers.embedding import Embedding
from mlx.nn.layers.linear import Linear
from mlx.nn.layers.normalization import RMSNorm
from mlx_lm.models import gemma4_text

from mlxrt.forward.heads.base import UNLIKELY, Head, Mismatch, Target, Tensors
from mlxrt.loading.normalise import normalise


class GemmaAssistant(Head):
    name = "Gemma 4 assistant"

    def __init__(self, config: dict[str, Any], target: Target, stored: Collection[str]) -> None:
        super().__init__(target)
        if not isinstance(target.trunk, gemma4_text.Gemma4TextModel):
            raise Mismatch(f"it is for Gemma 4, and this is {target.architecture}")
        args = gemma4_text.ModelArgs.from_dict(normalise(config["text_config"])[0])
        args.num_kv_shared_layers = args.num_hidden_layers
        args.hidden_size_per_layer_input = 0
        size = args.hidden_size
        outer = config["backbone_hidden_size"]
        target.expect(hidden_size=outer, vocab_size=args.vocab_size)
        self.taps = (target.layer_count - 1,)
        self.feature_size = outer
        self.layers = [gemma4_text.DecoderLayer(args, i) for i in range(args.num_hidden_layers)]
        self.borrowed = [_leaf_for(layer.self_attn, target) for layer in self.layers]
        self.embed_tokens = Embedding(args.vocab_size, size)  # for its logits only
        self.norm = RMSNorm(size, args.rms_norm_eps)
        self.pre_projection = Linear(2 * outer, size, bias=False)
        self.post_projection = Linear(size, outer, bias=False)
        if not config.get("tie_word_embeddings", True):
            self.lm_head = Embedding(args.vocab_size, size)
        if config.get("use_ordered_embeddings"):
            self._clusters_scored = config.get("centroid_intermediate_top_k", 32)
            self.centroids = Linear(size, config.get("num_centroids", 2048), bias=False)
            self.token_ordering = mx.zeros(args.vocab_size, mx.int32)

    def sanitize(self, tensors: Tensors) -> Tensors:
        return {
            name.removeprefix("model.").removeprefix("masked_embedding."): array
            for name, array in tensors.items()
            if "lm_head" in self or not name.startswith("lm_head.")
        }

    def features(self, hidden: Sequence[mx.array]) -> Any:
        return self.target.trunk.norm(hidden[0])

    def __call__(self, tokens: mx.array, features: Any, caches: Sequence[Any]) -> tuple[Any, Any]:
        hidden = self.pre_projection(mx.concatenate([self.target.embed(tokens), features], -1))
        for layer, cache in zip(self.layers, caches, strict=True):
            # The cache stands at the last token that the target has read, and the query after it.
            hidden, _, _ = layer(hidden, shared_kv=cache.keys_and_values(), offset=cache.offset + 1)
        output = self.norm(hidden)
        return output, self.post_projection(output)

    def logits(self, hidden: mx.array) -> Any:
        """The smaller assistants score only the tokens of the likeliest clusters."""
        table = self.get("lm_head", self.embed_tokens)
        if "centroids" not in self:
            return table.as_linear(hidden)
        scores = self.centroids(hidden)
        count = self._clusters_scored
        best = mx.argpartition(-scores, count - 1, axis=-1)[..., :count]
        tokens = self.token_ordering.reshape(scores.shape[-1], -1)[best].flatten(-2)
        own = (table(tokens) @ hidden[..., None]).squeeze(-1)
        rest = mx.full((*hidden.shape[:-1], self.target.vocab_size), UNLIKELY, own.dtype)
        return mx.put_along_axis(rest, tokens, own, axis=-1)


def _leaf_for(attention: Any, target: Target) -> int:
    """The target's last cache of this layer's kind, sliding or full."""
    for index, leaf in reversed(list(enumerate(target.layers))):
        if (leaf.window is not None) == attention.is_sliding:
            heads, width, _ = leaf.plain[0]
            if width == attention.head_dim and not attention.n_heads % heads:
                return index
            raise Mismatch(
                f"its {attention.n_heads} heads of size {attention.head_dim} cannot read the "
                f"model's {heads} of size {width}"
            )
    raise Mismatch(f"the model has no {attention.layer_type} layer for it to read")
