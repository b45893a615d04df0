"""A checkpoint's tokenizer."""

import inspect
from typing import Any

from huggingface_hub.errors import StrictDataclassError
from mlx_lm import tokenizer_utils
from transformers import PreTrainedConfig

from mlxrt.checkpoints import config as configs
from mlxrt.checkpoints import files
from mlxrt.checkpoints.checkpoint import Checkpoint
from mlxrt.checkpoints.keys import KnownKeys
from mlxrt.errors import LoadError

KEYS = KnownKeys(
    # transformers builds the tokenizer from most of these, and we use what it has built.
    honoured=(
        *("add_bos_token", "add_prefix_space", "added_tokens_decoder", "legacy", "unk_id"),
        *("additional_special_tokens", "extra_special_tokens", "model_specific_special_tokens"),
        *("chat_template", "fix_mistral_regex", "post_processor", "special_tokens_pattern"),
        *("tokenizer_class", "init_inputs", "sp_model_kwargs", "merges", "merges_file", "vocab"),
        *("vocab_file", "tokenizer_file", "backend", "_spm_precompiled_charsmap"),
        # Control tokens in a message are always text.
        *("sanitize_control_tokens", "chat_control_tokens"),
    ),
    inert=(
        # A prompt is never padded, cut or ended, and a reply is given as it was written.
        *("padding", "padding_side", "pad_to_multiple_of", "tokenizer_padding", "_json_padding"),
        *("truncation", "truncation_side", "tokenizer_truncation", "_json_truncation"),
        *("max_len", "max_length", "max_target_length", "model_max_length", "add_eos_token"),
        *("clean_up_tokenization_spaces", "response_schema", "response_template"),
        "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output",
        *("model_input_names", "token_type_ids_pattern", "token_type_ids_include_special_tokens"),
        *("processor_class", "name_or_path", "files_loaded", "verbose"),
    ),
    refused={"split_special_tokens": (False,)},
)
_MISTRALS = ("mistral", "mistral3", "ministral", "pixtral", "voxtral")


def load_tokenizer(
    checkpoint: Checkpoint, *, trust_remote_code: bool = False, chat_template: str | None = None
) -> Any:
    """mlx-lm's `TokenizerWrapper` for the checkpoint. `chat_template` replaces its own."""
    # Given no vocabulary, transformers makes an empty tokenizer and says nothing.
    if not files.has_vocabulary(checkpoint.path):
        raise LoadError(
            f"{checkpoint.name} has no tokenizer: add the tokenizer.json of its base model"
        )
    # Left as None, `trust_remote_code` would make transformers ask on the terminal.
    options = {"trust_remote_code": bool(trust_remote_code), **_processor_template(checkpoint)}
    if chat_template is not None:
        options["chat_template"] = chat_template
    if checkpoint.architecture in _MISTRALS:
        options["fix_mistral_regex"] = _is_tekken(checkpoint)
    try:
        tokenizer = _load(checkpoint, options)
    except Exception as error:  # The tokenizers library raises plain Exceptions.
        if not trust_remote_code and "trust_remote_code" in str(error):
            raise configs.needs_trust(checkpoint.name, "its tokenizer") from error
        cure = "install what it needs" if isinstance(error, ImportError) else _cure(checkpoint)
        raise LoadError(
            f"cannot load the tokenizer of {checkpoint.name} ({files.one_line(error)}): {cure}"
        ) from error
    if checkpoint.task == "generate":
        _apply_settings(checkpoint, tokenizer._tokenizer)
    return tokenizer


def _is_tekken(checkpoint: Checkpoint) -> bool:
    """transformers would give Mistral's pattern to any large tokenizer on its architecture."""
    file = checkpoint.path / "tokenizer.json"
    return file.is_file() and b'"[INST]"' in file.read_bytes()


def _apply_settings(checkpoint: Checkpoint, tokenizer: Any) -> None:
    settings = files.read_json(checkpoint.path / "tokenizer_config.json")
    # Other keys are arguments of the tokenizer's own class.
    known = {key: value for key, value in settings.items() if key in KEYS}
    KEYS.check(known, f"the tokenizer of {checkpoint.name}", "use another conversion")
    # transformers drops `add_bos_token`, and Gemma 4 leaves its BOS to the chat template.
    needs_bos = settings.get("add_bos_token") is True or checkpoint.architecture.startswith("gemma")
    bos = tokenizer.bos_token_id
    if needs_bos and bos is not None and tokenizer.encode("a")[:1] != [bos]:
        tokenizer.add_bos_token = True


def _cure(checkpoint: Checkpoint) -> str:
    """A download is blamed only for a file that cannot be read to its end."""
    try:
        for name in ("tokenizer.json", "tokenizer_config.json"):
            files.read_json(checkpoint.path / name)
    except LoadError:
        return "fetch it again"
    return "use the tokenizer files of its base model, or another conversion"


def _load(checkpoint: Checkpoint, options: dict[str, Any]) -> Any:
    end_tokens = checkpoint.generation_config.get("eos_token_id") or checkpoint.config.get(
        "eos_token_id"
    )
    # mlx-lm's `load_tokenizer` would import a model file that may end the process.
    classes = configs.mlx_lm_classes(checkpoint.config)
    defaults = getattr(classes and inspect.getmodule(classes[0]), "TOKENIZER_DEFAULTS", None)
    try:
        return tokenizer_utils.load(checkpoint.path, options, end_tokens, defaults=defaults)
    except (StrictDataclassError, TypeError):
        # transformers refuses some model configs that mlx-lm runs. The tokenizer needs none.
        options = {**options, "config": PreTrainedConfig()}
        return tokenizer_utils.load(checkpoint.path, options, end_tokens, defaults=defaults)


def _processor_template(checkpoint: Checkpoint) -> dict[str, Any]:
    """Older vision checkpoints, and Qwen4's, keep their template where only a processor looks."""
    template = files.read_json(checkpoint.path / "chat_template.json").get("chat_template")
    aside = checkpoint.path / files.TEMPLATE_ASIDE
    if not template and aside.is_file():
        template = aside.read_text("utf-8")
    if not template or (checkpoint.path / "chat_template.jinja").exists():
        return {}
    has_own = files.read_json(checkpoint.path / "tokenizer_config.json").get("chat_template")
    return {} if has_own else {"chat_template": template}
