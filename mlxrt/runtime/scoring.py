"""Continuations' log-probabilities: a request for each, and all of them share the prompt's KV."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from mlxrt.api.backend import PromptLike
from mlxrt.api.checks import checked_tokens
from mlxrt.api.options import Options
from mlxrt.api.reply import Reply
from mlxrt.api.stream import Stream
from mlxrt.engine.spec import RequestSpec
from mlxrt.errors import InvalidArgument
from mlxrt.runtime.backend import LocalBackend

Continuation = str | Sequence[int]

_APPLY = {
    *("raw", "tools", "reasoning", "continue_final_message", "chat_template_kwargs"),
    *("images", "image_splitting", "priority", "adapter"),
}


def start(
    backend: LocalBackend,
    prompt: PromptLike,
    continuations: Iterable[Continuation],
    keywords: Mapping[str, Any],
) -> list[Stream]:
    options = Options.of(keywords)
    idle = [k for k, value in keywords.items() if value is not None and k not in _APPLY]
    if idle:
        raise InvalidArgument(f"{idle[0]} has no effect on score, which generates nothing")
    if isinstance(continuations, str | bytes) or not isinstance(continuations, Iterable):
        raise InvalidArgument("score takes a list of continuations")
    options = replace(options, max_tokens=0, prompt_logprobs=0, speculation="off")
    if options.reasoning is None:
        options = replace(options, reasoning=False)  # or they would be scored as thoughts
    [base] = backend.prepare(prompt, options)
    header = base.prompt.layout.header
    opening = [*base.prompt.tokens, *backend.codec.encode_markup(header)]
    specs: list[RequestSpec] = []
    for continuation in continuations:
        if isinstance(continuation, str) and continuation:
            continuation = backend.codec.encode_answer(opening, continuation, base.prompt.layout)
        ids = [] if isinstance(continuation, str) else continuation
        own = checked_tokens(ids, backend.vocab_size)
        if not own:
            raise InvalidArgument(f"continuation {len(specs)} is empty")
        tokens = opening + own
        if len(tokens) > backend.context_length:
            raise backend.context.overflow(len(tokens))
        whole = replace(base.prompt, tokens=tokens)
        reader = backend.codec.reader(whole)
        specs.append(
            replace(base, prompt=whole, scored_from=len(opening), reader=reader, streaming=False)
        )
    return backend.start(specs)


def totals(replies: Iterable[Reply]) -> list[float]:
    return [math.fsum(e.logprob for e in reply.prompt_logprobs or () if e) for reply in replies]
