"""Tiny random vision checkpoints, pictures to show them, and what mlx-vlm makes of both."""

import io
import json
import zlib

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten, tree_map_with_path
from PIL import Image
from tokenizers import Tokenizer

from tests import tiny
from tests.architectures import config_for

TEMPLATE = """\
{%- for message in messages -%}
{{ '<|im_start|>' + message.role + '\\n' }}
{%- if message.content is string %}{{ message.content }}
{%- else %}{% for part in message.content %}{{ part.text if part.type == 'text' else 'MARKER' }}
{%- endfor %}{% endif -%}
{{ '<|im_end|>\\n' }}
{%- endfor -%}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif -%}
"""

_TOWER = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "patch_size": 4}
_TOWER |= {"num_hidden_layers": 2, "image_size": 32}
_QWEN_TOWER = {"depth": 2, "hidden_size": 32, "intermediate_size": 64, "out_hidden_size": 64}
_QWEN_TOWER |= {"num_heads": 2, "patch_size": 4, "num_position_embeddings": 16}
_SECTIONS = {"mrope_section": [6, 5, 5]}
_NORMALISE = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}


def _qwen(name, text, tower):
    names = ("vision_start", "image_pad", "vision_end", "video_pad")
    return {
        "tokens": {f"{name.removesuffix('_pad')}_token": f"<|{name}|>" for name in names},
        "marker": "<|vision_start|><|image_pad|><|vision_end|>",
        "config": {
            **(text if name.startswith("qwen2") else {"text_config": text}),
            "vision_config": {"model_type": name, **_QWEN_TOWER, **tower},
        },
        "pixels": {"patch_size": 4, "min_pixels": 256, "max_pixels": 4096},
    }


