"""Counts one model's bytes. It decides nothing, and moves and frees nothing."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Protocol

from mlxrt.experts.pool import ExpertPool
from mlxrt.kv.store import Cache, Store
from mlxrt.memory.sequence import SequenceState
from mlxrt.sampling import draw

_LOGIT_BYTES = 4


class ModelCosts(Protocol):
    """What the ledger needs to know of a model."""

    store: Store
    vocab_size: int
    bytes_per_trace: int

    @property
    def trace_count(self) -> int: ...

    def evict_trace(self) -> None: ...

    def scratch_bytes(
        self, tokens: int, logit_rows: int, lengths: Sequence[int], sharing: Sequence[int]
    ) -> int: ...


class ImageCache(Protocol):
    @property
    def nbytes(self) -> int: ...

    def evict(self) -> None: ...


@dataclass(frozen=True)
class Reservation:
    """Room for a sequence to reach `tokens`, with `extra` bytes, and for steps of `scratch`."""

    tokens: int
    extra: int = 0
    scratch: int = 0
    shared: int = 0  # how many of the tokens are in a shared prefix, which is counted apart

    def plus(self, nbytes: int) -> "Reservation":
        return replace(self, extra=self.extra + nbytes)


class Ledger:
    def __init__(
        self,
        model: ModelCosts,
        weights: int,
        images: ImageCache | None = None,
        draft_model: ModelCosts | None = None,
        experts: ExpertPool | None = None,
    ) -> None:
        self.store = model.store
        self.images = images
        self.experts = experts
        self.models = [model] if draft_model is None else [model, draft_model]
        self.model_weights = weights
        self.draft_weights = 0  # and whatever else the drafting strategies keep
        self.scratch = 0  # for steps; zero while the model has no work
        self.growing: dict[SequenceState, None] = {}  # those with room for more tokens
        self._model = model
        self._reserved = 0

    # What is held

    @property
    def used(self) -> int:
        return self.weights + self.scratch + self.kv + self.cache_bytes

    @property
    def cache_bytes(self) -> int:
        """All that can be made again, but KV."""
        return self.trace_bytes + self.image_bytes + self.expert_bytes

    @property
    def expert_bytes(self) -> int:
        """Beyond the least that their pool needs, which counts among the weights."""
        return self.experts.extra_bytes if self.experts else 0

    @property
    def weights(self) -> int:
        return self.model_weights + self.draft_weights

    @property
    def kv(self) -> int:
        """All sequences' reservations, and what they share."""
        return self._reserved + self.store.shared_bytes

    @property
    def trace_bytes(self) -> int:
        return sum(self.idle_traces(model) * model.bytes_per_trace for model in self.models)

    @property
    def image_bytes(self) -> int:
        return self.images.nbytes if self.images else 0

    def idle_traces(self, model: ModelCosts) -> int:
        """While there is work, the latest trace is counted in the step's scratch."""
        in_use = 1 if self.scratch else 0
        return max(model.trace_count - in_use, 0)

    def book(self, sequence: SequenceState, *, tokens: int, shared: int, nbytes: int) -> None:
        """Replace a sequence's reservation. With `tokens` 0, it has no room to grow."""
        self._reserved += nbytes - sequence.reserved_bytes
        sequence.reserved_tokens = tokens
        sequence.reserved_shared = shared
        sequence.reserved_bytes = nbytes
        if tokens:
            self.growing[sequence] = None
        else:
            self.growing.pop(sequence, None)

    def add(self, sequence: SequenceState, nbytes: int) -> None:
        """Change only the bytes of a sequence's reservation."""
        self._reserved += nbytes
        sequence.reserved_bytes += nbytes

    # What things would take

    def sequence_bytes(self, tokens: int, shared: int = 0) -> int:
        """For KV and one row of pending logits."""
        return self.store.bytes_for(tokens, shared) + _LOGIT_BYTES * self._model.vocab_size

    def snapshot_bytes(self, cache: Cache) -> int:
        return sum(snapshot.nbytes for snapshot in cache.snapshots)

    def reservation_bytes(self, wanted: Reservation, cache: Cache) -> int:
        kv = self.sequence_bytes(wanted.tokens, wanted.shared)
        return kv + self.snapshot_bytes(cache) + wanted.extra

    def cost(self, sequence: SequenceState, wanted: Reservation) -> int:
        """What `used` would grow by, if the sequence had this reservation in place of its own."""
        own = self.reservation_bytes(wanted, sequence.cache) - sequence.reserved_bytes
        return own + max(wanted.scratch - self.scratch, 0)

    def growth(self, sequence: SequenceState, shared: int) -> int:
        """What its reservation would grow by, if that many of its tokens were shared."""
        tokens = max(sequence.reserved_tokens, sequence.cache.length)
        before = self.store.bytes_for(tokens, min(sequence.reserved_shared, tokens))
        return self.store.bytes_for(tokens, shared) - before

    def step_bytes(
        self,
        tokens: int,
        sampled: int,
        lengths: Sequence[int],
        scored: int = 0,
        shared: Sequence[int] = (),
    ) -> int:
        """For a pass over `tokens`, of which some are `sampled` from and some only `scored`.

        `shared` is how much of each of the `lengths` is a shared prefix.
        """
        own_lengths = []
        sharing_lengths = []
        for length, shared_length in zip_longest(lengths, shared, fillvalue=0):
            own_lengths.append(length - shared_length)
            if shared_length:
                sharing_lengths.append(length)
        vocab_size = self._model.vocab_size
        return (
            self._model.scratch_bytes(tokens, sampled + scored, own_lengths, sharing_lengths)
            + draw.scratch_bytes(sampled, vocab_size)
            + draw.scratch_bytes(scored, vocab_size, scoring=True)
        )

    def in_reach_of_a_pass(self) -> list[SequenceState]:
        """The sequences whose slabs a pass may touch.

        Idle sessions count only beside one that shares their slab: they must not make a request
        look too large for the memory that evicting them would free.
        """
        busy = [each for each in self.growing if not each.is_idle]
        slabs = {each.cache.slab for each in busy if each.cache.slab}
        neighbours = [each for each in self.growing if each.is_idle and each.cache.slab in slabs]
        return busy + neighbours
