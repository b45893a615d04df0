"""The `grammar` strategy: tokens that the grammar forces go in as one block."""

from collections.abc import Sequence

from mlxrt.grammar.matcher import Matcher
from mlxrt.speculation.certificate import invariant
from mlxrt.speculation.strategy import DraftRow, Strategy, sampler_of

ENOUGH = 64  # bytes of look-ahead


class ForcedTokens(Strategy):
    id = "grammar"
    capabilities = ("block", "host-compatible")
    certificates = invariant(id, "block")

    def propose(self, rows: Sequence[DraftRow]) -> list[list[int]]:
        return [_outline(row) for row in rows]

    def forecast(self, row: DraftRow) -> tuple[float, int]:
        return 0.97, len(_outline(row))


def _outline(row: DraftRow) -> list[int]:
    if not (row.state and row.state[0] == len(row.tokens)):
        matcher = sampler_of(row).matcher
        row.state = (len(row.tokens), _fixed_tokens(matcher.clone()) if matcher else [])
    tokens: list[int] = row.state[1]
    return tokens


def _fixed_tokens(trial: Matcher) -> list[int]:
    """The text that must come next, taking each optional space as present.

    JSON may have a space after every comma and colon, so little of it is forced outright.
    """
    tokens = trial.forced()
    for token in tokens:
        trial.commit(token)
    text = b""
    while len(text) < ENOUGH:
        forced = trial.forced_bytes()
        if not (_consume(trial, forced) and _consume(trial, b" ")):
            text += forced
            break
        text += forced
        if not trial.forced_bytes():
            text += b" " * text.endswith(b":")
            break
        text += b" "
    return tokens + trial.tokenizer.tokenize_bytes(text)


def _consume(trial: Matcher, text: bytes) -> bool:
    tokens = trial.tokenizer.tokenize_bytes(text)
    if trial.allowed_prefix(tokens) < len(tokens):
        return False
    for token in tokens:
        trial.commit(token)
    return True
