"""A checked draft: a chain or a tree of tokens below the row's last token, its root."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from mlxrt.grammar.matcher import Matcher


@dataclass(frozen=True)
class Draft:
    """Row 0 of the segment is the root, and row `i + 1` is `tokens[i]`."""

    tokens: list[int]
    parents: tuple[int, ...] | None = None  # each row's parent, -1 for the root; None for a chain

    @classmethod
    def of(
        cls, proposal: Any, limit: int, vocab_size: int, matcher: Matcher | None, branch: bool
    ) -> "Draft":
        """Merge continuations, best first, into at most `limit` tokens. Raises on nonsense."""
        paths = proposal.tolist() if hasattr(proposal, "tolist") else proposal
        if isinstance(paths, str | bytes) or not isinstance(paths, Sequence):
            raise TypeError(f"a draft must be a list of token ids, not {proposal!r:.40}")
        if not (paths and isinstance(paths[0], Sequence)):
            paths = [paths]
        rows: dict[tuple[int, int], int] = {}  # (parent, token) -> row
        for path in paths if branch else paths[:1]:
            tokens = [_token(each, vocab_size) for each in islice(path, limit)]
            row = 0
            for token in tokens[: matcher.allowed_prefix(tokens)] if matcher else tokens:
                if (row, token) not in rows and len(rows) == limit:
                    break
                row = rows.setdefault((row, token), len(rows) + 1)
        parents = (-1, *(parent for parent, _ in rows))
        chain = parents == tuple(range(-1, len(rows)))
        return cls([token for _, token in rows], None if chain else parents)

    def paths(self) -> list[tuple[int, ...]]:
        """For each row, the draft tokens up to and including it."""
        paths: list[tuple[int, ...]] = [()]
        for row, token in enumerate(self.tokens, 1):
            paths.append((*paths[self.parents[row] if self.parents else row - 1], token))
        return paths


def _token(value: Any, vocab_size: int) -> int:
    if isinstance(value, bool) or not 0 <= (token := operator.index(value)) < vocab_size:
        raise ValueError(f"{value!r} is not a token id from 0 to {vocab_size - 1}")
    return token
