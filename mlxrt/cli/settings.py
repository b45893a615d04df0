"""The settings file: values for the flags that a command line leaves out."""

import difflib
import json
import os
import re
import tomllib
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, get_args

import typer

from mlxrt.checkpoints import names
from mlxrt.cli.options import LoadFlags, ModelName, SamplingFlags, SystemFlags, split_adapter
from mlxrt.cli.serve_flags import ServeFlags
from mlxrt.errors import InvalidArgument
from mlxrt.system.device import BUFFER_LIMITS
from mlxrt.system.paths import settings_path
from mlxrt.system.text_files import read_text

VERSION = 1
Values = dict[str, Any]
_FOR_A_MODEL = SamplingFlags.flags | LoadFlags.flags
_FOR_A_MODEL["system"] = SystemFlags.__annotations__["system"]
_FOR_SERVE = ServeFlags.__annotations__
_LIMIT = Annotated[int, typer.Option(min=1, max=2**31 - 1)]  # MLX reads it into a C int
_FOR_THE_PROCESS = dict.fromkeys(BUFFER_LIMITS, _LIMIT)
_FOR_FINDING = {"model": ModelName, "model_dirs": Annotated[list[Path] | None, typer.Option()]}
# What rich-text editors and web pages put into a pasted file.
_SLIPS = {
    "[\\u201c\\u201d\\u2018\\u2019]": "make its curly quotes straight",
    "\\xa0": "replace its no-break spaces",
    r"\A\s*```": "remove its Markdown fence",
}
_DOTS = 'a name with a dot needs quotes, like "Qwen3-0.6B"'


@dataclass(frozen=True)
class Settings:
    model: str | None = None
    defaults: Values = field(default_factory=dict)
    aliases: dict[str, str] = field(default_factory=dict)  # by lower-case name
    models: dict[str, Values] = field(default_factory=dict)
    serve: Values = field(default_factory=dict)
    buffer_limits: dict[str, int] = field(default_factory=dict)
    model_dirs: list[Path] = field(default_factory=list)

    def export_limits(self) -> None:
        """Call it before MLX opens the GPU. Workers inherit them, and the user's variables win."""
        for key, limit in self.buffer_limits.items():
            os.environ.setdefault(BUFFER_LIMITS[key], str(limit))

    def own_models(self) -> dict[str, str]:
        """The folder of each model in `model_dirs`. A disk that is not plugged in has none."""
        found: dict[str, str] = {}
        for folder in reversed(self.model_dirs):
            found |= names.in_folder(folder)
        return found

    @property
    def other_names(self) -> list[str]:
        """Beside those of the downloaded models."""
        return [*self.aliases, *self.own_models()]

    def resolve(self, typed: str, served: Iterable[str] = ()) -> str:
        """The hub id or folder that a user means."""
        others = self.own_models() | {name: name for name in served}
        return names.resolve(self.aliases.get(typed.lower(), typed), others)

    def of(self, model: str, alias: str | None = None) -> Values:
        """The defaults, under each table that names this model or a part of it.

        The persona of an alias counts only if the model was asked for by that `alias`.
        """
        values = dict(self.defaults)
        model = names.in_full(model)
        for name, table in self.models.items():
            if names.is_part(self.aliases.get(name.lower(), name), model):
                values |= _for_the_model(table) if name.lower() in self.aliases else table
        return values | self.persona(alias or "")

    def persona(self, alias: str) -> Values:
        """An alias's own system prompt, sampling and adapter."""
        is_alias = alias.lower() in self.aliases
        for name, table in self.models.items():
            if is_alias and name.lower() == alias.lower():
                return {key: table[key] for key in table if key not in _for_the_model(table)}
        return {}

    def loading(self, flags: LoadFlags, model: str, alias: str | None = None) -> LoadFlags:
        """The flags, over the settings for this model."""
        flags = flags.over(self.of(model, alias))
        if "draft_model" in flags:
            flags["draft_model"] = self.resolve(flags["draft_model"])
        return flags

    def rows(self) -> list[tuple[str, str]]:
        """Each value under its full key, for a person to read."""
        tables: dict[str, Values] = {
            "": {"model": self.model, "model_dirs": self.model_dirs or None}
            | self.defaults
            | self.buffer_limits,
            "aliases.": self.aliases,
        }
        tables |= {f"models.{name}.": table for name, table in self.models.items()}
        return [
            (
                prefix + key,
                "(hidden)" if key == "api_key" else shown(value) + _overruled(prefix + key),
            )
            for prefix, table in (tables | {"serve.": self.serve}).items()
            for key, value in table.items()
            if value is not None
        ]


def shown(value: object) -> str:
    return json.dumps(value, default=str, ensure_ascii=False)


def _for_the_model(table: Values) -> Values:
    """What an alias's table says about loading. One copy of the weights serves all its aliases."""
    values = {key: value for key, value in table.items() if key in LoadFlags.flags}
    if [split_adapter(each)[0] for each in values.get("adapter", ())] == [None]:
        del values["adapter"]
    return values


def _overruled(key: str) -> str:
    name = BUFFER_LIMITS.get(key, "")
    return f", but {name}={os.environ[name]} wins" if name in os.environ else ""


def read() -> Settings:
    if not (path := settings_path()).exists():
        return Settings()
    text = read_text(path)
    try:
        settings = _parse(tomllib.loads(text))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        hint = "".join(f"; {cure}" for sign, cure in _SLIPS.items() if re.search(sign, text))
        raise InvalidArgument(f"{path} is not valid TOML: {error}{hint}") from None
    except InvalidArgument as error:
        raise InvalidArgument(f"{path}: {error}") from None
    if "api_key" in settings.serve and path.stat().st_mode & 0o077:
        with suppress(OSError):  # it may be on a read-only disk
            path.chmod(0o600)
    return settings


