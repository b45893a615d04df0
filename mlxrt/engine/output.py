"""Turns a request's tokens into chunks, and at its end into a reply."""

import time
from collections.abc import Sequence

from mlxrt.api.reply import Begun, Chunk, FinishReason, Progress, Reply, Timing, TokenLogprob, Usage
from mlxrt.api.stream import Mailbox
from mlxrt.engine.spec import RequestSpec
from mlxrt.errors import MlxrtError
from mlxrt.sampling.draw import Logprobs
from mlxrt.text.codec import Codec


class ReplyWriter:
    def __init__(self, spec: RequestSpec, codec: Codec, mailbox: Mailbox) -> None:
        options = spec.options
        self.tokens: list[int] = []
        self.prompt_logprobs: list[TokenLogprob | None] | None = None
        if options.prompt_logprobs is not None:
            self.prompt_logprobs = [None] * (spec.scored_from or 1)  # nothing predicts the first
        self.probabilities: dict[str, float] | None = None
        self._spec = spec
        self._codec = codec
        self._mailbox = mailbox
        self._reader = spec.reader
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._logprobs: list[TokenLogprob] = []
        self._first_token: float | None = None
        self._prefill_began: float | None = None
        if spec.begun.tokens:
            self._catch_up(spec.begun)

    @property
    def stopped(self) -> bool:
        return self._reader.stopped is not None

    def score_prompt(self, tokens: Sequence[int], scores: Sequence[Logprobs]) -> None:
        assert self.prompt_logprobs is not None
        self.prompt_logprobs += map(self._describe, tokens, scores)

    def report_progress(self, cached: int, processed: int) -> None:
        if self._spec.options.return_progress and not self.tokens:
            now = time.perf_counter()
            total = len(self._spec.prompt.tokens)
            self._prefill_began = self._prefill_began or now
            progress = Progress(total, cached, processed, now - self._prefill_began)
            self._mailbox.put(Chunk(progress=progress))

    def write(self, token: int, scores: Logprobs | None, *, padded: bool = False) -> None:
        delta = self._reader.feed(token, padded=padded)
        logprobs = (self._describe(token, scores),) if scores else ()
        self._text.append(delta.text)
        self._reasoning.append(delta.reasoning)
        self._logprobs += logprobs
        chunk = Chunk(
            delta.text, delta.reasoning, delta.tool_calls, (token,), logprobs, self._opening()
        )
        self.tokens.append(token)
        self._mailbox.put(chunk)

    def finish(self, reason: FinishReason, cached_tokens: int, *, repeated: bool = False) -> None:
        spec = self._spec
        reader = self._reader
        delta = reader.finish(cut=reason != "stop")
        text = "".join(self._text) + delta.text
        opening = self._opening()
        if reason == "length" and self.stopped:
            reason = "stop"
        if reason == "stop" and reader.tool_calls:
            reason = "tool_calls"
        whole = reason == "stop" and not self.stopped
        try:
            parsed = spec.constraint.parse(text) if spec.constraint and whole else None
        except MlxrtError as error:
            self._mailbox.put(error)
            return
        assert self._first_token is not None
        reply = Reply(
            text=text,
            tokens=self.tokens,
            finish_reason=reason,
            usage=Usage(len(spec.prompt.tokens), cached_tokens, len(self.tokens)),
            timing=Timing(self._first_token, time.perf_counter() - spec.created),
            stop_sequence=reader.stopped,
            reasoning="".join(self._reasoning) + delta.reasoning,
            tool_calls=list(reader.tool_calls),
            parsed=parsed,
            logprobs=None if spec.options.logprobs is None else self._logprobs,
            prompt_logprobs=self.prompt_logprobs,
            speculation=spec.drafting.report() if spec.drafting else None,
            unenforced=spec.unenforced,
            repeated=repeated,
            probabilities=self.probabilities,
        )
        last = Chunk(delta.text, delta.reasoning, delta.tool_calls, (), (), opening, reply)
        self._mailbox.put(last)

    def _catch_up(self, begun: Begun) -> None:
        """Take in what the reader has had already, and send none of it."""
        self._opening()
        self.prompt_logprobs = begun.prompt_logprobs
        self.tokens += begun.tokens
        self._logprobs += begun.logprobs
        for token in begun.tokens:
            delta = self._reader.feed(token)
            self._text.append(delta.text)
            self._reasoning.append(delta.reasoning)

    def _opening(self) -> list[TokenLogprob | None] | None:
        """What only the first chunk carries."""
        if self._first_token is not None:
            return None
        self._first_token = time.perf_counter() - self._spec.created
        return self.prompt_logprobs

    def _describe(self, token: int, scores: Logprobs) -> TokenLogprob:
        top = tuple(self._describe(other, Logprobs(value, ())) for other, value in scores.top)
        raw = self._codec.token_bytes(token)
        return TokenLogprob(token, raw.decode(errors="replace"), raw, scores.logprob, top)
