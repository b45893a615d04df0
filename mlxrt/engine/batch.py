"""One step over the running requests: what goes into it, and what each gets out of it."""

from collections.abc import Sequence

from mlxrt.api.stats import Totals
from mlxrt.engine.chunk_size import MIN_CHUNK, Pacing
from mlxrt.engine.request import Request
from mlxrt.engine.runner import Feed, Result, Runner
from mlxrt.engine.scheduler import Admission
from mlxrt.kv.store import Store
from mlxrt.memory.ledger import Memory
from mlxrt.sampling.draw import score
from mlxrt.speculation.speculator import Draft, Speculator


class Batcher:
    def __init__(
        self,
        runner: Runner,
        admission: Admission,
        speculator: Speculator,
        pacing: Pacing,
        memory: Memory,
        store: Store,
        totals: Totals,
    ) -> None:
        self._runner = runner
        self._admission = admission
        self._speculator = speculator
        self._pacing = pacing
        self._memory = memory
        self._store = store
        self._totals = totals

    def serve(self, requests: Sequence[Request]) -> None:
        """Run a step for all the running requests."""
        decoding = [request for request in requests if not request.unread]
        drafts = self._draft(decoding)
        chunks: list[tuple[Request, int]] = []
        if drafts or len(decoding) < len(requests):
            chunks = self._plan_chunks(requests, drafts)
        self._run([request for request in decoding if not request.ended], chunks, drafts)

    def serve_alone(self, request: Request) -> None:
        """Run a step for one request and wait for it, so that any fault is plainly its own."""
        if request.unread:
            limit = self._admission.affordable_chunk(min(self._pacing.idle_chunk, request.unread))
            self._run([], [(request, request.chunk(limit or MIN_CHUNK))], {})
        else:
            self._run([request], [], {})
            self._runner.wait_for_pass()
            request.suspect = False

    def _run(
        self,
        decoding: list[Request],
        chunks: list[tuple[Request, int]],
        drafts: dict[Request, Draft],
    ) -> None:
        lazy, ending, known = [], [], []
        for request in decoding:
            if request.session.backlog:
                known.append(request)
            elif request.tokens_left > 1:
                lazy.append(request)
            else:
                ending.append(request)  # nothing will follow its last token, so that is not fed
        known.sort(key=drafts.__contains__)  # one-token segments go first
        feeds = [Feed(each.session, 1, drafts.get(each), prefill=False) for each in known]
        feeds += [Feed(each.session, count, scored=each.scoring) for each, count in chunks]

        result = self._runner.step(lazy, feeds, ending, self._speculator.taps)

        for request, drawn in zip(lazy + ending, result.drawn, strict=True):
            request.commit(drawn)
        kept = self._verify(drafts, result) if drafts else {}
        if result.taps:
            self._hand_over_taps([*lazy, *known, *(each for each, _ in chunks)], result, kept)
        if chunks or drafts:
            # A long pass is waited for, so that whoever arrives meanwhile is in the next one.
            self._runner.wait_for_pass()
            for request, _ in chunks:
                self._after_chunk(request, result)
            self._admission.shrink_scratch()

    def _draft(self, decoding: list[Request]) -> dict[Request, Draft]:
        chosen = self._speculator.choose(decoding)
        if not chosen:
            return {}
        if undrawn := [request for request in chosen if not request.drawn]:
            drawn = self._runner.step([], ending=undrawn).drawn
            for request, token in zip(undrawn, drawn, strict=True):
                request.commit(token)
        self._runner.wait_for_pass()  # or a strategy might swallow the last pass's error as its own
        return self._speculator.propose([request for request in chosen if not request.ended])

    def _plan_chunks(
        self, requests: Sequence[Request], drafts: dict[Request, Draft]
    ) -> list[tuple[Request, int]]:
        """The step's prefill segments. Drafts that there is no memory for are removed."""
        pacing, admission = self._pacing, self._admission
        unread = sum(request.unread for request in requests if not request.ended)
        wanted = min(pacing.idle_chunk, unread)
        draft_tokens = sum(len(draft.tokens) for draft in drafts.values())
        undo_bytes = len(drafts) * self._store.snapshot_bytes
        if not (limit := admission.affordable_chunk(wanted, draft_tokens, undo_bytes)):
            drafts.clear()
            limit = admission.affordable_chunk(wanted) or MIN_CHUNK
        limit = min(limit, wanted)
        chunks = admission.scheduler.chunks(limit, min(limit, pacing.paced_chunk))
        return [(request, count) for request, count in chunks if not request.ended]

    def _verify(self, drafts: dict[Request, Draft], result: Result) -> dict[Request, int]:
        """Commit what each draft got right. Returns the last row kept of each segment."""
        assert result.logits is not None
        checks = [(each, draft, result.rows[each.session].start) for each, draft in drafts.items()]
        kept = {}
        for (request, draft), path in zip(
            drafts.items(), self._speculator.verify(checks, result.logits), strict=True
        ):
            self._store.accept(request.session.cache, path)
            self._totals.proposed += len(draft.tokens)
            self._totals.accepted += len(path) - 1
            kept[request] = path[-1]
        return kept

    def _hand_over_taps(self, fed: list[Request], result: Result, kept: dict[Request, int]) -> None:
        for request in fed:
            if request.drafting and (rows := result.rows[request.session]):
                row = rows[kept.get(request, -1)]
                self._speculator.tap(request, {i: tap[row] for i, tap in result.taps.items()})

    def _after_chunk(self, request: Request, result: Result) -> None:
        session = request.session
        if request.scoring:
            assert result.logits is not None
            assert request.spec.options.prompt_logprobs is not None
            rows, scored = result.rows[session], request.cacheable
            targets = session.tokens[scored + 1 : request.fed + 1]
            first = rows.stop - (request.fed - scored)  # a rebuilt session repeats earlier rows
            if targets:
                logits = result.logits[first : first + len(targets)]
                scores = score(logits, targets, request.spec.options.prompt_logprobs)
                request.writer.score_prompt(targets, scores)
        if request.fed in session.marks:
            self._memory.snapshot(session)
        if not session.backlog and not request.tokens_left:
            request.finish("length")
