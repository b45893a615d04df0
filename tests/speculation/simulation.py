"""The engine's use of a Speculator, with scripted replies and a made-up cost for each pass."""

from dataclasses import dataclass, field
from types import SimpleNamespace

import mlx.core as mx
import numpy as np

from mlxrt.api.sampling import Sampling
from mlxrt.sampling.draw import Sample
from mlxrt.sampling.sampler import Sampler
from mlxrt.speculation.speculator import Speculator
from mlxrt.speculation.verify import verify

GREEDY = Sampling(temperature=0)
STEP = 1000.0  # seconds, so that real time spent drafting counts for nothing
EARLY_READ = 0.1  # of a one-token step, when the graph cannot be built during the last pass


def cpu(tokens):
    return float(np.interp(tokens, [1, 2, 8, 16, 128], [1, 1.8, 2, 2.7, 14]))


def nearly_free(tokens):
    return float(np.interp(tokens, [1, 2, 5, 8, 9, 128], [1, 1.02, 1.4, 1.8, 6, 20]))


def linear(tokens):
    return float(tokens)


def speculator(vocab_size=512, verifies_trees=True, default="auto"):
    shape = SimpleNamespace(
        vocab_size=vocab_size, layer_count=2, max_verify_length=8, verifies_trees=verifies_trees
    )
    return Speculator(shape, "llama", default)


class ScriptedRow:
    def __init__(self, owner, prompt, reply, matcher=None, **options):
        self.tokens, self.script = list(prompt), [*prompt, *reply]
        self.drafting = owner.admit(GREEDY, constrained=matcher is not None, **options)
        self.sampler = Sampler(GREEDY)
        self.sampler.begin(prompt, matcher=matcher)
        self.has_next_token, self.cache = False, None

    @property
    def room(self):
        return len(self.script) - len(self.tokens) - 1

    def commit(self, drawn):
        assert drawn.token == self.script[len(self.tokens)]
        self.tokens.append(drawn.token)
        self.sampler.commit(drawn.token)
        return self.room >= 0

    def draw(self):
        self.commit(Sample(self.script[len(self.tokens)]))
        self.has_next_token = True


@dataclass
class Run:
    cost: float = 0.0
    drafts: list = field(default_factory=list)  # (step, length)


def run(owner, rows, cost, vocab_size=512):
    result, step = Run(), 0
    while rows := [row for row in rows if row.room >= 0]:
        chosen = owner.choose(rows)
        for row in chosen:
            if not row.has_next_token:
                row.draw()
        drafts = owner.propose(chosen)
        checks, targets = [], []
        for row, draft in drafts.items():
            checks.append((row, draft, len(targets)))
            targets += [row.script[len(row.tokens) + len(path)] for path in draft.paths()]
            result.drafts.append((step, len(draft.tokens)))
        if checks:
            logits = (mx.array(targets)[:, None] == mx.arange(vocab_size)) * 1.0
            for row, verification in zip(drafts, verify(checks, logits), strict=True):
                all(map(row.commit, verification))
        for row in rows:
            if row not in drafts:
                if not row.has_next_token:
                    row.draw()
                row.has_next_token = False
        extra = len(targets) - len(drafts)
        owner.observe(len(rows), 0, extra, STEP * cost(len(rows) + extra))
        result.cost += cost(len(rows) + extra) + EARLY_READ * bool(chosen)
        step += 1
    return result


def speed_up(cases, cost, vocab_size=512):
    """`auto` against `off`, for (prompt, reply) pairs decoded together on a fresh model."""
    costs = []
    for mode in ("off", "auto"):
        owner = speculator(vocab_size, default=mode)
        rows = [ScriptedRow(owner, *case) for case in cases]
        costs.append(run(owner, rows, cost, vocab_size).cost)
    return costs[0] / costs[1]
