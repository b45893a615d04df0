"""The settings that say how a token is chosen."""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from numbers import Integral, Real
from typing import Any

from mlxrt.errors import InvalidArgument

HostSampler = Callable[[Any, list[int]], int]

_GREEDY_BELOW = 1e-6
_LARGEST = 1e30  # leaves float32 room to add and scale
_RANGES = {
    "temperature": (0.0, _LARGEST),
    "top_p": (0.0, 1.0),
    "min_p": (0.0, 1.0),
    "typical_p": (0.0, 1.0),
    "xtc_probability": (0.0, 1.0),
    "xtc_threshold": (0.0, 1.0),
    "repetition_penalty": (1e-3, 1e3),
    "frequency_penalty": (-1e3, 1e3),
    "presence_penalty": (-1e3, 1e3),
}
# The settings that shape the distribution, each with the value at which it does nothing.
_NEUTRAL = {
    "temperature": 1,
    "top_k": 0,
    "top_p": 1,
    "min_p": 0,
    "typical_p": 1,
    "xtc_probability": 0,
}
_SHAPING = tuple(_NEUTRAL)


@dataclass(frozen=True)
class Sampling:
    """How to choose each token. A field left at `None` takes the model's default."""

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    typical_p: float | None = None
    xtc_probability: float | None = None
    xtc_threshold: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    logit_bias: Mapping[int, float] | None = field(default=None, hash=False)
    seed: int | None = None
    sampler: HostSampler | None = field(default=None, hash=False)
    repetition_context_size: int | None = None

    def __post_init__(self) -> None:
        for name, value in self._given().items():
            object.__setattr__(self, name, _checked(name, value))

    @classmethod
    def from_generation_config(cls, config: Mapping[str, Any]) -> "Sampling":
        """A checkpoint's defaults. An unusable value must not stop the model from loading."""
        given: dict[str, Any] = {}
        for name in (*_RANGES, "top_k"):
            with suppress(InvalidArgument):
                given[name] = _checked(name, config.get(name))
        if config.get("do_sample") is False:
            given["temperature"] = 0.0
        # transformers saves values that do nothing, such as a temperature of 1, unasked.
        chosen = [name for name in _SHAPING if given.get(name) not in (None, _NEUTRAL[name])]
        if not chosen:
            given |= dict.fromkeys(_SHAPING)
        return cls(**given)

    def completed(self, checkpoint: "Sampling") -> "Sampling":
        """What a request with these settings gets, wherever it comes from.

        If nobody chose a temperature or a cut-off, it gets sound ones. Sampled from its whole
        tail, a model often talks nonsense.
        """
        settings = self.over(checkpoint)
        if settings.sampler is not None:
            return settings
        if not (settings.shaped or settings.greedy):
            return replace(settings, temperature=0.6, top_p=0.9, min_p=0.05)
        if settings.temperature is None:
            return replace(settings, temperature=1.0)
        return settings

    def over(self, defaults: "Sampling") -> "Sampling":
        """These settings, with `defaults` filling the gaps."""
        # A host sampler does its own shaping, so it inherits none.
        dropped = dict.fromkeys(_SHAPING) if self.sampler is not None else {}
        return replace(defaults, **(dropped | self._given()))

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
        return not cold and any(getattr(self, name) is not None for name in _SHAPING)

    @property
    def wants_likeliest(self) -> bool:
        """Whether a caller who gave just these asked neither for chance nor for other logits."""
        return not (self.shaped or self.penalised or self.logit_bias or self.sampler)

    def _given(self) -> dict[str, Any]:
        values = {each.name: getattr(self, each.name) for each in fields(self)}
        return {name: value for name, value in values.items() if value is not None}


def _checked(name: str, value: Any) -> object:
    if name in _RANGES:
        return checked_number(name, value, *_RANGES[name])
    if name == "logit_bias":
        return _bias(value)
    if name == "sampler":
        if not callable(value) or isinstance(value, type):
            raise InvalidArgument("sampler must be a function or object taking (logits, tokens)")
        return value
    number = _integer(name, value)
    if name == "top_k" and number < -1:
        raise InvalidArgument(f"top_k must be positive, or 0 for no cut-off, not {number}")
    if name == "repetition_context_size" and number < 0:
        raise InvalidArgument(f"{name} must be positive, or 0 for the whole context, not {number}")
    return number


def checked_number(name: str, value: Any, low: float, high: float) -> float:
    if isinstance(value, bool) or not (isinstance(value, Real) and low <= value <= high):  # type: ignore[operator]
        raise InvalidArgument(
            f"{name} must be a number from {low:g} to {high:g}, not {value!r:.40}"
        )
    return float(value)


def _integer(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise InvalidArgument(f"{name} must be an integer, not {value!r:.40}")
    return int(value)


def _bias(value: object) -> dict[int, float]:
    if not isinstance(value, Mapping):
        raise InvalidArgument("logit_bias must map token ids to numbers")
    bias = {}
    for key, amount in value.items():
        if (token := _integer("a logit_bias token id", key)) < 0:
            raise InvalidArgument(f"logit_bias names token {token}, but ids start at 0")
        banned = isinstance(amount, Real) and amount == -math.inf
        bias[token] = (
            -math.inf if banned else checked_number("logit_bias", amount, -_LARGEST, _LARGEST)
        )
    return bias
