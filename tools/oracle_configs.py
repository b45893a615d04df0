"""The tiny transformers configs that oracle.py builds, for each family and variant."""

import copy
import dataclasses

from transformers import CONFIG_MAPPING

from tests import architectures, tiny

LAYERS = 4
# No family's default, and small enough that every frequency turns within `TOKENS`.
BASE = 300.0
STRETCH = {"factor": 4.0, "original_max_position_embeddings": 64}
SCALINGS = {
    "linear": {"rope_type": "linear", "factor": 4.0},
    "llama3": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **STRETCH},
    "yarn": {"rope_type": "yarn", **STRETCH},
    "yarn-tuned": {"rope_type": "yarn", "truncate": False, "attention_factor": 1.3, **STRETCH},
    "dynamic": {"rope_type": "dynamic", "factor": 4.0},
    "longrope": {"rope_type": "longrope", **STRETCH},
}
VARIANTS = ("saved", "sparse", "head", "two-heads", "window", "shared-index", *SCALINGS)

# Only sizes are shrunk: every other setting is transformers' default.
SIZES = {
    **{key: size for key, size in architectures.SHARED.items() if isinstance(size, int)},
    **dict.fromkeys(("num_hidden_layers", "num_layers", "n_layers", "n_layer"), LAYERS),
    **dict.fromkeys(("head_dim", "v_head_dim", "query_pre_attn_scalar"), 16),
    **dict.fromkeys(("qk_nope_head_dim", "qk_rope_head_dim"), 16),
    **dict.fromkeys(("max_position_embeddings", "n_positions"), 256),
    **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), tiny.TURN_END),
    "original_max_position_embeddings": 64,
    "attention_chunk_size": architectures.WINDOW,
    "index_n_heads": 32,  # With few, many keys tie at a score of zero.
    "mamba_d_ssm": 128,
    "mamba_chunk_size": 32,
    "chunk_size": 32,
}
ALTERNATING = {"layer_types": ["sliding_attention", "full_attention"] * 2}
HYBRID = {"layer_types": ["linear_attention", "full_attention"] * 2}
CONVOLVING = {"layer_types": ["conv", "full_attention"] * 2}
LATENT = {"num_key_value_heads": 4}
GEMMA4 = {**ALTERNATING, "global_head_dim": 32, "hidden_size_per_layer_input": 16}
QWEN4 = {
    "layer_types": ["linear_attention", "indexed_attention"] * 2,
    "hc_lowrank": 32,
    "indexer_n_heads": 16,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 32,
    "indexer_budget": 16,
    "indexer_compress_ratio": 4,
}
NGRAMS = {"ple_layer_ids": [1, 3], "ple_embed_dim": 128, "heads_per_ngram": 2}
NGRAMS |= {"ngram_vocab_size_base": 500, "split_ngram_parts": 2, "eos_token_id": 18}
DIFFERENCES = {
    **dict.fromkeys(("qwen4", "qwen4_text"), QWEN4),
    **dict.fromkeys(("qwen4_moe", "qwen4_moe_text"), QWEN4 | NGRAMS),
    **dict.fromkeys(
        ("qwen4_exp", "qwen4_exp_text"), QWEN4 | NGRAMS | {"output_gate_type": "sigmoid"}
    ),
    **dict.fromkeys(("qwen3_5_text", "qwen3_5_moe_text"), HYBRID),
    **dict.fromkeys(("gemma3", "gemma3_text", "cohere2", "mellum"), ALTERNATING),
    **dict.fromkeys(("gemma4", "gemma4_text", "gemma4_unified"), GEMMA4),
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen3_next", "granitemoehybrid"), HYBRID),
    **dict.fromkeys(("lfm2", "lfm2_moe"), CONVOLVING),
    **dict.fromkeys(("deepseek_v2", "deepseek_v3", "deepseek_v32", "glm4_moe_lite"), LATENT),
    **dict.fromkeys(("glm_moe_dsa", "kimi_k25", "longcat_flash", "minicpm3", "mistral4"), LATENT),
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "clip_qkv": 8.0, "rope_theta": BASE},
        "ffn_config": {"ffn_hidden_size": 64, "moe_num_experts": 4, "moe_top_k": 2},
    },
    "bailing_hybrid": LATENT,
    "gpt2": {"n_inner": None},
    "gpt_neox": {"intermediate_size": 256},
    "gptj": {"rotary_dim": 8, "n_inner": None},
    "llama4": {"num_experts_per_tok": 1},
    "minimax": {"block_size": 32},
    "minimax_m3_vl": {"rotary_dim": 16},
    "phimoe": {"attention_bias": True, "lm_head_bias": True},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "mamba2": {"head_dim": 32},
    "minimax_m2": {"rotary_dim": 8},
    "recurrent_gemma": {"lru_width": 64, "num_key_value_heads": 1},
}
TOWER = {
    **dict.fromkeys(("depth", "num_hidden_layers"), 1),
    **dict.fromkeys(("num_heads", "num_attention_heads", "num_key_value_heads"), 2),
    **dict.fromkeys(("hidden_size", "embed_dim", "intermediate_size", "out_hidden_size"), 64),
}


