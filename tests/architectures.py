"""A tiny config for every architecture in mlx-lm.

An architecture takes from `SHARED` the settings that it declares, and then its own `DIFFERENCES`.
"""

import dataclasses
import importlib

VOCAB_SIZE = 512
CONTEXT = 4096
WINDOW = 16


def _each(value, names):
    return dict.fromkeys(names.split(), value)


SHARED = {
    **_each(VOCAB_SIZE, "vocab_size num_vocab embedding_size vocab_size_per_layer_input"),
    **_each(CONTEXT, "max_position_embeddings n_positions n_ctx model_max_length block_size"),
    **_each(CONTEXT, "original_max_position_embeddings"),
    **_each(64, "hidden_size hidden_dim d_model n_embd model_dim block_dim dim_model_base"),
    **_each(2, "num_hidden_layers num_layers n_layers n_layer num_transformer_layers"),
    **_each(4, "num_attention_heads num_heads n_heads n_head swa_num_attention_heads"),
    **_each(2, "num_key_value_heads num_kv_heads n_kv_heads swa_num_key_value_heads"),
    **_each(32, "head_dim v_head_dim swa_head_dim swa_v_head_dim query_pre_attn_scalar"),
    **_each(128, "intermediate_size intermediate_size_mlp dense_intermediate_size n_inner"),
    **_each(128, "ffn_hidden_size ff_intermediate_size mlp_hidden_size block_ff_dim"),
    **_each(1e-5, "rms_norm_eps norm_eps layer_norm_eps layer_norm_epsilon layernorm_epsilon"),
    **_each(10000.0, "rope_theta swa_rope_theta rope_local_base_freq rotary_emb_base"),
    **_each(WINDOW, "sliding_window sliding_window_size attention_window_size window_size"),
    **_each(2, "sliding_window_pattern full_attention_interval layer_group_size"),
    # Mixtures of experts
    **_each(4, "num_experts num_local_experts n_routed_experts moe_num_experts"),
    **_each(2, "num_experts_per_tok num_experts_per_token moe_topk moe_top_k moe_k"),
    **_each(1, "n_shared_experts num_shared_experts num_shared_expert n_group topk_group"),
    **_each(1, "first_k_dense_replace num_dense_layers decoder_sparse_step moe_layer_freq"),
    **_each(64, "moe_intermediate_size shared_intermediate_size expert_ffn_hidden_size"),
    **_each(64, "shared_expert_intermediate_size moe_shared_expert_intermediate_size"),
    # Latent and sparse attention
    **_each(64, "q_lora_rank kv_lora_rank"),
    **_each(32, "qk_nope_head_dim qk_rope_head_dim"),
    "index_head_dim": 64,
    "index_n_heads": 4,
    "index_topk": WINDOW,
    # Recurrent layers
    **_each(4, "linear_num_value_heads mamba_n_heads mamba_num_heads"),
    **_each(32, "linear_key_head_dim linear_value_head_dim mamba_d_head mamba_head_dim"),
    **_each(32, "state_size ssm_state_size mamba_d_state time_step_rank mamba_dt_rank"),
    **_each(4, "conv_kernel linear_conv_kernel_dim mamba_d_conv conv1d_width conv_L_cache"),
    **_each(2, "linear_num_key_heads mamba_expand"),
    **_each(1, "n_groups mamba_n_groups"),
}

# Used only where an architecture has no default of its own.
FALLBACKS = {
    **_each(False, "attention_bias mlp_bias use_bias conv_bias mamba_proj_bias post_norm"),
    **_each(False, "tie_word_embeddings"),
    **_each(True, "norm_topk_prob use_qk_norm qk_norm use_conv_bias use_qkv_bias use_expert_bias"),
    **_each(1.0, "routed_scaling_factor logits_scaling residual_multiplier scale_depth scale_emb"),
    "embedding_multiplier": 2.0,
    "attention_multiplier": 0.2,
    "partial_rotary_factor": 0.5,
    "rope_scaling": None,
    "mlp_only_layers": [],
    "final_logit_softcapping": 30.0,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
}

SLIDING_THEN_FULL = ["sliding_attention", "full_attention"]
ROPE = {"rope_type": "default", "rope_theta": 10000.0}
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
# For those that derive the head size from the width.
WIDE = {"hidden_size": 128}

DIFFERENCES = {
    "llama": {"sliding_window": None},
    "qwen2": WIDE,
    "qwen3": {},
    "qwen3_moe": {},
    "qwen3_next": {},
    "qwen3_5": {"num_experts": 0, "rope_parameters": {**ROPE, "partial_rotary_factor": 0.5}},
    "gemma2": {},
    "gemma3_text": {},
    "gemma4_text": {
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "global_head_dim": 64,
        "hidden_size_per_layer_input": 32,
        "layer_types": SLIDING_THEN_FULL * 2,
    },
    "ministral3": {
        "layer_types": SLIDING_THEN_FULL,
        "rope_parameters": {
            **ROPE,
            "llama_4_scaling_beta": 0.1,
            "original_max_position_embeddings": 32,
        },
    },
    "phi3": WIDE,
    "gpt_oss": {"layer_types": SLIDING_THEN_FULL, "rope_scaling": YARN},
    "deepseek_v3": {"num_key_value_heads": 4},
    "glm4_moe": {},
    "lfm2": {
        **WIDE,
        "block_dim": 128,
        "block_multiple_of": 64,
        "block_ffn_dim_multiplier": 1.0,
        "block_auto_adjust_ff_dim": False,
        "layer_types": ["conv", "full_attention"],
    },
    "mamba2": {"time_step_limit": [0.0, 100.0]},
    "granitemoehybrid": {
        **WIDE,
        "layer_types": ["mamba", "attention"],
        "mamba_expand": 1,
        "mamba_conv_bias": True,
        "mamba_proj_bias": False,
    },
    "nemotron_h": {
        "num_hidden_layers": 4,
        "hybrid_override_pattern": "M*-E",
        "norm_topk_prob": True,
        "routed_scaling_factor": 1.0,
    },
    "gpt2": {"n_embd": 128},
    "gpt_bigcode": {"n_embd": 128, "num_key_value_heads": 1},
}

# Architectures that nest their settings under `text_config`, and what declares those settings:
# a class of their own module, or another architecture.
NESTED = {"qwen3_5": "TextModelArgs"}

# mlx-lm's own code fails on these.
CANNOT_RUN = {}


def config_for(architecture, **overrides):
    """The config.json of a tiny model. Overrides apply to its language model."""
    inner = NESTED.get(architecture, "ModelArgs")
    if inner in DIFFERENCES:
        settings = config_for(inner, **{**DIFFERENCES[architecture], **overrides})
    else:
        module = importlib.import_module(f"mlx_lm.models.{architecture}")
        declared = _shared_settings(getattr(module, inner))
        settings = {"model_type": architecture, **declared, **DIFFERENCES[architecture]}
        settings |= overrides
    if architecture not in NESTED:
        return settings
    return {"model_type": architecture, "vocab_size": VOCAB_SIZE, "text_config": settings}


def _shared_settings(arguments):
    settings = {"max_position_embeddings": CONTEXT}
    for field in dataclasses.fields(arguments):
        required = field.default is field.default_factory is dataclasses.MISSING
        if field.name in SHARED:
            settings[field.name] = SHARED[field.name]
        elif required and field.name in FALLBACKS:
            settings[field.name] = FALLBACKS[field.name]
    return settings
