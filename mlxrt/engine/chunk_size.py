"""How many prompt tokens a step takes on, from the times of earlier steps.

A step takes a fixed time plus a time for each prompt token. The fixed part can be seconds: a
latent-attention model expands its whole cache for every chunk. Smaller chunks would then only
multiply it, so the two are told apart by comparing steps of different sizes.
"""

import math
import time
from collections import deque
from typing import Self

from mlxrt.api.stats import StepRecord
from mlxrt.engine.footprint import MIN_CHUNK

TILE = 64  # Metal multiplies in tiles of rows, so a chunk between multiples pays for the next
FIRST_CHUNK = 256  # before anything has been measured; near a dense model's full speed
MAX_CHUNK = 2048
MAX_STREAMING_CHUNK = 512
STREAMED_EXPERTS_CHUNK = 8192

# With no stream waiting, a step is only as long as a newcomer or a cancellation may wait.
IDLE_SECONDS = 1.0
# With streams waiting, it is a few of their own steps, but no shorter than a reader notices.
STREAMING_STEPS = 8
STREAMING_SECONDS = 0.1
# Where the fixed time rules those out, the tokens get this multiple of it.
IDLE_WORK = 15
STREAMING_WORK = 1

# After the device has failed on a chunk, they are this many times smaller for this long.
BACK_OFF = 4
BACK_OFF_SECONDS = 300.0


class ChunkSizer:
    """`least` is the smallest chunk that takes the model's fast kernels."""

    def __init__(self, fixed_chunk: int | None = None, least: int = 1) -> None:
        self._fixed_chunk = fixed_chunk
        self._least = math.ceil(least / TILE) * TILE
        self.efficient = max(self._least, FIRST_CHUNK)  # below this, prefill is clearly slower
        self._recent: deque[StepRecord] = deque(maxlen=8)
        self._decode_seconds: float | None = None
        self._fixed_seconds = 0.0
        self._token_seconds = 0.0
        self._fitted = False  # whether recent steps differed enough in size
        self._cap = MAX_CHUNK
        self._capped_until = 0.0

    @classmethod
    def for_streamed_experts(cls, fixed_chunk: int | None) -> Self:
        """Each chunk reads nearly all the experts again, so only memory limits it."""
        sizer = cls(fixed_chunk or STREAMED_EXPERTS_CHUNK, least=FIRST_CHUNK)
        sizer.efficient = MAX_CHUNK
        return sizer

    def observe(self, step: StepRecord) -> None:
        if step.prefill_tokens >= MIN_CHUNK:
            self._fit(step)
        elif not step.prefill_tokens and not step.draft_tokens:
            average = self._decode_seconds or step.seconds
            self._decode_seconds = 0.7 * average + 0.3 * step.seconds

    def back_off(self, failed_chunk: int) -> None:
        if failed_chunk > MIN_CHUNK:
            self._cap = max(failed_chunk // BACK_OFF, MIN_CHUNK)
            self._capped_until = time.monotonic() + BACK_OFF_SECONDS

    @property
    def idle(self) -> int:
        """The chunk for a step that no stream waits for."""
        size = self._fixed_chunk or self.efficient
        if self._recent and not self._fixed_chunk:
            size = self._size(max(IDLE_SECONDS, self._streaming_seconds), IDLE_WORK, MAX_CHUNK)
        return min(size, self._cap) if time.monotonic() < self._capped_until else size

    @property
    def streaming(self) -> int:
        size = self._least
        if self._recent:
            size = self._size(self._streaming_seconds, STREAMING_WORK, MAX_STREAMING_CHUNK)
        return min(size, self.idle)

    @property
    def _streaming_seconds(self) -> float:
        if self._decode_seconds is None:
            return IDLE_SECONDS / 4
        return max(STREAMING_SECONDS, STREAMING_STEPS * self._decode_seconds)

    def _fit(self, step: StepRecord) -> None:
        tokens = step.prefill_tokens
        fixed = self._fixed_seconds
        unlike = [each for each in self._recent if _differ(each.prefill_tokens, tokens)]
        if unlike:
            other = unlike[-1]
            slope = (step.seconds - other.seconds) / (tokens - other.prefill_tokens)
            fixed = min(step.seconds - slope * tokens, other.seconds)
        self._fitted = bool(unlike)
        self._fixed_seconds = min(max(fixed, 0), step.seconds)
        self._token_seconds = max(step.seconds - self._fixed_seconds, 1e-9) / tokens
        self._recent.append(step)

    def _size(self, seconds: float, work: int, most: int) -> int:
        fixed = self._fixed_seconds
        if fixed > seconds:
            most = MAX_CHUNK
        # Estimates are noisy, so a chunk at most doubles what has been tried lately.
        tried = max(step.prefill_tokens for step in self._recent)
        most = min(most, max(2 * tried, self.efficient))
        seconds_for_tokens = max(seconds - fixed, work * fixed)
        size = self._whole_tiles(min(seconds_for_tokens / self._token_seconds, most))
        last = self._recent[-1].prefill_tokens
        if not self._fitted and size < most and not _differ(size, last):
            # Try another size, or a fixed cost would never show.
            may_double = work == IDLE_WORK and 2 * last <= most
            may_halve = last >= 2 * self._least
            return self._whole_tiles(last / 2 if may_halve and not may_double else 2 * last)
        return size

    def _whole_tiles(self, tokens: float) -> int:
        return max(int(tokens) // TILE * TILE, self._least)


def _differ(a: int, b: int) -> bool:
    return 2 * max(a, b) >= 3 * min(a, b)
