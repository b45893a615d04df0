"""One model's way from prompts to tokens, and from tokens to replies. Safe in any thread."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from numbers import Integral
from typing import Any

from mlxrt.api.types import Gap
from mlxrt.errors import InvalidArgument
from mlxrt.text.formats.families import MARKUP, Layout
from mlxrt.text.prompts.builder import ChatEncoder
from mlxrt.text.prompts.infill import InfillEncoder
from mlxrt.text.prompts.messages import read_tool_choice, read_tools
from mlxrt.text.prompts.prompt import Prompt
from mlxrt.text.prompts.reasoning import EFFORTS
from mlxrt.text.replies.reader import ReplyReader
from mlxrt.text.vocabulary import Vocabulary, check_unicode


class Codec:
    """Built on mlx-lm's `TokenizerWrapper` and the checkpoint's two configurations."""

    def __init__(
        self, tokenizer: Any, config: Mapping[str, Any], generation_config: Mapping[str, Any]
    ) -> None:
        self.hf_tokenizer = tokenizer._tokenizer
        self.has_template = bool(tokenizer.has_chat_template)
        self._vocabulary = Vocabulary(self.hf_tokenizer, f"{tokenizer.chat_template} {MARKUP}")
        self.vocab_size = self._vocabulary.size
        self._chat = ChatEncoder(tokenizer, self._vocabulary) if self.has_template else None
        self.can_reason = self._chat is not None and self._chat.reasoning.available

        ends = [*tokenizer.eos_token_ids, *(self._chat.end_tokens if self._chat else ())]
        for settings in (config, config.get("text_config") or {}, generation_config):
            named = settings.get("eos_token_id")
            ends += named if isinstance(named, list) else [named]
        self.end_tokens = frozenset(end for end in ends if isinstance(end, int) and end >= 0)

    def encode(self, text: str) -> list[int]:
        """Raw text, in which control tokens count, after one BOS if the tokenizer uses it."""
        if not isinstance(text, str):
            raise InvalidArgument(f"text must be a string, not {type(text).__name__}")
        tokens = self._vocabulary.encode(text)
        bos = self._vocabulary.bos
        return tokens if bos is None or tokens[:1] == [bos] else [bos, *tokens]

    def encode_markup(self, text: str) -> list[int]:
        """Part of a prompt or reply: control tokens count, and nothing is added."""
        return self._vocabulary.encode(text)

    def encode_after(self, tokens: Sequence[int], text: str) -> list[int]:
        """A user's text that follows `tokens`. On its own, some tokenizers would add a space."""
        encode = self._vocabulary.encode
        escaped = self._vocabulary.escape(text)
        for before in (self._vocabulary.decode(tokens[-1:]), "\n"):
            start = encode(before)
            whole = encode(before + escaped, escaped=True)
            if whole[: len(start)] == start:  # no token straddles the seam
                return whole[len(start) :]
        return encode(escaped, escaped=True)

    def encode_answer(self, tokens: Sequence[int], text: str, layout: Layout) -> list[int]:
        """An answer that follows `tokens`, with the space that some templates put before one."""
        if layout.leading_space and not text[0].isspace():
            text = f" {text}"
        return self.encode_after(tokens, text)

    def refuse_templated(self, text: str) -> None:
        """A program that has applied the template itself would have it applied twice."""
        if self._chat is not None and self._chat.is_rendering(text):
            raise InvalidArgument(
                "this prompt has been through the chat template already: pass raw=True (--raw) "
                "to run it as it is, or give the messages instead"
            )

    def decode(self, tokens: Sequence[int]) -> str:
        return self._vocabulary.decode(_token_ids(tokens))

    def token_bytes(self, token: int) -> bytes:
        return self._vocabulary.token_bytes(token)

    def prompt(
        self,
        prompt: str | Sequence[Mapping[str, Any]] | Sequence[int] | Gap,
        *,
        limit: int,
        raw: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool = True,
        reasoning: bool | str | None = None,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Prompt:
        """Check and tokenise a prompt. `limit` only spares work on text that is far too long."""
        if not isinstance(prompt, Iterable | Gap) or isinstance(prompt, Mapping | bytes | set):
            raise InvalidArgument("a prompt is a string, a list of messages or a list of token ids")
        items: Any = prompt if isinstance(prompt, str | Gap) else list(prompt)
        if not items:
            raise InvalidArgument("the prompt is empty")
        functions = read_tools(tools)
        is_text = isinstance(items, str)
        is_gap = isinstance(items, Gap)
        if is_gap or isinstance(items[0], Integral) or (is_text and (raw or self._chat is None)):
            _refuse_without_template(
                reasoning,
                tools=read_tool_choice(tool_choice, functions)[0],
                continue_final_message=continue_final_message,
                chat_template_kwargs=chat_template_kwargs,
            )
            if is_gap:
                return self._infill.encode(items, limit)
            if not is_text:
                return Prompt(_token_ids(items))
            self._vocabulary.refuse_far_beyond(items, limit)
            return Prompt(self.encode(items))
        if isinstance(items[0], str) and not is_text:
            raise InvalidArgument("a prompt cannot be a list of strings: use generate_many")
        if raw:
            raise InvalidArgument("raw=True takes a string, not messages")
        if self._chat is None:
            raise InvalidArgument(
                "this model has no chat template: give it plain text, or use an instruct model"
            )
        return self._chat.encode(
            [{"role": "user", "content": items}] if is_text else items,
            limit=limit,
            tools=functions,
            tool_choice=tool_choice,
            parallel=parallel_tool_calls is not False,
            reasoning=reasoning,
            continuing=bool(continue_final_message),
            variables=chat_template_kwargs,
        )

    def reader(
        self, prompt: Prompt, *, stop: Sequence[str] = (), constrained: bool = False
    ) -> ReplyReader:
        """A reader for one reply. `constrained` says that its answer is under a user's grammar."""
        stops = [stop] if isinstance(stop, str) else stop
        if not isinstance(stops, Sequence) or not all(isinstance(one, str) for one in stops):
            raise InvalidArgument("stop must be a string or a list of strings")
        check_unicode("".join(stops), "stop")
        return ReplyReader(self.token_bytes, prompt.layout, [*filter(None, stops)], constrained)

    @property
    def can_infill(self) -> bool:
        return self._infill.is_available

    @cached_property
    def _infill(self) -> InfillEncoder:
        return InfillEncoder(self.hf_tokenizer)


def _token_ids(tokens: Iterable[Any]) -> list[int]:
    ids = list(tokens)
    for kind in set(map(type, ids)):
        if kind is bool or not issubclass(kind, Integral):
            raise InvalidArgument(f"token ids must be integers, not {kind.__name__}")
    return list(map(int, ids))


def _refuse_without_template(reasoning: object, **settings: object) -> None:
    settings["reasoning"] = reasoning not in (None, False, *EFFORTS)
    for name, value in settings.items():
        if value:
            raise InvalidArgument(f"{name} needs a chat template, and this prompt is not given one")
