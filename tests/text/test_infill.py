"""Fill in the middle, in each family's own tokens and order."""

import re

import pytest
from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast

from mlxrt.api.types import Gap
from mlxrt.text.prompts.infill import InfillEncoder
from tests.server import steering


def tokenizer_with(*tokens):
    copy = Tokenizer.from_str(steering.tokenizer().to_str())
    copy.add_tokens(list(tokens))  # not special, as in Qwen's
    return PreTrainedTokenizerFast(tokenizer_object=copy)


@pytest.mark.parametrize(
    "pieces",
    [
        ("<|fim_prefix|>", "one", "<|fim_suffix|>", "two", "<|fim_middle|>"),
        ("<fim_prefix>", "one", "<fim_suffix>", "two", "<fim_middle>"),
        ("<｜fim▁begin｜>", "one", "<｜fim▁hole｜>", "two", "<｜fim▁end｜>"),
        ("[SUFFIX]", "two", "[PREFIX]", "one"),
    ],
)
def test_the_prompt_has_the_familys_form_and_a_files_text_stays_text(pieces):
    tokenizer = tokenizer_with(*pieces[::2])
    encoder, markers = InfillEncoder(tokenizer), tokenizer.convert_tokens_to_ids(pieces[::2])
    prompt = encoder.encode(Gap("one", "two"), 100)
    assert prompt.tokens == tokenizer.encode("".join(pieces))
    assert prompt.end_tokens == {*markers, tokenizer.convert_tokens_to_ids("<|endoftext|>")}
    typed = encoder.encode(Gap(pieces[0], pieces[2], [("a", pieces[2])]), 100).tokens
    assert [each for each in typed if each in markers] == markers
    assert tokenizer.decode(typed).count(pieces[2]) == 3


@pytest.mark.parametrize(
    "expected",
    [
        # As in the StarCoder2 paper, and in Qwen2.5-Coder's report.
        "<repo_name>project<file_sep>a\nx<file_sep><fim_prefix>file\none<fim_suffix>two<fim_middle>",
        "<|repo_name|>project\n<|file_sep|>a\nx<|file_sep|>file\n"
        "<|fim_prefix|>one<|fim_suffix|>two<|fim_middle|>",
    ],
)
def test_other_files_are_laid_out_as_the_family_was_trained(expected):
    tokenizer = tokenizer_with(*re.findall("<[^>]+>", expected))
    prompt = InfillEncoder(tokenizer).encode(Gap("one", "two", [("a", "x")]), 100)
    assert prompt.tokens == tokenizer.encode(expected)
