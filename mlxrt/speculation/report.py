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
