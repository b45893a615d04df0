"""Qwen's multi-token prediction: one more layer of the target's own kind, after its last."""

from collections.abc import Collection, Sequence
from typing import Any

import mlx.core as mx
from mlx.nn.layers.linear import Linear
from mlx.nn.layers.normalization import RMSNorm
from mlx_lm.models import qwen3_5, qwen3_next

from mlxrt.checkpoints.config import text_section
from mlxrt.checkpoints.heads import MTP_TARGETS
from mlxrt.forward.heads.base import Attention, Head, Mismatch, Target, Tensors
from mlxrt.models.experts import as_switch_layers


class QwenMTP(Head):
    name = "Qwen MTP"

    def __init__(self, config: dict[str, Any], target: Target, stored: Collection[str]) -> None:
        super().__init__(target)
        if target.architecture not in MTP_TARGETS:
            raise Mismatch(f"it is for Qwen3.5 or Qwen3-Next, and this is {target.architecture}")
        settings = text_section(config)
        args = target.language.args
        target.expect(
            hidden_size=settings.get("hidden_size"), vocab_size=settings.get("vocab_size")
        )
        layers = settings.get("mtp_num_hidden_layers") or 1
        if layers != 1:
            raise Mismatch(f"it has {layers} layers, and only heads of one are run")
        self.taps = (target.layer_count - 1,)
        self.feature_size = size = target.hidden_size
        self.attention = [Attention(args.num_key_value_heads, args.head_dim)]
        is_next = target.architecture == "qwen3_next"
        layer = qwen3_next.Qwen3NextDecoderLayer if is_next else qwen3_5.DecoderLayer
        self.layers = [layer(args, args.full_attention_interval - 1)]
        self.fc = Linear(2 * size, size, bias=False)
        self.pre_fc_norm_embedding = RMSNorm(size, args.rms_norm_eps)
        self.pre_fc_norm_hidden = RMSNorm(size, args.rms_norm_eps)
        self.norm = RMSNorm(size, args.rms_norm_eps)

    def sanitize(self, tensors: Tensors) -> Tensors:
        """Experts come one by one in Qwen3-Next, and with gate and up joined in Qwen3.5."""
        return as_switch_layers(tensors)

    def features(self, hidden: Sequence[mx.array]) -> Any:
        return self.target.trunk.norm(hidden[0])

    def write(self, tokens: mx.array, features: mx.array, caches: Sequence[Any]) -> None:
        layer = self.layers[0]
        layer.self_attn(layer.input_layernorm(self._input(tokens, features)), None, caches[0])

    def __call__(self, tokens: mx.array, features: Any, caches: Sequence[Any]) -> tuple[Any, Any]:
        output = self.norm(self.layers[0](self._input(tokens, features), None, caches[0]))
        return output, output

    def logits(self, hidden: mx.array) -> Any:
        return self.target.logits(hidden)

    def _input(self, tokens: mx.array, features: mx.array) -> Any:
        embedded = self.pre_fc_norm_embedding(self.target.embed(tokens))
        return self.fc(mx.concatenate([embedded, self.pre_fc_norm_hidden(features)], axis=-1))
