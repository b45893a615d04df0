"""A request as the engine receives it: checked, tokenised and compiled."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from mlxrt.api.options import Options
from mlxrt.api.reply import Begun
from mlxrt.api.sampling import Sampling
from mlxrt.grammar.labels import Labels
from mlxrt.grammar.matcher import Constraint, Matcher
from mlxrt.loading.adapters import Adapter
from mlxrt.sampling.thought import ThoughtBudget
from mlxrt.speculation.speculator import Drafting
from mlxrt.text.prompts.prompt import Prompt
from mlxrt.text.replies.reader import ReplyReader
from mlxrt.vision.item import MultimodalItem


@dataclass(frozen=True)
class RequestSpec:
    prompt: Prompt
    mm_items: Sequence[MultimodalItem]
    options: Options
    sampling: Sampling  # with the model's defaults filled in
    max_tokens: int  # within the context
    constraint: Constraint | None
    matcher: Matcher | None
    reader: ReplyReader
    drafting: Drafting | None
    adapter: Adapter | None = None
    labels: Labels | None = None  # to rank, in place of sampling the answer
    thought: ThoughtBudget | None = None
    unenforced: tuple[str, ...] = ()
    scored_from: int | None = None  # prompt logprobs start at this token, not at the second
    messages: Sequence[Any] = ()  # that the prompt was rendered from, if a next turn may follow
    turn: object = field(default_factory=object)  # the guess at its next prompt has the same
    choice: int = 0
    streaming: bool = True
    begun: Begun = field(default_factory=Begun)
    created: float = field(default_factory=time.perf_counter)
