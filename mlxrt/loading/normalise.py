"""A config as transformers reads it, spelt as mlx-lm's model files expect it.

Checkpoints are made for transformers: they leave out its defaults, and use its current names.
mlx-lm has defaults of its own, and passes over the keys that it does not know.
"""

import copy
import dataclasses
import logging
from typing import Any

from mlxrt.checkpoints.config import Config, config_class, text_section

SLIDING = "sliding_attention"
FULL = "full_attention"

# mlx-lm's names for settings that transformers keeps under another.
_OLD_NAMES = {
    "rotary_emb_base": "rope_theta",
    "rotary_pct": "partial_rotary_factor",
    "n_ctx": "n_positions",
    "block_dim": "hidden_size",
}
_FULL_LAYER_NAMES = {
    "global_head_dim": "head_dim",
    "num_global_key_value_heads": "num_key_value_heads",
}
# What transformers' model of a family takes for granted, and mlx-lm's wants to be told.
_IMPLIED: dict[str, Config] = {
    "apertus": {"mlp_bias": False, "post_norm": False, "qk_norm": True},
    "gemma4_unified_text": {"hidden_size_per_layer_input": 0},
    "glm_moe_dsa": {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "moe_layer_freq": 1},
    "mamba2": {"intermediate_size": None},
    "minimax_m2": {"shared_intermediate_size": 0},
    "qwen3_vl_moe_text": {"norm_topk_prob": True},
}
_SIZES = ("hidden_size", "num_hidden_layers")
_ROPE_SHAPE = ("rope_theta", "partial_rotary_factor")


def normalise(config: Config) -> tuple[Config, Config]:
    """The config to give mlx-lm, and all that transformers makes of its language model."""
    config = copy.deepcopy(config)
    text = text_section(config)
    meant = _as_transformers_reads(config)
    ropes = _ropes(text, meant)
    if ropes:
        text |= _old_rope_keys(ropes, text)
        meant["rope_parameters"] = ropes
    else:
        meant.pop("rope_parameters", None)
    for key, value in {**meant, **_derived(meant)}.items():
        if key != "model_type":
            text.setdefault(key, copy.deepcopy(value))
    if "model_type" in meant:
        _respell_family(text, meant["model_type"])
    if "vocab_size" in meant:
        config.setdefault("vocab_size", text["vocab_size"])
    return config, meant


def rope_kind(rope: Config) -> str:
    return str(rope.get("rope_type") or rope.get("type") or "default")


def is_by_layer(ropes: Config) -> bool:
    return SLIDING in ropes or FULL in ropes


def _as_transformers_reads(config: Config) -> Config:
    """The language model's settings, with defaults and aliases. Empty for an unknown family."""
    text = text_section(config)
    logger = logging.getLogger("transformers")
    level = logger.level
    logger.setLevel(logging.ERROR)  # Its advice is for those who run its models.
    try:
        for section in (config, text):
            try:
                read = config_class(section).from_dict(copy.deepcopy(section))
                meant = _settings(read)
            except Exception:  # It refuses some configs that mlx-lm runs, in any manner.
                continue
            # A family's name may stand for another model there, or for another nesting.
            if all(text.get(key, size) == size for key in _SIZES if (size := meant.get(key))):
                return meant
    finally:
        logger.setLevel(level)
    return _declared_defaults(text)


def _declared_defaults(text: Config) -> Config:
    """All that can be known of a config which transformers refuses."""
    kind = config_class(text)
    if kind is None or kind.sub_configs:
        return {}
    defaults = {field.name: field.default for field in dataclasses.fields(kind)}
    known: Config = {key: x for key, x in defaults.items() if isinstance(x, int | float | str)}
    known.pop("sliding_window", None)  # Other settings decide whether it applies.
    known = {key: text.get(key, default) for key, default in known.items()}
    if "rope_parameters" in defaults and isinstance(kind.default_theta, float):
        known["rope_parameters"] = text.get("rope_parameters") or {"rope_theta": kind.default_theta}
    return known


