"""The flags that several commands share, each declared once."""

import functools
import gc
import inspect
import os
import re
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass, is_dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from mlxrt.cli.files import read_text
from mlxrt.cli.terminal import notice
from mlxrt.errors import InvalidArgument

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


def _flag(help: str, *names: str) -> Any:
    return typer.Option(*names, help=help)


def _size(help: str, *names: str) -> Any:
    return typer.Option(*names, help=help, parser=parse_size, metavar="<size>")


ModelName = Annotated[
    str | None,
    typer.Option(
        "--model", "-m", help="A Hugging Face id, a folder, or a part of a downloaded model's name."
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
            if not (text := read_text(self.system_file).rstrip()):
                raise InvalidArgument(f"{self.system_file} is empty")
            return text
        if self.system and os.path.isfile(self.system):  # noqa: PTH113  (pathlib's can raise)
            notice(f"The system prompt is the text {self.system!r}; --system-file reads that file.")
        return self.system


@dataclass(frozen=True)
class LoadFlags:
    """The keywords of `mlxrt.load`. One at its default counts as not given."""

    adapter: Annotated[
        list[Path] | None,
        _flag(
            "A LoRA adapter's folder, or NAME=FOLDER for each of several.",
            "--adapter",
            "--adapter-path",
        ),
    ] = None
    dtype: Annotated[
        Literal["float32", "float16", "bfloat16"] | None, _flag("The type to compute in.")
    ] = None
    kv_bits: Annotated[int | None, _flag("Quantise the KV cache to 8 or 4 bits.")] = None
    max_context: Annotated[int | None, _flag("Use a shorter context than the model's.")] = None
    memory_limit: Annotated[int | None, _size("The budget for weights and caches, like 8GB.")] = (
        None
    )
    prefix_cache_limit: Annotated[
        int | None,
        _size("Memory for idle prefixes.", "--prefix-cache-limit", "--prompt-cache-bytes"),
    ] = None
    cache_dir: Annotated[Path | None, _flag("Keep prefixes in this folder between runs.")] = None
    cache_dir_limit: Annotated[int | None, _size("Disk space for --cache-dir.")] = None
    prefill_chunk: Annotated[
        int | None,
        _flag("The most prompt tokens in one pass.", "--prefill-chunk", "--prefill-step-size"),
    ] = None
    draft_model: Annotated[str | None, _flag("A trained drafter, or a small related model.")] = None
    speculation: Annotated[str | None, _flag("auto (the default), off or a strategy.")] = None
    trust_remote_code: Annotated[
        bool, _flag("Let the checkpoint run its own code.", "--trust-remote-code")
    ] = False
    wire_memory: Annotated[bool | None, _flag("Off lets a Mac page large weights out.")] = None
    sharding: Annotated[
        Literal["tensor", "pipeline"] | None, _flag("Under mlx.launch, how to split the model.")
    ] = None
    overlap: Annotated[bool | None, _flag("Submit a pass while the last one runs.")] = None

    def keywords(self) -> dict[str, Any]:
        given = asdict(self) | {"adapter": None, "adapters": None}
        for name, folder in map(split_adapter, self.adapter or ()):
            if name is None:
                given["adapter"] = folder
            elif name in (named := given["adapters"] or {}):
                raise InvalidArgument(f"two adapters are named {name}")
            else:
                given["adapters"] = named | {name: folder}
        if given["adapter"] and given["adapters"]:
            raise InvalidArgument("among several adapters, name each: --adapter NAME=FOLDER")
        return {name: value for name, value in given.items() if value is not None}

    def budget(self) -> int:
        from mlxrt.loading import device

        return device.memory_limit() if self.memory_limit is None else self.memory_limit

    @contextmanager
    def open(self, model: str | None) -> Iterator["Backend"]:
        """The model, loaded in this process until the block ends."""
        from mlxrt.loading.device import default_model

        with without_collecting():
            from mlxrt.local.build import build
            from mlxrt.local.load_options import LoadOptions
        name = default_model() if model is None else model
        with closing(build(name, LoadOptions(**self.keywords()))) as backend:
            yield backend


@dataclass(frozen=True)
class SamplingFlags:
    """The keywords of `Model.stream` that say how a reply is drawn."""

    max_tokens: Annotated[int | None, _flag("Cut a reply after this many tokens.")] = None
    temperature: Annotated[
        float | None,
        _flag("0 is greedy. Sampling defaults to the model's own.", "--temperature", "--temp"),
    ] = None
    top_k: Annotated[int | None, _flag("Keep this many of the likeliest tokens.")] = None
    top_p: Annotated[float | None, _flag("Keep the likeliest tokens up to this mass.")] = None
    min_p: Annotated[float | None, _flag("Drop tokens below this share of the best.")] = None
    typical_p: Annotated[float | None, _flag("Keep typical tokens up to this mass.")] = None
    xtc_probability: Annotated[float | None, _flag("How often to drop top choices.")] = None
    xtc_threshold: Annotated[float | None, _flag("The probability of a top choice.")] = None
    repetition_penalty: Annotated[float | None, _flag("1 is none.")] = None
    repetition_context_size: Annotated[
        int | None, _flag("How many tokens that penalty looks back. 0 is all.")
    ] = None
    frequency_penalty: Annotated[float | None, _flag("Subtracted for each use.")] = None
    presence_penalty: Annotated[float | None, _flag("Subtracted after the first use.")] = None
    seed: Annotated[int | None, _flag("Make sampling repeatable.")] = None
    reasoning: Annotated[bool | None, _flag("Turn the model's thinking on or off.")] = None
    reasoning_budget: Annotated[int | None, _flag("End thinking after this many tokens.")] = None

    def keywords(self) -> dict[str, Any]:
        """Only the flags that were given, checked now so that a slip costs no model load."""
        from mlxrt.api.sampling import Sampling

        given = {name: value for name, value in asdict(self).items() if value is not None}
        counts = ("max_tokens", "reasoning_budget")
        Sampling(**{name: given[name] for name in given.keys() - {*counts, "reasoning"}})
        for name in counts:
            if type(count := given.get(name, 0)) is not int or count < 0:
                raise InvalidArgument(f"{name} must be a whole number, 0 or more, not {count}")
        if not isinstance(given.get("reasoning", True), bool):
            raise InvalidArgument("reasoning must be on or off")
        return given


def with_flag_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Show typer the fields of each dataclass parameter as flags, and pass the command one object.

    Use it as `@with_flag_groups def serve(*, port: int = 8080, loading: LoadFlags) -> None`.
    """
    groups: dict[str, Any] = {}
    flags: list[inspect.Parameter] = []
    for parameter in inspect.signature(command).parameters.values():
        if is_dataclass(parameter.annotation):
            groups[parameter.name] = group = parameter.annotation
            flags += inspect.signature(group).parameters.values()  # type: ignore[arg-type]
        else:
            flags.append(parameter)

    @functools.wraps(command)
    def run(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{field: values.pop(field) for field in group.__annotations__})
        command(**values)

    signature = inspect.Signature([flag.replace(kind=flag.KEYWORD_ONLY) for flag in flags])
    run.__signature__ = signature  # type: ignore[attr-defined]
    run.__annotations__ = {flag.name: flag.annotation for flag in flags}
    return run
