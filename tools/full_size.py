"""The shapes of models that Mac users run, for `counts.py`."""

from typing import Any, NamedTuple


class FullSize(NamedTuple):
    tier: str  # what the probe picks, which takes weights to run
    quantises: bool  # whether mlx-lm can quantise its KV
    config: dict[str, Any]


def _config(
    kind: str,
    layers: int,
    hidden: int,
    mlp: int,
    heads: tuple[int, int, int],
    vocab: int,
    **rest: Any,
) -> dict[str, Any]:
    """`heads` is the query heads, the KV heads and their size."""
    return {
        "model_type": kind,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        **dict(zip(("num_attention_heads", "num_key_value_heads", "head_dim"), heads, strict=True)),
        "vocab_size": vocab,
        "max_position_embeddings": 131_072,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e6,
        "tie_word_embeddings": False,
        **rest,
    }


_YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096}

# fmt: off
MODELS = {
    "Qwen3-8B": FullSize("routed", True, _config("qwen3", 36, 4096, 12288, (32, 8, 128), 151_936)),
    "Qwen3-30B-A3B": FullSize("routed", True, _config(
        "qwen3_moe", 48, 2048, 6144, (32, 4, 128), 151_936, num_experts=128, num_experts_per_tok=8,
        moe_intermediate_size=768, decoder_sparse_step=1, mlp_only_layers=[], norm_topk_prob=True)),
    "Qwen3.5-27B": FullSize("hybrid", True, _config(
        "qwen3_5", 64, 5120, 17408, (24, 4, 256), 248_320, linear_num_value_heads=48,
        linear_num_key_heads=16, linear_key_head_dim=128, linear_value_head_dim=128)),
    # Without n-gram layers, whose lookups need the values of the tokens.
    "Qwen4-35B-A3B": FullSize("split", False, _config(
        "qwen4_moe_text", 40, 2048, 512, (16, 2, 256), 248_320, linear_num_value_heads=32,
        linear_num_key_heads=16, linear_key_head_dim=128, linear_value_head_dim=128,
        num_experts=256, num_experts_per_tok=8, moe_intermediate_size=512, indexer_head_dim=256,
        shared_expert_intermediate_size=512, ple_layer_ids=[], rope_parameters={
            "rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25})),
    "gemma-3-27b": FullSize("routed", False, _config(
        "gemma3_text", 62, 5376, 21504, (32, 16, 128), 262_208, sliding_window=1024,
        query_pre_attn_scalar=168, rope_scaling={"rope_type": "linear", "factor": 8.0})),
    "gpt-oss-20b": FullSize("routed", False, _config(
        "gpt_oss", 24, 2880, 2880, (64, 8, 64), 201_088, num_local_experts=32, rope_scaling=_YARN)),
    # DeepSeek-V3's architecture, with its latent attention, at 16B.
    "Moonlight-16B-A3B": FullSize("split", False, _config(
        "deepseek_v3", 27, 2048, 11264, (16, 16, 128), 163_840, q_lora_rank=None,
        n_routed_experts=64, n_shared_experts=2, num_experts_per_tok=6, moe_intermediate_size=1408,
        first_k_dense_replace=1)),
}
# fmt: on
