"""A request while the engine has it: a job that writes a reply."""

import mlx.core as mx
import numpy as np

from mlxrt.api.options import PRIORITIES
from mlxrt.api.reply import FinishReason
from mlxrt.api.stats import Totals
from mlxrt.api.stream import Mailbox
from mlxrt.engine import repetition
from mlxrt.engine.job import Job
from mlxrt.engine.output import ReplyWriter
from mlxrt.engine.spec import RequestSpec
from mlxrt.errors import GenerationError, MlxrtError
from mlxrt.grammar.labels import LabelSearch, Path
from mlxrt.kv.prefix import common_length
from mlxrt.kv.store import Store
from mlxrt.memory.sequence import SequenceState
from mlxrt.sampling.draw import Logprobs, Sample, score, score_each
from mlxrt.sampling.pool import SamplerPool
from mlxrt.text.codec import Codec

MAX_CUE = 32  # tokens after the last message, with which a template opens the reply


class Request(Job):
    def __init__(
        self,
        spec: RequestSpec,
        mailbox: Mailbox,
        store: Store,
        samplers: SamplerPool,
        codec: Codec,
        totals: Totals,
    ) -> None:
        super().__init__(_sequence(spec, store), scored=spec.options.prompt_logprobs is not None)
        self.spec = spec
        self.mailbox = mailbox
        self.generated = len(spec.begun.tokens)
        self.drafting = spec.drafting
        self.priority = PRIORITIES.index(spec.options.priority)
        self.streaming = spec.streaming
        if not spec.options.ignore_eos:
            self.end_tokens = spec.prompt.end_tokens
        self._writer = ReplyWriter(spec, codec, mailbox)
        self._cached_tokens: int | None = None  # set when it first starts
        self._has_no_limit = spec.options.max_tokens is None and not spec.options.ignore_eos
        self._answer_start = 0  # of a search, in its tokens
        self._path_scores: dict[Path, Logprobs] = {}  # of each path's last token
        self._needs_snapshots = store.needs_snapshots
        self._token_bytes = codec.token_bytes
        self._samplers = samplers
        self._totals = totals

    @property
    def ended(self) -> bool:
        return self.mailbox.outcome is not None

    @property
    def tokens_left(self) -> int:
        return self.spec.max_tokens - self.generated

    @property
    def scoring(self) -> bool:
        return self._lacks_scores and self.num_computed + 1 >= (self.spec.scored_from or 1)

    @property
    def cacheable(self) -> int:
        scores = self._writer.prompt_logprobs
        if scores and self._lacks_scores:
            return len(scores) - 1
        return len(self.tokens) - 1

    @property
    def _lacks_scores(self) -> bool:
        scores = self._writer.prompt_logprobs
        return scores is not None and len(scores) < len(self.spec.prompt.tokens)

    def on_start(self) -> None:
        """Take a sampler only now: with penalties it is as large as the vocabulary."""
        if self._cached_tokens is not None:
            return
        spec = self.spec
        if spec.scored_from:  # where continuations part, a snapshot would only cost a pass
            self.sequence.snapshot_at = {
                n for n in self.sequence.snapshot_at if n < spec.scored_from
            }
        try:
            self.sampler = self._samplers.take(spec.sampling)
            self.sampler.begin(
                self.tokens,
                generated=self.generated,
                images=(item.digest for item in spec.mm_items),
                matcher=spec.matcher,
                thought=spec.thought,
                choice=spec.choice,
                logprobs=spec.options.logprobs,
            )
        except Exception as error:  # a host sampler is the user's code
            self.fail(GenerationError(f"the request could not start: {error!r:.300}"))
            return
        self._cached_tokens = min(self.num_computed, len(spec.prompt.tokens))
        self._totals.prompt_tokens += len(spec.prompt.tokens)
        self._totals.cached_tokens += self._cached_tokens
        self.report_progress()
        if self.generated:  # it may have been interrupted after its last token
            self._finish_if_done()
        elif spec.labels and spec.labels.open_reply and self.tokens_left:
            self.start_search()

    def begins_search(self, token: int) -> bool:
        """Whether this drawn token opens the answer, which is then searched for instead."""
        labels = self.spec.labels
        matcher = self.sampler.matcher
        if labels is None or matcher is None:
            return False
        label = labels.begun_by(self._token_bytes(token))
        return label is not None and matcher.completes(label)

    def start_search(self) -> None:
        assert self.spec.labels
        self.search = LabelSearch(self.spec.labels)
        self._answer_start = len(self.tokens)
        if self._needs_snapshots:  # each label goes on from here
            self.sequence.snapshot_at.add(self._answer_start - 1)

    def advance_search(self, logits: mx.array) -> int:
        """Take in the `logits` that follow the path, and put the next path in its place.

        Returns how many of the sequence's tokens are unchanged.
        """
        search = self.search
        assert search
        tried = search.path
        next_tokens = search.next_tokens
        scores = score_each(logits, next_tokens, self.spec.options.logprobs or 0)
        for token, each in zip(next_tokens, scores, strict=True):
            self._path_scores[(*tried, token)] = each
        logprobs = {token: each.logprob for token, each in zip(next_tokens, scores, strict=True)}
        search.advance(logprobs)
        self.tokens[self._answer_start :] = search.path
        if search.found:
            self._write_label(search.path)
        return self._answer_start + common_length(np.array(tried), np.array(search.path))

    def _write_label(self, path: Path) -> None:
        assert self.spec.labels
        text = self.spec.labels.texts[self.spec.labels.tokens.index(path)]
        assert self.search
        shares = self.search.probabilities
        named = zip(self.spec.labels.texts, self.spec.labels.tokens, strict=True)
        self._writer.probabilities = {name.decode(): shares[tokens] for name, tokens in named}
        is_padded = self.spec.prompt.layout.leading_space and not text[:1].isspace()
        wants_scores = self.spec.options.logprobs is not None
        written = path[: self.tokens_left]
        for depth, token in enumerate(written):
            scores = self._path_scores[path[: depth + 1]] if wants_scores else None
            self._writer.write(token, scores, padded=is_padded and depth == 0)
        self.generated += len(written)
        self._totals.completion_tokens += len(written)
        is_whole = b"".join(map(self._token_bytes, written)) in (text, b" " + text)
        self.finish("stop" if is_whole else "length")

    def report_progress(self) -> None:
        if self.num_computed <= len(self.spec.prompt.tokens):
            self._writer.report_progress(self._cached_tokens or 0, self.num_computed)

    def on_token(self, sample: Sample) -> None:
        self._totals.completion_tokens += 1
        self._writer.write(sample.token, sample.logprobs)
        self._finish_if_done()

    def _finish_if_done(self) -> None:
        matcher = self.sampler.matcher
        if self._writer.stopped or (matcher and matcher.finished):
            self.finish("stop")
        elif not self.tokens_left:
            self.finish("length")
        elif self._has_no_limit and repetition.is_stuck(self._writer.tokens):
            self._writer.finish("length", self._cached_tokens or 0, repeated=True)

    def score_prompt(self, logits: mx.array, rows: range) -> None:
        """Note the logprobs of the prompt tokens that its last chunk's `rows` predict."""
        assert self.spec.options.prompt_logprobs is not None
        scored = self.cacheable
        first = rows.stop - (self.num_computed - scored)  # a rebuilt sequence repeats earlier rows
        targets = self.tokens[scored + 1 : self.num_computed + 1]
        if targets:
            own = logits[first : first + len(targets)]
            self._writer.score_prompt(
                targets, score(own, targets, self.spec.options.prompt_logprobs)
            )

    def finish(self, reason: FinishReason) -> None:
        if not self.ended:
            self._writer.finish(reason, self._cached_tokens or 0)

    def fail(self, error: MlxrtError) -> None:
        self.failed = True
        if not self.ended:
            self.mailbox.put(error)

    def give_back_sampler(self) -> None:
        if self._cached_tokens is not None and not self.failed:
            self._samplers.give_back(self.sampler)


def _sequence(spec: RequestSpec, store: Store) -> SequenceState:
    tokens = [*spec.prompt.tokens, *spec.begun.tokens]
    sequence = SequenceState(tokens, store.new(), list(spec.mm_items), spec.adapter)
    sequence.turn = spec.turn
    boundaries = spec.prompt.boundaries
    last = (spec.scored_from or len(spec.prompt.tokens)) - 1
    sequence.history_length = last
    if boundaries:
        sequence.history_length = max(boundaries[-1], last - MAX_CUE)
    if store.needs_snapshots:
        sequence.snapshot_at = {*boundaries[:1], *boundaries[-2:], last}
    elif spec.scored_from:
        sequence.snapshot_at = {last}  # a chunk ends here, where the other continuations join
    return sequence
