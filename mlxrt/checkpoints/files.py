"""The files of a checkpoint, read without loading any weights."""

import hashlib
import json
import math
import re
from collections.abc import Collection
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open

from mlxrt.errors import LoadError

WEIGHTS = "model*.safetensors"
SINGLE_FILE = "model.safetensors"
INDEX = "model.safetensors.index.json"
VOCABULARIES = ("tokenizer.json", "*.model", "*.tiktoken", "vocab.json", "vocab.txt")
SETTINGS = ("*.json", "*.jinja", "*.py", "merges.txt", *VOCABULARIES)
TEMPLATE_ASIDE = "tokenizer-compat/chat_template.jinja"
ADAPTER_CONFIG = "adapter_config.json"
MLX_ADAPTER = "adapters.safetensors"
PEFT_ADAPTER = "adapter_model.safetensors"
ADAPTER_WEIGHTS = (MLX_ADAPTER, PEFT_ADAPTER)

_TRAINING_LOGS = ("trainer_state.json", "*_results.json")
_SHARD = re.compile(r"-of-(\d+)\.")
_BITS = re.compile(r"\d+")
_HASHED_WHOLE = 32 << 20
_SAMPLE = 1 << 20


class Tensor(NamedTuple):
    dtype: str
    size: int
    nbytes: int
    file: Path
    shape: tuple[int, ...]
    offset: int  # of its data in the file


def read_json(path: Path) -> dict[str, Any]:
    """A JSON object, or an empty one if there is no such file."""
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:
        raise LoadError(f"cannot read {path} ({error}); {_repair(path)}") from error
    if not isinstance(content, dict):
        raise LoadError(f"{path} is not a JSON object; {_repair(path)}")
    return content


def weight_map(index: dict[str, Any]) -> dict[str, str]:
    """The file that an index gives for each tensor."""
    entries = index.get("weight_map")
    return {key: str(name) for key, name in entries.items()} if isinstance(entries, dict) else {}


def weight_names(present: Collection[str], index: dict[str, Any]) -> list[str]:
    """The files that hold the weights, in a folder or repository that has these names."""
    listed = {name for name in weight_map(index).values() if name.endswith(".safetensors")}
    # Converted checkpoints often keep their original's index, which names none of their files.
    if listed.intersection(present):
        return sorted(listed)
    names = sorted(name for name in present if "/" not in name and fnmatchcase(name, WEIGHTS))
    # Whoever saves shards writes an index, so without one they are left from an earlier save.
    if SINGLE_FILE in names:
        return [name for name in names if not _SHARD.search(name)]
    return names


def weight_files(folder: Path) -> list[Path]:
    """Those that the checkpoint needs, whether or not they are all there."""
    found = (*folder.glob("*.safetensors"), *folder.glob("*/*.safetensors"))
    present = [file.relative_to(folder).as_posix() for file in found if file.is_file()]
    return [folder / name for name in weight_names(present, read_json(folder / INDEX))]


def adapter_weights(folder: Path) -> Path | None:
    if not (folder / ADAPTER_CONFIG).is_file():
        return None
    return next((folder / name for name in ADAPTER_WEIGHTS if (folder / name).is_file()), None)


def is_setting(name: str) -> bool:
    """Whether a model needs this file of its repository, beside the weights."""
    if "/" in name:
        return name.startswith("additional_chat_templates/")
    is_log = any(fnmatchcase(name, pattern) for pattern in _TRAINING_LOGS)
    return not is_log and any(fnmatchcase(name, pattern) for pattern in SETTINGS)


def has_vocabulary(folder: Path) -> bool:
    return any(file.is_file() for pattern in VOCABULARIES for file in folder.glob(pattern))


def has_every_shard(folder: Path) -> bool:
    needed = weight_files(folder)
    totals = [int(found[1]) for file in needed if (found := _SHARD.search(file.name))]
    return len(needed) >= min(totals, default=1) and all(file.is_file() for file in needed)


def why_no_model(names: Collection[str]) -> str:
    """Completes a sentence about a folder or repository that holds only these files."""
    if ADAPTER_CONFIG in names:
        return "is an adapter: load its base model, and pass this as adapter= (--adapter-path)"
    if "config.json" not in names:
        return "has no config.json: give the folder or hub id of a language model"
    return f"has no {WEIGHTS}: use an MLX build, or save it as safetensors with transformers"


def read_tensors(path: Path) -> dict[str, Tensor]:
    """The header of a safetensors file, checked against the file's length."""
    try:
        # Python's own error says better why a file cannot be opened.
        with path.open("rb"), safe_open(path, "numpy") as file:
            tensors = {}
            end = path.stat().st_size
            for name in reversed(file.offset_keys()):  # the format allows no gaps
                tensors[name] = _described(file.get_slice(name), path, end)
                end = tensors[name].offset
    except OSError as error:
        raise LoadError(f"cannot read {path}: {error.strerror}") from error
    except SafetensorError as error:
        raise LoadError(f"{path} is cut off or damaged; {_repair(path)}") from error
    return dict(reversed(tensors.items()))


def _described(entry: Any, path: Path, end: int) -> Tensor:
    dtype = entry.get_dtype()
    size = math.prod(entry.get_shape())
    bits = int(found[0]) if (found := _BITS.search(dtype)) else 8  # as in BF16, F8_E4M3 and BOOL
    nbytes = size * bits // 8
    return Tensor(dtype, size, nbytes, path, tuple(entry.get_shape()), end - nbytes)


def identity(path: Path) -> str:
    """Changes when the file's content does, without reading all of a large file."""
    blob = path.resolve()
    if re.fullmatch("[0-9a-f]{64}", blob.name):
        return blob.name  # The hub's cache names large files by their SHA-256.
    status = blob.stat()
    with blob.open("rb") as file:
        if status.st_size <= _HASHED_WHOLE:
            return hashlib.file_digest(file, "sha256").hexdigest()
        digest = hashlib.sha256(file.read(_SAMPLE))
        file.seek(status.st_size // 2)
        digest.update(file.read(_SAMPLE))
    return f"{digest.hexdigest()}-{status.st_size}-{status.st_mtime_ns}"


def one_line(error: BaseException, limit: int = 240) -> str:
    """Another library's error, fit to quote inside one of ours."""
    text = " ".join(str(error).split()) or type(error).__name__
    if isinstance(error, KeyError):
        text = f"{text} is missing"
    return text if len(text) <= limit else f"{text[:limit]}..."


def _repair(path: Path) -> str:
    repository = path.parent.parent.parent
    if repository.name.startswith("models--"):
        return f"delete {repository} to download it again"
    return "fetch it again (in a git clone, with `git lfs pull`)"
