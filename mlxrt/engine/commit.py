"""Applies a step's result to its jobs. This is the one place where tokens are committed."""

from mlxrt.api.stats import Totals
from mlxrt.engine.job import Job
from mlxrt.engine.plan import Plan
from mlxrt.engine.request import Request
from mlxrt.engine.runner import Runner, StepResult
from mlxrt.errors import GenerationError
from mlxrt.kv.store import Store
from mlxrt.memory.prefix_cache import PrefixCache
from mlxrt.sampling.draw import Sample
from mlxrt.speculation.speculator import Speculator
from mlxrt.speculation.verify import verify


class Committer:
    def __init__(
        self,
        runner: Runner,
        store: Store,
        prefix_cache: PrefixCache,
        speculator: Speculator,
        totals: Totals,
    ) -> None:
        self._runner = runner
        self._store = store
        self._prefix_cache = prefix_cache
        self._speculator = speculator
        self._totals = totals

    def commit(self, plan: Plan, result: StepResult) -> None:
        for job, sample in result.samples.items():
            commit_token(job, sample)
        last_kept = self._commit_drafts(plan, result) if plan.drafts else {}
        if result.taps:
            self._hand_over_taps(result, last_kept)
        if not plan.overlaps:
            self._runner.wait_for_pass()
        for job, _ in plan.chunks:
            self._commit_chunk(job, result)
        for job in dict.fromkeys([*result.samples, *result.rows]):
            if isinstance(job, Request) and job.search and not job.ended:
                self._commit_search(job)
        if plan.alone and not plan.chunks:
            plan.alone.retry_alone = False

    def _commit_drafts(self, plan: Plan, result: StepResult) -> dict[Job, int]:
        """Commit what each draft got right. Returns the last row kept of each segment."""
        assert result.logits is not None
        checks = [(job, draft, result.rows[job].start) for job, draft in plan.drafts.items()]
        last_kept = {}
        for job, verification in zip(plan.drafts, verify(checks, result.logits), strict=True):
            for sample in verification:
                commit_token(job, sample)
                if job.ended or job.search:
                    break
            self._store.accept(job.cache, verification.kept)
            self._totals.proposed += len(plan.drafts[job].tokens)
            self._totals.accepted += len(verification.kept) - 1
            last_kept[job] = verification.kept[-1]
        return last_kept

    def _commit_search(self, job: Request) -> None:
        """Move a search for a label on, and take back the KV of what it has left."""
        sequence = job.sequence
        if sequence.backlog > 0:
            return
        self._runner.wait_for_pass()
        unchanged = len(job.tokens)
        if sequence.backlog == 0 and sequence.logits:
            try:
                unchanged = job.advance_search(sequence.logits.batch[sequence.logits.row])
            except GenerationError as error:
                job.fail(error)
                return
        sequence.logits = None
        kept = min(unchanged, len(job.tokens) - 1)  # the last is fed for its logits
        if kept < job.num_computed:
            self._prefix_cache.cut(sequence, kept)

    def _hand_over_taps(self, result: StepResult, last_kept: dict[Job, int]) -> None:
        for job, rows in result.rows.items():
            if rows:
                layers = job.sequence.taps
                job.sequence.hidden = {layer: result.taps[layer][rows[-1]] for layer in layers}
            if job.drafting and rows:
                row = rows[last_kept.get(job, -1)]
                self._speculator.tap(job, {layer: tap[row] for layer, tap in result.taps.items()})

    def _commit_chunk(self, job: Job, result: StepResult) -> None:
        if isinstance(job, Request):
            job.report_progress()
        if isinstance(job, Request) and job.scoring and result.rows[job]:
            assert result.logits is not None
            job.score_prompt(result.logits, result.rows[job])
        job.spans = {at: span for at, span in job.spans.items() if span.end > job.num_computed}
        if not job.sequence.backlog and not job.tokens_left:
            job.finish("length")


def commit_token(job: Job, sample: Sample) -> None:
    """Add a token to the job's sequence and its sampler, and pass it on."""
    if sample.error:
        job.fail(sample.error)
        return
    if job.search:
        return
    if isinstance(job, Request) and job.begins_search(sample.token):
        job.start_search()
        return
    job.tokens.append(sample.token)
    if sample.token in job.end_tokens:
        job.finish("stop")
        return
    try:
        job.sampler.commit(sample.token)
    except GenerationError as error:
        job.fail(error)
        return
    job.generated += 1
    job.on_token(sample)
    if not job.tokens_left:
        job.finish("length")
