"""Whether a model reasons, and how to tell its template to do so, or not to, or how hard."""

import re
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal

from mlxrt.errors import InvalidArgument
from mlxrt.text.formats.families import THINKING, Thinking
from mlxrt.text.formats.markup import MARKER
from mlxrt.text.prompts.renderer import (
    ANSWER,
    ANSWERED,
    ASKED,
    CALLED,
    QUESTION,
    THOUGHT,
    Renderer,
    answered,
)

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
# Each variable's values for off and on.
_SWITCHES = {
    **dict.fromkeys(("enable_thinking", "thinking", "reasoning"), (False, True)),
    "thinking_budget": (0, -1),
}
_CUT_AT_THOUGHT = re.compile(r"""split\(\s*["']</([^<>]*(?:think|thought|reason)[^<>]*)>""")
_DIALS = ("reasoning_effort", "reasoning_strength")


class Reasoning:
    """`markers` is None for a model that never writes reasoning."""

    def __init__(self, renderer: Renderer, own: Thinking | None) -> None:
        self._renderer = renderer
        self._switches = [
            name
            for name, (off, on) in _SWITCHES.items()
            if self._opening(**{name: on}) != self._opening(**{name: off})
        ]
        on = self._switched(True)
        turn = renderer.probe([ASKED, replace(ANSWERED, reasoning=THOUGHT)], **on)
        self.sample_turn = turn.partition(QUESTION)[2]
        self.markers = self._find_markers(own, on)

    @cached_property
    def available(self) -> bool:
        if self.markers is None:
            return False
        if self._switches or self._efforts or self.state(self._opening()) == "open":
            return True
        # Non-reasoning models often inherit a template that can show reasoning in the history.
        # One that only knows how to cut it out belongs to a model that writes it unasked.
        return self.markers.close in self._renderer.source and THOUGHT not in self.sample_turn

    def options(self, setting: object) -> dict[str, Any]:
        """The template variables for True, False or an effort."""
        if not isinstance(setting, bool) and setting not in EFFORTS:
            raise InvalidArgument(f"reasoning must be True, False or one of {', '.join(EFFORTS)}")
        if setting is True and not self.available:
            raise InvalidArgument("this model does not reason: leave reasoning unset")
        on = not is_off(setting)
        options = self._switched(on)
        for dial, efforts in self._efforts.items():
            if setting is not True:
                options[dial] = _nearest(str(setting) if on else "none", efforts)
            elif self._opening(**{dial: "none"}) == self._opening() and "none" in efforts:
                options[dial] = _nearest("medium", efforts)
        return options

    def state(self, prompt: str) -> Literal["open", "possible", "closed"]:
        """Where a rendered prompt leaves the thinking block."""
        tail = prompt.rstrip()
        if self.markers and tail.endswith(self.markers.open.strip()):
            return "open"
        if not self.markers or (tail.endswith(self.markers.close) and not self.markers.headers):
            return "closed"
        return "possible"

    def silencer(self, prompt: str) -> str:
        """What to append to a prompt to skip reasoning where the template has no way to."""
        state = self.state(prompt)
        if not self.markers or not self.available or state == "closed":
            return ""
        if state == "open":
            return self.markers.close + self.markers.gap
        if self._switches or any("none" in efforts for efforts in self._efforts.values()):
            return ""
        return self.markers.open + self.markers.close + self.markers.gap

    def _opening(self, **options: Any) -> str:
        return self._renderer.probe([ASKED], add_generation_prompt=True, **options)

    def _switched(self, on: bool) -> dict[str, Any]:
        return {name: _SWITCHES[name][on] for name in self._switches}

    def _find_markers(self, own: Thinking | None, on: dict[str, Any]) -> Thinking | None:
        evidence = self._renderer.source + self.sample_turn + self._opening(**on)
        for markers in filter(None, (*THINKING, own, self._derive_markers(on))):
            if markers.open.strip() in evidence or (
                markers.close in evidence and not markers.headers
            ):
                gap = re.search(rf"{re.escape(markers.close)}(\s*){ANSWER}", self.sample_turn)
                return replace(markers, gap=gap[1] if gap else "")
        return None

    def _derive_markers(self, on: dict[str, Any]) -> Thinking | None:
        """The markers that the template writes round reasoning, or at which it cuts it off."""
        renderer = self._renderer
        calling = renderer.probe_calls(answered(replace(CALLED, reasoning=THOUGHT)), **on)
        plain = renderer.probe([ASKED, ANSWERED], **on).partition(QUESTION)[2].partition(ANSWER)[0]
        cue = self._opening(**on).partition(QUESTION)[2]
        around = rf"({MARKER.pattern})\s*{THOUGHT}\s*({MARKER.pattern})"
        found = re.search(around, self.sample_turn + calling)
        if found:
            start, end = found.groups()
            if start not in plain or end in plain:
                return Thinking(start, end)
            if cue.startswith(plain) and cue[len(plain) :].strip():  # The prompt opens it in words.
                return Thinking(cue[len(plain) :], end)
        cut = _CUT_AT_THOUGHT.search(renderer.source)
        return Thinking(f"<{cut[1]}>", f"</{cut[1]}>") if cut else None

    @cached_property
    def _efforts(self) -> dict[str, list[str]]:
        """The template's effort variable, if it has one, and the words that it knows."""
        for dial in _DIALS:
            unknown = self._opening(**{dial: THOUGHT})
            if THOUGHT in unknown:  # It passes on any word, and such models are taught three.
                return {dial: ["low", "medium", "high"]}
            texts = {word: text for word in EFFORTS if (text := self._opening(**{dial: word}))}
            if len(set(texts.values())) > 1:
                named = re.findall(r"""['"](low|medium|x?high|max)['"]""", self._renderer.source)
                return {dial: [w for w, text in texts.items() if text != unknown or w in named]}
        return {}


def is_off(setting: object) -> bool:
    return setting is False or setting == "none"


def _nearest(effort: str, known: list[str]) -> str:
    """Ties go to the higher effort, and a little reasoning never becomes none."""
    candidates = [word for word in reversed(known) if word != "none" or effort == "none"]
    return min(candidates, key=lambda word: abs(EFFORTS.index(word) - EFFORTS.index(effort)))
