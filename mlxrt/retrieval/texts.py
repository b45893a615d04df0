"""Users' texts as tokens, in which a marker that they typed stays text."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from tokenizers import normalizers

from mlxrt.checkpoints.recipe import Recipe
from mlxrt.errors import InvalidArgument
from mlxrt.text.vocabulary import Vocabulary, split_inside

_TEXTS_AT_ONCE = 128  # the tokenizer takes a hundred bytes a token
_CHARACTERS_A_TOKEN = 8  # nearly always more than enough
_UNSETTLED_TOKENS = 64  # where a text was cut short, which may have split a word


class TextEncoder:
    """`tokenizer` is one of transformers. `markup` is what will be written around the texts."""

    def __init__(self, tokenizer: Any, recipe: Recipe, markup: str) -> None:
        self._backend = backend = tokenizer.backend_tokenizer
        if recipe.lowercase:
            own = [] if backend.normalizer is None else [backend.normalizer]
            backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *own])
        self.vocabulary = Vocabulary(tokenizer, markup)
        split_inside(backend, self.vocabulary.controls)
        backend.no_truncation()
        backend.no_padding()
        self.keeps_end: bool = tokenizer.truncation_side == "left"
        self._enough = recipe.max_tokens + _UNSETTLED_TOKENS

        pair = backend.encode("a", "b")
        self.around_one = _around(backend.encode("a"))
        self.around_two = _around(pair)
        self.has_types = any(pair.type_ids) and "token_type_ids" in tokenizer.model_input_names

        # Escaping takes one text at a time. Most models write no control token of their own
        # beside a text, so their tokenizer can spell them all out, and take many texts at once.
        prompts = " ".join(recipe.prompts.values())
        prompts_have_controls = any(control in prompts for control in self.vocabulary.controls)
        self._escapes = bool(markup) or prompts_have_controls
        backend.encode_special_tokens = not self._escapes

    def encode(self, texts: Sequence[str], prompt: str = "") -> Iterator[list[int]]:
        """Each text's tokens, after those of one of the checkpoint's prompts."""
        for _, tokens in self._read(texts, prompt):
            yield tokens

    def escape(self, texts: Sequence[str]) -> Iterator[str]:
        """Each text, ready to be written into the markup."""
        for part, _ in self._read(texts, ""):
            yield self.vocabulary.escape(part)

    def keep(self, tokens: list[int], count: int) -> list[int]:
        """So many tokens, from the side that the tokenizer keeps."""
        if self.keeps_end:
            return tokens[max(len(tokens) - count, 0) :]
        return tokens[:count]

    def _read(self, texts: Sequence[str], prompt: str) -> Iterator[tuple[str, list[int]]]:
        """Each text and its tokens. Of one that is far beyond the limit, only enough to show it."""
        first_reach = self._enough * _CHARACTERS_A_TOKEN
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            some = texts[start : start + _TEXTS_AT_ONCE]
            encoded = self._tokenise([self._part(text, first_reach) for text in some], prompt)
            for text, tokens in zip(some, encoded, strict=True):
                reach = first_reach
                while reach < len(text) and len(tokens) < self._enough:
                    reach *= 4
                    (tokens,) = self._tokenise([self._part(text, reach)], prompt)
                yield self._part(text, reach), tokens

    def _part(self, text: str, characters: int) -> str:
        return text[-characters:] if self.keeps_end else text[:characters]

    def _tokenise(self, texts: list[str], prompt: str) -> list[list[int]]:
        if self._escapes:
            escaped = map(self.vocabulary.escape, texts)
            return [self.vocabulary.encode(prompt + text, escaped=True) for text in escaped]
        prompted = [prompt + text for text in texts]
        try:
            encodings = self._backend.encode_batch_fast(prompted, add_special_tokens=False)
        except (TypeError, UnicodeError):
            raise InvalidArgument("a text is not valid Unicode: it has a lone surrogate") from None
        return [encoding.ids for encoding in encodings]


def _around(encoding: Any) -> list[list[int]]:
    """The tokens that a tokenizer has put before, between and after an encoding's texts."""
    parts: list[list[int]] = [[]]
    marked = zip(encoding.sequence_ids, encoding.ids, strict=True)
    for text, run in groupby(marked, key=lambda pair: pair[0]):
        if text is None:
            parts[-1] += [token for _, token in run]
        else:
            parts.append([])
    return parts
