"""From a prompt and its options to the engine's request. It is slow, so callers' threads do it."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from mlxrt.api.backend import PromptLike
from mlxrt.api.messages import turn_starts, with_images
from mlxrt.api.options import Options, checked_tokens
from mlxrt.engine.core import Engine
from mlxrt.engine.spec import RequestSpec
from mlxrt.errors import ContextOverflow, ImageError
from mlxrt.sampling.grammar import Constraint, Grammars
from mlxrt.sampling.settings import Sampling
from mlxrt.text.codec import Codec
from mlxrt.text.prompt import Prompt
from mlxrt.vision.insert import Insert

if TYPE_CHECKING:
    from mlxrt.vision.model import Vision


class Preparer:
    """For a model that cannot see, `vision` is the error that says why."""

    def __init__(
        self,
        codec: Codec,
        vision: "Vision | ImageError",
        defaults: Sampling,
        context_length: int,
        vocab_size: int,
    ) -> None:
        self.codec = codec
        self.defaults = defaults
        self.context_length = context_length
        self.vocab_size = vocab_size
        self.grammars = Grammars(codec.hf_tokenizer, vocab_size, codec.end_tokens)
        self._vision = vision

    def settings(self, sampling: Sampling) -> Sampling:
        settings = sampling.over(self.defaults)
        settings.check_vocab(self.vocab_size)
        return settings

    def tokenize(
        self, prompt: PromptLike, options: Options, limit: int
    ) -> tuple[Prompt, list[Insert]]:
        if options.images:
            self._require_vision()
            prompt = _with_images(prompt, options)
        try:
            rendered = self.codec.prompt(
                prompt.tolist() if hasattr(prompt, "tolist") else prompt,
                limit=limit,
                raw=options.raw,
                tools=options.tools,
                tool_choice=options.tool_choice,
                parallel_tool_calls=options.parallel_tool_calls,
                reasoning=options.reasoning,
                continue_final_message=options.continue_final_message,
                chat_template_kwargs=options.chat_template_kwargs,
            )
        except ImageError:
            self._require_vision()  # a model that cannot see has the better explanation
            raise
        if not rendered.images:
            return rendered, []
        return self._require_vision().place(rendered, splitting=options.image_splitting)

    def prepare(
        self, engine: Engine, prompt: PromptLike, options: Options, count: int = 1
    ) -> list[RequestSpec]:
        """Check everything that can be checked, and make `count` requests for one prompt."""
        sampling = self.settings(options.sampling)
        constraint = Constraint.of(
            schema=options.schema,
            regex=options.regex,
            grammar=options.grammar,
            choices=options.choices,
        )
        rendered, inserts = self.tokenize(prompt, options, self.context_length)
        if (room := self.context_length - len(rendered.tokens)) < 0:
            raise ContextOverflow(len(rendered.tokens), self.context_length)
        rendered = replace(rendered, tokens=checked_tokens(rendered.tokens, self.vocab_size))
        matcher = self.grammars.matcher(constraint, rendered.frame(constraint is not None))
        specs = [
            RequestSpec(
                prompt=rendered,
                inserts=inserts,
                options=options,
                sampling=sampling,
                max_tokens=room if options.max_tokens is None else min(options.max_tokens, room),
                constraint=constraint,
                matcher=matcher and matcher.clone(),
                reader=self.codec.reader(rendered, stop=options.stop, constrained=bool(constraint)),
                drafting=engine.speculator.admit(
                    sampling,
                    constrained=matcher is not None,
                    speculation=options.speculation,
                    min_exactness=options.min_exactness,
                    certificate=options.certificate,
                ),
                choice=choice,
            )
            for choice in range(count)
        ]
        if refusal := engine.refusal(specs[0]):
            raise refusal
        return specs

    def close(self) -> None:
        """Let go of the vision tower's weights."""
        self._vision = ImageError("the model is closed")

    def _require_vision(self) -> "Vision":
        if isinstance(self._vision, ImageError):
            raise ImageError(*self._vision.args)
        return self._vision


def _with_images(prompt: PromptLike, options: Options) -> list[Any]:
    """Put `images=` in front of the text of the last user message."""
    messages: list[Any] = [{"role": "user", "content": prompt}]
    if isinstance(prompt, list | tuple):
        messages = list(prompt)
    if options.raw or not (turns := turn_starts(messages)):
        raise ImageError("images= needs a user message to go with, not raw text or token ids")
    message = messages[turns[-1]]
    content = with_images(message.get("content"), options.images)
    messages[turns[-1]] = {**message, "content": content}
    return messages
