"""A request's options as type checkers see them, since they cannot read the table."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypedDict

from mlxrt.api.sampling import HostSampler, LogitsProcessor, Sampling
from mlxrt.api.speculation import Exactness


class Keywords(TypedDict, total=False):
    """What `generate`, `stream` and `chat` take, as a caller may write it. `None` is not given."""

    max_tokens: int | None
    stop: str | Sequence[str] | None
    ignore_eos: bool | None
    priority: str | None
    adapter: str | None
    logprobs: bool | int | None
    prompt_logprobs: bool | int | None
    reasoning_budget: int | None
    return_progress: bool | None
    # Sampling: each field by itself wins over `sampling`
    sampling: Sampling | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    typical_p: float | None
    xtc_probability: float | None
    xtc_threshold: float | None
    repetition_penalty: float | None
    repetition_context_size: int | None
    frequency_penalty: float | None
    presence_penalty: float | None
    logit_bias: Mapping[int, float] | None
    seed: int | None
    sampler: HostSampler | None
    logits_processors: Sequence[LogitsProcessor] | None
    # The prompt
    raw: bool | None
    suffix: str | None
    tools: Sequence[Mapping[str, Any] | Callable[..., object]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    reasoning: bool | str | None
    continue_final_message: bool | None
    chat_template_kwargs: Mapping[str, Any] | None
    images: object  # one or a list: paths, bytes or PIL images
    image_splitting: bool | None
    # The grammar
    schema: object  # a dict, or a type that pydantic knows
    strict_schema: bool | None
    show_schema: bool | None
    regex: str | None
    grammar: str | None
    choices: Sequence[str] | None
    # Speculation
    speculation: str | None
    min_exactness: Exactness | str | None
    certificate: str | None
