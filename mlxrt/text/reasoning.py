"""Whether a model reasons, and how to tell its template to do so, or not to, or how hard."""

import re
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal

from mlxrt.errors import InvalidArgument
from mlxrt.text.formats import THINKING, Thinking
from mlxrt.text.template import ANSWER, ANSWERED, ASKED, QUESTION, THOUGHT, Template

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_SWITCHES = ("enable_thinking", "thinking")
_DIALS = ("reasoning_effort", "reasoning_strength")


class Reasoning:
    """`markers` is None for a model that never writes reasoning."""

    def __init__(self, template: Template, own: Thinking | None) -> None:
        self._template = template
        self._switches = [
            name
            for name in _SWITCHES
            if self._opening(**{name: True}) != self._opening(**{name: False})
        ]
        on: dict[str, Any] = dict.fromkeys(self._switches, True)
        turn = template.probe([ASKED, replace(ANSWERED, reasoning=THOUGHT)], **on)
        self.sample_turn = turn.partition(QUESTION)[2]
        self.markers = self._find_markers(own, self._opening(**on))

    @cached_property
    def available(self) -> bool:
        if self.markers is None:
            return False
        if self._switches or self._efforts or self.state(self._opening()) == "open":
            return True
        # Non-reasoning models often inherit a template that can show reasoning in the history.
        # One that only knows how to cut it out belongs to a model that writes it unasked.
        return self.markers.close in self._template.source and THOUGHT not in self.sample_turn

    def options(self, setting: object) -> dict[str, Any]:
        """The template variables for True, False or an effort."""
        if not isinstance(setting, bool) and setting not in EFFORTS:
            raise InvalidArgument(f"reasoning must be True, False or one of {', '.join(EFFORTS)}")
        if setting is True and not self.available:
            raise InvalidArgument("this model does not reason: leave reasoning unset")
        on = not is_off(setting)
        options: dict[str, Any] = dict.fromkeys(self._switches, on)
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
        return self._template.probe([ASKED], add_generation_prompt=True, **options)

    def _find_markers(self, own: Thinking | None, opening: str) -> Thinking | None:
        evidence = self._template.source + self.sample_turn + opening
        for markers in (*THINKING, *([own] if own else [])):
            if markers.open.strip() in evidence or (
                markers.close in evidence and not markers.headers
            ):
                gap = re.search(rf"{re.escape(markers.close)}(\s*){ANSWER}", self.sample_turn)
                return replace(markers, gap=gap[1] if gap else "")
        return None

    @cached_property
    def _efforts(self) -> dict[str, list[str]]:
        """The template's effort variable, if it has one, and the words that it knows."""
        for dial in _DIALS:
            unknown = self._opening(**{dial: THOUGHT})
            if THOUGHT in unknown:  # It passes on any word, and such models are taught three.
                return {dial: ["low", "medium", "high"]}
            texts = {word: text for word in EFFORTS if (text := self._opening(**{dial: word}))}
            if len(set(texts.values())) > 1:
                named = re.findall(r"""['"](low|medium|x?high|max)['"]""", self._template.source)
                return {dial: [w for w, text in texts.items() if text != unknown or w in named]}
        return {}


def is_off(setting: object) -> bool:
    return setting is False or setting == "none"


def _nearest(effort: str, known: list[str]) -> str:
    """Ties go to the higher effort, and a little reasoning never becomes none."""
    candidates = [word for word in reversed(known) if word != "none" or effort == "none"]
    return min(candidates, key=lambda word: abs(EFFORTS.index(word) - EFFORTS.index(effort)))
