"""How exact speculation is, and what it did for one reply."""

from dataclasses import dataclass
from enum import IntEnum

from mlxrt.errors import InvalidArgument


class Exactness(IntEnum):
    """How close a reply is to plain decoding's: near, equally distributed, or the same tokens."""

    APPROXIMATE = 1
    DISTRIBUTION_EXACT = 2
    SEED_PATH_INVARIANT = 3

    @classmethod
    def of(cls, value: object) -> "Exactness":
        """`value` itself, or the member that it names in any case."""
        if isinstance(value, cls):
            return value
        name = value.upper().replace("-", "_") if isinstance(value, str) else ""
        if name not in cls.__members__:
            known = ", ".join(cls.__members__)
            raise InvalidArgument(f"an exactness must be one of {known}, not {value!r:.40}")
        return cls[name]


@dataclass(frozen=True)
class Speculation:
    """Draft tokens over all strategies used, and the strategy that had the most accepted."""

    strategy: str
    certificate: str
    exactness: Exactness
    proposed: int
    accepted: int
    turned_off: tuple[str, ...] = ()  # by `auto`, for most of the reply, as they did not pay
