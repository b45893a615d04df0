"""Tiny random checkpoints of the families that only mlx-vlm has."""

import dataclasses
import importlib
import json
from pathlib import Path

import mlx.core as mx
from mlx.utils import tree_flatten, tree_map_with_path

from mlxrt.checkpoints.config import is_supported
from tests import architectures, tiny
from tests.vision.seeing import randomised

SIZES = {
    **architectures.SHARED,
    **dict.fromkeys(("num_hidden_layers", "num_layers", "n_layers"), 4),
    **dict.fromkeys(("head_dim", "v_head_dim", "index_head_dim"), 32),
    **dict.fromkeys(("hidden_size", "d_model", "dim"), 128),
    "index_n_heads": 32,
    "index_topk": 16,
    "pad_token_id": 0,
    "bos_token_id": 1,
}
TOWER = {
    **dict.fromkeys(("depth", "num_hidden_layers", "num_layers", "layers"), 1),
    **dict.fromkeys(("num_heads", "num_attention_heads", "num_key_value_heads"), 2),
    **dict.fromkeys(("hidden_size", "embed_dim", "intermediate_size", "width"), 32),
    "out_hidden_size": 128,
}
ALTERNATING = {"layer_types": ["sliding_attention", "full_attention"] * 2}
LATENT = {"num_key_value_heads": 4}
DIFFERENCES = {
    "deepseek_v4": {
        "num_key_value_heads": 1,
        "qk_rope_head_dim": 16,
        "compress_ratios": [0, 4, 128, 0],
        "num_hash_layers": 1,
        "o_groups": 2,
        "o_lora_rank": 16,
    },
    "ernie5_5_moe": {"o_groups": 2},
    "glm5_next": {
        **LATENT,
        "head_dim": 0,
        "qk_nope_head_dim": 32,
        "qk_head_dim": 32,
        "qk_rope_head_dim": 0,
        "linear_head_dim": 32,
        "linear_num_heads": 2,
        "index_kpool": 4,
        "linear_attn_config": {"num_heads": 2, "head_dim": 32, "short_conv_kernel_size": 4},
    },
    # Left out, they would be transformers' defaults here and a published model's in mlx-vlm.
    "granite_vision": {
        "embedding_multiplier": 12.0,
        "attention_multiplier": 0.1,
        "residual_multiplier": 0.22,
        "logits_scaling": 8.0,
        "tie_word_embeddings": True,
    },
    "klear": {"attention_bias": False, "mlp_only_layers": [], "norm_topk_prob": True},
    "kolibri1": ALTERNATING,
    "lfm3": {"layer_types": ["conv", "full_attention", "conv", "sliding_attention"]},
    "moondream3": LATENT,
    "step3p7": {"num_attention_groups": 2},
}


def candidates():
    """mlx-vlm's packages that mlx-lm lacks, and that have a file for a language model."""
    from mlx_vlm import models

    files = Path(models.__file__).parent.glob("*/language.py")
    names = sorted(file.parent.name for file in files)
    return [name for name in names if not is_supported({"model_type": name})]


def _shrunk(kind, sizes):
    declared = {field.name: field for field in dataclasses.fields(kind)}
    values = {name: size for name, size in sizes.items() if name in declared}
    default = getattr(declared.get("model_type"), "default", None)
    return values | ({"model_type": default} if isinstance(default, str) else {})


def config_for(family):
    package = importlib.import_module(f"mlx_vlm.models.{family}")
    own = dict(DIFFERENCES.get(family, {}))
    outer, tower = own.pop("outer", {}), own.pop("tower", {})
    nested = {field.name for field in dataclasses.fields(package.ModelConfig)}
    config = _shrunk(package.ModelConfig, SIZES)
    if "text_config" in nested:
        text = {"model_type": family} | _shrunk(package.TextConfig, SIZES) | own
        config |= {"text_config": text}
    else:
        config |= own
    if "vision_config" in nested and hasattr(package, "VisionConfig"):
        config["vision_config"] = {"model_type": family} | _shrunk(package.VisionConfig, TOWER)
        config["vision_config"] |= tower
    config |= {"model_type": family, "eos_token_id": tiny.TURN_END} | outer
    return json.loads(json.dumps(config))


def build(config):
    from mlx_vlm import utils

    config = json.loads(json.dumps(config))
    package, _ = utils.get_model_and_args(config)
    for section in ("text_config", "vision_config"):
        config.setdefault(section, {})
    settings = package.ModelConfig.from_dict(config)
    return package.Model(utils.update_module_configs(settings, package, config, ["text", "vision"]))


def write_checkpoint(folder, family):
    folder.mkdir(parents=True, exist_ok=True)
    config = config_for(family)
    model = build(config)
    if sum(array.size for _, array in tree_flatten(model.parameters())) > 60_000_000:
        raise ValueError("it is not tiny")
    model.update(tree_map_with_path(randomised, model.parameters()))
    weights = dict(tree_flatten(model.parameters()))
    mx.save_safetensors(str(folder / "model.safetensors"), weights, {"format": "mlx"})
    (folder / "config.json").write_text(json.dumps(config))
    tiny.write_tokenizer(folder)
    return folder
