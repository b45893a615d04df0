"""Makes a built model keep to its config, where mlx-lm's file for it does not."""

import math
from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any

import mlx.core as mx
from mlx.nn.layers.positional_encoding import RoPE
from mlx_lm.models import rope_utils
from mlx_lm.models.base import create_attention_mask
from mlx_lm.models.cache import KVCache, RotatingKVCache, make_prompt_cache

from mlxrt.checkpoints.checkpoint import Checkpoint
from mlxrt.checkpoints.config import Config, config_class, context_length
from mlxrt.loading import tensors
from mlxrt.loading.normalise import SLIDING, is_by_layer, rope_kind

Module = Any  # mlx-lm's models are not typed.
Call = Callable[..., Any]

# How the names of the classes that do each kind of scaling begin.
_SCALINGS: dict[str, str | tuple[str, ...]] = {
    "default": "",
    "mrope": "",
    "linear": "RoPE",
    "llama3": "Llama3",
    "yarn": ("Yarn", "DeepseekV2Yarn"),
    "dynamic": "DynamicNTK",
    "longrope": "SuScaled",
}
# These rotate neighbouring channels, which mlx-lm's longrope cannot.
_INTERLEAVED = ("deepseek_v3", "deepseek_v32", "glm4_moe_lite", "glm_moe_dsa", "llama4_text")
_ACTIVATION_KEYS = ("hidden_activation", "hidden_act", "activation_function")
_GELUS = {
    "gelu": "gelu",
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu_approx"),
}
_PLAIN_ACTIVATIONS = {*_GELUS, "silu", "swish", "relu", "relu2", "quick_gelu", "mish", "tanh"}
# Settings that transformers reads, and for which mlx-lm's file takes the default for granted.
_FIXED = {
    "deepseek_v3": ["rope_interleave"],
    "gemma3_text": [
        "attn_logit_softcapping",
        "final_logit_softcapping",
        "use_bidirectional_attention",
    ],
    "glm4_moe_lite": ["rope_interleave"],
    "gpt2": ["scale_attn_weights", "scale_attn_by_inverse_layer_idx"],
    "gpt_bigcode": ["scale_attn_weights"],
    "gpt_oss": ["swiglu_alpha", "swiglu_limit"],
    "olmoe": ["clip_qkv"],
    "qwen2_moe": ["norm_topk_prob"],
}


class Unsupported(Exception):
    """A setting that would change the logits, and that the model cannot be made to honour."""


def correct(model: Module, meant: Config, checkpoint: Checkpoint) -> None:
    """`meant` holds the language model's settings, as transformers reads them."""
    for key in _FIXED.get(meant.get("model_type", ""), ()):
        if (meant.get(key) or None) != (getattr(config_class(meant), key) or None):
            raise Unsupported(f"{key} = {meant.get(key)!r}")
    kinds = meant.get("layer_types") or [None] * len(model.layers)
    ropes = meant.get("rope_parameters") or {}
    for layer, kind in zip(model.layers, kinds, strict=False):
        rope = ropes.get(kind) if is_by_layer(ropes) else ropes
        if rope:
            for owner in layer.modules():
                if type(owner.get("rope")).__name__ not in ("NoneType", "NoPE"):
                    owner.rope = _corrected_rope(owner.rope, rope, meant)
    _correct_windows(model, meant)
    _correct_activation(model, meant)
    _correct_routing(model, checkpoint)


def _corrected_rope(built: Module, rope: Config, meant: Config) -> Module:
    kind = rope_kind(rope)
    base = rope.get("rope_theta")
    family = meant.get("model_type")
    if kind == "longrope" and (getattr(built, "traditional", False) or family in _INTERLEAVED):
        raise Unsupported("longrope RoPE scaling")
    if family == "glm":
        built.dims = int(meant["head_dim"] * rope["partial_rotary_factor"])
    if type(built) is RoPE and built.scale == 1 and built._freqs is None and base:
        if kind in ("default", "mrope") and built.base == base:
            return built
        if kind not in _SCALINGS:
            raise Unsupported(f"{kind} RoPE scaling")
        limit = meant.get("max_position_embeddings")
        built = rope_utils.initialize_rope(built.dims, base, built.traditional, rope, limit)
    if not type(built).__name__.startswith(_SCALINGS.get(kind, "")):
        raise Unsupported(f"{kind} RoPE scaling")
    if kind == "dynamic" and getattr(built, "max_position_embeddings", 0) is None:
        built.max_position_embeddings = meant["max_position_embeddings"]
    if kind == "yarn":
        if rope.get("attention_factor") is not None:
            built.mscale = rope["attention_factor"]
        if not meant["rope_parameters"].get("truncate", True):
            built._freqs = _untruncated_yarn(2 * built._freqs.size, rope)
    return built


