"""The options that say how a token is chosen."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from functools import partial
from numbers import Real
from typing import Annotated, Any

from mlxrt.api.checks import checked_integer, checked_number
from mlxrt.api.defaults import SHAPING, with_defaults
from mlxrt.api.table import Option, check_fields, rows_of
from mlxrt.errors import InvalidArgument

HostSampler = Callable[[Any, list[int]], int]
LogitsProcessor = Callable[[Any, Any], Any]  # as mlx-lm's, on MLX arrays

_GREEDY_BELOW = 1e-6
_LARGEST = 1e30  # leaves float32 room to add and scale
_PENALTIES = ("repetition_penalty", "frequency_penalty", "presence_penalty")


def _number(help: str, low: float, high: float, *other_flags: str) -> Option:
    return Option(help, partial(checked_number, low=low, high=high), other_flags, in_every_api=True)


def _integer(help: str, check: Callable[[str, Any], int] = checked_integer) -> Option:
    return Option(help, check, in_every_api=True)


def _top_k(name: str, value: object) -> int:
    count = checked_integer(name, value)
    if count < -1:
        raise InvalidArgument(f"{name} must be positive, or 0 for no cut-off, not {count}")
    return count


def _window(name: str, value: object) -> int:
    count = checked_integer(name, value)
    if count < 0:
        raise InvalidArgument(f"{name} must be positive, or 0 for the whole context, not {count}")
    return count


def _host_sampler(name: str, value: object) -> object:
    if not callable(value) or isinstance(value, type):
        raise InvalidArgument(f"{name} must be a function or object taking (logits, tokens)")
    try:
        inspect.signature(value).bind(None, None)
    except TypeError:
        raise InvalidArgument(
            f"{name} takes (logits, tokens). In place of mlx-lm's make_sampler, give its settings "
            "as options: temperature=, top_p=, top_k=, min_p="
        ) from None
    except ValueError:  # it has no signature to check
        pass
    return value


def _processors(name: str, value: object) -> tuple[LogitsProcessor, ...] | None:
    if not isinstance(value, list | tuple) or not all(map(callable, value)):
        raise InvalidArgument(f"{name} must be a list of functions taking (tokens, logits)")
    return tuple(value) or None


def _biases(name: str, value: object) -> dict[int, float]:
    if not isinstance(value, Mapping):
        raise InvalidArgument(f"{name} must map token ids to numbers")
    biases = {}
    for key, amount in value.items():
        token = checked_integer(f"a {name} token id", key)
        if token < 0:
            raise InvalidArgument(f"{name} names token {token}, but ids start at 0")
        is_ban = isinstance(amount, Real) and amount == -math.inf
        biases[token] = -math.inf if is_ban else checked_number(name, amount, -_LARGEST, _LARGEST)
    return biases


@dataclass(frozen=True)
class Sampling:
    """How to choose each token. A field left at `None` takes the model's default."""

    temperature: Annotated[
        float | None,
        _number("0 is greedy. Sampling defaults to the model's own.", 0, _LARGEST, "--temp"),
    ] = None
    top_k: Annotated[int | None, _integer("Keep this many of the likeliest tokens.", _top_k)] = None
    top_p: Annotated[float | None, _number("Keep the likeliest tokens up to this mass.", 0, 1)] = (
        None
    )
    min_p: Annotated[float | None, _number("Drop tokens below this share of the best.", 0, 1)] = (
        None
    )
    typical_p: Annotated[float | None, _number("Keep typical tokens up to this mass.", 0, 1)] = None
    xtc_probability: Annotated[float | None, _number("How often to drop top choices.", 0, 1)] = None
    xtc_threshold: Annotated[float | None, _number("The probability of a top choice.", 0, 1)] = None
    repetition_penalty: Annotated[float | None, _number("1 is none.", 1e-3, 1e3)] = None
    frequency_penalty: Annotated[float | None, _number("Subtracted for each use.", -1e3, 1e3)] = (
        None
    )
    presence_penalty: Annotated[
        float | None, _number("Subtracted after the first use.", -1e3, 1e3)
    ] = None
    logit_bias: Annotated[Mapping[int, float] | None, Option(check=_biases)] = field(
        default=None, hash=False
    )
    seed: Annotated[int | None, _integer("Make sampling repeatable.")] = None
    sampler: Annotated[HostSampler | None, Option(check=_host_sampler)] = field(
        default=None, hash=False
    )
    repetition_context_size: Annotated[
        int | None,
        _integer("How many tokens the repetition penalty looks back. 0 is all.", _window),
    ] = None
    logits_processors: Annotated[Sequence[LogitsProcessor] | None, Option(check=_processors)] = (
        field(default=None, hash=False)
    )

    def __post_init__(self) -> None:
        check_fields(self)

    @classmethod
    def from_generation_config(cls, config: Mapping[str, Any]) -> "Sampling":
        """A checkpoint's defaults. An unusable value must not stop the model from loading."""
        given: dict[str, Any] = {}
        for name in (*SHAPING, *_PENALTIES, "xtc_threshold"):
            with suppress(InvalidArgument):
                given[name] = _ROWS[name].checked(config.get(name))
        if config.get("do_sample") is False:
            given["temperature"] = 0.0
        # transformers saves values that do nothing, such as a temperature of 1, unasked.
        chosen = [name for name in SHAPING if given.get(name) not in (None, SHAPING[name])]
        if not chosen:
            given |= dict.fromkeys(SHAPING)
        return cls(**given)

    def completed(self, checkpoint: "Sampling") -> "Sampling":
        """What a request with these settings gets, wherever it comes from.

        If nobody chose a temperature or a cut-off, it gets sound ones. Sampled from its whole
        tail, a model often talks nonsense.
        """
        settings = Sampling(**with_defaults(self.given(), checkpoint.given()))
        if settings.sampler is not None:
            return settings
        if not (settings.shaped or settings.greedy):
            return replace(settings, temperature=0.6, top_p=0.9, min_p=0.05)
        if settings.temperature is None:
            return replace(settings, temperature=1.0)
        return settings

    def check_vocab(self, size: int) -> None:
        if self.logit_bias and (token := max(self.logit_bias)) >= size:
            raise InvalidArgument(f"logit_bias names token {token}, but ids end at {size - 1}")

    @property
    def greedy(self) -> bool:
        """Whether the device takes the best token."""
        cold = self.temperature is not None and self.temperature < _GREEDY_BELOW
        return cold and self.sampler is None

    @property
    def penalised(self) -> bool:
        """Whether earlier tokens change the logits."""
        additive = self.frequency_penalty or self.presence_penalty
        return bool(additive) or self.repetition_penalty not in (None, 1.0)

    @property
    def shaped(self) -> bool:
        """Whether a temperature or a cut-off is given, and the temperature is not zero."""
        cold = self.temperature is not None and self.temperature < _GREEDY_BELOW
        return not cold and any(getattr(self, name) is not None for name in SHAPING)

    @property
    def wants_likeliest(self) -> bool:
        """Whether a caller who gave just these asked neither for chance nor for other logits."""
        changes_logits = self.penalised or self.logit_bias or self.logits_processors
        return not (self.shaped or changes_logits or self.sampler)

    def given(self) -> dict[str, Any]:
        values = {each.name: getattr(self, each.name) for each in fields(self)}
        return {name: value for name, value in values.items() if value is not None}


_ROWS = rows_of(Sampling)
