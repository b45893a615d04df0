"""The one rule by which options are laid over defaults, wherever either comes from."""

from collections.abc import Mapping
from typing import Any

GRAMMARS = ("schema", "regex", "grammar", "choices")
# The settings that shape the distribution, each with the value at which it does nothing.
SHAPING = {
    "temperature": 1,
    "top_k": 0,
    "top_p": 1,
    "min_p": 0,
    "typical_p": 1,
    "xtc_probability": 0,
}


def with_defaults(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Each option from the first layer that gives it. `None` is not given."""
    chosen: dict[str, Any] = {}
    for layer in layers:
        overruled = set(chosen)
        if not overruled.isdisjoint(GRAMMARS):  # a grammar replaces one of any kind
            overruled.update(GRAMMARS)
        if "sampler" in chosen:  # a host sampler does its own shaping
            overruled.update(SHAPING)
        for name, value in layer.items():
            if value is not None and name not in overruled:
                chosen[name] = value
    return chosen
