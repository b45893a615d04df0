"""Texts, and pairs of them, as the rows of tokens that a model was trained on. No MLX."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mlxrt.api.checks import checked_tokens
from mlxrt.api.retrieval import Embedding, Reranking
from mlxrt.checkpoints.recipe import Judge, Recipe
from mlxrt.errors import ContextOverflow, InvalidArgument, LoadError
from mlxrt.retrieval.template import ChatTemplate, find_template
from mlxrt.retrieval.texts import TextEncoder

# The prompt that Qwen3's rerankers were trained to answer.
_QWEN_OPENING = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n"
)
_QWEN_CLOSING = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
_QWEN_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"

_TASKS = ("query", "document")  # the prompts whose name a chat template is told


class Row(NamedTuple):
    tokens: NDArray[np.int32]
    second: int  # where the tokens of type 1 begin
    is_cut: bool = False


class _Draft(NamedTuple):
    """A row that has been cut to the limit, and the length that it had before."""

    tokens: list[int]
    length: int
    second: int | None = None


class RowMaker:
    """`tokenizer` is one of transformers."""

    def __init__(self, name: str, tokenizer: Any, recipe: Recipe, vocab_size: int) -> None:
        self._recipe = recipe
        self._limit = recipe.max_tokens
        self._vocab_size = vocab_size
        self._texts_in_row = 2 if recipe.reranks else 1
        self._template = find_template(
            name, tokenizer, recipe.chat, self._texts_in_row, self._prompt(None)
        )
        self._uses_qwens_prompt = recipe.may_use_qwens_prompt and self._template is None

        markup = ""
        if self._template is not None:
            markup = self._template.source
        elif self._uses_qwens_prompt:
            markup = _QWEN_OPENING + _QWEN_CLOSING
        self._texts = TextEncoder(tokenizer, recipe, markup)
        self._around_two = self._texts.around_two
        if self._uses_qwens_prompt:
            encode = self._texts.vocabulary.encode
            self._around_two = [encode(_QWEN_OPENING), [], encode(_QWEN_CLOSING)]

        self.answers: list[int] = []  # a judge's token for true, and any for false
        if recipe.judge is not None:
            self.answers = self._answers(name, recipe.judge, markup)

    def for_embedding(self, work: Embedding) -> list[Row]:
        prompt = self._prompt(work.prompt_name)
        texts = [each for each in work.inputs if isinstance(each, str)]
        if self._template is None:
            drafts = self._single_texts(texts, prompt)
        else:
            task = work.prompt_name if work.prompt_name in _TASKS else None
            drafts = self._chats(self._template, [], texts, prompt, task)
        rows = []
        for index, given in enumerate(work.inputs):
            if isinstance(given, str):
                draft = next(drafts)
            elif work.prompt_name is None:
                if work.doubts_ids:
                    self._check_own_ids(index, given)
                tokens = checked_tokens(given, self._vocab_size)
                draft = _Draft(self._texts.keep(tokens, self._limit), len(tokens))
            else:
                raise InvalidArgument("token ids are fed as they are, so they take no prompt_name")
            rows.append(self._row(f"input {index}", draft, work.truncate))
        return rows

    def _check_own_ids(self, index: int, ids: Sequence[int]) -> None:
        opening, closing = self._texts.around_one
        has_opening = list(ids[: len(opening)]) == opening
        has_closing = list(ids[len(ids) - len(closing) :]) == closing
        if not (opening + closing and has_opening and has_closing):
            raise InvalidArgument(
                f"input {index} has token ids that may be another tokenizer's, such as OpenAI's: "
                "send the text. LangChain does with check_embedding_ctx_length=False"
            )

    def for_reranking(self, work: Reranking) -> list[Row]:
        prompt = self._prompt(None)
        if work.instruction and not self._takes_instruction():
            raise InvalidArgument(
                "only rerankers whose prompt has a place for it take an instruction: leave it out"
            )
        if self._template is not None:
            if work.instruction:
                (prompt,) = self._texts.escape([work.instruction])
            drafts = self._chats(self._template, [work.query], work.documents, prompt, None)
        elif self._uses_qwens_prompt:
            instruction = work.instruction or prompt or _QWEN_INSTRUCTION
            query = f"<Instruct>: {instruction}\n<Query>: {work.query}\n"
            documents = [f"<Document>: {document}" for document in work.documents]
            drafts = self._pairs(query, documents, "")
        else:
            drafts = self._pairs(work.query, work.documents, prompt)
        return [
            self._row(f"document {index}, with the query,", draft, work.truncate)
            for index, draft in enumerate(drafts)
        ]

    def _single_texts(self, texts: Sequence[str], prompt: str) -> Iterator[_Draft]:
        opening, closing = self._texts.around_one
        frame = len(opening) + len(closing)
        room = max(self._limit - frame, 0)
        for text in self._texts.encode(texts, prompt):
            yield _Draft([*opening, *self._texts.keep(text, room), *closing], frame + len(text))

    def _pairs(self, query: str, documents: Sequence[str], prompt: str) -> Iterator[_Draft]:
        """The longer of the two texts gives way first."""
        opening, middle, closing = self._around_two
        frame = len(opening) + len(middle) + len(closing)
        room = max(self._limit - frame, 0)
        (asked,) = self._texts.encode([query], prompt)
        for document in self._texts.encode(documents):
            half = room // 2
            if len(asked) > len(document):
                half = room - half  # the longer one gets the odd token
            kept = self._texts.keep(asked, max(room - len(document), half))
            first = [*opening, *kept, *middle]
            tokens = [*first, *self._texts.keep(document, room - len(kept)), *closing]
            second = len(first) if self._texts.has_types else None
            yield _Draft(tokens, frame + len(asked) + len(document), second)

    def _chats(
        self,
        template: ChatTemplate,
        before: Sequence[str],
        texts: Sequence[str],
        prompt: str,
        task: str | None,
    ) -> Iterator[_Draft]:
        """A row for each text, after those `before`. It is cut as a whole, but keeps its ending."""

        def encode(escaped: Sequence[str]) -> list[int]:
            rendered = template.render(escaped, prompt, task)
            return self._texts.vocabulary.encode(rendered, escaped=True)

        # What two unlike texts leave in common is the template's own.
        shortest = encode(["0"] * self._texts_in_row)
        ending = _common_end(shortest, encode(["1 2 3 4"] * self._texts_in_row))
        escaped_before = list(self._texts.escape(before))
        for text in self._texts.escape(texts):
            tokens = encode([*escaped_before, text])
            length = len(tokens)
            # If the limit leaves no room for any text, the row stays too long, and is refused.
            if length > self._limit >= len(shortest):
                body = tokens[: length - len(ending)]
                tokens = [*self._texts.keep(body, self._limit - len(ending)), *ending]
            yield _Draft(tokens, length)

    def _row(self, what: str, draft: _Draft, truncate: bool) -> Row:
        if not draft.tokens:
            raise InvalidArgument(f"{what} is empty")
        is_cut = draft.length > self._limit
        if is_cut and not truncate:
            error = ContextOverflow(draft.length, self._limit)
            error.args = (
                f"{what} is too long: at least {draft.length} tokens > {self._limit} maximum",
            )
            raise error
        if len(draft.tokens) > self._limit:  # a limit so low that the frame passes it
            raise ContextOverflow(len(draft.tokens), self._limit)
        tokens = np.array(draft.tokens, np.int32)
        if tokens.max() >= self._vocab_size:
            raise InvalidArgument(f"the model has no embedding for the token {tokens.max()}")
        second = len(tokens) if draft.second is None else draft.second
        return Row(tokens, second, is_cut)

    def _prompt(self, name: str | None) -> str:
        prompts = self._recipe.prompts
        if name is None:
            return prompts.get(self._recipe.default_prompt or "", "")
        if not isinstance(name, str) or name not in prompts:
            known = ", ".join(prompts) or "none, so write any prefix into the text"
            raise InvalidArgument(f"there is no prompt named {name!r:.40}; this model has {known}")
        return prompts[name]

    def _takes_instruction(self) -> bool:
        if self._template is None:
            return self._uses_qwens_prompt
        return self._template.shows_prompt()

    def _answers(self, name: str, judge: Judge, markup: str) -> list[int]:
        if judge.answers:
            return list(judge.answers)
        # Conversions drop the LogitScore's folder. Qwen3's prompt names the answers itself.
        if judge.lost_answers and '"yes" or "no"' not in markup:
            raise LoadError(
                f"{name} does not say which tokens are its answers: use the original checkpoint, "
                "or copy its 1_LogitScore/config.json here"
            )
        yes, no = self._texts.encode(["yes", "no"])
        if len(yes + no) != 2:
            raise LoadError(f'{name} has no single tokens for "yes" and "no"')
        return yes + no


def _common_end(one: list[int], other: list[int]) -> list[int]:
    count = 0
    for token, other_token in zip(reversed(one), reversed(other), strict=False):
        if token != other_token:
            break
        count += 1
    return one[len(one) - count :]
