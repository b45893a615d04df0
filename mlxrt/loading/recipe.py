"""Whether a checkpoint embeds or reranks, and how, by its sentence-transformers files."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from mlxrt.errors import LoadError
from mlxrt.loading import config as configs
from mlxrt.loading import files

ENCODERS = ("bert", "roberta", "xlm-roberta", "modernbert")
# Conversions drop the pooling's folder. Only these families always pool in one way.
DECODERS = {"qwen3": "lasttoken", "gemma3_text": "mean"}
MODULE_SETTINGS = re.compile(r"\d+_\w+/config\.json")
MODULE_WEIGHTS = re.compile(r"\d+_Dense/model\.safetensors")

_POOLINGS = ("cls", "mean", "max", "lasttoken")
_POOLING_SWITCH = re.compile(r"pooling_mode_(\w+?)(_tokens?)?")
_KNOWN_MODULES = ("Transformer", "Pooling", "Dense", "Normalize", "LogitScore")


class Dense(NamedTuple):
    """A projection after the pooling."""

    weights: Path
    tanh: bool


@dataclass(frozen=True)
class Recipe:
    """A reranker has only the first two."""

    max_tokens: int
    lowercase: bool
    pooling: str = ""
    dense: tuple[Dense, ...] = ()
    normalize: bool = False
    prompts: tuple[tuple[str, str], ...] = ()
    default_prompt: str | None = None


def task_of(folder: Path, config: configs.Config) -> str:
    """One of "generate", "embed" and "rerank"."""
    family, modules = config.get("model_type"), [kind for kind, _ in _modules(folder)]
    classes = " ".join(map(str, config.get("architectures") or ()))
    if "Pooling" in modules:
        return "embed"
    if family in ENCODERS and classes.endswith("ForSequenceClassification"):
        return "rerank"
    if family in ENCODERS and classes.endswith("Model"):
        return "embed"
    if family == "gemma3_text" and config.get("use_bidirectional_attention"):
        return "embed"
    if family == "qwen3":  # Their configs are a chat model's, so a conversion has only its name.
        name = (folder.parents[1] if folder.parent.name == "snapshots" else folder).name.lower()
        if "LogitScore" in modules or "qwen3-reranker" in name:
            return "rerank"
        if "qwen3-embedding" in name:
            return "embed"
    return "generate"


def lacks_files(folder: Path) -> bool:
    """Whether it is an encoder that was fetched without its pooling, as transformers does."""
    config = files.read_json(folder / "config.json")
    is_embedder = config.get("model_type") in ENCODERS and task_of(folder, config) == "embed"
    return is_embedder and not _settings_of("Pooling", folder)


def read(name: str, folder: Path, config: configs.Config) -> Recipe:
    """Refuses, by name, whatever would give other numbers than the checkpoint's makers get."""
    family, modules = str(config.get("model_type")), _modules(folder)
    if family not in (*ENCODERS, *DECODERS):
        raise LoadError(
            f"{name} has the architecture {family!r}, and mlxrt embeds and reranks only with "
            f"these: {', '.join((*ENCODERS, *DECODERS))}"
        )
    if (positions := config.get("position_embedding_type", "absolute")) != "absolute":
        _refuse_unless(family == "modernbert", name, f"{positions} position embeddings")
    for kind, _ in modules:
        _refuse_unless(kind in _KNOWN_MODULES, name, f"a {kind} module")
    settings = files.read_json(folder / "sentence_bert_config.json")
    limit, lowercase = max_tokens(folder, config), bool(settings.get("do_lower_case"))
    if task_of(folder, config) == "rerank":
        labels = len(config.get("id2label") or "1")
        _refuse_unless(family in DECODERS or labels == 1, name, f"{labels} labels, not one score")
        return Recipe(limit, lowercase)

    model = files.read_json(folder / "config_sentence_transformers.json")
    prompts, pooling = model.get("prompts") or {}, _settings_of("Pooling", folder)
    if not pooling and family in ENCODERS:
        raise LoadError(
            f"{name} does not say how its vectors are pooled: use the original checkpoint, or "
            "copy its modules.json and 1_Pooling/config.json here"
        )
    modes = _pooling_modes(pooling) if pooling else [DECODERS[family]]
    _refuse_unless(len(modes) == 1 and modes[0] in _POOLINGS, name, f"{' + '.join(modes)} pooling")
    pools_prompts = pooling.get("include_prompt", True) or not any(prompts.values())
    _refuse_unless(pools_prompts, name, "pooling that leaves out the prompt")
    return Recipe(
        limit,
        lowercase,
        pooling=modes[0],
        dense=tuple(_dense(name, path) for kind, path in modules if kind == "Dense"),
        normalize=not modules or any(kind == "Normalize" for kind, _ in modules),
        prompts=tuple(prompts.items()),
        default_prompt=model.get("default_prompt_name"),
    )


def _modules(folder: Path) -> list[tuple[str, Path]]:
    """Each module's class and folder, in order."""
    try:
        listed = json.loads((folder / "modules.json").read_bytes())
        return [(each["type"].rpartition(".")[2], folder / each["path"]) for each in listed]
    except FileNotFoundError:
        return []
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise LoadError(f"cannot read {folder}/modules.json ({files.one_line(error)})") from error


def _settings_of(module: str, folder: Path) -> configs.Config:
    paths = [path for kind, path in _modules(folder) if kind == module]
    return files.read_json(paths[0] / "config.json") if paths else {}


def _pooling_modes(settings: configs.Config) -> list[str]:
    if stated := settings.get("pooling_mode"):
        return list(map(str, stated)) if isinstance(stated, list) else [str(stated)]
    switches = (_POOLING_SWITCH.fullmatch(key) for key, is_on in settings.items() if is_on)
    return [switch[1] for switch in switches if switch] or ["mean"]


def _dense(name: str, folder: Path) -> Dense:
    settings = files.read_json(folder / "config.json")
    activation = str(settings.get("activation_function", "Identity")).rpartition(".")[2]
    _refuse_unless(activation in ("Identity", "Tanh"), name, f"a {activation} after its pooling")
    _refuse_unless(not settings.get("use_residual"), name, "a residual after its pooling")
    return Dense(folder / "model.safetensors", activation == "Tanh")


def max_tokens(folder: Path, config: configs.Config) -> int:
    positions = configs.context_length(config)
    if "roberta" in str(config.get("model_type")):
        positions -= config.get("pad_token_id", 1) + 1  # they begin after the padding token's id
    settings = files.read_json(folder / "sentence_bert_config.json")
    tokenizer = files.read_json(folder / "tokenizer_config.json")
    stated = settings.get("max_seq_length") or tokenizer.get("model_max_length")
    return min(positions, stated) if isinstance(stated, int) and stated > 0 else positions


def _refuse_unless(is_supported: bool, name: str, feature: str) -> None:
    if not is_supported:
        raise LoadError(f"{name} has {feature}, which mlxrt cannot run: choose another model")
