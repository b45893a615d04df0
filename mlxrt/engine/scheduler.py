"""Requests joining and leaving the running set, within the memory budget.

Under pressure, idle KV is evicted first, then newcomers queue, then a running request is
preempted. It keeps its tokens and its sampler, so it resumes with the same reply.
"""

from bisect import bisect_right
from collections.abc import Sequence
from functools import partial

from mlxrt.api.stats import Totals
from mlxrt.api.stream import Mailbox
from mlxrt.engine.chunk_size import MIN_CHUNK
from mlxrt.engine.queue import Follow, Scheduler
from mlxrt.engine.request import Request
from mlxrt.engine.runner import Runner
from mlxrt.engine.spec import RequestSpec
from mlxrt.errors import MlxrtError, OutOfMemory
from mlxrt.memory.ledger import MARGIN, Memory
from mlxrt.memory.prefix_cache import Prefixes
from mlxrt.sampling.pool import SamplerPool
from mlxrt.speculation.speculator import Speculator


class Admission:
    def __init__(
        self,
        memory: Memory,
        prefixes: Prefixes,
        runner: Runner,
        speculator: Speculator,
        samplers: SamplerPool,
        totals: Totals,
    ) -> None:
        self.scheduler: Scheduler[Request] = Scheduler()
        self.requests: dict[Mailbox, Request] = {}  # waiting and running
        self._starting: Request | None = None  # the one to blame if `start` raises
        self._samplers = samplers
        self._memory = memory
        self._prefixes = prefixes
        self._runner = runner
        self._speculator = speculator
        self._totals = totals

    def refusal(self, spec: RequestSpec) -> OutOfMemory | None:
        """Why the prompt would not fit even alone, if so. Safe on any thread."""
        length = len(spec.prompt.tokens)
        needed, available = self._least_bytes(spec, length), self._room_alone
        if spec.drafting and not spec.drafting.automatic:
            needed += spec.drafting.bytes_for(length + 1)
        if needed <= available:
            return None
        return OutOfMemory(f"beside the weights, a prompt of {length} tokens", needed, available)

    def longest_sequence(self, context: int) -> int:
        """How much of `context` the budget holds for a lone text request. Safe on any thread."""
        memory = self._memory

        def needed(length: int) -> int:
            return memory.session_bytes(length) + memory.step_bytes(1 + MIN_CHUNK, 1, [length])

        return bisect_right(range(1, context + 1), self._room_alone, key=needed)

    def enqueue(self, request: Request) -> None:
        self.requests[request.mailbox] = request
        session, keys = request.session, request.session.keys()
        self._prefixes.expect(session, keys)
        hit = self._prefixes.find(session, keys, request.cacheable)
        self.scheduler.add(request, len(keys) - hit.length)

    def start(self, request: Request) -> bool | Follow[Request]:
        """Give a waiting request its memory and the longest prefix that there is for it."""
        self._starting = request
        started = self._start(request)
        self._starting = None
        return started

    def grow(self, request: Request) -> None:
        """Make room for a running request's next tokens, or take it out of the running set."""
        while request in self.scheduler.running and not self._reserve(request, 0):
            victim = self.scheduler.victim()
            assert victim is not None
            if len(self.scheduler.running) > 1 or self._others_will_free_memory():
                self.preempt(victim)
            elif not _shed_drafting(request):
                request.finish("length")
                self.leave(request)

    def affordable_chunk(self, wanted: int, draft_tokens: int = 0, extra: int = 0) -> int:
        """Claim scratch for the largest step that fits. Returns its chunk; 0 if only plain rows."""
        running = self.scheduler.running
        specs = [request.spec for request in running]
        lengths = [request.session.reserved for request in running]
        chunk = max(wanted, MIN_CHUNK)
        while not self._memory.set_scratch(
            self._step_bytes(specs, lengths, chunk, draft_tokens) + extra
        ):
            if chunk == MIN_CHUNK:
                return 0
            chunk = max(chunk // 2, MIN_CHUNK)
        return chunk

    def shrink_scratch(self) -> None:
        """Keep only what the smallest step over the running set needs."""
        if not self.scheduler.running:
            self._memory.set_scratch(0)
        else:
            self.affordable_chunk(MIN_CHUNK)

    def preempt(self, request: Request) -> None:
        self._totals.preemptions += 1
        self._runner.wait_for_pass()
        self._requeue(request)

    def _requeue(self, request: Request) -> None:
        self.scheduler.remove(request)
        self._speculator.release(request)
        self._prefixes.forget(request.session)
        self._memory.drop(request.session)
        self.shrink_scratch()
        self.enqueue(request)

    def leave(self, request: Request) -> None:
        """Let go of a request that has ended. Unless it failed, its KV stays as a prefix."""
        self._runner.wait_for_pass()
        self.scheduler.remove(request)
        self._speculator.release(request)
        if request.failed:
            self._prefixes.discard(request.session)
        else:
            self._prefixes.keep(request.session)
            self._samplers.give_back(request.sampler)
        del self.requests[request.mailbox]
        self.shrink_scratch()

    def rebuild(self, culprit: Request | None, error: MlxrtError) -> None:
        """After a fault: fail `culprit`, if it is known, and else suspect all that were running."""
        starting, self._starting = self._starting, None
        involved = [*self.scheduler.running, *filter(None, [starting])]
        involved += [each for each in self.requests.values() if each.ended and each not in involved]
        if starting and starting.suspect:
            culprit = starting
        self._memory.discard([request.session for request in involved])
        for request in involved:
            self._speculator.release(request)
            request.suspect |= culprit is None
            if request is culprit or request.ended:
                request.fail(error)
                self.leave(request)
            elif request is starting:
                self._requeue(request)

    @property
    def _room_alone(self) -> int:
        budget = self._memory.budget
        return budget.limit - budget.weights - self._speculator.reserved_bytes

    def _start(self, request: Request) -> bool | Follow[Request]:
        session, keys = request.session, request.session.keys()
        limit = 0 if request.suspect else request.cacheable
        while True:
            hit = self._prefixes.find(session, keys, limit)
            if coming := self._prefixes.coming(keys, limit, hit.length):
                leader = next(r for r in self.scheduler.running if r.session is coming.source)
                return Follow(leader, coming.length)
            if self._prefixes.restore(session, keys, limit, hit, partial(self._reserve, request)):
                break
            if victim := self.scheduler.victim(below=request.priority):
                self.preempt(victim)
            elif self.scheduler.running or self._others_will_free_memory():
                return False
            elif not _shed_drafting(request):
                self._end_hopeless(request)
                return False
        if request.cached_tokens is None:
            request.cached_tokens = session.cache.length
            self._totals.prompt_tokens += len(keys)
            self._totals.cached_tokens += session.cache.length
        return True

    def _reserve(self, request: Request, extra: int) -> bool:
        """Claim the request's tokens and a margin; if it is alone, make do without the margin."""
        others = [each for each in self.scheduler.running if each is not request]
        specs = [request.spec, *(each.spec for each in others)]
        margins = [max(min(MARGIN, request.tokens_left), 1)]
        for margin in margins if others else [*margins, 1]:
            tokens = len(request.tokens) + margin
            lengths = [tokens, *(each.session.reserved for each in others)]
            scratch = self._step_bytes(specs, lengths, MIN_CHUNK)
            beside = extra + _draft_bytes(request.spec, tokens)
            if self._memory.reserve(request.session, tokens, beside, scratch):
                return True
        return False

    def _least_bytes(self, spec: RequestSpec, length: int) -> int:
        """What it takes to get one more token after `length`, alone and without drafts."""
        held = self._memory.session_bytes(length + 1)
        return held + self._step_bytes([spec], [length + 1], MIN_CHUNK)

    def _step_bytes(
        self, specs: Sequence[RequestSpec], lengths: list[int], chunk: int, draft_tokens: int = 0
    ) -> int:
        rows = len(specs) + draft_tokens
        chunk += max(spec.longest_unsplittable for spec in specs)
        scored = any(spec.options.prompt_logprobs is not None for spec in specs)
        step = self._memory.step_bytes(rows + chunk, rows, lengths, chunk * scored)
        return step + max(spec.insert_bytes for spec in specs)

    def _end_hopeless(self, request: Request) -> None:
        """End a request that does not fit although nothing runs, as after another model loaded."""
        if request.writer.tokens:
            request.finish("length")
        else:
            length = len(request.tokens)
            needed = self._least_bytes(request.spec, length)
            available = self._memory.budget.obtainable
            request.fail(OutOfMemory(f"a prompt of {length} tokens", needed, available))
        self.leave(request)

    def _others_will_free_memory(self) -> bool:
        others = (each for each in self._memory.budget.tenants if each is not self._memory)
        return bool(self._prefixes.writing_bytes) or any(each.scratch for each in others)


def _shed_drafting(request: Request) -> bool:
    """Drafts must never cut a reply short, so their memory is the last thing to go."""
    return bool(request.drafting and request.drafting.shed(len(request.tokens) + 1))


def _draft_bytes(spec: RequestSpec, tokens: int) -> int:
    return spec.drafting.bytes_for(tokens) if spec.drafting else 0
