"""mlx-lm's side, through its fastest interface for each job. It is spared detokenising."""

import copy
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np
from mlx.nn.losses import cross_entropy
from mlx_lm.generate import (
    BatchGenerator,
    generate_step,
    generation_stream,
    maybe_quantize_kv_cache,
    speculative_generate_step,
    wired_limit,
)
from mlx_lm.models.cache import LRUPromptCache, make_prompt_cache
from mlx_lm.sample_utils import make_sampler

from mlxrt.bench.jobs import BenchRequest, Run, Side, Skipped, Trace
from mlxrt.bench.probe import watching
from mlxrt.loading.weights import Module

PEER_CHUNK = 2048  # mlx-lm's default
_MODEL_KEY = "model"


class Limits(NamedTuple):
    """MLX's process-wide memory limits."""

    cache: int
    memory: int

    def apply(self) -> "Limits":
        """Returns the limits that these replace."""
        return Limits(mx.set_cache_limit(self.cache), mx.set_memory_limit(self.memory))


class Peer:
    def __init__(
        self, module: Module, limits: Limits, kv_bits: int | None = None, kv_group: int = 64
    ) -> None:
        self._module = module
        self._limits = limits
        self._kv_bits = kv_bits
        self._kv_group = kv_group
        if kv_bits:
            try:
                module(mx.array([[0]]), cache=self._new_cache())
            except Exception as error:  # sliding windows, sinks and latent attention all raise
                raise Skipped(f"mlx-lm cannot quantise this model's KV ({error})") from error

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
                    trace = active[response.uid][1]
                    trace.receive([response.token])
                    run.sample_kv(trace, lambda: generator.prompt_cache_nbytes)
                if cache is not None:
                    _remember(generator, cache, active, prefilled, generated)
                for response in generated:
                    if response.finish_reason:
                        del active[response.uid]

    def score(self, run: Run) -> None:
        """A prefill for each job, with logits only for the tokens that are scored."""
        with self._own_limits():
            for job, trace in run.due():
                cache = self._new_cache()
                tokens = mx.array([trace.prompt])
                self._module(tokens[:, : job.system - 1], cache=cache)
                logits = self._module(tokens[:, job.system - 1 : -1], cache=cache)
                loss = cross_entropy(logits.astype(mx.float32), tokens[:, job.system :])
                trace.receive([round(-float(loss.sum()))])

    def conversation(self) -> Side:
        """A side for prompts that each begin with the last prompt and its reply."""
        cache = self._new_cache()
        fed = 0

        def turn(run: Run) -> None:
            nonlocal fed
            ((job, trace),) = run.due()
            trace.cached = fed
            prompt = mx.array(trace.prompt[fed:])
            with self._own_limits():
                for token, _ in generate_step(
                    prompt, self._module, max_tokens=job.count, prompt_cache=cache
                ):
                    trace.receive([token])
            fed = len(trace.prompt) + job.count

        return turn

    def logits(self, prompt: list[int], reply: list[int]) -> tuple[np.ndarray, np.ndarray]:
        """The logits before each token of `reply`: a token at a time, and all in one pass."""
        cache = self._new_cache()
        tokens = mx.array([[prompt[-1], *reply[:-1]]])
        with self._own_limits():
            self._module(mx.array([prompt[:-1]]), cache=cache)
            mx.eval([layer.state for layer in cache])
            together = np.array(self._module(tokens, cache=copy.deepcopy(cache)).astype(mx.float32))
            stepwise = [
                np.array(self._module(token, cache=cache)[0, 0].astype(mx.float32))
                for token in mx.split(tokens, len(reply), axis=1)
            ]
        return np.stack(stepwise), together[0]

    def prefill_rate(self, prompt: list[int]) -> float:
        """Tokens a second, in the better of two tries: the first may have kernels to compile."""
        seconds = []
        with self._own_limits():
            for _ in range(2):
                start = time.perf_counter()
                self._first_token(mx.array(prompt))
                seconds.append(time.perf_counter() - start)
        return len(prompt) / min(seconds)

    def steps(self, run: Run) -> None:
        side: Callable[[Run], None] = self.stream if len(run.jobs) == 1 else self.batch
        with watching(run, run.produced):
            side(run)

    def _new_cache(self) -> list[Any]:
        cache: list[Any] = make_prompt_cache(self._module)
        maybe_quantize_kv_cache(cache, 0, self._kv_group, self._kv_bits)
        return cache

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
        ours = self._limits.apply()
        try:
            with wired_limit(self._module, [generation_stream]):
                yield
        finally:
            mx.synchronize(generation_stream)
            ours.apply()


def _insert(generator: Any, cache: Any, job: BenchRequest, trace: Trace) -> int:
    prompt = trace.prompt
    state = None
    sampler = None
    if cache is not None:
        state, rest = cache.fetch_nearest_cache(_MODEL_KEY, prompt)
        trace.cached = len(prompt) - len(rest)
    temperature = job.options.get("temperature")
    if temperature:  # a batch has no seed for each row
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
