"""The `grammar` strategy: tokens that the grammar forces go in as one block."""

from collections.abc import Sequence

from mlxrt.speculation.certificate import invariant
from mlxrt.speculation.strategy import DraftRow, Strategy, sampler_of


class ForcedTokens(Strategy):
    id = "grammar"
    capabilities = ("block", "host-compatible")
    certificates = invariant(id, "block")

    def propose(self, rows: Sequence[DraftRow]) -> list[list[int]]:
        return [_forced(row) for row in rows]

    def forecast(self, row: DraftRow) -> tuple[float, int]:
        return 1.0, len(_forced(row))


def _forced(row: DraftRow) -> list[int]:
    matcher = sampler_of(row).matcher
    return matcher.forced() if matcher else []
