"""Any conversation through a chat template, rewritten where the template would lose a part."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from mlxrt.errors import ImageError, InvalidArgument
from mlxrt.text.formats.families import GENERIC, CallFormat
from mlxrt.text.formats.markup import pieces
from mlxrt.text.prompts import rewrites
from mlxrt.text.prompts.derive import find_call_format
from mlxrt.text.prompts.messages import Message, Tool
from mlxrt.text.prompts.renderer import (
    ANSWER,
    ANSWERED,
    ASKED,
    CALL,
    CALLED,
    OTHER_CALL,
    QUESTION,
    RESULT,
    SYSTEM,
    THOUGHT,
    TOOL,
    Renderer,
    answered,
)
from mlxrt.text.prompts.signatures import Signatures

_SYSTEM = Message("system", (SYSTEM,))


class Template:
    """What a template can show is found out by rendering small conversations."""

    def __init__(self, renderer: Renderer, tokenizer: Any) -> None:
        self._renderer = renderer
        self._signatures = Signatures(renderer)
        self._own_calls = find_call_format(renderer, tokenizer)

    def call_format(self, *, forced: bool) -> CallFormat:
        """The model's own format, unless it has none or a grammar is needed and cannot be had."""
        own = self._own_calls
        return own if own and (own.openings or not forced) else GENERIC

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool],
        calls: CallFormat,
        options: Mapping[str, Any],
    ) -> str:
        has_images = any(len(message.texts) > 1 for message in messages)
        if has_images and not self._shows_images:
            raise ImageError("this model's chat template has no place for images")
        if any(message.role == "system" for message in messages[1:]):
            _, shows_later_system, _ = self._shows_system
            if not shows_later_system:
                messages = rewrites.system_in_results(messages)
        messages = self._fit_calls(list(rewrites.link_results(messages)), calls)
        if has_images:
            messages = rewrites.images_in_user_turns(messages, self._blind_roles)
        if tools and calls is self._own_calls and self._shows_tools:
            try:
                return self._render(messages, [*map(self._signatures.fit, tools)], options)
            except InvalidArgument:  # It may be a schema that the template cannot take.
                if not calls.openings:
                    raise
        if tools:
            messages = rewrites.describe_tools(messages, tools, calls)
        return self._render(messages, (), options)

    def _render(
        self, messages: Sequence[Message], tools: Sequence[Tool], options: Mapping[str, Any]
    ) -> str:
        if any(message.role == "system" for message in messages):
            first, later, always = self._shows_system
            messages = rewrites.place_system(messages, first=first, later=later)
            messages = messages if always else rewrites.system_in_last_question(messages)
        text = self._renderer.probe(messages, tools, **options)
        if text:
            return text
        try:
            return self._renderer.apply(rewrites.alternating(messages), tools, options)
        except Exception as error:  # A template is a program: it may raise anything.
            reason = str(error).partition("\n")[0]
            raise InvalidArgument(f"the model's chat template failed: {reason}") from error

    def _fit_calls(self, messages: list[Message], calls: CallFormat) -> list[Message]:
        if not any(message.calls for message in messages):
            return messages
        is_own = calls is self._own_calls
        if not is_own or self._renderer.call_tools is None:
            turns = list(rewrites.calls_as_text(messages, calls))
            if is_own and self._shows_results:
                return turns
            return list(rewrites.results_as_text(turns, explained=not is_own))
        if not self._shows_parallel_calls:
            messages = list(rewrites.one_call_a_turn(messages))
        beside, as_reasoning, lasting, own_turn = self._shows_text_of_calls
        if beside:
            return messages
        if as_reasoning:
            messages = rewrites.text_as_reasoning(messages, lasting=lasting)
        if not own_turn:
            messages = rewrites.text_in_results(messages)
        return list(rewrites.text_before_calls(messages))

    @cached_property
    def _shows_tools(self) -> bool:
        return CALL.name in self._renderer.probe([ASKED], [TOOL])

    @cached_property
    def _shows_results(self) -> bool:
        return RESULT in self._renderer.probe([ASKED, ANSWERED, *answered(CALLED)[1:]])

    @cached_property
    def _shows_images(self) -> bool:
        text = self._renderer.probe([Message("user", ("", QUESTION))])
        prints_parts = "'type'" in text or '"type"' in text
        return QUESTION in text and not prints_parts and text != self._renderer.probe([ASKED])

    @cached_property
    def _blind_roles(self) -> set[str]:
        """The roles in whose messages the template drops an image, or cannot take one."""
        call, result = answered(CALLED)
        places = {
            "system": ([], _SYSTEM, [ASKED]),
            "assistant": ([ASKED], ANSWERED, [ASKED]),
            "tool": ([ASKED, call], result, []),
        }
        tools = self._renderer.call_tools or ()
        blind = set()
        for role, (before, message, after) in places.items():
            with_one = replace(message, texts=("", *message.texts))
            with_two = replace(message, texts=("", "", *message.texts))
            one = self._renderer.probe([*before, with_one, *after], tools)
            two = self._renderer.probe([*before, with_two, *after], tools)
            if two.count(self._image_marker) != one.count(self._image_marker) + 1:
                blind.add(role)
        return blind

    @cached_property
    def _image_marker(self) -> str:
        """What the template adds to a question for one more image."""
        one = self._renderer.probe([Message("user", ("", QUESTION))])
        two = self._renderer.probe([Message("user", ("", "", QUESTION))])
        added = Counter(pieces(two)) - Counter(pieces(one))
        return max(added, key=len, default="")

    @cached_property
    def _shows_system(self) -> tuple[bool, bool, bool]:
        """Whether a system message is shown at the start, later on, and after a reply."""
        probe = self._renderer.probe
        later = probe([ASKED, ANSWERED, _SYSTEM, ASKED]).partition(ANSWER)[2]
        replied = probe([_SYSTEM, ASKED, ANSWERED]) or SYSTEM
        return SYSTEM in probe([_SYSTEM, ASKED]), SYSTEM in later, SYSTEM in replied

    @cached_property
    def _shows_parallel_calls(self) -> bool:
        text = self._renderer.probe_calls(answered(replace(CALLED, calls=(CALL, OTHER_CALL))))
        return text.count("qVq") >= 2 and text.count(RESULT) >= 2

    @cached_property
    def _shows_text_of_calls(self) -> tuple[bool, bool, bool, bool]:
        """Where text can go: beside a call, in its reasoning (even once answered), or before it."""
        probe = self._renderer.probe_calls
        thinking = answered(replace(CALLED, reasoning=THOUGHT))
        both = probe(answered(replace(CALLED, texts=(ANSWER,), reasoning=THOUGHT)))
        return (
            ANSWER in both and "qVq" in both,
            THOUGHT in probe([*thinking, *answered(replace(CALLED, calls=(OTHER_CALL,)))]),
            THOUGHT in probe([*thinking, ANSWERED, ASKED]),
            bool(probe([ANSWERED, *answered(CALLED), ANSWERED])),
        )
