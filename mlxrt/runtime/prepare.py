"""From a prompt and its options to the engine's request. It is slow, so callers' threads do it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING, Any, cast

from mlxrt.api.backend import AnyPrompt, PromptLike, Resumed, Unloaded
from mlxrt.api.checks import checked_tokens
from mlxrt.api.messages import reply_room, turn_starts, with_images, with_instruction
from mlxrt.api.options import Options
from mlxrt.api.sampling import Sampling
from mlxrt.api.types import Gap
from mlxrt.checkpoints import generation
from mlxrt.checkpoints.config import Config
from mlxrt.engine.loop import Engine
from mlxrt.engine.spec import RequestSpec
from mlxrt.errors import ContextOverflow, ImageError, InvalidArgument
from mlxrt.grammar.matcher import Grammars
from mlxrt.loading import adapters
from mlxrt.runtime.constraints import compile_grammar, describe, encode_labels, shows_schema
from mlxrt.runtime.context import Context
from mlxrt.sampling.thought import ThoughtBudget, ThoughtMarkers
from mlxrt.text.codec import Codec
from mlxrt.text.prompts.prompt import Prompt
from mlxrt.vision.item import MultimodalItem

if TYPE_CHECKING:
    from mlxrt.vision.model import Vision


class Preparer:
    """For a model that cannot see, `vision` is the error that says why."""

    def __init__(
        self,
        codec: Codec,
        adapter_codecs: Mapping[str, Codec],
        vision: "Vision | ImageError",
        generation_config: Config,
        context: Context,
        vocab_size: int,
    ) -> None:
        self.codec = codec
        self.defaults = Sampling.from_generation_config(generation_config)
        self.context = context
        self.vocab_size = vocab_size
        self._grammars = cache(lambda own: Grammars(own.hf_tokenizer, vocab_size, own.end_tokens))
        self.grammars = self._grammars(codec)
        self._adapter_codecs = adapter_codecs
        self._vision: Vision | ImageError | Unloaded = vision
        banned = generation.banned_tokens(generation_config)
        self._bans = {token: -math.inf for token in banned if 0 <= token < vocab_size}
        self._stops = generation.stop_strings(generation_config)
        self._markers = cache(
            lambda thinking: ThoughtMarkers(
                thinking, codec.encode_markup, codec.token_bytes, vocab_size
            )
        )

    def settings(self, sampling: Sampling) -> Sampling:
        settings = sampling.completed(self.defaults)
        settings.check_vocab(self.vocab_size)
        if not self._bans:
            return settings
        return replace(settings, logit_bias={**(settings.logit_bias or {}), **self._bans})

    def codec_for(self, options: Options) -> Codec:
        return self._adapter_codecs.get(options.adapter or "", self.codec)

    def tokenize(
        self, prompt: AnyPrompt, options: Options, limit: int
    ) -> tuple[Prompt, list[MultimodalItem]]:
        codec = self.codec_for(options)
        earlier: Sequence[int] = ()
        truncates = False
        if isinstance(prompt, Resumed):
            earlier = prompt.tokens
            truncates = prompt.truncates
            prompt = prompt.prompt
        if options.images:
            self._require_vision()
        if isinstance(prompt, str) and not options.raw and options.suffix is None:
            codec.refuse_templated(prompt)
        try:
            rendered = codec.prompt(
                _with_options(prompt, options, templated=codec.has_template),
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
        if earlier:
            rendered = self._after(checked_tokens(earlier, self.vocab_size), rendered, truncates)
        if not rendered.images:
            return rendered, []
        return self._require_vision().place(rendered, splitting=options.image_splitting)

    def prepare(
        self, engine: Engine, prompt: AnyPrompt, options: Options, count: int = 1
    ) -> list[RequestSpec]:
        """Check everything that can be checked, and make `count` requests for one prompt."""
        sampling = self.settings(options.sampling)
        adapter = adapters.choose(engine.packed.adapters, options.adapter)
        context_length = self.context.length
        try:
            rendered, mm_items = self.tokenize(prompt, options, context_length)
        except ContextOverflow as overflow:
            raise self.context.overflow(overflow.tokens) from None
        room = context_length - len(rendered.tokens)
        if room < 0:
            raise self.context.overflow(len(rendered.tokens))
        if room == 0 and options.max_tokens != 0:  # a reply needs a token too
            raise self.context.overflow(len(rendered.tokens), context_length - 1)
        codec = self.codec_for(options)
        tokens = checked_tokens(rendered.tokens, self.vocab_size)
        end_tokens = rendered.end_tokens | codec.end_tokens
        rendered = replace(rendered, tokens=tokens, end_tokens=end_tokens)
        constraint, matcher, unenforced = compile_grammar(self._grammars(codec), options, rendered)
        stops = (*options.stop, *self._stops)
        max_tokens = room if options.max_tokens is None else min(options.max_tokens, room)
        labels = None
        if constraint and constraint.labels and options.sampling.wants_likeliest:
            labels = encode_labels(self.codec, rendered, constraint.labels, max_tokens)
            # A thought before the label is sampled, and must not vary from run to run.
            sampling = replace(sampling, seed=sampling.seed or 0)
        messages: list[Any] = []
        if _is_conversation(prompt, options) and count == 1 and constraint is None:
            messages = _as_messages(prompt)
            messages = _with_images(messages, options) if options.images else messages
        specs = [
            RequestSpec(
                prompt=rendered,
                mm_items=mm_items,
                options=options,
                sampling=sampling,
                max_tokens=max_tokens,
                labels=labels,
                constraint=constraint,
                matcher=matcher and matcher.clone(),
                reader=self.codec.reader(rendered, stop=stops, constrained=bool(constraint)),
                drafting=engine.speculator.admit(
                    sampling,
                    constrained=matcher is not None,
                    speculation=options.speculation,
                    min_exactness=options.min_exactness,
                    certificate=options.certificate,
                ),
                thought=self._thought(rendered, options, constrained=matcher is not None),
                adapter=adapter,
                unenforced=unenforced,
                messages=messages,
                choice=choice,
            )
            for choice in range(count)
        ]
        self.context.check_memory(specs[0])
        return specs

    def close(self) -> None:
        """Let go of all weights."""
        self.context.close()
        self._vision = Unloaded()

    def _thought(
        self, prompt: Prompt, options: Options, *, constrained: bool
    ) -> ThoughtBudget | None:
        layout = prompt.layout
        budget = options.reasoning_budget
        if budget is None or not layout.thinking or (constrained and layout.thought == "closed"):
            return None
        # A model may open a thought although the prompt has closed one for it.
        markers = self._markers(layout.thinking)
        return ThoughtBudget(markers, budget, "open" if layout.thought == "open" else "possible")

    def _after(self, earlier: list[int], prompt: Prompt, truncates: bool) -> Prompt:
        """If the reply would lack room, the oldest tokens go: many, as a cut costs a prefill."""
        start = self.codec.encode("")
        earlier = _without_start(earlier, start)
        own = _without_start(prompt.tokens, start)
        context_length = self.context.length
        most = context_length - reply_room(context_length, None)
        if truncates and len(earlier) + len(own) > most:
            earlier = earlier[len(earlier) + len(own) - context_length // 2 :]
        tokens = start + earlier + own
        boundaries = tuple(end + len(tokens) - len(prompt.tokens) for end in prompt.boundaries)
        return replace(prompt, tokens=tokens, boundaries=boundaries)

    def _require_vision(self) -> "Vision":
        if isinstance(self._vision, ImageError):
            raise ImageError(*self._vision.args)
        if isinstance(self._vision, Unloaded):
            raise Unloaded()
        return self._vision


def _without_start(tokens: list[int], start: list[int]) -> list[int]:
    """`start` is the BOS token, if the tokenizer adds one."""
    return tokens[1:] if start and tokens[:1] == start else tokens


def _with_options(prompt: Any, options: Options, *, templated: bool) -> PromptLike | Gap:
    """The prompt with what `images`, `show_schema` and `suffix` add to it."""
    prompt = prompt.tolist() if hasattr(prompt, "tolist") else prompt
    if options.images:
        prompt = _with_images(_as_messages(prompt), options)
    if shows_schema(options):
        messages = _as_messages(prompt)
        is_chat = any(isinstance(message, Mapping) for message in messages)
        is_plain = options.raw or options.suffix is not None or isinstance(prompt, Gap)
        if templated and is_chat and not is_plain:
            prompt = with_instruction(messages, describe(options.schema))
        elif options.show_schema:
            raise InvalidArgument("show_schema needs a chat template, and this prompt gets none")
    if options.suffix is None:
        return cast(PromptLike | Gap, prompt)
    if not isinstance(prompt, str):
        raise InvalidArgument("with a suffix, the prompt is just the text before the gap")
    return Gap(prompt, options.suffix)


def _is_conversation(prompt: object, options: Options) -> bool:
    has_messages = isinstance(prompt, list | tuple) and isinstance(prompt[0], Mapping)
    is_turn = not options.continue_final_message and options.max_tokens != 0
    return has_messages and is_turn and options.priority != "batch"


def _as_messages(prompt: object) -> list[Any]:
    if isinstance(prompt, list | tuple):
        return list(prompt)
    return [{"role": "user", "content": prompt}]


def _with_images(messages: list[Any], options: Options) -> list[Any]:
    """Put `images=` in front of the text of the last user message."""
    turns = turn_starts(messages)
    if options.raw or not turns:
        raise ImageError("images= needs a user message to go with, not raw text or token ids")
    message = messages[turns[-1]]
    content = with_images(message.get("content"), options.images)
    messages[turns[-1]] = {**message, "content": content}
    return messages
