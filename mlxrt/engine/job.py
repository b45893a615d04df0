"""What the loop works on: one sequence, for a request or for a caller's call on a session."""

from abc import ABC, abstractmethod

from mlxrt.api.options import DEFAULT_PRIORITY
from mlxrt.api.reply import FinishReason
from mlxrt.engine.footprint import Footprint
from mlxrt.errors import GenerationError, MlxrtError
from mlxrt.forward.segment import EmbeddedSpan
from mlxrt.grammar.labels import LabelSearch
from mlxrt.kv.store import Cache
from mlxrt.memory import arbiter
from mlxrt.memory.sequence import SequenceState
from mlxrt.sampling.draw import Sample
from mlxrt.sampling.sampler import Sampler
from mlxrt.speculation.drafting import Drafting
from mlxrt.system import gpu_errors
from mlxrt.system.tasks import Task
from mlxrt.vision.item import MultimodalItem

MARGIN = 64  # tokens set aside beyond a sequence's length, so that it asks only now and then


class Job(ABC):
    """Its backlog is prefilled, and then it decodes until it has no `tokens_left`, or ends."""

    sampler: Sampler  # from when it first starts
    priority = DEFAULT_PRIORITY
    streaming = False  # somebody waits for each of its tokens
    keeps_sequence = False  # it outlives the job: it is not preempted, and its last token is fed
    end_tokens: frozenset[int] = frozenset()
    drafting: Drafting | None = None
    search: LabelSearch | None = None  # while it tries labels, and draws nothing

    def __init__(self, sequence: SequenceState, *, scored: bool = False) -> None:
        self.sequence = sequence
        self.arrival = arbiter.clock()
        mm_items = [each for each in sequence.mm_items if each.end > sequence.cache.length]
        self.footprint = Footprint.of(mm_items, scored)
        self.spans: dict[int, EmbeddedSpan] = {}  # made for its next chunk, by where they start
        self.task: Task[None] | None = None  # what its prefill waits for
        self.generated = 0
        self.failed = False
        self.retry_alone = False  # it was in a step that failed, and has not run alone since

    @property
    @abstractmethod
    def ended(self) -> bool: ...

    @property
    @abstractmethod
    def tokens_left(self) -> int: ...

    @abstractmethod
    def finish(self, reason: FinishReason) -> None:
        """End it, unless it has ended."""

    @abstractmethod
    def fail(self, error: MlxrtError) -> None:
        """Set `failed`, and end it with `error` unless it has ended."""

    @abstractmethod
    def on_start(self) -> None:
        """It has its memory, and any cached prefix. Called again after a preemption or a task."""

    @abstractmethod
    def on_token(self, sample: Sample) -> None:
        """A token has been committed."""

    @property
    def claim(self) -> arbiter.Claim:
        return arbiter.Claim(self.priority, self.arrival)

    @property
    def tokens(self) -> list[int]:
        return self.sequence.tokens

    @property
    def cache(self) -> Cache:
        return self.sequence.cache

    @property
    def num_computed(self) -> int:
        """How many of its tokens are in its cache."""
        return self.cache.length

    @property
    def has_next_token(self) -> bool:
        """Whether the last token that it generated is all that is left to feed."""
        return self.sequence.backlog == 1 and self.generated > 0 and not self.search

    @property
    def prefill_left(self) -> int:
        return 0 if self.has_next_token else self.sequence.backlog

    @property
    def room(self) -> int:
        """The longest draft that both the reply and its memory have room for."""
        return min(self.tokens_left - 1, self.sequence.reserved_tokens - len(self.tokens))

    @property
    def margin(self) -> int:
        """How many tokens to reserve beyond its length."""
        if self.keeps_sequence:
            return MARGIN
        return max(min(MARGIN, self.tokens_left), 1)

    @property
    def cacheable(self) -> int:
        """How much may come from the prefix cache, which has KV but no logits."""
        return len(self.tokens) - 1

    @property
    def reusable(self) -> int:
        """The same, but nothing after a fault, whose cause may lie in a cached prefix."""
        return 0 if self.retry_alone else self.cacheable

    @property
    def is_full(self) -> bool:
        """Has it reached its reservation, or lost a shared prefix that this counted on?"""
        sequence = self.sequence
        has_lost_prefix = self.cache.prefix.length < sequence.reserved_shared
        return len(self.tokens) >= sequence.reserved_tokens or has_lost_prefix

    @property
    def drafts_take_memory(self) -> bool:
        return bool(self.drafting and self.drafting.bytes_for(len(self.tokens) + 1))

    @property
    def scoring(self) -> bool:
        """Whether its next chunk needs logits for every token."""
        return False

    @property
    def snapshot_due(self) -> bool:
        return self.num_computed in self.sequence.snapshot_at

    def chunk(self, limit: int) -> int:
        return self.sequence.chunk(limit)

    def mm_items_in_chunk(self, length: int) -> list[MultimodalItem]:
        start = self.num_computed
        end = self.num_computed + length
        return [each for each in self.sequence.mm_items if each.start < end and start < each.end]

    def await_spans(self, length: int, lane: object) -> None:
        """Have a task make the spans that its next chunk lacks, if any."""
        missing = [each for each in self.mm_items_in_chunk(length) if each.start not in self.spans]

        def make_spans() -> None:
            self.spans.update({item.start: item.span() for item in missing})

        if missing:
            self.task = Task(make_spans, lane)

    def finish_task(self) -> None:
        """Go on after its task. A fault there touched no KV, so it is this job's alone.

        The device's errors are raised, to be dealt with like a step's.
        """
        assert self.task
        error = self.task.outcome.exception()
        self.task = None
        if error is None:
            self.on_start()
        elif gpu_errors.kind_of(error):
            self.on_start()
            raise error
        elif isinstance(error, MlxrtError):
            self.fail(error)
        else:
            self.fail(GenerationError(f"the model failed on this request: {error!r:.300}"))

    def shed_drafts(self) -> None:
        """Drafts must never cut a reply short, so it goes on without those that need memory."""
        assert self.drafting
        self.drafting.shed(len(self.tokens) + 1)

    def release_drafts(self) -> None:
        if self.drafting:
            self.drafting.release()

    def stop_helpers(self) -> None:
        """It leaves the running: end its task, and free what its spans and its drafts hold."""
        if self.task:
            self.task.cancel()
        self.task = None
        self.spans = {}
        self.release_drafts()