def _untruncated_yarn(dims: int, rope: Config) -> mx.array:
    """YaRN's periods over 2 pi, with a ramp whose ends are not rounded to whole dimensions."""
    base = rope["rope_theta"]
    original = rope["original_max_position_embeddings"]

    def dimension_that_turns(times: float) -> float:
        return dims * math.log(original / (times * 2 * math.pi)) / (2 * math.log(base))

    low = max(dimension_that_turns(rope.get("beta_fast") or 32), 0)
    high = min(dimension_that_turns(rope.get("beta_slow") or 1), dims - 1)
    pairs = mx.arange(dims // 2, dtype=mx.float32)
    stretched = mx.clip((pairs - low) / (high - low), 0, 1)
    periods: mx.array = base ** (2 * pairs / dims) / (1 - stretched + stretched / rope["factor"])
    return periods


def _correct_windows(model: Module, meant: Config) -> None:
    window = meant.get("sliding_window")
    if not isinstance(window, int) or not 0 < window < context_length(meant):
        return
    kinds = meant.get("layer_types") or [SLIDING] * len(model.layers)
    windows = [window if kind == SLIDING else None for kind in kinds[: len(model.layers)]]
    if [window if getattr(x, "use_sliding", False) else None for x in model.layers] == windows:
        return
    caches = make_prompt_cache(model)
    built = [getattr(cache, "max_size", None) for cache in caches]
    if built == windows[: len(built)]:  # Layers that share another's keys have no cache.
        return
    if any(type(cache) is not KVCache for cache in caches):
        if "layer_types" in meant:
            raise Unsupported("this order of sliding and full layers")
        return
    for layer, own in zip(model.layers, windows, strict=True):
        # Attention that is written out by hand takes its mask only as an array.
        names = type(layer.self_attn).__call__.__code__.co_names
        _wrap_call(layer, partial(_masked, "scaled_dot_product_attention" not in names))
        layer.window = own
    model.make_cache = partial(_caches, model)


def _caches(model: Module) -> list[Any]:
    # Asked of the layers, since a rank of a pipeline keeps only some.
    return [RotatingKVCache(x.window) if x.window else KVCache() for x in model.layers]


def _masked(as_array: bool, call: Call, layer: Module, x: mx.array, *rest: Any, **kw: Any) -> Any:
    """A model file that knows no windows hands every layer the mask of the first."""
    *others, _, cache = *rest, *kw.values()
    mask = create_attention_mask(x, cache, window_size=layer.window, return_array=as_array)
    return call(layer, x, *others, mask, cache)


def _correct_activation(model: Module, meant: Config) -> None:
    key = next((key for key in _ACTIVATION_KEYS if meant.get(key)), "")
    stated = meant.get(key)
    usual = getattr(config_class(meant), key, None)
    is_read = any(hasattr(getattr(module, "args", None), key) for module in model.modules())
    alike = ({*_GELUS}, {"silu", "swish"}, {usual})
    differs = usual and not any({stated, usual} <= names for names in alike)
    # Any other name is a family's own word for what its file does anyway.
    if differs and not is_read and stated in _PLAIN_ACTIVATIONS:
        raise Unsupported(f"{key} = {stated!r}")
    # Some files call the exact GELU where the config names the approximation, or the reverse.
    if is_read or not (wanted := _GELUS.get(str(stated))):
        return
    for module in model.modules():
        if not type(module).__name__.endswith("MLP"):
            continue
        stock = type(module).__call__
        names = tuple(wanted if n in _GELUS.values() else n for n in stock.__code__.co_names)
        if names != stock.__code__.co_names and "nn" in names:
            _set_call(
                module, FunctionType(stock.__code__.replace(co_names=names), stock.__globals__)
            )


def _correct_routing(model: Module, checkpoint: Checkpoint) -> None:
    stored = tensors.read(checkpoint) if checkpoint.architecture == "ernie4_5_moe" else {}
    for path, module in model.named_modules():
        if type(module).__name__ == "JambaSparseMoeBlock":
            _wrap_call(module, _unnormalised_experts)
        bias = f"{path}.moe_statics.e_score_correction_bias"
        if bias in stored:
            module.gate_act.selection_bias = stored[bias].flatten()
            _wrap_call(module.gate_act, partial(_biased_choice, module.k))


def _unnormalised_experts(call: Call, block: Module, x: mx.array) -> Any:
    """Jamba weighs its chosen experts by their share of all. mlx-lm makes the weights sum to 1."""
    shares = mx.softmax(block.router(x), axis=-1, precise=True)
    return call(block, x) * mx.topk(shares, block.num_experts_per_tok).sum(-1, keepdims=True)


def _biased_choice(count: int, call: Call, activation: Module, x: mx.array) -> Any:
    """ERNIE chooses experts with a bias, which mlx-lm drops. The others' shares become zero."""
    shares = call(activation, x)
    biased = shares + activation.selection_bias
    return mx.where(biased >= mx.topk(biased, count).min(-1, keepdims=True), shares, 0)


def _wrap_call(module: Module, wrapper: Call) -> None:
    stock = type(module).__call__
    _set_call(module, lambda *args, **kwargs: wrapper(stock, *args, **kwargs))


def _set_call(module: Module, call: Call) -> None:
    stock = type(module)
    module.__class__ = type(f"Corrected{stock.__name__}", (stock,), {"__call__": call})
