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
LONG_ROPE = {"type": "longrope", "short_factor": [1.0] * 16, "long_factor": [2.0] * 16}
# For those that derive the head size from the width.
WIDE = {"hidden_size": 128}

SLIDING = {"layer_types": SLIDING_THEN_FULL}
LATENT = {"num_key_value_heads": 4}
# Stated, since mlxrt reads an absent key as transformers does, and stock mlx-lm does not.
UNSCALED = {"routed_scaling_factor": 1.0}
LFM2 = {**WIDE, "layer_types": ["conv", "full_attention"]}
QWEN3_5 = {"rope_parameters": {**ROPE, "partial_rotary_factor": 0.5}}
ROPE_BY_LAYER = {"rope_parameters": _each(ROPE, "sliding_attention full_attention")}
SCALED_QUERIES = {"llama_4_scaling_beta": 0.1, "original_max_position_embeddings": 32}
LONGCAT = {"zero_expert_num": 2, "mla_scale_q_lora": True, "mla_scale_kv_lora": True}
KIMI = {
    "linear_attn_config": {
        "kda_layers": [1],
        "full_attn_layers": [2],
        "num_heads": 4,
        "head_dim": 32,
        "short_conv_kernel_size": 4,
    }
}

DIFFERENCES = {
    **_each({}, "bailing_moe_v3 deepseek_v32 dots1 ernie4_5 gemma gemma2 gemma3 gemma3_text"),
    **_each({}, "gemma4 glm glm4 glm4_moe hunyuan_v1_dense kimi_k25 Klear lfm2-vl mamba mistral3"),
    **_each({}, "olmo2 olmoe pixtral plamo3 qwen2_vl qwen3 qwen3_moe qwen3_vl"),
    **_each({}, "qwen3_vl_moe solar_open talkie telechat3"),
    **_each(WIDE, "apertus bailing_moe deepseek exaone granite granitemoe helium internlm2"),
    **_each(WIDE, "internlm3 mimo minicpm mixtral nanochat phi phi3 qwen2 qwen2_moe stablelm"),
    **_each({**WIDE, "logit_scale": 1.0}, "cohere cohere2"),
    **_each(SLIDING, "afmoe olmo3"),
    **_each(LATENT, "glm4_moe_lite kimi_vl youtu_llm"),
    "deepseek_v3": {**LATENT, **UNSCALED},
    "qwen3_next": {"norm_topk_prob": False},
    "afm7": {
        "hidden_dim": 128,
        "num_layers": 3,
        "num_kv_reuse_layers": 1,
        "hidden_dim_scale_factor": 1.0,
    },
    "baichuan_m1": {**WIDE, "sliding_window_layers": [0], "conv_window": 2},
    "bailing_hybrid": {"group_norm_size": 2},
    "bailing_moe_linear": {**WIDE, "group_norm_size": 2},
    "dbrx": {
        "d_model": 128,
        "attn_config": {"kv_n_heads": 2, "clip_qkv": 8, "rope_theta": 10000.0},
        "ffn_config": {"ffn_hidden_size": 64, "moe_num_experts": 4, "moe_top_k": 2},
    },
    "deepseek_v2": {**LATENT, "rope_scaling": YARN},
    "deepseek_v41": {
        "num_hidden_layers": 3,
        "head_dim": 64,
        "o_groups": 2,
        "o_lora_rank": 32,
        "hc_mult": 2,
        "compress_ratios": [0, 2, 2],
        "kv_source_layer_ids": [1],
        "index_source_layer_ids": [1],
    },
    "ernie4_5_moe": {"moe_layer_start_index": 1, "moe_num_shared_experts": 1},
    "exaone4": {"sliding_window_pattern": "LG"},
    "exaone_moe": {**SLIDING, "is_moe_layer": [False, True]},
    "falcon_h1": {"mamba_d_ssm": 128, "lm_head_multiplier": 1.0},
    "gear": {"num_hidden_layers": 3, "layer_types": ["conv_mixer", *SLIDING_THEN_FULL]},
    "gemma3n": {
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "layer_types": SLIDING_THEN_FULL * 2,
        "activation_sparsity_pattern": [0.5, 0.0, 0.0, 0.0],
        "hidden_size_per_layer_input": 32,
        "altup_num_inputs": 2,
        "altup_coef_clip": 120.0,
        "altup_correct_scale": True,
        "altup_active_idx": 0,
        "laurel_rank": 32,
    },
    "gemma4_text": {
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "global_head_dim": 64,
        "hidden_size_per_layer_input": 32,
        "layer_types": SLIDING_THEN_FULL * 2,
    },
    "glm_moe_dsa": {**LATENT, "rope_parameters": ROPE},
    "gpt2": {"n_embd": 128},
    "gpt_bigcode": {"n_embd": 128, "activation_function": "gelu", "num_key_value_heads": 1},
    "gpt_neox": {**WIDE, "num_key_value_heads": 4, "rotary_pct": 0.5},
    "gpt_oss": {**SLIDING, "rope_scaling": YARN},
    "gptj": {"n_embd": 128, "rotary_dim": 16},
    "granitemoehybrid": {
        **WIDE,
        "layer_types": ["mamba", "attention"],
        "mamba_expand": 1,
        "mamba_conv_bias": True,
        "mamba_proj_bias": False,
    },
    "hunyuan": {
        **WIDE,
        "use_mixed_mlp_moe": True,
        "use_cla": True,
        "cla_share_factor": 2,
        "rope_scaling": {"type": "dynamic", "alpha": 10.0, "factor": 1.0},
    },
    "iquestloopcoder": {"loop_window_size": WINDOW},
    "jamba": {
        **WIDE,
        **_each(1, "attn_layer_offset expert_layer_offset"),
        **_each(2, "attn_layer_period expert_layer_period"),
    },
    "kimi_k3": {**KIMI, "attn_res_block_size": 2},
    "kimi_linear": KIMI,
    "laguna": {**SLIDING, "mlp_layer_types": ["dense", "sparse"]},
    "lfm2": {
        **LFM2,
        "block_dim": 128,
        "block_multiple_of": 64,
        "block_ffn_dim_multiplier": 1.0,
        "block_auto_adjust_ff_dim": False,
    },
    "lfm2_moe": LFM2,
    "lille-130m": {"n_embd": 128},
    "llama": {"sliding_window": None},
    "llama4": {
        "num_hidden_layers": 4,
        "attention_chunk_size": WINDOW,
        "interleave_moe_layer_step": 2,
        "num_experts_per_tok": 1,
    },
    "llama4_text": {"no_rope_layers": [1, 0]},
    "longcat_flash": {**LONGCAT, "attention_method": "MLA", "zero_expert_type": "identity"},
    "longcat_flash_ngram": {
        **LONGCAT,
        "ngram_vocab_size_ratio": 2,
        "emb_neighbor_num": 3,
        "emb_split_num": 1,
    },
    "mamba2": {"time_step_limit": [0.0, 100.0]},
    "mellum": {**SLIDING, **ROPE_BY_LAYER},
    "mimo_v2_flash": {
        "hybrid_layer_pattern": [1, 0],
        "moe_layer_freq": [0, 1],
        "add_swa_attention_sink_bias": True,
        "add_full_attention_sink_bias": False,
    },
    "minicpm3": {**WIDE, **LATENT, "rope_scaling": LONG_ROPE},
    "minimax_m3_vl": {
        "moe_layer_freq": [0, 1],
        "sparse_attention_freq": [0, 1],
        "index_block_size": 4,
        "index_topk_blocks": 4,
    },
    "minimax": {"rotary_dim": 16},
    "ministral3": {**SLIDING, "rope_parameters": {**ROPE, **SCALED_QUERIES}},
    "mistral4": {**LATENT, "rope_parameters": {**ROPE, **SCALED_QUERIES}},
    "muse_glimmer": {**SLIDING, "output_multiplier": 1.0},
    "nanbeige": {"num_loops": 2},
    "nemotron": {"hidden_act": "relu2"},
    "nemotron-nas": {
        **WIDE,
        "num_hidden_layers": 3,
        "block_configs": [
            {"attention": attention, "ffn": {"ffn_mult": 1.0}}
            for attention in ({"n_heads_in_group": 2}, {"no_op": True}, {"n_heads_in_group": 1})
        ],
    },
    "nemotron_h": {
        "num_hidden_layers": 4,
        "hybrid_override_pattern": "M*-E",
        "norm_topk_prob": True,
        "routed_scaling_factor": 1.0,
    },
    "olmo_hybrid": {
        **WIDE,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_allow_neg_eigval": True,
    },
    "openelm": {
        "ffn_dim_divisor": 64,
        "num_query_heads": [2, 4],
        "num_kv_heads": [2, 2],
        "ffn_multipliers": [1.0, 2.0],
    },
    # It sets the logits of some fixed ids to -inf, and writes out of bounds if they do not exist.
    "phi3small": {
        "vocab_size": 100352,
        "num_attention_heads": 2,
        "dense_attention_every_n_layers": 2,
        "gegelu_limit": 20.0,
    },
    "phimoe": {**WIDE, "rope_scaling": {**LONG_ROPE, "short_mscale": 1.0, "long_mscale": 1.0}},
    "phixtral": {"model_dim": 128, "rotary_dim": 16},
    "plamo": {**WIDE, "n_shared_head": 2},
    "plamo2": {"hidden_size_per_head": 32},
    "qwen": {**WIDE, "kv_channels": 32, "num_key_value_heads": 4},
    "qwen3_5": {**QWEN3_5, "num_experts": 0},
    "qwen3_5_moe": QWEN3_5,
    "recurrent_gemma": {
        **WIDE,
        "num_key_value_heads": 1,
        "logits_soft_cap": 30.0,
        "block_types": ["recurrent", "attention"],
    },
    "rwkv7": _each(32, "a_low_rank_dim v_low_rank_dim gate_low_rank_dim decay_low_rank_dim"),
    "seed_oss": {"tie_word_embeddings": False},
    "smollm3": {"sliding_window": None, "no_rope_layer_interval": 2},
    "spark2_5": {**SLIDING, **ROPE_BY_LAYER},
    "starcoder2": WIDE,
    "step3p5": {**SLIDING, "num_attention_groups": 2, "share_expert_dim": 64},
}

