"""Texts, and pairs of them, as the rows of tokens that a model was trained on. No MLX."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mlxrt.api.options import checked_tokens
from mlxrt.api.retrieval import Embedding, Reranking
from mlxrt.errors import ContextOverflow, InvalidArgument, LoadError
from mlxrt.loading.recipe import Recipe

# The prompt that Qwen3's rerankers were trained to answer.
_JUDGE_OPENING = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n"
)
_JUDGE_CLOSING = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
_JUDGE_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"

_TEXTS_AT_ONCE = 128  # the tokenizer takes a hundred bytes a token
_CHARACTERS_A_TOKEN = 8  # nearly always more than enough
_UNSETTLED_TOKENS = 64  # at the end of a text that was cut short, which may have split a word


class Row(NamedTuple):
    tokens: NDArray[np.int32]
    second: int  # where the tokens of type 1 begin
    is_cut: bool = False


class RowMaker:
    """`tokenizer` is one of the tokenizers library. A `judge` is a decoder that says yes or no."""

    def __init__(self, tokenizer: Any, recipe: Recipe, vocab_size: int, judge: bool) -> None:
        self._tokenizer, self._recipe, self._vocab_size = tokenizer, recipe, vocab_size
        tokenizer.no_truncation()
        tokenizer.no_padding()
        self._around_one = _around(tokenizer.encode("a"))
        self.answers: list[int] = []  # a judge's tokens for yes and for no
        if judge:
            opening, closing, yes, no = self._plain([_JUDGE_OPENING, _JUDGE_CLOSING, "yes", "no"])
            if len(yes + no) != 2:
                raise LoadError('this reranker has no single tokens for "yes" and "no"')
            self._around_two, self._has_types = [opening, [], closing], False
            self.answers = yes + no
        else:
            pair = tokenizer.encode("a", "b")
            self._around_two, self._has_types = _around(pair), any(pair.type_ids)
        tokenizer.encode_special_tokens = True  # from here on, "[SEP]" in a text is text

    def for_embedding(self, work: Embedding) -> list[Row]:
        prompt, (opening, closing) = self._prompt(work.prompt_name), self._around_one
        texts = self._encode([prompt + each for each in work.inputs if isinstance(each, str)])
        rows = []
        for index, given in enumerate(work.inputs):
            if isinstance(given, str):
                tokens = [*opening, *next(texts), *closing]
            elif work.prompt_name is None:
                tokens = checked_tokens(given, self._vocab_size)
            else:
                raise InvalidArgument("token ids are fed as they are, so they take no prompt_name")
            if not tokens:
                raise InvalidArgument(f"input {index} is empty")
            excess = self._excess(f"input {index}", len(tokens), work.truncate)
            if excess:
                end = len(tokens) - len(closing) * isinstance(given, str)
                del tokens[max(end - excess, 0) : end]
            rows.append(self._row(tokens, len(tokens), excess > 0))
        return rows

    def for_reranking(self, work: Reranking) -> list[Row]:
        query, documents = work.query, work.documents
        if self.answers:
            query = f"<Instruct>: {work.instruction or _JUDGE_INSTRUCTION}\n<Query>: {query}\n"
            documents = [f"<Document>: {document}" for document in documents]
        elif work.instruction:
            raise InvalidArgument("only Qwen3's rerankers take an instruction: leave it out")
        opening, middle, closing = self._around_two
        frame = len(opening + middle + closing)
        room, asked = max(self._recipe.max_tokens - frame, 0), next(self._encode([query]))
        rows = []
        for index, document in enumerate(self._encode(documents)):
            length = frame + len(asked) + len(document)
            excess = self._excess(f"document {index}, with the query,", length, work.truncate)
            # The longer of the two gives way first.
            half = (room + (len(asked) > len(document))) // 2
            kept = asked[: max(room - len(document), half)]
            first = [*opening, *kept, *middle]
            tokens = [*first, *document[: room - len(kept)], *closing]
            second = len(first) if self._has_types else len(tokens)
            rows.append(self._row(tokens, second, excess > 0))
        return rows

    def _row(self, tokens: list[int], second: int, is_cut: bool) -> Row:
        if len(tokens) > self._recipe.max_tokens:  # a limit so low that the frame passes it
            raise ContextOverflow(len(tokens), self._recipe.max_tokens)
        row = Row(np.array(tokens, np.int32), second, is_cut)
        if row.tokens.max() >= self._vocab_size:
            raise InvalidArgument(f"the model has no embedding for the token {row.tokens.max()}")
        return row

    def _excess(self, what: str, length: int, truncate: bool) -> int:
        limit = self._recipe.max_tokens
        if length > limit and not truncate:
            error = ContextOverflow(length, limit)
            error.args = (f"{what} is too long: at least {length} tokens > {limit} maximum",)
            raise error
        return max(length - limit, 0)

    def _prompt(self, name: str | None) -> str:
        prompts = dict(self._recipe.prompts)
        if name is None:
            return prompts.get(self._recipe.default_prompt or "", "")
        if not isinstance(name, str) or name not in prompts:
            known = ", ".join(prompts) or "none, so write any prefix into the text"
            raise InvalidArgument(f"there is no prompt named {name!r:.40}; this model has {known}")
        return prompts[name]

    def _encode(self, texts: Sequence[str]) -> Iterator[list[int]]:
        """Each text's tokens. Of one that is far beyond the limit, only enough to show it."""
        enough = self._recipe.max_tokens + _UNSETTLED_TOKENS
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            some, reach = texts[start : start + _TEXTS_AT_ONCE], enough * _CHARACTERS_A_TOKEN
            for text, tokens in zip(some, self._plain([t[:reach] for t in some]), strict=True):
                read = reach
                while read < len(text) and len(tokens) < enough:
                    read *= 4
                    (tokens,) = self._plain([text[:read]])
                yield tokens

    def _plain(self, texts: list[str]) -> list[list[int]]:
        texts = [text.lower() for text in texts] if self._recipe.lowercase else texts
        try:
            encodings = self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)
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
