"""Pending logits, kept as rows of the passes that gave them."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import mlx.core as mx


@dataclass(slots=True)
class Logits:
    """One row of a pass's logits. It is not sliced out, as the next step wants them all."""

    batch: mx.array
    row: int

    def detach(self) -> None:
        """Stop pinning the other rows."""
        if self.batch.shape[0] > 1:
            self.batch = self.batch[mx.array([self.row])]
            self.row = 0
            mx.eval(self.batch)


def stack_rows(rows: Sequence[Logits]) -> mx.array:
    """The rows as one array; in steady decoding, the last pass's own."""
    parts = []
    for _, group in itertools.groupby(rows, key=lambda logits: id(logits.batch)):
        run = list(group)
        batch = run[0].batch
        wanted = [logits.row for logits in run]
        parts.append(batch if wanted == list(range(batch.shape[0])) else batch[mx.array(wanted)])
    return parts[0] if len(parts) == 1 else mx.concatenate(parts)
