"""The `draft-model` strategy: a small model guesses ahead, with the target's settings and noise."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import mlx.core as mx

from mlxrt.errors import LoadError
from mlxrt.forward.packed import PackedModel
from mlxrt.forward.segment import Output, Segment
from mlxrt.kv.snapshots import ESSENTIAL_SNAPSHOTS
from mlxrt.kv.store import Cache
from mlxrt.sampling import draw
from mlxrt.speculation.certificate import invariant
from mlxrt.speculation.strategy import DraftRow, Strategy, sampler_of
from mlxrt.system import device

CHUNK = 128  # prompt tokens read in one step; a row that is further behind has no draft yet


def check_tokenizers(target: Any, draft: Any) -> None:
    """Refuse unless ids mean the same. Either may have extra added tokens, as for images."""
    tokenizers = (target, draft)
    ours, theirs = ({i: text for text, i in each.get_vocab().items()} for each in tokenizers)
    added = {i for each in tokenizers for i in each.get_added_vocab().values()}
    for token in sorted(ours.keys() | theirs.keys()):
        texts = ours.get(token), theirs.get(token)
        if texts[0] != texts[1] and not (None in texts and token in added):
            raise LoadError(
                f"the draft model's tokenizer differs: id {token} is {texts[1]!r} for it, and "
                f"{texts[0]!r} for the model; choose a draft model of the same family"
            )


@dataclass
class _Reading:
    """How far the draft model has read one request."""

    cache: Cache
    sure: int = 0  # the cache holds this many of the request's tokens,
    guessed: list[int] = field(default_factory=list)  # and then all but the last of these
    claim: int = 0


class DraftModel(Strategy):
    id = "draft-model"
    capabilities = ("linear", "host-compatible")
    certificates = invariant(id, "linear")

    def __init__(
        self,
        packed: PackedModel,
        weight_bytes: int,
        fingerprint: str,
        context_length: int = sys.maxsize,
    ) -> None:
        self.config = {"weights": fingerprint}
        self.reserved_bytes = weight_bytes
        self.packed = packed
        self._context_length = context_length
        self._store = packed.store
        self._store.limit = 0
        self._readings: dict[DraftRow, _Reading] = {}
        # Scratch is linear in the context. It is sized now, since `bytes_for` runs on any thread.
        empty, long = (packed.scratch_bytes(CHUNK, 1, [context]) for context in (0, 4096))
        self._scratch = empty + draw.scratch_bytes(1, packed.vocab_size)
        self._scratch_per_token = -(-(long - empty) // 4096)

    def bytes_for(self, tokens: int) -> int:
        return self._kv_bytes(tokens) + self._scratch + self._scratch_per_token * tokens

    def propose(self, rows: Sequence[DraftRow]) -> list[list[int]]:
        within = [row for row in rows if len(row.tokens) + row.limit <= self._context_length]
        try:
            for row in within:
                self._resume(row)
            ready, logits = self._catch_up(within) if within else ([], None)
            if logits is not None:
                self._guess(ready, logits)
        except BaseException:
            self._store.discard([reading.cache for reading in self._readings.values()])
            raise
        return [self._readings[row].guessed if row in within else [] for row in rows]

    def release(self, row: DraftRow) -> None:
        reading = self._readings.pop(row, None)
        if reading:
            self._store.release(reading.cache)
            self._store.limit -= reading.claim
            self._store.fit()

    def _kv_bytes(self, tokens: int) -> int:
        return self._store.bytes_for(tokens) + ESSENTIAL_SNAPSHOTS * self._store.snapshot_bytes

    def _resume(self, row: DraftRow) -> None:
        """Take back the guesses that proved wrong, and claim room for the next."""
        if row not in self._readings:
            self._readings[row] = _Reading(self._store.new())
        reading = self._readings[row]
        right = 0
        actual = row.tokens[reading.sure : reading.sure + len(reading.guessed)]
        while right < len(actual) and actual[right] == reading.guessed[right]:
            right += 1
        length = reading.cache.reusable(min(reading.sure + right, len(row.tokens) - 1))
        self._store.cut(reading.cache, length)
        reading.sure = length
        reading.guessed = []
        claim = max(reading.claim, self._kv_bytes(len(row.tokens) + row.limit))
        self._store.limit += claim - reading.claim
        reading.claim = claim

    def _catch_up(self, rows: Sequence[DraftRow]) -> tuple[list[DraftRow], mx.array | None]:
        """Feed unread tokens in one pass. Returns the rows now up to date, and their logits."""
        segments = []
        ready = []
        budget = CHUNK
        tokens: list[int] = []
        for row in sorted(rows, key=lambda row: len(row.tokens) - self._readings[row].sure):
            reading = self._readings[row]
            unread = row.tokens[reading.sure : reading.sure + budget + 1]
            budget -= len(unread) - 1
            reading.sure += len(unread)
            done = reading.sure == len(row.tokens)
            if done:
                ready.append(row)
            segments.append(Segment(reading.cache, len(unread), logits=int(done)))
            # Ids that only the target has, such as an image's, merely make for worse guesses.
            tokens += [token if token < self.packed.vocab_size else 0 for token in unread]
        output = self._run(segments, mx.array(tokens, mx.int32))
        for row in ready:
            self._store.snapshot(self._readings[row].cache)
            self._store.drop_extra_snapshots(self._readings[row].cache)
        if not ready:
            mx.eval(output.state)  # so that a fault shows here
        return ready, output.logits

    def _guess(self, rows: list[DraftRow], logits: mx.array) -> None:
        """Draw and feed a token at a time for all rows, reading back only when a draw needs it."""
        samplers = {row: sampler_of(row) for row in rows}
        eager = any(each.matcher or each.settings.penalised for each in samplers.values())
        unread: list[tuple[list[DraftRow], mx.array]] = []
        for depth in range(max(row.limit for row in rows)):
            # Without penalties or a grammar, a draw depends only on how many tokens are ahead.
            ahead = [self._readings[row].guessed if eager else [0] * depth for row in rows]
            draws = [
                draw.SampleRow(samplers[r], tuple(a)) for r, a in zip(rows, ahead, strict=True)
            ]
            tokens = draw.guess(logits[:, : rows[0].vocab_size], draws)
            unread.append((rows, tokens))
            going = [index for index, row in enumerate(rows) if row.limit > depth + 1]
            if going:
                rows = [rows[index] for index in going]
                segments = [Segment(self._readings[row].cache, 1) for row in rows]
                logits = cast(mx.array, self._run(segments, tokens[mx.array(going)]).logits)
            while unread and (eager or not going):
                owners, tokens = unread.pop(0)
                for row, token in zip(owners, cast(list[int], tokens.tolist()), strict=True):
                    self._readings[row].guessed.append(token)

    def _run(self, segments: list[Segment], tokens: mx.array) -> Output:
        output = self.packed.run(segments, tokens)
        mx.async_eval(tokens)
        if device.has_cpu_settings():
            mx.synchronize()  # a pass in flight would make this one copy the KV
        mx.async_eval(output.logits, output.state)
        return output
