"""What speculation did for one reply."""

from dataclasses import dataclass

from mlxrt.speculation.certificate import Exactness


@dataclass(frozen=True)
class Speculation:
    """Draft tokens over all strategies used, and the strategy that had the most accepted."""

    strategy: str
    certificate: str
    exactness: Exactness
    proposed: int
    accepted: int
    turned_off: tuple[str, ...] = ()  # by `auto`, for most of the reply, as they did not pay
