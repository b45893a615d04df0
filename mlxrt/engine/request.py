"""A request while the engine has it: a session, a sampler, and the rules for ending."""

from mlxrt.api.options import PRIORITIES
from mlxrt.api.reply import FinishReason
from mlxrt.api.stats import Totals
from mlxrt.api.stream import Mailbox
from mlxrt.engine.output import ReplyWriter
from mlxrt.engine.spec import RequestSpec
from mlxrt.errors import GenerationError, MlxrtError
from mlxrt.memory.sequence import SequenceState
from mlxrt.sampling.draw import Drawn
from mlxrt.sampling.sampler import Sampler
from mlxrt.text.codec import Codec


class Request:
    def __init__(
        self,
        spec: RequestSpec,
        mailbox: Mailbox,
        session: SequenceState,
        sampler: Sampler,
        codec: Codec,
        totals: Totals,
    ) -> None:
        self.spec = spec
        self.mailbox = mailbox
        self.session = session
        self.sampler = sampler
        self.drafting = spec.drafting
        self.priority = PRIORITIES.index(spec.options.priority)
        self.paced = spec.paced
        self.writer = ReplyWriter(spec, codec, mailbox)
        self.cached_tokens: int | None = None  # set when it first starts
        self.suspect = False  # it was in a step that failed, and has not run alone since
        self.failed = False
        self._end_tokens = frozenset() if spec.options.ignore_eos else codec.end_tokens
        self._totals = totals
        sampler.begin(
            session.tokens, matcher=spec.matcher, choice=spec.choice, logprobs=spec.options.logprobs
        )

    @property
    def ended(self) -> bool:
        return self.mailbox.outcome is not None

    @property
    def tokens(self) -> list[int]:
        return self.session.tokens

    @property
    def fed(self) -> int:
        return self.session.cache.length

    @property
    def drawn(self) -> bool:
        """Whether the last token of the reply is known, and is all that is left to feed."""
        return self.session.backlog == 1 and bool(self.writer.tokens)

    @property
    def unread(self) -> int:
        return 0 if self.drawn else self.session.backlog

    @property
    def tokens_left(self) -> int:
        return self.spec.max_tokens - len(self.writer.tokens)

    @property
    def room(self) -> int:
        """The longest draft that both the reply and its memory have room for."""
        return min(self.tokens_left - 1, self.session.reserved - len(self.tokens))

    @property
    def scoring(self) -> bool:
        """Whether prompt logprobs are still wanted."""
        scores = self.writer.prompt_logprobs
        return scores is not None and len(scores) < len(self.spec.prompt.tokens)

    @property
    def cacheable(self) -> int:
        """How much may come from the prefix cache, which has KV but no logits."""
        scores = self.writer.prompt_logprobs
        return len(scores) - 1 if scores and self.scoring else len(self.tokens) - 1

    def chunk(self, limit: int) -> int:
        return self.session.chunk(limit)

    def commit(self, drawn: Drawn) -> bool:
        """Add a token to the reply. Returns whether the reply goes on."""
        if drawn.error:
            self.fail(drawn.error)
            return False
        self.tokens.append(drawn.token)
        if drawn.token in self._end_tokens:
            self.finish("stop")
            return False
        try:
            self.sampler.commit(drawn.token)
        except GenerationError as error:
            self.fail(error)
            return False
        self._totals.completion_tokens += 1
        self.writer.write(drawn.token, drawn.logprobs)
        matcher = self.sampler.matcher
        if self.writer.stopped or (matcher and matcher.finished):
            self.finish("stop")
        elif not self.tokens_left:
            self.finish("length")
        return not self.ended

    def finish(self, reason: FinishReason) -> None:
        if not self.ended:
            self.writer.finish(reason, self.cached_tokens or 0)

    def fail(self, error: MlxrtError) -> None:
        self.failed = True
        if not self.ended:
            self.mailbox.put(error)
