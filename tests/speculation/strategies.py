"""Strategies for tests."""

import random

from mlxrt import Certificate, Exactness, Strategy
from mlxrt.speculation.certificate import MODES

EVERYTHING = ("linear", "block", "tree", "ancestor-mask", "host-compatible")


def strategy(id="mine", propose=lambda row: [], certificates=None, **attributes):
    if certificates is None:
        certificates = [Certificate(f"{id}/1", Exactness.SEED_PATH_INVARIANT)]
    members = {"id": id, "certificates": certificates, "capabilities": EVERYTHING, **attributes}
    members["propose"] = lambda self, rows: [propose(row) for row in rows]
    return type("Made", (Strategy,), members)()


class Oracle(Strategy):
    """Knows the plain replies, and spoils them as `kind` says."""

    id = "oracle"
    capabilities = EVERYTHING
    certificates = (
        Certificate(
            "oracle/1", "seed_path_invariant", modes=MODES, shape="tree", host_samplers=["mirostat"]
        ),
    )

    def __init__(self):
        self.kind = "perfect"
        self.replies = {}
        self.random = random.Random(0)

    def propose(self, rows):
        return [self._paths(row) for row in rows]

    def _paths(self, row):
        prompt = next(p for p in self.replies if tuple(row.tokens[: len(p)]) == p)
        right = list(self.replies[prompt][len(row.tokens) - len(prompt) :])
        wrong = [token ^ 1 for token in right]
        cut = self.random.randrange(row.limit + 1)
        return {
            "perfect": right,
            "wrong": wrong,
            "partly": right[:cut] + wrong[cut:],
            "random": [self.random.randrange(row.vocab_size) for _ in range(cut + 1)],
            "tree": [wrong[:2], right[:1] + wrong[1:2], right],  # the truth comes last
            "wrong tree": [wrong[:2], [token ^ 2 for token in right]],
        }[self.kind]
