"""mlxrt's side, through its public interface."""

import asyncio
from typing import Any

from mlxrt.api.stream import Stream
from mlxrt.bench.jobs import BenchRequest, Run, Trace
from mlxrt.bench.probe import watching
from mlxrt.model import Model


class Ours:
    def __init__(self, model: Model) -> None:
        self._model = model

    def streams(self, run: Run) -> None:
        """One stream a job, read as it comes."""
        asyncio.run(self._read_all(run))
        self._settle()

    def batch(self, run: Run) -> None:
        """`generate_many`, for jobs that differ only in their prompts."""
        traces = [trace for _, trace in run.due()]
        replies = self._model.generate_many([t.prompt for t in traces], **_options(run.jobs[0]))
        for trace, reply in zip(traces, replies, strict=True):
            trace.receive(reply.tokens)
            trace.cached = reply.usage.cached_tokens
        self._settle()

    def score(self, run: Run) -> None:
        traces = [trace for _, trace in run.due()]
        shared = run.jobs[0].system
        scores = self._model.score(traces[0].prompt[:shared], [t.prompt[shared:] for t in traces])
        for trace, score in zip(traces, scores, strict=True):
            trace.receive([round(score)])
        self._settle()

    def steps(self, run: Run) -> None:
        with watching(run, lambda: self._model.stats().completion_tokens):
            self.batch(run)

    async def _read_all(self, run: Run) -> None:
        readers: list[asyncio.Task[None]] = []

        def send_due() -> None:
            for job, trace in run.due():
                stream = self._model.stream(trace.prompt, **_options(job))
                readers.append(asyncio.create_task(read(stream, trace)))

        async def read(stream: Stream, trace: Trace) -> None:
            async for chunk in stream:
                trace.receive(chunk.tokens)
                run.sample_kv(trace, lambda: self._model.stats().kv_bytes)
                send_due()
            reply = stream.result()
            trace.cached = reply.usage.cached_tokens
            drafts = reply.speculation
            if drafts:
                trace.proposed = drafts.proposed
                trace.accepted = drafts.accepted

        send_due()
        while readers:
            await readers.pop(0)

    def _settle(self) -> None:
        """A round trip to the engine, so that its tidying does not slow the other side."""
        self._model.session().close()


def _options(job: BenchRequest) -> dict[str, Any]:
    # A checkpoint's generation config may turn on stages that mlx-lm would not run.
    plain = {"temperature": 0, "top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1}
    return {**plain, "max_tokens": job.count, "ignore_eos": True, **job.options}
