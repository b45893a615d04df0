"""Builds llguidance's view of a model's tokenizer."""

from typing import Any

from llguidance import LLTokenizer, TokenizerWrapper

from mlxrt.errors import GrammarError


class _TextOnly:
    """A tokenizer in which control tokens, end tokens among them, never stand for text.

    With llguidance's own, a grammar holding the text "<think>" forces the control token of
    that name, and then fails on it.
    """

    bos_token_id = None

    def __init__(self, base: LLTokenizer, end_tokens: frozenset[int]) -> None:
        ids = range(base.vocab_size)
        self._base = base
        self._control = end_tokens | set(filter(base.is_special_token, ids))
        self.eos_token_id = base.eos_token
        self.special_token_ids = sorted(self._control)
        self.tokens = [base.decode_bytes([token]) for token in ids]

    def __call__(self, text: bytes) -> list[int]:
        tokens = []
        for token in self._base.tokenize_bytes(text):
            if token in self._control:
                tokens += self._base.greedy_tokenize(self.tokens[token].decode())
            else:
                tokens.append(token)
        return tokens


def grammar_tokenizer(hf_tokenizer: Any, width: int, end_tokens: frozenset[int]) -> LLTokenizer:
    """Ids that the logits have and the tokenizer lacks get no text, so no grammar allows them."""
    from llguidance.hf import from_tokenizer  # imports transformers

    ends = sorted(end_tokens) or None
    width = max(width, max(hf_tokenizer.get_vocab().values()) + 1)
    try:
        base = from_tokenizer(hf_tokenizer, width, ends, slices=[])
        return LLTokenizer(TokenizerWrapper(_TextOnly(base, end_tokens)), eos_token=ends)
    except ValueError as error:
        raise GrammarError(f"this model's tokenizer cannot run grammars: {error}") from error
