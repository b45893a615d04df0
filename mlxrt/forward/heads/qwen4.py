"""Qwen4's multi-token prediction: one more layer, on all of the residual streams."""

from collections.abc import Collection, Sequence
from typing import Any

import mlx.core as mx
from mlx_lm.models.base import scaled_dot_product_attention

from mlxrt.checkpoints.config import text_section
from mlxrt.forward.heads.base import Attention, Head, Mismatch, Target, Tensors
from mlxrt.models.experts import as_switch_layers
from mlxrt.models.layers import nn
from mlxrt.models.qwen4 import attention
from mlxrt.models.qwen4.args import Args
from mlxrt.models.qwen4.model import DecoderLayer, StreamMixer
from mlxrt.models.qwen4.norms import Norm


class _DenseAttention(attention.Attention):
    """Past the sparse budget it sees more keys than it was trained to, which only drafts show."""

    def __init__(self, args: Args) -> None:
        super().__init__(args)
        del self["indexer"], self["sparse"]

    def __call__(self, x: mx.array, cache: Any) -> Any:
        queries, keys, values, gate = self.project(x, cache.offset)
        keys, values = cache.update_and_fetch(keys, values)
        scale = queries.shape[-1] ** -0.5
        output = scaled_dot_product_attention(queries, keys, values, cache, scale=scale, mask=None)
        return self.o_proj((output * mx.sigmoid(gate)).swapaxes(1, 2).flatten(-2))


class Qwen4MTP(Head):
    name = "Qwen4 MTP"

    def __init__(self, config: dict[str, Any], target: Target, stored: Collection[str]) -> None:
        super().__init__(target)
        args = getattr(target.language, "args", None)
        if not isinstance(args, Args):
            raise Mismatch(f"it is for Qwen4, and this is {target.architecture}")
        settings = text_section(config)
        size = target.hidden_size
        target.expect(
            hidden_size=settings.get("hidden_size"), vocab_size=settings.get("vocab_size")
        )
        assert args.head_dim
        self.taps = (target.layer_count - 1,)
        self.feature_size = args.hc_count * size
        self.attention = [Attention(args.num_key_value_heads, args.head_dim)]
        self.pre_fc_norm_embedding = Norm(size, args.rms_norm_eps)
        self.pre_fc_norm_hidden = Norm(self.feature_size, args.rms_norm_eps)
        self.fc_embedding = nn.Linear(size, size, bias=False)
        self.fc_hidden = nn.Linear(size, size, bias=False)
        self.layers: list[Any] = [DecoderLayer(args, is_linear=False)]
        self.layers[0].self_attn = _DenseAttention(args)
        self.hyper_connection_mixer = StreamMixer(args, writes_back=False)

    def sanitize(self, tensors: Tensors) -> Tensors:
        return as_switch_layers({name: x for name, x in tensors.items() if ".indexer." not in name})

    def features(self, hidden: Sequence[mx.array]) -> Any:
        return hidden[0]

    def write(self, tokens: mx.array, features: mx.array, caches: Sequence[Any]) -> None:
        layer = self.layers[0]
        layer.self_attn(layer.attn_hyper_connection(self._input(tokens, features)), caches[0])

    def __call__(self, tokens: mx.array, features: Any, caches: Sequence[Any]) -> tuple[Any, Any]:
        layer = self.layers[0]
        streams = layer.attn_hyper_connection.around(
            lambda x: layer.self_attn(x, caches[0]), self._input(tokens, features)
        )
        streams = layer.mlp_hyper_connection.around(layer.mlp, streams)
        return self.hyper_connection_mixer(streams), streams

    def logits(self, hidden: mx.array) -> Any:
        return self.target.logits(hidden)

    def _input(self, tokens: mx.array, features: mx.array) -> Any:
        embedded = self.fc_embedding(self.pre_fc_norm_embedding(self.target.embed(tokens)))
        streams = mx.unflatten(self.pre_fc_norm_hidden(features), -1, (-1, embedded.shape[-1]))
        return (embedded[..., None, :] + self.fc_hidden(streams)).flatten(-2)
