"""The draft model: its cache, its memory, its tokenizer, and a real pair."""

import random

import pytest
from transformers import AutoTokenizer

import mlxrt
from mlxrt.forward.packed import pack
from mlxrt.sampling.sampler import Sampler
from mlxrt.speculation.draft_model import CHUNK, DraftModel, check_tokenizers
from mlxrt.speculation.strategy import DraftRow
from tests import tiny


def row_of(tokens, limit=4, vocab_size=512):
    row = DraftRow(tokens, Sampler(mlxrt.Sampling(temperature=0)), vocab_size)
    row.limit = limit
    return row


@pytest.mark.parametrize("architecture", ["llama", "gemma3_text", "qwen3_next"])
def test_wrong_guesses_leave_no_trace_and_memory_stays_within_the_charge(architecture):
    packed = pack(tiny.build_model(architecture), fingerprint=None)
    drafter, rng = DraftModel(packed, 0, ""), random.Random(0)
    texts = [rng.sample(range(400), length) for length in (3, 20, 120)]
    rows = [row_of(text, limit) for text, limit in zip(texts, (1, 4, 6), strict=True)]
    for _ in range(7):
        for text, draft in zip(texts, drafter.propose(rows), strict=True):
            text += [*draft[: rng.randint(0, len(draft))], rng.randrange(400)]
        charged = sum(drafter.bytes_for(len(row.tokens) + row.limit) for row in rows)
        assert 0 < packed.store.nbytes <= packed.store.limit <= charged
    for text, row, draft in zip(texts, rows, drafter.propose(rows), strict=True):
        fresh = row_of(text, row.limit)
        again = drafter.propose([fresh])[0] or drafter.propose([fresh])[0]
        assert draft == again and len(draft) == row.limit
        drafter.release(fresh)
        drafter.release(row)
    assert packed.store.nbytes == packed.store.limit == 0


def test_rows_share_passes_and_a_long_prompt_is_read_in_chunks(monkeypatch):
    packed = pack(tiny.build_model(), fingerprint=None)
    run, passes = packed.run, []
    monkeypatch.setattr(
        packed, "run", lambda s, tokens: passes.append(tokens.size) or run(s, tokens)
    )
    drafter = DraftModel(packed, 0, "")
    image = [9000] * 3 * CHUNK  # ids that only the target has
    rows = [row_of([5, 6]), row_of([*image, 7], vocab_size=300), row_of([8])]
    for step in range(4):
        drafts = drafter.propose(rows)
        assert [len(draft) for draft in drafts] == [4, 4 * (step >= 2), 4]
    assert len(passes) == 4 * 4 and max(passes) <= CHUNK + len(rows)
    assert max(drafts[1]) < 300


def test_nothing_is_drafted_beyond_the_draft_models_context():
    drafter = DraftModel(pack(tiny.build_model(), fingerprint=None), 0, "", context_length=10)
    assert [len(each) for each in drafter.propose([row_of([5] * 7), row_of([5] * 6)])] == [0, 4]
    assert drafter.propose([row_of([5] * 7)]) == [[]]


def test_a_different_tokenizer_is_refused_at_load(checkpoint):
    with pytest.raises(mlxrt.LoadError, match="tokenizer differs"):
        mlxrt.load(checkpoint(), draft_model=tiny.SMOL)


def test_extra_added_tokens_are_no_mismatch(checkpoint):
    plain, seeing, other = (AutoTokenizer.from_pretrained(checkpoint()) for _ in range(3))
    seeing.add_tokens(["<image>"])
    other.add_tokens(["<audio>"])
    check_tokenizers(seeing, plain)
    with pytest.raises(mlxrt.LoadError, match="<audio>"):
        check_tokenizers(seeing, other)


@pytest.mark.slow
def test_smollm2_135m_drafts_for_360m_with_unchanged_output():
    with mlxrt.load(tiny.SMOL_360M, draft_model=tiny.SMOL) as model:
        options = {"raw": True, "max_tokens": 12, "temperature": 0.7, "seed": 1}
        plain, drafted = [
            model.stream("The sky is blue because", speculation=name, **options)
            for name in ("off", "draft-model")
        ]
        assert drafted.result().tokens == plain.result().tokens
        assert drafted.result().speculation.accepted >= 4
