"""The table of options: the fields of `Sampling`, `Options` and `LoadOptions`.

Each field is a row, annotated with an `Option`. The checks, the flags, the keys of the settings
file, the columns of a batch file and the server's fields all derive from the rows.

Nothing slow may be imported here or by those classes, since `mlxrt --help` reads them.
"""

import difflib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields
from functools import cache
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from mlxrt.api.checks import checked_choice, checked_switch, checked_text
from mlxrt.errors import InvalidArgument

# Keywords of mlx-lm and of other libraries, and what to do here.
_ELSEWHERE = {
    "adapter_path": "give load adapter=",
    "draft_model": "give load draft_model=",
    "eos_token_ids": "give stop=, or see model.info.end_tokens",
    "input_embeddings": "give a session's prefill spans=",
    "kv_bits": "give load kv_bits=",
    "kv_group_size": "give load kv_bits=, which picks the group size",
    "lazy": "load always reads the weights, and leaves experts on disk if they do not fit",
    "max_kv_size": "give load max_context=",
    "max_new_tokens": "give max_tokens=",
    "model_config": "edit a copy of the checkpoint's config.json",
    "n": "for several replies, call stream_choices(prompt, n)",
    "num_draft_tokens": "speculation= picks each draft's length by itself",
    "prefill_step_size": "give load prefill_chunk=",
    "prompt_cache": "prefixes are cached by themselves; to keep them, give load cache_dir=",
    "prompt_progress_callback": "give return_progress=True",
    "quantized_kv_start": "give load kv_bits=, which quantises from the first token",
    "temp": "give temperature=",
    "tokenizer_config": "give load trust_remote_code=, or edit the checkpoint's tokenizer",
    "verbose": "print the chunks of stream, and read reply.timing",
}


class Bytes(int):
    """As a `flag_type`: a size, which people write like 8GB."""


@dataclass(frozen=True)
class Option:
    help: str | None = None  # with one, it is a flag and a key of the settings file
    check: Callable[[str, Any], object] | None = None  # a bool, a str or a Literal needs none
    other_flags: tuple[str, ...] = ()  # its names in other programs
    flag_type: Any = None  # if a flag takes less than Python does
    in_every_api: bool = False  # a field of the OpenAI, Anthropic and Ollama requests too
    same_on_ranks: bool = False  # ranks that differ in it refuse to start


@dataclass(frozen=True)
class Row:
    name: str
    type: Any  # without None, which always means not given
    option: Option

    def checked(self, value: object) -> object:
        if self.option.check:
            return self.option.check(self.name, value)
        if self.type is bool:
            return checked_switch(self.name, value)
        if self.type is str:
            return checked_text(self.name, value)
        if get_origin(self.type) is Literal:
            return checked_choice(self.name, value, get_args(self.type))
        return value  # its consumer checks it, with what it knows of the model


@cache
def rows_of(table: Any) -> dict[str, Row]:
    rows = {}
    for field in fields(table):
        kind, option = get_args(field.type)
        rows[field.name] = Row(field.name, _without_none(kind), option)
    return rows


def check_fields(options: Any) -> None:
    """For `__post_init__`: check each value, and give those that are None their default."""
    rows = rows_of(options.__class__)
    for field in fields(options):
        value = getattr(options, field.name)
        checked = field.default if value is None else rows[field.name].checked(value)
        object.__setattr__(options, field.name, checked)


def check_names(names: Iterable[str], known: Iterable[str]) -> None:
    known = list(known)
    for name in names:
        if name not in known:
            close = difflib.get_close_matches(name, known, n=1)
            hint = f"; did you mean {close[0]}?" if close else ""
            if name in _ELSEWHERE:
                hint = f"; {_ELSEWHERE[name]}"
            raise InvalidArgument(f"unknown option {name!r}{hint}")


def _without_none(kind: Any) -> Any:
    if get_origin(kind) in (Union, UnionType):
        members = [each for each in get_args(kind) if each is not NoneType]
        if len(members) == 1:
            return members[0]
    return kind
