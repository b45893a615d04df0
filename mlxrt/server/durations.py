"""Durations as Ollama's clients and the command line write them."""

import math
import re

_UNITS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600, "": 1}
_TERM = re.compile(r"([0-9]+(?:\.[0-9]+)?)(ns|us|µs|ms|s|m|h|\Z)")


def seconds(duration: float | str) -> float:
    """Reads `90`, `"90s"` or `"1h30m"`. A negative duration means for ever."""
    if isinstance(duration, str):
        text = duration.strip().removeprefix("-")
        if not 0 < len(text) < 64 or _TERM.sub("", text):
            raise ValueError("should be a number of seconds, or a duration such as 5m or 1h30m")
        total = sum(float(number) * _UNITS[unit] for number, unit in _TERM.findall(text))
        duration = -total if duration.strip().startswith("-") else total
    return math.inf if duration < 0 else duration
