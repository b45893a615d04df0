"""Qwen4's settings, beside those that it has in common with Qwen3.5."""

from dataclasses import dataclass, field
from typing import Any, Self

from mlx_lm.models import qwen3_5

LINEAR = "linear_attention"
# By which transformers, earlier releases of it, and mlx-vlm know the other kind of layer.
_INDEXED = ("indexed_attention", "full_attention", "qwen_sparse_attention")


@dataclass
class Args(qwen3_5.TextModelArgs):  # type: ignore[misc]
    layer_types: list[str] | None = None
    hidden_act: str = "silu"
    output_gate_type: str | None = None
    eos_token_id: int | list[int] | None = None

    hc_count: int = 4  # residual streams
    hc_lowrank: int = 320

    indexer_n_heads: int = 4
    indexer_kv_heads: int = 1
    indexer_head_dim: int = 256
    indexer_budget: int = 2048  # the keys that a query attends to, beside its own block's
    indexer_compress_ratio: int = 4  # the keys in a block

    ple_layer_ids: list[int] = field(default_factory=list)  # counted from 1
    ple_embed_dim: int = 0
    ple_conv_kernel_size: int = 4
    ngram_size: int = 3
    heads_per_ngram: int = 8
    ngram_vocab_size_base: int = 20_000_000
    seed: int = 1234

    @classmethod
    def from_dict(cls, params: dict[str, Any]) -> Self:
        text = params.get("text_config") or params
        if text.get("ple_storage"):
            raise ValueError("its n-gram table was moved out of its weights (ple_storage)")
        given = {key: text[key] for key in cls.__dataclass_fields__ if text.get(key) is not None}
        # Where mlx-lm would take Qwen3.5's quarter, transformers turns the whole head.
        rope = {"partial_rotary_factor": text.get("partial_rotary_factor") or 1.0}
        given["rope_parameters"] = rope | given.get("rope_parameters", {})
        return cls(**given)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.ple_layer_ids = sorted(set(self.ple_layer_ids))
        self.ple_embed_dim = self.ple_embed_dim or self.hidden_size
        self.output_gate_type = self.output_gate_type or self.hidden_act
        allowed = {
            "hidden_act": ("silu",),
            "output_gate_type": ("silu", "sigmoid"),
            "indexer_kv_heads": (1,),
        }
        for name, values in allowed.items():
            if getattr(self, name) not in values:
                raise ValueError(f"{name} = {getattr(self, name)!r} is not supported")
        for kind in self.layer_types or ():
            if kind not in (LINEAR, *_INDEXED):
                raise ValueError(f"layers of the type {kind!r} are not supported")

    def is_linear(self, layer: int) -> bool:
        if self.layer_types:
            return self.layer_types[layer] == LINEAR
        return bool((layer + 1) % self.full_attention_interval)