def _idefics(processor, text="llama", **tower):
    tiles = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    others = ["<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *tiles]
    return {
        "tokens": {"image_token": "<image>"},
        "others": others,
        "config": {
            "text_config": _text("llama", head_dim=16) | {"model_type": text},
            "vision_config": {"model_type": "idefics3", **_TOWER, **tower},
        },
        "pixels": {
            "image_processor_type": processor,
            "size": {"longest_edge": 64},
            "max_image_size": {"longest_edge": 32},
        },
        "processor": {"image_seq_len": 16},
    }


def _pixtral(text, merge):
    return {
        "tokens": {"image_token": "[IMG]"},
        "others": ["[IMG_BREAK]", "[IMG_END]"],
        "config": {
            "text_config": text,
            "vision_config": {"model_type": "pixtral", **_TOWER, "head_dim": 16, "image_size": 64},
            "spatial_merge_size": merge,
        },
        "pixels": {
            "image_processor_type": "PixtralImageProcessor",
            "patch_size": {"height": 4, "width": 4},
            "size": {"longest_edge": 32},
        },
        "processor": {"patch_size": 4, "spatial_merge_size": merge},
    }


def _glm(name, text):
    tokens = {"image_start": "begin_of_image", "image": "image", "image_end": "end_of_image"}
    tower = {**_QWEN_TOWER, "out_hidden_size": 128, "image_size": 32}
    return {
        "tokens": {f"{key}_token": f"<|{token}|>" for key, token in tokens.items()},
        "marker": "<|begin_of_image|><|image|><|end_of_image|>",
        "config": {
            "text_config": text | {"model_type": f"{name}_text"},
            "vision_config": {"model_type": name, **tower},
        },
        "pixels": {"patch_size": 4, "size": {"shortest_edge": 256, "longest_edge": 4096}},
    }


def _llava(text, tower, processor):
    grid = {"image_grid_pinpoints": [[32, 32], [32, 64]]}
    strategy = {"vision_feature_select_strategy": "default" if "clip" in tower else "full"}
    return {
        "tokens": {"image_token": "<image>"},
        "config": {
            "text_config": _text(text, head_dim=16),
            "vision_config": {"model_type": tower, **_TOWER, "patch_size": 8},
            **grid,
            **strategy,
        },
        "pixels": {
            "image_processor_type": processor,
            "size": {"shortest_edge": 32} if "Next" in processor else {"height": 32, "width": 32},
            "crop_size": {"height": 32, "width": 32},
            **grid,
        },
        "processor": {
            "patch_size": 8,
            "num_image_tokens": 16,
            **strategy,
            "num_additional_image_tokens": int("clip" in tower),
        },
    }


def _deepseek_ocr():
    text = {"qk_nope_head_dim": 0, "qk_rope_head_dim": 0, "num_key_value_heads": 4}
    text |= {"rope_scaling": None, "q_lora_rank": None, "kv_lora_rank": None}
    return {
        # Its processor takes the first token for granted as the start of a text.
        "tokens": {"image_token": "<image>", "bos_token": tiny.SPECIAL_TOKENS[0]},
        "marker": "<image>",
        "processor": {
            "candidate_resolutions": [[1024, 1024]],
            "patch_size": 16,
            "downsample_ratio": 4,
        },
        "config": {
            "language_config": _text("deepseek_v2", **text),
            "vision_config": {"model_type": "vision", "layers": 1, "width": 1024},
            "projector_config": {"n_embed": 64},
        },
    }


def _text(architecture, **settings):
    config = config_for(architecture, **settings)
    return {"tie_word_embeddings": False, **config.get("text_config", config)}


def _families():
    gemma_tokens = {"boi_token": "<boi>", "image_token": "<soft>", "eoi_token": "<eoi>"}
    gemma3 = {"sliding_window": 12, "rope_theta": 1e6, "tie_word_embeddings": True}
    full = {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25}
    by_layer = {"full_attention": full, "sliding_attention": {"rope_theta": 1e4}}
    gemma4 = {"sliding_window": 96, "rope_parameters": by_layer, "final_logit_softcapping": 30.0}
    rope = {"rope_scaling": {"type": "default", **_SECTIONS}}
    qwen2 = _text("qwen2", hidden_size=128, rope_scaling={"type": "mrope", **_SECTIONS})
    partial = {"rope_theta": 1e4, "partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]}
    hybrid = {"rope_parameters": {"type": "default", **partial}}
    deepstack = {"deepstack_visual_indexes": [0, 1]}
    windows = {"out_hidden_size": 128, "window_size": 16, "fullatt_block_indexes": [1]}
    qwen4 = hybrid | {"indexer_n_heads": 16, "indexer_head_dim": 32, "indexer_budget": 16}
    qwen4 |= {
        "indexer_kv_heads": 1,
        "indexer_compress_ratio": 4,
        "hc_lowrank": 32,
        "output_gate_type": "sigmoid",
    }
    ngrams = {"ple_layer_ids": [1], "ple_embed_dim": 128, "heads_per_ngram": 2, "eos_token_id": 2}
    ngrams |= {"ngram_vocab_size_base": 500, "split_ngram_parts": 2}
    sparse_experts = _text("qwen3_5_moe", **qwen4) | qwen4 | ngrams
    axes = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 1.0, **_SECTIONS}
    lfm3 = {"model_type": "lfm3", "layer_types": ["conv", "full_attention"], "num_hidden_layers": 2}
    docling = {"image_processor_type": "GraniteDoclingImageProcessor", "fine_route": False}
    docling |= {"size": {"height": 32, "width": 32}, "max_patches": 2}
    return {
        "gemma3": {
            "tokens": gemma_tokens,
            "marker": "<boi>",
            "config": {
                "text_config": _text("gemma3_text", mm_tokens_per_image=16, **gemma3),
                "vision_config": {"model_type": "siglip_vision_model", **_TOWER},
            },
            "pixels": {
                "image_processor_type": "Gemma3ImageProcessor",
                "size": {"height": 32, "width": 32},
            },
            "processor": {"image_seq_length": 16},
        },
        "gemma4": {
            "tokens": gemma_tokens,
            "config": {
                "text_config": _text("gemma4_text", tie_word_embeddings=True, **gemma4),
                "vision_config": {
                    **_TOWER,
                    "num_key_value_heads": 2,
                    "head_dim": 16,
                    "position_embedding_size": 2048,
                },
            },
            "processor": {"image_processor": {"patch_size": 4, "max_soft_tokens": 70}},
        },
        "granite_docling": _idefics(
            "", "granite_docling_text", out_hidden_size=64, deepstack_visual_indexes=[0]
        )
        | {"pixels": docling, "processor": {"image_seq_len": 4}},
        "idefics3": _idefics("Idefics3ImageProcessor"),
        "lfm2_vl": {
            "tokens": {
                "image_token": "<image>",
                "image_start_token": "<|image_start|>",
                "image_end_token": "<|image_end|>",
                "image_thumbnail": "<|img_thumbnail|>",
            },
            "config": {
                "text_config": _text("lfm2", tie_word_embeddings=True),
                "vision_config": {"model_type": "siglip2_vision_model", **_TOWER, "patch_size": 16},
                "projector_hidden_size": 32,
            },
            "pixels": {"tile_size": 64, "min_image_tokens": 2, "max_image_tokens": 8},
        },
        "llava": {
            "tokens": {"image_token": "<image>"},
            "config": {
                "text_config": _text("llama", head_dim=16),
                "vision_config": {"model_type": "clip_vision_model", **_TOWER, "patch_size": 8},
            },
            "pixels": {
                "image_processor_type": "CLIPImageProcessor",
                "size": {"shortest_edge": 32},
                "crop_size": {"height": 32, "width": 32},
            },
            "processor": {
                "patch_size": 8,
                "num_additional_image_tokens": 1,
                "vision_feature_select_strategy": "default",
            },
        },
        "mistral3": _pixtral(_text("ministral3"), 2),
        "pixtral": _pixtral(_text("llama"), 1),
        "qwen2_5_vl": _qwen("qwen2_5_vl", qwen2, windows),
        "qwen2_vl": _qwen("qwen2_vl", qwen2, {"embed_dim": 32, "hidden_size": 128}),
        "qwen3_5": _qwen("qwen3_5", _text("qwen3_5", **hybrid), {}),
        "qwen3_5_moe": _qwen("qwen3_5_moe", _text("qwen3_5_moe", **hybrid), {}),
        "qwen3_vl": _qwen("qwen3_vl", _text("qwen3", **rope), deepstack),
        "qwen3_vl_moe": _qwen("qwen3_vl_moe", _text("qwen3_moe", **rope), deepstack),
        "smolvlm": _idefics("SmolVLMImageProcessor"),
        "qwen4": _qwen("qwen4", _text("qwen3_5", **qwen4) | {"model_type": "qwen4_text"}, {}),
        "qwen4_moe": _qwen("qwen4_moe", sparse_experts | {"model_type": "qwen4_moe_text"}, {}),
        "qwen4_exp": _qwen("qwen4_exp", sparse_experts | {"model_type": "qwen4_exp_text"}, {}),
        "gemma4_unified": {
            "tokens": gemma_tokens,
            "config": {
                "text_config": _text("gemma4_text", tie_word_embeddings=True, **gemma4)
                | {"model_type": "gemma4_unified_text", "hidden_size_per_layer_input": 0}
                | {
                    "attention_k_eq_v": True,
                    "num_global_key_value_heads": 1,
                    "num_kv_shared_layers": 0,
                },
                "vision_config": {"mm_embed_dim": 64, "output_proj_dims": 64},
                "audio_config": None,
            },
        },
        "glm_ocr": _glm("glm_ocr", _text("glm4", hidden_size=128, rope_parameters=axes)),
        "paddleocr_vl": {
            "tokens": {
                "image_token": "<|IMAGE_PLACEHOLDER|>",
                "vision_start_token": "<|IMAGE_START|>",
                "vision_end_token": "<|IMAGE_END|>",
            },
            "marker": "<|IMAGE_START|><|IMAGE_PLACEHOLDER|><|IMAGE_END|>",
            "config": {
                **_text("llama", hidden_size=1024, **rope),  # its projector has that width
                "hidden_act": "silu",
                "use_bias": False,
                "pad_token_id": 0,
                "vision_config": {"model_type": "paddleocr_vl", **_TOWER},
            },
            "pixels": {"patch_size": 4, "min_pixels": 256, "max_pixels": 4096},
        },
        "lfm3_vl": {
            "tokens": {"image_token": "<|image|>", "video_token": "<|video|>"},
            "config": {
                "text_config": _text("llama") | lfm3,
                "vision_config": _TOWER
                | {"num_key_value_heads": 2, "patch_size": 16}
                | {"layer_types": lfm3["layer_types"]},
                "projector_hidden_size": 32,
            },
            "pixels": {"patch_size": 4, "min_pixels": 256, "max_pixels": 4096},
        },
        "deepseekocr": _deepseek_ocr(),
        "aya_vision": {
            "tokens": {"image_token": "<|IMG_PATCH|>"},
            "others": ["<image>", "<|START_OF_IMG|>", "<|END_OF_IMG|>", "TILE_GLOBAL"],
            "marker": "<image>",
            "config": {
                "text_config": _text("cohere2", hidden_size=128, tie_word_embeddings=True),
                "vision_config": {"model_type": "siglip_vision_model", **_TOWER},
                "alignment_intermediate_size": 64,
            },
            "pixels": {
                "image_processor_type": "GotOcr2ImageProcessor",
                "size": {"height": 32, "width": 32},
            },
            "processor": {"patch_size": 8, "img_size": 32},
        },
        "llava_onevision": _llava("qwen2", "siglip_vision_model", "LlavaOnevisionImageProcessor"),
        "llava_next": _llava("llama", "clip_vision_model", "LlavaNextImageProcessor"),
        "idefics2": {
            "tokens": {"image_token": "<image>", "image_boundary_token": "<boundary>"},
            "others": ["<end_of_utterance>"],
            "config": {
                "text_config": _text("llama", head_dim=16, model_type="mistral"),
                "vision_config": {"model_type": "idefics2", **_TOWER},
                "perceiver_config": {"model_type": "idefics2", "resampler_n_latents": 8}
                | {"resampler_depth": 1, "resampler_n_heads": 4, "resampler_head_dim": 16},
            },
            "pixels": {
                "image_processor_type": "Idefics2ImageProcessor",
                "size": {"shortest_edge": 16, "longest_edge": 32},
            },
            "processor": {"image_seq_len": 8},
        },
    }


# They need what the general path does not give.
REFUSED = ("llava_next", "idefics2")
FAMILIES = [name for name in _families() if name not in REFUSED]


def write_checkpoint(folder, architecture, bits=None, **text_settings):
    from mlx_vlm import utils

    family = _families()[architecture]
    folder.mkdir(parents=True, exist_ok=True)
    ids = _write_tokenizer(folder, family)
    config = {**family["config"], **ids, "model_type": architecture, "vocab_size": 512}
    config |= {"image_token_index": ids["image_token_id"], "eos_token_id": tiny.TURN_END}
    config.get("text_config", config).update(text_settings)
    if bits:
        config["quantization"] = {"group_size": tiny.GROUP_SIZE, "bits": bits}
    for name, settings in {
        "config": config,
        "preprocessor_config": {**_NORMALISE, **family.get("pixels", {})},
        "processor_config": family.get("processor", {}),
    }.items():
        (folder / f"{name}.json").write_text(json.dumps(settings))

    package, _ = utils.get_model_and_args(config)
    config.setdefault("text_config", {})
    settings = package.ModelConfig.from_dict(config)
    sections = ["text", "vision", "perceiver", "projector"]
    settings = utils.update_module_configs(settings, package, config, sections)
    model = package.Model(settings)
    model.update(tree_map_with_path(randomised, model.parameters()))
    if architecture == "gemma3":  # mlx-vlm keeps a head of its own, and ties it as it loads.
        model.language_model.lm_head.weight = model.language_model.model.embed_tokens.weight
    if bits:
        nn.quantize(model.language_model, tiny.GROUP_SIZE, bits)
    weights = dict(tree_flatten(model.parameters()))
    mx.save_safetensors(str(folder / "model.safetensors"), weights, {"format": "mlx"})
    return folder


def _write_tokenizer(folder, family):
    tiny.write_tokenizer(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens([*family["tokens"].values(), *family.get("others", [])])
    tokenizer.add_tokens(["\n" * count for count in range(2, 5)])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    settings["extra_special_tokens"] = dict(family["tokens"])
    settings["bos_token"] = settings["extra_special_tokens"].pop("bos_token", None)
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    marker = family.get("marker", family["tokens"]["image_token"])
    (folder / "chat_template.jinja").write_text(TEMPLATE.replace("MARKER", marker))
    return {f"{name}_id": tokenizer.token_to_id(text) for name, text in family["tokens"].items()}


def randomised(path, parameter):
    if not mx.issubdtype(parameter.dtype, mx.floating):
        return parameter
    random = np.random.default_rng(zlib.crc32(path.encode()))
    return mx.array(tiny._draw(path, parameter.shape, random), mx.float32)


def picture(seed, size=(48, 40)):
    """A PNG of coloured blocks."""
    blocks = np.random.default_rng(seed).integers(0, 256, (5, 6, 3), dtype=np.uint8)
    return encoded(Image.fromarray(blocks).resize(size, Image.Resampling.NEAREST))


def encoded(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def asking(*parts):
    """A user's message of texts and images."""
    content = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image", "image": part}
        for part in parts
    ]
    return {"role": "user", "content": content}


class Reference:
    """A checkpoint run by mlx-vlm alone."""

    def __init__(self, folder):
        import mlx_vlm

        self.model, self.processor = mlx_vlm.load(str(folder), trust_remote_code=False)

    def text(self, messages):
        return self.processor.tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=True
        )

    def inputs(self, messages):
        parts = [part for m in messages if m["role"] == "user" for part in m["content"]]
        images = [Image.open(io.BytesIO(part["image"])) for part in parts if "image" in part]
        inputs = self.processor(
            text=[self.text(messages)], images=images or None, return_tensors="mlx"
        )
        return {
            name: value if isinstance(value, list) and name != "input_ids" else mx.array(value)
            for name, value in inputs.items()
            if name != "attention_mask"
        }

    def logits(self, messages, reply=()):
        """The prompt's tokens, and the logits after each of them and each of `reply`."""
        inputs = self.inputs(messages)
        prompt = inputs.pop("input_ids")[0].tolist()
        if "images" in inputs:
            inputs["pixel_values"] = inputs.pop("images")
        for name in inputs.keys() & {"mm_token_type_ids", "token_type_ids", "images_seq_mask"}:
            inputs[name] = mx.pad(mx.array(inputs[name]), [(0, 0), (0, len(reply))])
        # Qwen's language models would go on with the last prompt's positions.
        self.model.language_model._position_ids = self.model.language_model._rope_deltas = None
        tokens = mx.array([[*prompt, *reply]])
        output = self.model(tokens, inputs.pop("pixel_values", None), mask=None, **inputs)
        return prompt, np.array(output.logits[0].astype(mx.float32))
