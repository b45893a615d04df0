"""DFlash: a few layers that fill in a block of masked tokens in one pass."""

from collections.abc import Collection, Sequence
from typing import Any

import mlx.core as mx
from mlx.nn.layers.embedding import Embedding
from mlx.nn.layers.linear import Linear
from mlx.nn.layers.normalization import RMSNorm
from mlx_lm.models import qwen3
from mlx_lm.models.rope_utils import initialize_rope

from mlxrt.forward.heads.base import Attention, Head, Mismatch, Target, Tensors
from mlxrt.loading.normalise import normalise


def settings_of(config: dict[str, Any]) -> dict[str, Any]:
    """Its makers and Speculators each nest some settings."""
    flat = {**config.get("transformer_layer_config", {}), **config, "model_type": "qwen3"}
    settings: dict[str, Any] = normalise(flat)[0] | config.get("dflash_config", {})
    if "aux_hidden_state_layer_ids" in settings:
        settings["target_layer_ids"] = settings["aux_hidden_state_layer_ids"]
    if settings.get("use_swa") and not config.get("layer_types"):
        settings["layer_types"] = ["sliding_attention"] * settings["num_hidden_layers"]
    if "swa_window_size" in settings:
        settings["sliding_window"] = settings["swa_window_size"]
    return settings


class DFlash(Head):
    name = "DFlash"

    def __init__(self, config: dict[str, Any], target: Target, stored: Collection[str]) -> None:
        super().__init__(target)
        settings = settings_of(config)
        args = qwen3.ModelArgs.from_dict(settings)
        size = args.hidden_size
        eps = args.rms_norm_eps
        layer_count = settings.get("num_target_layers")
        target.expect(hidden_size=size, vocab_size=args.vocab_size, layer_count=layer_count)
        self._softcap = settings.get("final_logit_softcapping")
        self.taps = target.checked_taps(settings["target_layer_ids"])
        self.block_size = int(settings["block_size"])
        self.causal = bool(settings.get("causal", settings.get("is_causal")))
        self.mask_token = int(settings["mask_token_id"])
        if not 0 <= self.mask_token < target.vocab_size:
            raise Mismatch(f"its mask token, {self.mask_token}, is not in the model's vocabulary")
        kinds = settings.get("layer_types") or ["full_attention"] * args.num_hidden_layers
        windows = [settings["sliding_window"] if "sliding" in kind else None for kind in kinds]
        self.attention = [Attention(args.num_key_value_heads, args.head_dim, w) for w in windows]
        self.layers = [qwen3.TransformerBlock(args) for _ in kinds]
        for layer in self.layers:
            layer.self_attn.rope = initialize_rope(
                args.head_dim,
                args.rope_theta,
                not settings.get("rope_is_neox_style", True),
                args.rope_scaling,
                args.max_position_embeddings,
            )
        self.fc = Linear(len(self.taps) * size, size, bias=False)
        self.hidden_norm = RMSNorm(size, eps)
        self.norm = RMSNorm(size, eps)
        if any(name.endswith("embed_tokens.weight") for name in stored):
            self.embed_tokens = Embedding(args.vocab_size, size)

    def sanitize(self, tensors: Tensors) -> Tensors:
        return {name.removeprefix("model."): array for name, array in tensors.items()}

    def features(self, hidden: Sequence[mx.array]) -> Any:
        return self.hidden_norm(self.fc(self.target.joined(hidden)))

    def write(self, tokens: mx.array, features: mx.array, caches: Sequence[Any]) -> None:
        for layer, cache in zip(self.layers, caches, strict=True):
            layer.self_attn(features, None, cache)

    def __call__(self, tokens: mx.array, features: Any, caches: Sequence[Any]) -> tuple[Any, Any]:
        hidden = self.get("embed_tokens", self.target.embed)(tokens)
        for layer, own, cache in zip(self.layers, self.attention, caches, strict=True):
            hidden = layer(hidden, cache.make_mask(1, window_size=own.window), cache)
        return self.norm(hidden), None

    def logits(self, hidden: mx.array) -> Any:
        return self._capped(self.target.logits(hidden))

    def _capped(self, logits: mx.array) -> mx.array:
        return logits if self._softcap is None else mx.tanh(logits / self._softcap) * self._softcap
