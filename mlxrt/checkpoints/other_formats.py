"""What to tell someone who brings a GGUF model, or one of Ollama's names."""

import re
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import quote

from huggingface_hub import constants

from mlxrt.errors import LoadError

_OLLAMA_NAME = re.compile(r"[\w.-]+(/[\w.-]+)*:[\w.-]+")
_GGUF_BUILD = re.compile(r"([-_.:](ud-)?(gguf|latest|i?q\d\w*|b?fp?(16|32)|\d+-of-\d+))+$", re.I)


def holds_gguf(file_names: Iterable[str]) -> bool:
    return any(name.lower().endswith(".gguf") for name in file_names)


def refuse(name: str) -> None:
    """Raise if this name, which is no folder, means such a model."""
    if holds_gguf([name.partition("?")[0]]):
        raise gguf_error(name)
    if _OLLAMA_NAME.fullmatch(name):
        cause = "is a name of Ollama's, whose models are GGUF"
        raise LoadError(f"{name} {cause}. {_how_to_get(name, None)}")


def gguf_error(name: str, original: str | list[str] | None = None) -> LoadError:
    """`original` is the model that it was made from, if its card says."""
    if isinstance(original, list):
        original = original[0] if len(original) == 1 else None
    return LoadError(f"{name} is a GGUF model. {_how_to_get(name, original)}")


def _how_to_get(name: str, original: str | None) -> str:
    model = _GGUF_BUILD.sub("", Path(original or name.partition("?")[0]).name).replace(":", "-")
    return (
        f"mlxrt runs MLX builds: find one at {constants.ENDPOINT}/models?library=mlx&search="
        f"{quote(model)} and pull it, or make one from the original with "
        f"`mlxrt pull {original or 'OWNER/NAME'} --bits 4`"
    )
