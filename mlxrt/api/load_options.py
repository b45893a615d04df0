"""The options of `mlxrt.load`."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Literal, Protocol

from mlxrt.api.checks import checked_choice, checked_count, checked_path
from mlxrt.api.table import Bytes, Option, check_fields
from mlxrt.errors import InvalidArgument

DTYPES = ("float32", "float16", "bfloat16")
_positive = partial(checked_count, low=1)


class SharedBudget(Protocol):
    """An `mlxrt.MemoryBudget`."""

    ceiling: int


def _folder(name: str, value: object) -> Path:
    return checked_path(value)


def _named_folders(name: str, value: object) -> dict[str, Path]:
    if not isinstance(value, Mapping):
        raise InvalidArgument(f'{name} maps names to folders, like {{"sql": "adapters/sql"}}')
    for key in value:
        if not (isinstance(key, str) and key.strip() and key.isprintable()):
            raise InvalidArgument(f"an adapter's name must be printable text, not {key!r:.40}")
    return {key: checked_path(folder) for key, folder in value.items()}


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    """Sizes are in bytes."""

    # On the command line, --adapter gives both of these.
    adapter: Annotated[str | Path | None, Option(check=_folder)] = None
    adapters: Annotated[Mapping[str, str | Path] | None, Option(check=_named_folders)] = None
    dtype: Annotated[
        str | None,
        Option(
            "The type to compute in.",
            partial(checked_choice, choices=("auto", *DTYPES)),
            flag_type=Literal[DTYPES],
            same_on_ranks=True,
        ),
    ] = None
    kv_bits: Annotated[
        int | None,
        Option(
            "Quantise the KV cache to 8 or 4 bits.",
            partial(checked_choice, choices=(4, 8)),
            same_on_ranks=True,
        ),
    ] = None
    max_context: Annotated[
        int | None, Option("Use a shorter context than the model's.", _positive)
    ] = None
    memory_limit: Annotated[
        int | SharedBudget | None,
        Option("The budget for weights and caches, like 8GB.", flag_type=Bytes),
    ] = None
    prefix_cache_limit: Annotated[
        int | None,
        Option("Memory for idle prefixes.", checked_count, ("--prompt-cache-bytes",), Bytes),
    ] = None
    expert_pool: Annotated[
        int | None,
        Option("Memory for experts that are read from disk; 0 is off.", checked_count, (), Bytes),
    ] = None
    cache_dir: Annotated[
        str | Path | None,
        Option("Keep prefixes in this folder between runs.", _folder, flag_type=Path),
    ] = None
    cache_dir_limit: Annotated[
        int | None, Option("Disk space for --cache-dir.", checked_count, flag_type=Bytes)
    ] = None
    share_prefixes: Annotated[
        bool | None, Option("Off gives each sequence its own copy of a common prefix.")
    ] = True
    prefill_chunk: Annotated[
        int | None,
        Option("The most prompt tokens in one pass.", _positive, ("--prefill-step-size",)),
    ] = None
    draft_model: Annotated[
        str | Path | None, Option("A trained drafter, or a small related model.", flag_type=str)
    ] = None
    speculation: Annotated[str, Option("auto (the default), off or a strategy.")] = "auto"
    trust_remote_code: Annotated[bool, Option("Let the checkpoint run its own code.")] = False
    wire_memory: Annotated[bool, Option("Off lets a Mac page large weights out.")] = True
    sharding: Annotated[
        Literal["tensor", "pipeline"] | None,
        Option("Under mlx.launch, how to split the model.", same_on_ranks=True),
    ] = None
    overlap: Annotated[bool | None, Option("Submit a pass while the last one runs.")] = None
    compile: Annotated[
        bool, Option("Compile decode steps, to save host time.", same_on_ranks=True)
    ] = True
    progress: Annotated[bool, Option("Show the progress of downloads.")] = True

    def __post_init__(self) -> None:
        check_fields(self)
        if self.cache_dir_limit is not None and self.cache_dir is None:
            raise InvalidArgument("cache_dir_limit needs a cache_dir")
        if self.adapters and self.adapter is not None:
            raise InvalidArgument("give one adapter without a name, or a name to every adapter")
