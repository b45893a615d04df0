"""How many prompt tokens a step takes on, from the times of earlier steps."""

from mlxrt.api.stats import StepRecord

MIN_CHUNK = 16
FIRST_CHUNK = 256  # before anything has been measured
MAX_CHUNK = 2048
MAX_PACED_CHUNK = 512

# With no stream waiting, a step is only as long as a newcomer or a cancellation may wait.
IDLE_SECONDS = 1.0
# With streams waiting, it is a few of their own steps, but no shorter than a reader notices.
PACED_STEPS = 8
PACED_SECONDS = 0.1


class Pacing:
    def __init__(self, fixed_chunk: int | None = None) -> None:
        self._fixed_chunk = fixed_chunk
        self._decode_seconds: float | None = None
        self._token_seconds: float | None = None

    def observe(self, step: StepRecord) -> None:
        if step.prefill_tokens >= MIN_CHUNK:
            # This spreads a step's fixed cost over its tokens, so the chunk settles at the
            # size whose whole step takes the target time.
            self._token_seconds = _blend(self._token_seconds, step.seconds / step.prefill_tokens)
        elif not step.prefill_tokens and not step.draft_tokens:
            self._decode_seconds = _blend(self._decode_seconds, step.seconds)

    @property
    def idle_chunk(self) -> int:
        seconds = max(IDLE_SECONDS, self._paced_seconds)
        return self._fixed_chunk or self._tokens_in(seconds)

    @property
    def paced_chunk(self) -> int:
        measured = self._tokens_in(self._paced_seconds) if self._token_seconds else FIRST_CHUNK // 4
        return min(measured, MAX_PACED_CHUNK, self.idle_chunk)

    @property
    def _paced_seconds(self) -> float:
        if self._decode_seconds is None:
            return IDLE_SECONDS / 4
        return max(PACED_SECONDS, PACED_STEPS * self._decode_seconds)

    def _tokens_in(self, seconds: float) -> int:
        if not self._token_seconds:
            return FIRST_CHUNK
        return max(MIN_CHUNK, min(MAX_CHUNK, int(seconds / self._token_seconds)))


def _blend(average: float | None, sample: float) -> float:
    return sample if average is None else 0.7 * average + 0.3 * sample