def _settings(read: Any) -> Config:
    text = getattr(read, "text_config", None) or read
    stored = text.to_dict()
    declared = {key for key in stored if hasattr(type(text), key)} | {"layer_types"}
    settings = {key: value for key, value in stored.items() if key in declared}
    settings |= {alias: stored[key] for alias, key in text.attribute_map.items() if key in stored}
    settings |= {key: stored[alias] for alias, key in text.attribute_map.items() if alias in stored}
    if hasattr(read, "tie_word_embeddings"):
        settings["tie_word_embeddings"] = read.tie_word_embeddings
    if "hybrid_layer_pattern" in stored:  # MiMo's own list of layer types, which it passes over
        del settings["layer_types"]
    return settings


def _ropes(text: Config, meant: Config) -> Config:
    """The RoPE settings in one dict, or in one for each type of layer."""
    stated = text.get("rope_parameters") or {}
    ropes = meant.get("rope_parameters") or stated
    if not isinstance(ropes, dict) or not isinstance(stated, dict):
        return {}
    if not ropes or is_by_layer(ropes):
        # Where the bases differ by layer, mlx-lm's files read the old spelling as it was meant.
        return ropes if stated or "rope_theta" not in text else {}
    # transformers drops what is stated in one spelling if it has a value, or a default, in the
    # other: the base of a config to which its user has added `rope_scaling`, for one.
    if text.get("rope_scaling"):
        ropes = {key: ropes[key] for key in ropes if key not in stated} | text["rope_scaling"]
    elif "rope_scaling" in text and not stated:
        ropes = {key: ropes[key] for key in _ROPE_SHAPE if key in ropes}
    for source in (text, stated, text.get("rope_scaling") or {}):
        ropes = ropes | {key: source[key] for key in _ROPE_SHAPE if source.get(key) is not None}
    return ropes


def _old_rope_keys(ropes: Config, text: Config) -> Config:
    rope = (ropes.get(FULL) or {}) if is_by_layer(ropes) else ropes
    keys = {key: rope[key] for key in _ROPE_SHAPE if key in rope}
    kind = rope_kind(rope)
    if kind != "default":
        keys["rope_scaling"] = {**rope, "type": kind}
    elif "rope_scaling" not in text:
        keys["rope_scaling"] = None
    if not is_by_layer(ropes):
        return keys | {"rope_parameters": dict(ropes)}
    base = (ropes.get(SLIDING) or {}).get("rope_theta")
    if base:
        keys |= {"rope_local_base_freq": base, "swa_rope_theta": base}
    # Under the old keys some families keep a list, with a value for each layer.
    return {key: value for key, value in keys.items() if not isinstance(text.get(key), list)}


def _derived(meant: Config) -> Config:
    """What transformers' models work out for themselves."""
    derived: Config = {}
    kinds = meant.get("layer_types") or []
    if FULL in kinds and len(set(kinds)) > 1:
        period = kinds.index(FULL) + 1
        derived |= {"sliding_window_pattern": period, "full_attention_interval": period}
    width = meant.get("hidden_size")
    heads = meant.get("num_attention_heads")
    if isinstance(width, int) and isinstance(heads, int) and heads:
        derived["head_dim"] = width // heads
    return {key: value for key, value in derived.items() if meant.get(key) is None}


def _respell_family(text: Config, family: str) -> None:
    for old_name, name in _OLD_NAMES.items():
        if name in text:
            text.setdefault(old_name, text[name])
    kinds = text.get("layer_types") or []
    for key, value in _IMPLIED.get(family, {}).items():
        text.setdefault(key, value)
    if family == "granitemoehybrid":
        old = {"linear_attention": "mamba", FULL: "attention"}
        text["layer_types"] = [old.get(kind, kind) for kind in kinds]
        text["position_embedding_type"] = text["position_embedding_type"] or "nope"
    if family == "deepseek_v2" and not text.get("rope_scaling"):
        text["rope_scaling"] = {"factor": 1.0}
    if family == "exaone4":
        pattern = "".join("L" if kind == SLIDING else "G" for kind in kinds)
        text["sliding_window_pattern"] = pattern if "L" in pattern else None
    for layer in (text.get("per_layer_config") or {}).values():  # Gemma 4's full layers
        for old_name, name in _FULL_LAYER_NAMES.items():
            if name in layer:
                text.setdefault(old_name, layer[name])
