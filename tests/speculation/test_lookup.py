"""The n-gram index, and the shaping of proposals into drafts."""

import random

from mlxrt.speculation.draft import Draft
from mlxrt.speculation.lookup import SLICE, Index


class Counted(list):
    reads = 0

    def __getitem__(self, index):
        part = super().__getitem__(index)
        self.reads += len(part)
        return part


def longest_match(tokens):
    def length(end):
        return next((n for n in range(end) if tokens[end - 1 - n] != tokens[-1 - n]), end)

    return max(map(length, range(1, len(tokens))), default=0)


def test_matches_are_real_and_none_is_missed():
    rng = random.Random(0)
    for alphabet in (2, 5, 40):
        index, tokens = Index(), []
        while len(tokens) < 200:
            tokens += rng.choices(range(alphabet), k=rng.randint(1, 6))
            index.update(tokens)
            source, matched, best = index.source, index.matched, longest_match(tokens)
            assert tokens[source - matched : source] == tokens[len(tokens) - matched :]
            assert source < len(tokens)
            assert matched >= max(size for size in (0, 1, 2, 4) if size <= best)


def test_a_copy_is_followed_past_nearer_but_shorter_matches():
    index, tokens = Index(), [1, 2, 3, 4, 5, 6, 7, 8, 9, 0, 2, 3, 4, 5, 0]
    for token in (1, 2, 3, 4, 5):
        tokens.append(token)
        index.update(tokens)
    assert index.continuation(tokens, 3) == [6, 7, 8]


def test_a_loop_goes_round_again():
    index, tokens = Index(), [9, 1, 2, 1, 2]
    index.update(tokens)
    assert index.continuation(tokens, 5) == [1, 2, 1, 2, 1]


def test_the_work_for_a_token_is_bounded_however_long_the_prompt():
    index, tokens, reads = Index(), Counted(range(100_000)), []
    for token in range(99_000, 99_040):
        tokens.append(token)
        tokens.reads = 0
        index.update(tokens)
        reads.append(tokens.reads)
    assert max(reads) < 4 * SLICE and max(reads[-10:]) < 100
    assert index.continuation(tokens, 2) == [99_040, 99_041]


def test_nearly_every_passage_of_a_long_prompt_is_found():
    rng = random.Random(0)
    index, tokens, found = Index(), rng.choices(range(200_000), k=3 * SLICE), 0
    starts = [*range(SLICE - 5, SLICE + 2), *rng.sample(range(3 * SLICE - 5), 200)]
    for start in [0, 0, *starts]:
        tokens += tokens[start : start + 4]
        index.update(tokens)
        found += index.continuation(tokens, 1) == [tokens[start + 4]] and start > 0
    assert found >= 0.98 * len(starts)


def test_continuations_merge_into_a_tree_best_first():
    paths = [[1, 2, 3], [1, 4], [5, 6, 7]]
    tree = Draft.of(paths, 5, 10, None, branch=True)
    assert tree == Draft([1, 2, 3, 4, 5], (-1, 0, 1, 2, 1, 0))
    assert tree.paths() == [(), (1,), (1, 2), (1, 2, 3), (1, 4), (5,)]
    assert Draft.of(paths, 5, 10, None, branch=False) == Draft([1, 2, 3])
    assert Draft.of(paths, 2, 10, None, branch=True) == Draft([1, 2])
