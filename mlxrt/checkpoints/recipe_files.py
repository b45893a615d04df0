"""Reads a checkpoint's sentence-transformers files, and checks their keys."""

import json
import re
from pathlib import Path
from typing import NamedTuple

from mlxrt.checkpoints import files
from mlxrt.checkpoints import recipe_keys as keys
from mlxrt.checkpoints.config import Config
from mlxrt.checkpoints.keys import KnownKeys
from mlxrt.errors import LoadError

MODULE_LIST = "modules.json"
MODEL_SETTINGS = "config_sentence_transformers.json"
# The first of these that holds anything counts.
TRANSFORMER_SETTINGS = tuple(
    f"sentence_{family}_config.json"
    for family in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
)
CURE = "choose another model"

_OLDER_NAMES = {
    "model_kwargs": "model_args",
    "processor_kwargs": "tokenizer_args",
    "config_kwargs": "config_args",
}
_MERGED_DENSE = re.compile(r"(dense\.0|\d+_Dense\.linear)\.weight")


class Module(NamedTuple):
    """An entry of modules.json. `kind` is the name of its class."""

    kind: str
    folder: Path
    entry: Config

    def settings(self) -> Config:
        # In the checkpoint's own folder, config.json is the Transformer's.
        return files.read_json(self.folder / "config.json") if self.entry["path"] else {}


def modules_of(folder: Path) -> list[Module]:
    """In the order in which they run."""
    try:
        listed = json.loads((folder / MODULE_LIST).read_bytes())
        return [
            Module(entry["type"].rpartition(".")[2], folder / entry["path"], entry)
            for entry in listed
        ]
    except FileNotFoundError:
        return []
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise LoadError(f"cannot read {folder / MODULE_LIST} ({files.one_line(error)})") from error


def settings_of(kind: str, modules: list[Module]) -> Config:
    """Those of the first module of a kind. Conversions keep the list, but drop the folders."""
    for module in modules:
        if module.kind == kind:
            return module.settings()
    return {}


def module_files(folder: Path, file_name: str) -> list[str]:
    """The name that such a file has in a repository, for each module that mlxrt runs."""
    modules = [module for module in modules_of(folder) if module.kind in keys.MODULES]
    return [f"{module.entry['path']}/{file_name}" for module in modules]


def has_merged_dense(folder: Path) -> bool:
    """Whether the Dense layers are among the other weights, as in EmbeddingGemma's conversions."""
    names = (name for file in files.weight_files(folder) for name in files.read_tensors(file))
    return any(_MERGED_DENSE.fullmatch(name) for name in names)


def transformer_settings(folder: Path) -> tuple[str, Config]:
    """The file's name, and what it holds, under today's keys."""
    for file_name in TRANSFORMER_SETTINGS:
        settings = files.read_json(folder / file_name)
        for key, older in _OLDER_NAMES.items():
            if older in settings:
                settings[key] = settings.pop(older)
        if settings:
            return file_name, settings
    return TRANSFORMER_SETTINGS[0], {}


def section(settings: Config, *path: str) -> Config:
    """The object under these keys, which is empty if it is left out."""
    for key in path:
        settings = settings.get(key) or {}
        if not isinstance(settings, dict):
            raise LoadError(f"the checkpoint's setting {key} is not a JSON object: {CURE}")
    return settings


def check_modules(name: str, modules: list[Module]) -> None:
    for module in modules:
        class_path = module.entry["type"]
        is_stock = class_path.startswith("sentence_transformers.")
        is_known = module.kind == "Transformer" or module.kind in keys.MODULES
        refuse_unless(is_stock and is_known, name, f"a {class_path} module")
        keys.MODULE_ENTRY.check(module.entry, f"{name}'s {MODULE_LIST}", CURE)
        path = module.entry["path"]
        if module.kind == "Transformer":
            refuse_unless(path in ("", "."), name, f"its Transformer in the folder {path}")
        else:
            keys.MODULES[module.kind].check(module.settings(), f"{name}'s {path}/config.json", CURE)


def check_config(name: str, folder: Path, config: Config) -> None:
    what = f"{name}'s config.json"
    listed = {key: value for key, value in config.items() if key in keys.CONFIG}
    keys.CONFIG.check(listed, what, CURE)
    keys.CONFIG_SECTION.check(section(config, "sentence_transformers"), what, CURE)
    has_own_code = any(key.startswith("AutoModel") for key in section(config, "auto_map"))
    refuse_unless(not has_own_code, name, "model code of its own (auto_map in config.json)")
    has_adapter = (folder / "adapter_config.json").exists()
    refuse_unless(not has_adapter, name, "an adapter beside its weights (adapter_config.json)")


def check_transformer(what: str, settings: Config) -> None:
    keys.TRANSFORMER.check(settings, what, CURE)
    _check_arguments(what, keys.MODEL_ARGUMENTS, settings, "model_kwargs")
    _check_arguments(what, keys.TOKENIZER_ARGUMENTS, settings, "processor_kwargs")
    _check_arguments(what, keys.CONFIG_ARGUMENTS, settings, "config_kwargs")

    processing = section(settings, "processing_kwargs")
    keys.PROCESSING.check(processing, f"{what}, in processing_kwargs,", CURE)
    _check_arguments(what, keys.TEXT_ARGUMENTS, processing, "text")
    _check_arguments(what, keys.COMMON_ARGUMENTS, processing, "common")
    template = section(processing, "chat_template")
    arguments = {key: value for key, value in template.items() if key in keys.TEMPLATE_ARGUMENTS}
    keys.TEMPLATE_ARGUMENTS.check(arguments, f"{what}, in chat_template,", CURE)


def _check_arguments(what: str, known: KnownKeys, settings: Config, key: str) -> None:
    """An argument that is false can switch a feature off, so it is refused like any other."""
    arguments = section(settings, key)
    others = {argument: () for argument in arguments if argument not in known}
    strict = KnownKeys(known.honoured, known.inert, {**known.refused, **others})
    strict.check(arguments, f"{what}, in {key},", CURE)


def refuse_unless(is_supported: bool, name: str, feature: str) -> None:
    if not is_supported:
        raise LoadError(f"{name} has {feature}, which mlxrt cannot run: {CURE}")
