"""What the `grammar` strategy proposes, with a real tokenizer."""

import pytest
from transformers import AutoTokenizer

from mlxrt import Sampling
from mlxrt.grammar.matcher import Constraint, Grammars
from mlxrt.sampling.sampler import Sampler
from mlxrt.speculation.forced import ForcedTokens
from mlxrt.speculation.strategy import DraftRow
from tests import tiny

FIELDS = {"name": {"type": "string"}, "kind": {"const": "café"}, "age": {"type": "integer"}}
PERSON = {"schema": {"type": "object", "properties": FIELDS, "required": list(FIELDS)}}


@pytest.fixture(scope="module")
def outline():
    tokenizer = AutoTokenizer.from_pretrained(tiny.SMOL)
    grammars = Grammars(tokenizer, len(tokenizer), [tokenizer.eos_token_id])

    def after(text, constraint):
        tokens, sampler = tokenizer.encode(text), Sampler(Sampling())
        matcher = grammars.matcher(Constraint.of(**constraint), None)
        sampler.begin(tokens, generated=len(tokens), matcher=matcher)
        before = matcher.mask()
        [draft] = ForcedTokens().propose([DraftRow(tokens, sampler, len(tokenizer))])
        assert matcher.mask() == before
        return tokenizer.decode(draft)

    return after


@pytest.mark.parametrize(
    ("constraint", "so_far", "expected"),
    [
        (PERSON, "", '{"name": "'),
        (PERSON, '{"name": "Ada', ""),
        (PERSON, '{"name": "Ada",', ' "kind": "café", "age": '),
        ({"regex": "[0-9]+ apples and [0-9]+"}, "12 apples", " and "),
        ({"choices": ["yes", "no"]}, "", ""),
    ],
)
def test_fixed_text_is_proposed_across_optional_spaces(outline, constraint, so_far, expected):
    assert outline(so_far, constraint) == expected