# Architectures that nest their settings under `text_config`, and what declares those settings:
# a class of their own module, or another architecture.
NESTED = {
    **_each("TextArgs", "kimi_k3 kimi_vl llama4 minimax_m3_vl"),
    "gemma3": "gemma3_text",
    "gemma3n": "TextConfig",
    "gemma4": "gemma4_text",
    "kimi_k25": "deepseek_v3",
    "lfm2-vl": "lfm2",
    "mistral3": "ministral3",
    "pixtral": "llama",
    "qwen2_vl": "qwen2",
    "qwen3_5": "TextModelArgs",
    "qwen3_5_moe": "qwen3_5.TextModelArgs",
    "qwen3_vl": "qwen3",
    "qwen3_vl_moe": "qwen3_moe",
}

# These have no tiny model that runs on a CPU.
CANNOT_RUN = {
    "bitnet": "its linear layers are a Metal kernel",
    "muse_spark": "its attention calls a Metal kernel",
    "olmo": "it needs the ai2-olmo package",
    "prism_hadamard_qwen35": "it loads only weights packed by its makers' own tool",
}


def config_for(architecture, **overrides):
    """The config.json of a tiny model. Overrides apply to its language model."""
    inner = NESTED.get(architecture, "ModelArgs")
    if inner in DIFFERENCES:
        settings = config_for(inner, **{**DIFFERENCES[architecture], **overrides})
    else:
        owner, _, name = inner.rpartition(".")
        module = importlib.import_module(f"mlx_lm.models.{owner or architecture}")
        declared = _shared_settings(getattr(module, name))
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