def other_names() -> list[str]:
    return read().other_names


def _parse(content: Values) -> Settings:
    top = _by_name(content)
    version = top.pop("version", VERSION)
    if version not in (VERSION, str(VERSION)):
        raise InvalidArgument(f"this mlxrt reads version {VERSION}, not {version!r}: upgrade it")
    aliases, models, served = (_table(top.pop(n, {}), n) for n in ("aliases", "models", "serve"))
    for name, target in aliases.items():
        if not isinstance(target, str):
            raise InvalidArgument(f"the alias {name} must be a model's name in quotes; {_DOTS}")
    aliases = {name.lower(): target for name, target in aliases.items()}
    defaults = _checked(top, _FOR_A_MODEL | _FOR_THE_PROCESS | _FOR_FINDING, "")
    limits = {key: defaults.pop(key) for key in BUFFER_LIMITS if key in defaults}
    tables = {
        name: _checked(_table(table, f"models.{name}"), _FOR_A_MODEL, f" in [models.{name}]")
        for name, table in models.items()
    }
    _check_aliases_load_alike(aliases, tables)
    return Settings(
        model=defaults.pop("model", None),
        model_dirs=defaults.pop("model_dirs", []),
        defaults=defaults,
        aliases=aliases,
        models=tables,
        serve=_checked(served, _FOR_SERVE, " in [serve]"),
        buffer_limits=limits,
    )


def _check_aliases_load_alike(aliases: Mapping[str, str], tables: Mapping[str, Values]) -> None:
    first_to_set: dict[tuple[str, str], str] = {}
    for name in (name for name in tables if name.lower() in aliases):
        for key, value in _for_the_model(tables[name]).items():
            other = first_to_set.setdefault((aliases[name.lower()].lower(), key), name)
            if tables[other][key] != value:
                raise InvalidArgument(
                    f"{other} and {name} share one loaded model, so they cannot differ in {key}"
                )


def _table(value: object, name: str) -> Values:
    if not isinstance(value, dict):
        raise InvalidArgument(f"{name} must be a table, under a line like [{name}]")
    return value


def _by_name(table: Values) -> Values:
    values = {key.lower().replace("-", "_"): value for key, value in table.items()}
    if len(values) < len(table):
        raise InvalidArgument(f"one of {', '.join(table)} is given in two spellings")
    return values


def _checked(table: Values, flags: Mapping[str, Any], where: str) -> Values:
    """Each value as its flag would give it. A key is any spelling of the flag."""
    spellings = {name: name for name in flags}
    for name, flag in flags.items():
        option = get_args(flag)[1]
        for spelling in (option.default, *option.param_decls):  # the first name is in `default`
            if isinstance(spelling, str) and spelling.startswith("--"):
                spellings[spelling[2:].replace("-", "_")] = name
    values: Values = {}
    for key, value in _by_name(table).items():
        if key not in spellings:
            raise InvalidArgument(f"{key} is not a setting{where}{_advice(key, value, spellings)}")
        if spellings[key] in values:
            raise InvalidArgument(f"{spellings[key]} is given in two spellings{where}")
        try:
            values[spellings[key]] = _converted(value, flags[spellings[key]])
        except (ValueError, RuntimeError, typer.BadParameter) as error:
            raise InvalidArgument(f"{key}{where}: {error}") from None
    SamplingFlags().over(values).keywords()
    return values


def _advice(key: str, value: object, known: Mapping[str, str]) -> str:
    if key in (*_FOR_A_MODEL, *_FOR_THE_PROCESS, "model_dirs"):
        return "; move it above the first table"
    if key in _FOR_SERVE:
        return "; move it under [serve]"
    close = difflib.get_close_matches(key, [*known, "aliases", "models", "serve"], n=1)
    if close:
        return f"; did you mean {close[0]}?"
    return f"; {_DOTS}" if isinstance(value, dict) else ""


def _converted(value: object, flag: Any) -> object:
    from pydantic import Field, TypeAdapter, ValidationError

    kind, option = get_args(flag)
    parser: Callable[[str], object] | None = option.parser
    if parser is not None:
        return parser(str(value))
    if isinstance(value, bool) and bool not in (kind, *get_args(kind)):
        raise ValueError(f"cannot be {str(value).lower()}")
    if isinstance(value, str) and {list[str], list[Path]} & {*get_args(kind)}:
        value = [value]
    try:
        bounded: Any = Annotated[kind, Field(ge=option.min, le=option.max)]
        result: object = TypeAdapter(bounded).validate_python(value)
    except ValidationError as error:
        raise ValueError(error.errors()[0]["msg"].replace("Input", repr(value), 1)) from None
    if isinstance(result, list) and list[Path] in get_args(kind):
        is_adapter = flag is LoadFlags.flags["adapter"]
        return list(map(_adapter_beside if is_adapter else _beside, result))
    return _beside(result) if isinstance(result, Path) else result


def _adapter_beside(given: Path) -> Path:
    name, folder = split_adapter(given)
    may_be_hub_id = len(folder.parts) == 2 and folder.parts[0] not in ("/", "~", "..")
    if not may_be_hub_id or _beside(folder).exists():
        folder = _beside(folder)
    return folder if name is None else Path(f"{name}={folder}")


def _beside(path: Path) -> Path:
    return settings_path().parent / path.expanduser()
