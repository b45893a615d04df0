"""From messages to a prompt, for a model with a chat template."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from mlxrt.errors import InvalidArgument
from mlxrt.text.formats.families import CallFormat, Layout, Thinking
from mlxrt.text.formats.markup import MARKER, shared_start
from mlxrt.text.prompts.messages import (
    Message,
    MessageReader,
    Tool,
    escaped,
    plain,
    read_tool_choice,
)
from mlxrt.text.prompts.prompt import Prompt
from mlxrt.text.prompts.reasoning import Reasoning, is_off
from mlxrt.text.prompts.renderer import ANSWER, ANSWERED, ASKED, QUESTION, SYSTEM, THOUGHT, Renderer
from mlxrt.text.prompts.signatures import in_order
from mlxrt.text.prompts.template import Template
from mlxrt.text.vocabulary import Vocabulary

# Arguments of transformers' renderer, which a template variable must not shadow.
_RESERVED = {
    *("self", "messages", "conversation", "tools", "chat_template", "tokenize"),
    *("add_generation_prompt", "continue_final_message", "sanitize_control_tokens"),
}
# A message's end this close to the generation prompt is not worth a snapshot of its own.
_NEARBY = 3


class ChatEncoder:
    """`end_tokens` are those with which the template ends a reply."""

    def __init__(self, tokenizer: Any, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._renderer = renderer = Renderer(tokenizer)
        self._template = Template(renderer, tokenizer)
        own = tokenizer.has_thinking and Thinking(tokenizer.think_start, tokenizer.think_end)
        self.reasoning = Reasoning(renderer, own or None)

        turn = renderer.probe([ASKED, ANSWERED])
        opening = renderer.probe([ASKED], add_generation_prompt=True)
        self._leading_space = turn.startswith(f"{opening} {ANSWER}")
        calls = self._template.call_format(forced=False)
        self.end_tokens = self._control_after(ANSWER, turn)
        self.end_tokens -= self._control_after(
            THOUGHT, self.reasoning.sample_turn.partition(ANSWER)[0]
        )
        self.end_tokens |= {
            vocabulary.controls[t] for t in calls.end_tokens if t in vocabulary.controls
        }
        self._header = self._find_header()
        self._footer = self._find_footer(turn.partition(ANSWER)[2].lstrip(), calls)
        self.end_tokens -= {vocabulary.controls.get(self._footer)}
        turns = renderer.probe([ASKED, ANSWERED, ASKED])
        self._message_ends = (
            self._control_after(SYSTEM, renderer.probe([Message("system", (SYSTEM,)), ASKED]))
            | self._control_after(QUESTION, turns)
            | self._control_after(ANSWER, turns)
        )

    def encode(
        self,
        messages: Sequence[object],
        *,
        limit: int,
        tools: Sequence[Tool],
        tool_choice: object,
        parallel: bool,
        reasoning: object,
        continuing: bool,
        variables: object,
    ) -> Prompt:
        vocabulary = self._vocabulary
        reader = MessageReader(vocabulary.escape, self.reasoning.markers)
        turns = [reader.read(message, f"messages[{i}]") for i, message in enumerate(messages)]
        if continuing and (turns[-1].role != "assistant" or turns[-1].calls):
            raise InvalidArgument("continue_final_message needs a last message of assistant text")
        callable_tools, must_call = read_tool_choice(tool_choice, tools)
        strict = frozenset(tool["name"] for tool in callable_tools if "strict" in tool)
        calls = self._template.call_format(forced=must_call or bool(strict))
        options = self._options(reasoning, variables)
        # A named choice still shows every tool, so that the prompt's prefix stays cached.
        described = [
            {
                "name": t["name"],
                "description": t["description"],
                "parameters": in_order(t["parameters"]),
            }
            for t in tools
        ]
        shown = escaped(described, vocabulary.escape) if callable_tools else []
        ending = {"continue_final_message" if continuing else "add_generation_prompt": True}
        text = self._template.render(turns, shown, calls, options | ending)
        silencer = self.reasoning.silencer(text) if is_off(reasoning) and not continuing else ""
        text += silencer
        vocabulary.refuse_far_beyond(text, limit)
        tokens = vocabulary.encode(text, escaped=True)
        may_think = self.reasoning.available and not is_off(reasoning) and not continuing
        layout = Layout(
            thinking=None if continuing else self.reasoning.markers,
            thought=self.reasoning.state(text) if may_think else "closed",
            calls=calls if callable_tools else None,
            tools={tool["name"]: tool["parameters"] for tool in callable_tools},
            strict=strict,
            must_call=must_call,
            parallel=parallel,
            leading_space=self._leading_space and not continuing,
            header="" if continuing or text.endswith(self._header) else self._header,
            footer=self._footer,
        )
        cue = "" if continuing else self._generation_prompt(options) + silencer
        boundaries = self._boundaries(tokens, cue if text.endswith(cue) else "")
        return Prompt(tokens, boundaries, tuple(reader.images), layout, vocabulary)

    def is_rendering(self, text: str) -> bool:
        """Whether `text` opens as the template's output does, and has a question's end in it."""
        openings, question_end = self._signs_of_rendering
        return text.lstrip().startswith(openings) and question_end in text

    @cached_property
    def _signs_of_rendering(self) -> tuple[tuple[str, ...], str]:
        """The first markers, also for a text without BOS, and the one that follows a question."""
        openings: set[str] = set()
        for turns in ([ASKED], [Message("system", (SYSTEM,)), ASKED]):
            before = self._renderer.probe(turns).partition(QUESTION)[0]
            markers = self._markers_in(before)[:2]
            openings.update(markers or before.split()[:1])
            openings.update(before[: before.index(one) + len(one)].lstrip() for one in markers)
        cued = self._renderer.probe([ASKED], add_generation_prompt=True)
        ends = self._markers_in(cued.partition(QUESTION)[2])
        if not ends:  # a template of plain words cannot be told from a user's own
            return (), ""
        return tuple(openings - {ends[0]} or openings), ends[0]

    def _markers_in(self, text: str) -> list[str]:
        markers: list[str] = []
        for piece in self._vocabulary.split(text):
            markers += [piece] if piece in self._vocabulary.controls else MARKER.findall(piece)
        return markers

    def _find_header(self) -> str:
        """What the template writes between the generation prompt, or a thought, and an answer."""
        thinking = self.reasoning.markers
        if thinking and thinking.headers:
            return thinking.headers[0]
        turn, found, _ = self._renderer.probe_calls([ANSWERED]).partition(ANSWER)
        cue = self._renderer.probe_calls([], add_generation_prompt=True)
        for marker in (thinking.open.strip(), thinking.close) if thinking else ():
            turn = turn.replace(marker, "")
            cue = cue.replace(marker, "")
        cue = cue.rstrip()
        return turn[len(cue) :].lstrip() if found and turn.startswith(cue) else ""

    def _find_footer(self, after_answer: str, calls: CallFormat) -> str:
        """What follows an answer without ending the turn: it opens calls too, or is no token."""
        first = "".join(self._vocabulary.split(after_answer)[:1])
        if first in self._vocabulary.controls:
            return first if (calls.section[0] + "".join(calls.openings)).startswith(first) else ""
        marker = MARKER.match(first)
        return marker[0] if marker and self._header and marker[0].startswith("</") else ""

    def _options(self, reasoning: object, variables: object) -> dict[str, Any]:
        if variables is not None and not isinstance(variables, Mapping):
            raise InvalidArgument("chat_template_kwargs must be a dict")
        own = plain(dict(variables or {}), "chat_template_kwargs")
        reserved = _RESERVED & own.keys()
        if reserved:
            raise InvalidArgument(f"chat_template_kwargs cannot set {min(reserved)}")
        options = {} if reasoning is None else self.reasoning.options(reasoning)
        clashes = [name for name in options if own.get(name, options[name]) != options[name]]
        if clashes:
            raise InvalidArgument(f"reasoning and chat_template_kwargs disagree on {clashes[0]}")
        return {**escaped(own, self._vocabulary.escape), **options}

    def _generation_prompt(self, options: dict[str, Any]) -> str:
        bare = self._renderer.probe([ASKED], **options)
        cued = self._renderer.probe([ASKED], add_generation_prompt=True, **options)
        return cued.removeprefix(shared_start(bare, cued))

    def _boundaries(self, tokens: list[int], cue: str) -> tuple[int, ...]:
        last = len(tokens) - len(self._vocabulary.encode(cue, escaped=True))
        ends = [at + 1 for at, token in enumerate(tokens) if token in self._message_ends]
        if cue and 0 < last < len(tokens):
            return (*(end for end in ends if end < last - _NEARBY), last)
        return tuple(end for end in ends if end < len(tokens))

    def _control_after(self, word: str, text: str) -> set[int]:
        """The control token that directly follows `word`, if one does."""
        controls = self._vocabulary.controls
        pieces = self._vocabulary.split(text.partition(word)[2].lstrip())
        return {controls[piece] for piece in pieces[:1] if piece in controls}
