"""The keywords that a request takes, and their checks."""

import difflib
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from numbers import Integral
from pathlib import Path
from typing import Any, TypedDict

from mlxrt.api.sampling import HostSampler, Sampling
from mlxrt.api.speculation import Exactness
from mlxrt.errors import InvalidArgument

PRIORITIES = ("interactive", "default", "batch")
MAX_TOP_LOGPROBS = 20
_SWITCHES = (
    "ignore_eos",
    "raw",
    "parallel_tool_calls",
    "continue_final_message",
    "image_splitting",
    "strict_schema",
    "show_schema",
    "return_progress",
)
_WORDS = ("priority", "speculation", "certificate", "reasoning", "tool_choice")


class Keywords(TypedDict, total=False):
    """What `generate`, `stream` and `chat` take, as a caller may write it. `None` is not given."""

    max_tokens: int | None
    stop: str | Sequence[str] | None
    ignore_eos: bool | None
    priority: str | None
    adapter: str | None
    logprobs: bool | int | None
    prompt_logprobs: bool | int | None
    reasoning_budget: int | None
    return_progress: bool | None
    # Sampling: each field by itself wins over `sampling`
    sampling: Sampling | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    typical_p: float | None
    xtc_probability: float | None
    xtc_threshold: float | None
    repetition_penalty: float | None
    repetition_context_size: int | None
    frequency_penalty: float | None
    presence_penalty: float | None
    logit_bias: Mapping[int, float] | None
    seed: int | None
    sampler: HostSampler | None
    # The prompt
    raw: bool | None
    suffix: str | None
    tools: Sequence[Mapping[str, Any] | Callable[..., object]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    reasoning: bool | str | None
    continue_final_message: bool | None
    chat_template_kwargs: Mapping[str, Any] | None
    images: object  # one or a list: paths, bytes or PIL images
    image_splitting: bool | None
    # The grammar
    schema: object  # a dict, or a type that pydantic knows
    strict_schema: bool | None
    show_schema: bool | None
    regex: str | None
    grammar: str | None
    choices: Sequence[str] | None
    # Speculation
    speculation: str | None
    min_exactness: Exactness | str | None
    certificate: str | None


@dataclass(frozen=True)
class Options:
    """`Keywords` once they are checked, each in one form and with its default."""

    sampling: Sampling
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    ignore_eos: bool = False
    priority: str = "default"
    adapter: str | None = None
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    reasoning_budget: int | None = None
    return_progress: bool = False
    # The prompt
    raw: bool = False
    suffix: str | None = None
    tools: Sequence[Mapping[str, Any]] | None = None
    tool_choice: str | Mapping[str, Any] | None = None
    parallel_tool_calls: bool = True
    reasoning: bool | str | None = None
    continue_final_message: bool = False
    chat_template_kwargs: Mapping[str, Any] | None = None
    images: Sequence[object] = ()
    image_splitting: bool = True
    # The grammar
    schema: Any = None
    strict_schema: bool = True
    show_schema: bool | None = None  # None: if it has descriptions
    regex: str | None = None
    grammar: str | None = None
    choices: Sequence[str] | None = None
    # Speculation
    speculation: str | None = None
    min_exactness: Any = None
    certificate: str | None = None

    @classmethod
    def of(cls, keywords: Mapping[str, Any]) -> "Options":
        """Check a caller's keywords. `None` means not given."""
        known, sampling = Keywords.__annotations__, [each.name for each in fields(Sampling)]
        for name in keywords:
            if name not in known:
                close = difflib.get_close_matches(name, known, n=1)
                hint = f"; did you mean {close[0]}?" if close else ""
                raise InvalidArgument(f"unknown option {name!r}{hint}")
        given = {name: value for name, value in keywords.items() if value is not None}
        base = given.pop("sampling", Sampling())
        if not isinstance(base, Sampling):
            raise InvalidArgument("sampling must be an mlxrt.Sampling")
        settings = {name: given.pop(name, getattr(base, name)) for name in sampling}
        return cls(Sampling(**settings), **{key: _checked(key, given[key]) for key in given})


def checked_count(name: str, value: object, low: int = 0, high: int | None = None) -> int:
    if not isinstance(value, bool) and isinstance(value, Integral):
        count = int(value)
        if low <= count and (high is None or count <= high):
            return count
    bounds = f"of at least {low}" if high is None else f"from {low} to {high}"
    raise InvalidArgument(f"{name} must be a whole number {bounds}, not {value!r:.40}")


def check_switch(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise InvalidArgument(f"{name} must be True or False, not {value!r:.40}")


def checked_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike) or "\0" in str(path):
        raise InvalidArgument(f"expected a path, not {path!r:.40}")
    try:
        return Path(path).expanduser()
    except RuntimeError:
        raise InvalidArgument(f"{path} names a home folder that does not exist") from None


def checked_tokens(tokens: object, vocab_size: int) -> list[int]:
    """Token ids as plain ints. One outside the vocabulary would crash MLX."""
    if hasattr(tokens, "tolist"):
        tokens = tokens.tolist()
    if isinstance(tokens, str | bytes) or not isinstance(tokens, Sequence):
        raise InvalidArgument(f"expected a list of token ids, not {type(tokens).__name__}")
    if all(type(token) is int and 0 <= token < vocab_size for token in tokens):
        return list(tokens)
    return [checked_count("a token id", token, 0, vocab_size - 1) for token in tokens]


def _checked(name: str, value: Any) -> Any:
    if name in _SWITCHES:
        check_switch(name, value)
    if name in _WORDS and not isinstance(value, str | bool | Mapping):
        raise InvalidArgument(f"{name} cannot be {value!r:.40}")
    if name == "priority" and value not in PRIORITIES:
        raise InvalidArgument(f"priority must be one of {', '.join(PRIORITIES)}, not {value!r:.40}")
    if name == "suffix" and not isinstance(value, str):
        raise InvalidArgument(f"suffix must be text, not {value!r:.40}")
    if name in ("max_tokens", "reasoning_budget"):
        return checked_count(name, value)
    if name in ("logprobs", "prompt_logprobs"):
        if isinstance(value, bool):
            return 0 if value else None
        return checked_count(name, value, 0, MAX_TOP_LOGPROBS)
    if name == "tools" and isinstance(value, list | tuple) and any(map(callable, value)):
        from mlxrt.api.functions import definition

        return [definition(tool) if callable(tool) else tool for tool in value]
    if name == "adapter" and not isinstance(value, str):
        raise InvalidArgument(f"adapter must be a name in load's adapters, not {value!r:.40}")
    if name == "images":
        return tuple(value) if isinstance(value, list | tuple) else (value,)
    if name == "stop":
        stops = (value,) if isinstance(value, str) else value
        if not isinstance(stops, list | tuple) or not all(isinstance(s, str) and s for s in stops):
            raise InvalidArgument("stop must be a non-empty string or a list of them")
        return tuple(stops)
    return value