def shrunk(default, sizes):
    aliases = {default.attribute_map.get(key, key): size for key, size in sizes.items()}
    declared = {field.name for field in dataclasses.fields(default)}
    return {key: size for key, size in (aliases | sizes).items() if key in declared}


def configure(family, variant):
    """A tiny config, or None if the family has no such variant."""
    default = CONFIG_MAPPING[family]()
    inner = getattr(default, "text_config", default)
    text = shrunk(inner, SIZES) | copy.deepcopy(DIFFERENCES.get(family, {}))
    slides = "sliding_attention" in text.get("layer_types", ())
    if variant == "window":
        if slides or "sliding_window" not in text or inner.sliding_window:
            return None
        text |= shrunk(inner, {"use_sliding_window": True, "max_window_layers": 2})
    elif not slides and not getattr(inner, "sliding_window", None):
        text.pop("sliding_window", None)
    if variant == "shared-index":
        if not hasattr(inner, "indexer_types"):
            return None
        text["indexer_types"] = ["full", "shared"] * 2
    if variant == "two-heads":
        text["tie_word_embeddings"] = False
    if variant == "head":
        text["tie_word_embeddings"] = not getattr(default, "tie_word_embeddings", False)

    ropes = copy.deepcopy(getattr(inner, "rope_parameters", None))
    if variant in SCALINGS and not ropes:
        return None
    if ropes and variant != "sparse":
        by_layer = [rope for rope in ropes.values() if isinstance(rope, dict)]
        for index, rope in enumerate(by_layer or [ropes]):
            rope["rope_theta"] = BASE * (index + 1)
        if variant in SCALINGS:
            rope = ropes.get("full_attention", ropes)
            for key in ("type", "mscale", "mscale_all_dim", "truncate", "beta_fast", "beta_slow"):
                rope.pop(key, None)
            rope |= SCALINGS[variant]
        if variant == "longrope":
            count = int(8 * rope.get("partial_rotary_factor", 1))
            rope["short_factor"], rope["long_factor"] = [1.0] * count, [*range(2, count + 2)]
        if variant == "dynamic":
            text["max_position_embeddings"] = 64
        if family.startswith("qwen") and ("vl" in family or "3_5" in family):
            ropes["mrope_section"] = [1, 1, 0] if "qwen3_5" in family else [4, 2, 2]
        text["rope_parameters"] = ropes
    if inner is default:
        return type(default)(**text)
    towers = {
        name: {"model_type": tower.model_type, **shrunk(tower, TOWER)}
        for name in default.sub_configs
        if (tower := getattr(default, name)) not in (None, inner)
    }
    outer = {key: text[key] for key in ["tie_word_embeddings"] if key in text}
    return type(default)(text_config={"model_type": inner.model_type, **text}, **towers, **outer)
