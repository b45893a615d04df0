"""The many ways in which a request asks for reasoning, or limits it."""

from mlxrt.server.dialects.common import Settings, agreed
from mlxrt.server.job import IF_ABLE
from mlxrt.server.parsing import Body, Limit
from mlxrt.server.refusal import Json


class Thinking(Body):
    """Anthropic's spelling, which some vendors also take on OpenAI's routes."""

    type: str
    budget_tokens: Limit | None = None


class Reasoning(Body):
    """OpenAI's spelling in Responses, with OpenRouter's additions."""

    effort: str | None = None
    summary: str = "none"
    enabled: bool | None = None
    max_tokens: Limit | None = None
    exclude: bool = False


class OpenAISettings(Settings):
    reasoning: Reasoning = Reasoning()
    reasoning_effort: str | None = None
    enable_thinking: bool | None = None
    think: bool | None = None
    thinking: Thinking | None = None

    def settings(self) -> Json:
        asked = self.reasoning
        thinking = self.thinking
        effort = agreed(reasoning=asked.effort, reasoning_effort=self.reasoning_effort)
        budget = agreed(
            reasoning=asked.max_tokens,
            thinking=thinking and thinking.budget_tokens,
            reasoning_budget=self.reasoning_budget,
        )
        switch = agreed(
            reasoning=asked.enabled,
            thinking=thinking and thinking.type != "disabled",
            enable_thinking=self.enable_thinking,
            think=self.think,
        )
        reasoning: bool | str | None = effort
        if switch is False:  # clients send an effort whatever the user's switch says
            reasoning = False
        elif (switch and effort in (None, "none")) or (asked.max_tokens and not effort):
            reasoning = IF_ABLE
        return super().settings() | {"reasoning": reasoning, "reasoning_budget": budget}
