"""Checks of callers' values. Each takes the value's name, and returns the value in one form."""

import os
from collections.abc import Sequence
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from mlxrt.errors import InvalidArgument


def checked_switch(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise InvalidArgument(f"{name} must be True or False, not {value!r:.40}")
    return value


def checked_text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise InvalidArgument(f"{name} must be text, not {value!r:.40}")
    return value


def checked_choice(name: str, value: object, choices: Sequence[object]) -> object:
    if not isinstance(value, str | Integral) or value not in choices:
        *others, last = map(str, choices)
        raise InvalidArgument(f"{name} must be {', '.join(others)} or {last}, not {value!r:.40}")
    return value


def checked_integer(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise InvalidArgument(f"{name} must be an integer, not {value!r:.40}")
    return int(value)


def checked_count(name: str, value: object, low: int = 0, high: int | None = None) -> int:
    if not isinstance(value, bool) and isinstance(value, Integral):
        count = int(value)
        if low <= count and (high is None or count <= high):
            return count
    bounds = f"of at least {low}" if high is None else f"from {low} to {high}"
    raise InvalidArgument(f"{name} must be a whole number {bounds}, not {value!r:.40}")


def checked_number(name: str, value: Any, low: float, high: float) -> float:
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not (is_number and low <= value <= high):
        raise InvalidArgument(
            f"{name} must be a number from {low:g} to {high:g}, not {value!r:.40}"
        )
    return float(value)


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
