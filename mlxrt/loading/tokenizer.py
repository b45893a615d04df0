"""A checkpoint's tokenizer."""

from typing import Any

from huggingface_hub.errors import StrictDataclassError
from mlx_lm import utils as mlx_lm
from transformers import PreTrainedConfig

from mlxrt.errors import LoadError
from mlxrt.loading import config as configs
from mlxrt.loading import files
from mlxrt.loading.source import Source


def load_tokenizer(source: Source, *, trust_remote_code: bool = False) -> Any:
    """mlx-lm's `TokenizerWrapper` for the checkpoint."""
    # Given no vocabulary, transformers makes an empty tokenizer and says nothing.
    if not files.has_vocabulary(source.path):
        raise LoadError(f"{source.name} has no tokenizer: add the tokenizer.json of its base model")
    # Left as None, `trust_remote_code` would make transformers ask on the terminal.
    options = {"trust_remote_code": bool(trust_remote_code), **_processor_template(source)}
    try:
        return _load(source, options)
    except Exception as error:  # The tokenizers library raises plain Exceptions.
        if not trust_remote_code and "trust_remote_code" in str(error):
            raise configs.needs_trust(source.name, "its tokenizer") from error
        cure = "install what it needs" if isinstance(error, ImportError) else _cure(source)
        raise LoadError(
            f"cannot load the tokenizer of {source.name} ({files.one_line(error)}): {cure}"
        ) from error


def _cure(source: Source) -> str:
    """A download is blamed only for a file that cannot be read to its end."""
    try:
        for name in ("tokenizer.json", "tokenizer_config.json"):
            files.read_json(source.path / name)
    except LoadError:
        return "fetch it again"
    return "use the tokenizer files of its base model, or another conversion"


def _load(source: Source, options: dict[str, Any]) -> Any:
    end_tokens = source.generation_config.get("eos_token_id") or source.config.get("eos_token_id")
    try:
        return mlx_lm.load_tokenizer(source.path, options, end_tokens)
    except (StrictDataclassError, TypeError):
        # transformers refuses some model configs that mlx-lm runs. The tokenizer needs none.
        options = {**options, "config": PreTrainedConfig()}
        return mlx_lm.load_tokenizer(source.path, options, end_tokens)


def _processor_template(source: Source) -> dict[str, Any]:
    """Older vision checkpoints keep their chat template where only a processor looks."""
    template = files.read_json(source.path / "chat_template.json").get("chat_template")
    if not template or (source.path / "chat_template.jinja").exists():
        return {}
    has_own = files.read_json(source.path / "tokenizer_config.json").get("chat_template")
    return {} if has_own else {"chat_template": template}
