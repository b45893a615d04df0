"""What a checkpoint's config.json says, in its many spellings."""

from contextlib import suppress
from typing import Any, TypeGuard, cast

from mlxrt.checkpoints import vlm
from mlxrt.errors import LoadError
from mlxrt.system.extras import how_to_install

Config = dict[str, Any]

_TEXT_SECTIONS = ("text_config", "language_config", "llm_config")
_QWEN4 = ("qwen4", "qwen4_moe", "qwen4_exp")
# Saves of just the language model, which mlx-lm's file for the whole one reads too.
_TEXT_SAVES = {"qwen3_5_text": "qwen3_5", "qwen3_5_moe_text": "qwen3_5_moe"}
_CONTEXT_KEYS = (
    "max_position_embeddings",
    "n_positions",
    "n_ctx",
    "max_sequence_length",
    "max_seq_len",
    "max_context_length",
    "context_length",
    "seq_length",
    "model_max_length",
    "block_size",
)
# The values of `quant_method` that mlx-lm reads, each for some families or variants.
_READ_LAYOUTS = ("awq", "bitnet", "compressed-tensors", "fp8", "modelopt", "mxfp4", "mxfp8")
# For models that state no limit, such as purely recurrent ones.
_DEFAULT_CONTEXT = 32768


def text_section(config: Config) -> Config:
    """The language model's settings, which multimodal checkpoints nest."""
    sections = (config.get(key) for key in _TEXT_SECTIONS)
    return next((section for section in sections if isinstance(section, dict)), config)


# Vision models that run it otherwise than it runs alone. PaliGemma reads a prompt both ways.
_CHANGE_THEIR_LANGUAGE_MODEL = ("paligemma", "plamo2vl")


def is_qwen4(config: Config) -> bool:
    """We have our own file for it."""
    return str(config.get("model_type")).removesuffix("_text") in _QWEN4


def mlx_lm_classes(config: Config) -> tuple[type, type] | None:
    """mlx-lm's model and its arguments, if it has a file for this config."""
    from mlx_lm.utils import _get_classes

    family = config.get("model_type")
    for name in (family, _TEXT_SAVES.get(str(family))):
        # One model file exits on import when a package that it needs is missing.
        with suppress(KeyError, ValueError, TypeError, AttributeError, SystemExit):
            return cast(tuple[type, type], _get_classes({**config, "model_type": name}))
    return None


def is_supported(config: Config) -> bool:
    """Whether it runs without mlx-vlm."""
    return is_qwen4(config) or mlx_lm_classes(config) is not None


def wraps_language_model(config: Config) -> bool:
    """Whether this is a vision model that mlx-lm lacks, around a language model that it has."""
    if "model_file" in config or "vision_config" not in config:
        return False
    if config.get("model_type") in _CHANGE_THEIR_LANGUAGE_MODEL:
        return False
    return not is_supported(config) and is_supported(text_section(config))


def check_loadable(name: str, config: Config, *, trust_remote_code: bool) -> None:
    if config.get("model_file") is not None:
        if not trust_remote_code:
            raise needs_trust(name, repr(config["model_file"]))
    elif not (is_supported(config) or wraps_language_model(config) or vlm.has_family(config)):
        lacking = f"{name} has the architecture {config.get('model_type')!r}, which"
        if not vlm.is_installed():
            raise LoadError(
                f"{lacking} mlx-lm lacks and mlx-vlm may have: {how_to_install('vision')}"
            )
        raise LoadError(
            f"{lacking} neither the installed mlx-lm nor mlx-vlm can run: choose another model, "
            "or upgrade mlxrt"
        )


def foreign_layout(config: Config) -> str | None:
    """The method that the weights were quantised by, unless MLX did it."""
    if config.get("quantization"):
        return None
    found = config.get("quantization_config") or text_section(config).get("quantization_config")
    method = found.get("quant_method") if isinstance(found, dict) else None
    return str(method) if method else None


def check_layout(name: str, config: Config) -> None:
    layout = foreign_layout(config)
    if layout and layout not in _READ_LAYOUTS and config.get("model_file") is None:
        raise unreadable_layout(name, layout)


def unreadable_layout(name: str, layout: str, detail: str = "") -> LoadError:
    return LoadError(
        f"{name} is quantised with {layout}, in a layout that mlxrt cannot run{detail}: use an MLX "
        "build, such as mlx-community's, or convert the unquantised model with mlx_lm.convert"
    )


def needs_trust(name: str, code: str) -> LoadError:
    return LoadError(
        f"{name} needs to run its own code ({code}): read it, and if you trust it pass "
        "trust_remote_code=True (--trust-remote-code)"
    )


def context_length(config: Config) -> int:
    text = text_section(config)
    values = (section.get(key) for section in (text, config) for key in _CONTEXT_KEYS)
    stated = next((int(value) for value in values if _is_positive(value)), None)
    length = stated or _usual_context(text)
    rope = text.get("rope_scaling") or text.get("rope_parameters")
    if not isinstance(rope, dict) or not _is_positive(factor := rope.get("factor")):
        return length
    # Users add these two to a config to stretch it. Checkpoints that come with another kind of
    # scaling already state the stretched length.
    kind = rope.get("rope_type") or rope.get("type")
    original = rope.get("original_max_position_embeddings")
    if kind == "yarn" and _is_positive(original):
        return max(length, int(original * factor))
    return max(length, int(length * factor)) if kind == "dynamic" else length


def quantization(config: Config) -> str | None:
    """A short label, such as "4-bit" or "mxfp4"."""
    keys = ("quantization", "quantization_config")
    found = (section.get(key) for key in keys for section in (config, text_section(config)))
    settings = next((value for value in found if value and isinstance(value, dict)), None)
    if settings is None:
        return None
    method = settings.get("mode") or settings.get("quant_method") or "affine"
    return f"{settings.get('bits')}-bit" if method == "affine" else str(method)


def config_class(section: Config) -> Any:
    """transformers' class for a config, or None."""
    from transformers import CONFIG_MAPPING

    family = section.get("model_type")
    return CONFIG_MAPPING[family] if isinstance(family, str) and family in CONFIG_MAPPING else None


def _usual_context(text: Config) -> int:
    """Configs omit values that equal transformers' defaults."""
    usual = getattr(config_class(text), _CONTEXT_KEYS[0], None)
    return int(usual) if _is_positive(usual) else _DEFAULT_CONTEXT


def _is_positive(value: object) -> TypeGuard[float]:
    return isinstance(value, int | float) and 1 <= value < 2**31
