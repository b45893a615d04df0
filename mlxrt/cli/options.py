"""The flags that several commands share. Most come from the table of options."""

import functools
import gc
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, is_dataclass
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

import typer

from mlxrt.api.defaults import with_defaults
from mlxrt.api.load_options import LoadOptions
from mlxrt.api.options import ROWS, Options
from mlxrt.api.table import Bytes, Row, rows_of
from mlxrt.cli.completion import model_names
from mlxrt.errors import InvalidArgument
from mlxrt.system import device
from mlxrt.system.terminal import notice
from mlxrt.system.text_files import read_text

if TYPE_CHECKING:
    from mlxrt.api.backend import Backend

_SIZE = re.compile(r"(\d{1,20}(?:\.\d*)?|\.\d+)\s*(?:([kmgt])i?)?b?", re.IGNORECASE)


def parse_size(text: str) -> int:
    """Bytes from `8GB`, `1.5G`, `512MiB` or `4096`. Units are binary, as a Mac's memory is."""
    match = _SIZE.fullmatch(text.strip())
    if not match:
        raise typer.BadParameter(f"{text!r} is not a size; write it like 8GB or 512MB")
    return int(float(match[1]) * 1024 ** " kmgt".index((match[2] or " ").lower()))


@contextmanager
def without_collecting() -> Iterator[None]:
    """Imports make many objects that never die; scanning them is a tenth of the start-up."""
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():
            gc.freeze()
        gc.enable()


def split_adapter(given: Path) -> tuple[str | None, Path]:
    """`NAME=FOLDER`, or a folder alone, whose own name may hold a "=" too."""
    name, _, folder = str(given).partition("=")
    if not (name and folder) or name[0] in "/~." or os.path.isdir(given):  # noqa: PTH112
        return None, given
    return name, Path(folder)


def _flag(help: str, *names: str, metavar: str | None = None) -> Any:
    return typer.Option(*names, help=help, metavar=metavar)


def _size(help: str, *names: str) -> Any:
    return typer.Option(*names, help=help, parser=parse_size, metavar="<size>")


ModelName = Annotated[
    str | None,
    typer.Option(
        "--model",
        "-m",
        help="A Hugging Face id, a folder, an alias, or a part of a downloaded model's name.",
        metavar="<model>",
        autocompletion=model_names,
    ),
]


@dataclass(frozen=True)
class SystemFlags:
    system: Annotated[str | None, _flag("The system prompt.", "--system", "--system-prompt")] = None
    system_file: Annotated[Path | None, _flag("A file that holds the system prompt.")] = None

    def read(self) -> str | None:
        if self.system_file is not None:
            if self.system is not None:
                raise InvalidArgument("give only one of --system and --system-file")
            text = read_text(self.system_file).rstrip()
            if not text:
                raise InvalidArgument(f"{self.system_file} is empty")
            return text
        if self.system and os.path.isfile(self.system):  # noqa: PTH113  (pathlib's can raise)
            notice(f"The system prompt is the text {self.system!r}; --system-file reads that file.")
        return self.system


def _flags_for(rows: Mapping[str, Row]) -> dict[str, Any]:
    """typer's annotation for each row of the table that has a help text."""
    flags = {}
    for name, row in rows.items():
        option = row.option
        if option.help is None:
            continue
        spellings = (
            [f"--{name.replace('_', '-')}", *option.other_flags] if option.other_flags else []
        )
        if option.flag_type is Bytes:
            flags[name] = Annotated[int | None, _size(option.help, *spellings)]
        else:
            kind = option.flag_type or row.type
            flags[name] = Annotated[kind | None, _flag(option.help, *spellings)]
    return flags


class TableFlags(dict[str, Any]):
    """The values of those flags that were given, by name."""

    flags: ClassVar[dict[str, Any]]

    def __init__(self, **values: Any) -> None:
        super().__init__(with_defaults(values))

    def over(self, settings: Mapping[str, Any]) -> Self:
        """With the settings file's values for the flags that were not given."""
        own = {name: value for name, value in settings.items() if name in self.flags}
        return type(self)(**with_defaults(self, own))


class LoadFlags(TableFlags):
    flags: ClassVar[dict[str, Any]] = {
        "adapter": Annotated[
            list[Path] | None,
            _flag(
                "A LoRA adapter's folder or hub id, or NAME=FOLDER for each of several.",
                "--adapter",
                "--adapter-path",
                metavar="<adapter>",
            ),
        ],
        **_flags_for(rows_of(LoadOptions)),
    }

    def keywords(self) -> dict[str, Any]:
        """Those of `mlxrt.load`."""
        keywords = dict(self)
        for name, folder in map(split_adapter, keywords.pop("adapter", ())):
            if name is None:
                keywords["adapter"] = folder
                continue
            named = keywords.setdefault("adapters", {})
            if name in named:
                raise InvalidArgument(f"two adapters are named {name}")
            named[name] = folder
        if "adapter" in keywords and "adapters" in keywords:
            raise InvalidArgument("among several adapters, name each: --adapter NAME=FOLDER")
        return keywords

    def budget(self) -> int:
        return int(self["memory_limit"]) if "memory_limit" in self else device.memory_limit()

    @contextmanager
    def open(self, model: str | None) -> Iterator["Backend"]:
        """The model, loaded in this process until the block ends."""
        options = LoadOptions(**self.keywords())
        with without_collecting():
            from mlxrt.runtime.build import build
        name = device.default_model() if model is None else model
        with closing(build(name, options)) as backend:
            yield backend


class SamplingFlags(TableFlags):
    flags: ClassVar[dict[str, Any]] = _flags_for(ROWS)

    def keywords(self) -> dict[str, Any]:
        """Those of `Model.stream`, checked now so that a slip costs no model load."""
        if not isinstance(self.get("reasoning", True), bool):
            raise InvalidArgument("reasoning must be on or off")
        Options.of(self)
        return dict(self)


def with_flag_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Show typer each flag of a parameter that is a group, and pass the command one object.

    A group is `TableFlags` or a dataclass: `def serve(*, port: int = 8080, loading: LoadFlags)`.
    """
    groups: dict[str, Any] = {}
    flags: list[Parameter] = []
    for parameter in signature(command).parameters.values():
        members = _members(parameter.annotation)
        if members:
            groups[parameter.name] = (parameter.annotation, members)
        flags += members or [parameter]

    @functools.wraps(command)
    def run(**values: Any) -> None:
        for name, (group, members) in groups.items():
            values[name] = group(**{flag.name: values.pop(flag.name) for flag in members})
        command(**values)

    keywords = [flag.replace(kind=Parameter.KEYWORD_ONLY) for flag in flags]
    run.__signature__ = Signature(keywords)  # type: ignore[attr-defined]
    run.__annotations__ = {flag.name: flag.annotation for flag in flags}
    return run


def _members(group: Any) -> list[Parameter]:
    """The flags of a group; none for any other annotation."""
    if group in (LoadFlags, SamplingFlags):
        return [
            Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
            for name, annotation in group.flags.items()
        ]
    if isinstance(group, type) and is_dataclass(group):
        return list(signature(group).parameters.values())
    return []
