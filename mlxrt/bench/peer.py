"""mlx-lm's side, through its fastest interface for each job. It is spared detokenising."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any

import mlx.core as mx
from mlx_lm.generate import (
    BatchGenerator,
    generate_step,
    generation_stream,
    speculative_generate_step,
    wired_limit,
)
from mlx_lm.models.cache import LRUPromptCache
from mlx_lm.sample_utils import make_sampler

from mlxrt.bench.jobs import BenchRequest, Run, Trace
from mlxrt.bench.probe import watching
from mlxrt.loading.weights import Module

_MODEL_KEY = "model"


class Peer:
    def __init__(self, module: Module, cache_limit: int) -> None:
        self._module = module
        self._cache_limit = cache_limit

    def stream(self, run: Run, draft: Module | None = None) -> None:
        """The loop under `stream_generate`, for one greedy job."""
        ((job, trace),) = run.due()
        with self._own_limits():
            prompt = mx.array(trace.prompt)
            if job.count == 1:
                trace.receive([self._first_token(prompt)])
                return
            if draft is None:
                steps = generate_step(prompt, self._module, max_tokens=job.count)
            else:  # three drafts is the default of mlx_lm.generate and mlx_lm.server
                steps = speculative_generate_step(
                    prompt, self._module, draft, max_tokens=job.count, num_draft_tokens=3
                )
            for token, *_ in steps:
                trace.receive([token])

    def batch(self, run: Run, *, cached: bool = False, **settings: int) -> None:
        """`BatchGenerator`; if `cached`, with the prompt cache that mlx_lm.server keeps."""
        cache = LRUPromptCache() if cached else None
        active: dict[int, tuple[BenchRequest, Trace]] = {}
        with self._own_limits(), closing(BatchGenerator(self._module, **settings)) as generator:
            while True:
                for job, trace in run.due():
                    active[_insert(generator, cache, job, trace)] = job, trace
                if not active:
                    return
                prefilled, generated = generator.next()
                for response in generated:
                    active[response.uid][1].receive([response.token])
                if cache is not None:
                    _remember(generator, cache, active, prefilled, generated)
                for response in generated:
                    if response.finish_reason:
                        del active[response.uid]

    def steps(self, run: Run) -> None:
        side: Callable[[Run], None] = self.stream if len(run.jobs) == 1 else self.batch
        with watching(run, run.produced):
            side(run)

    def _first_token(self, prompt: mx.array) -> int:
        """Asked for one token, `generate_step` would start on a second before yielding it."""
        drawn = []

        def greedy(logprobs: mx.array) -> mx.array:
            drawn.append(mx.argmax(logprobs, axis=-1))
            return drawn[0]

        list(generate_step(prompt, self._module, max_tokens=0, sampler=greedy))
        return int(drawn[0])

    @contextmanager
    def _own_limits(self) -> Iterator[None]:
        """The process-wide memory limits that mlx-lm would have without mlxrt beside it."""
        ours = mx.set_cache_limit(self._cache_limit)
        try:
            with wired_limit(self._module, [generation_stream]):
                yield
        finally:
            mx.synchronize(generation_stream)
            mx.set_cache_limit(ours)


def _insert(generator: Any, cache: Any, job: BenchRequest, trace: Trace) -> int:
    prompt, state, sampler = trace.prompt, None, None
    if cache is not None:
        state, rest = cache.fetch_nearest_cache(_MODEL_KEY, prompt)
        trace.cached = len(prompt) - len(rest)
    if temperature := job.options.get("temperature"):  # a batch has no seed for each row
        sampler = make_sampler(temperature, job.options["top_p"])
    split = max(trace.cached, job.system)
    uids: list[int] = generator.insert_segments(
        [[prompt[trace.cached : split], prompt[split:]]],
        max_tokens=[job.count],
        caches=[state],
        all_tokens=[prompt[: trace.cached]],
        samplers=[sampler],
    )
    return uids[0]


def _remember(
    generator: Any,
    cache: Any,
    active: dict[int, tuple[BenchRequest, Trace]],
    prefilled: Any,
    generated: Any,
) -> None:
    """Keep the state after each system prompt, user turn and reply."""
    ended = [each.uid for each in prefilled if each.end_of_segment and not each.end_of_prompt]
    for uid, (state, tokens) in generator.extract_cache(ended).items():
        kind = "system" if len(tokens) == active[uid][0].system else "user"
        cache.insert_cache(_MODEL_KEY, list(tokens), state, cache_type=kind)
    for each in generated:
        if each.finish_reason:
            cache.insert_cache(_MODEL_KEY, list(each.all_tokens), each.prompt_cache)
