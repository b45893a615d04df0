"""One model's claims on the memory budget."""

from collections.abc import Callable, Sequence

from mlxrt.forward.packed import PackedModel
from mlxrt.kv.store import Cache
from mlxrt.memory.budget import MemoryBudget, Spare
from mlxrt.memory.sequence import SequenceState
from mlxrt.sampling import draw

MARGIN = 64  # tokens set aside beyond a session's length, so that it asks only now and then


class Memory:
    def __init__(self, budget: MemoryBudget, packed: PackedModel, weights: int) -> None:
        self.budget = budget
        self.weights = weights
        self.scratch = 0  # for steps; zero while the model has no work
        self.kv = 0  # the sum of all sessions' claims
        self.extras: list[Callable[[], int]] = []
        self.spares: list[Spare] = []
        self._packed = packed
        self._store = packed.store
        budget.tenants += (self,)

    @property
    def used(self) -> int:
        return self.weights + self.scratch + self.kv + sum(extra() for extra in self.extras)

    def allow_padding(self, nbytes: int) -> None:
        self._store.limit = self.kv + nbytes
        self._store.fit()

    def session_bytes(self, tokens: int) -> int:
        """For KV and one row of pending logits."""
        return self._store.bytes_for(tokens) + 4 * self._packed.vocab_size

    def step_bytes(self, tokens: int, sampled: int, lengths: Sequence[int], scored: int = 0) -> int:
        """For a pass over `tokens`, of which some are `sampled` from and some only `scored`."""
        vocab = self._packed.vocab_size
        return (
            self._packed.scratch_bytes(tokens, sampled + scored, lengths)
            + draw.scratch_bytes(sampled, vocab)
            + draw.scratch_bytes(scored, vocab, scoring=True)
        )

    def snapshot_bytes(self, cache: Cache) -> int:
        return max(cache.nbytes - self._store.bytes_for(cache.length), 0)

    def reserve(
        self, session: SequenceState, tokens: int, extra: int = 0, scratch: int = 0
    ) -> bool:
        """Claim room for `session` to reach `tokens`, and at least `scratch`: all or nothing."""
        claim = self.session_bytes(tokens) + self.snapshot_bytes(session.cache) + extra
        scratch = max(scratch, self.scratch)
        if not self.budget.make_room(claim - session.claim + scratch - self.scratch):
            return False
        session.reserved, self.scratch = tokens, scratch
        self.set_claim(session, claim)
        return True

    def set_scratch(self, nbytes: int) -> bool:
        if nbytes != self.scratch:
            if not self.budget.make_room(nbytes - self.scratch):
                return False
            self.scratch = nbytes
            self.budget.rebalance()
        return True

    def set_claim(self, session: SequenceState, nbytes: int) -> None:
        self.kv += nbytes - session.claim
        session.claim = nbytes
        self.budget.rebalance()

    def snapshot(self, session: SequenceState) -> None:
        """Keep the session's sliding and recurrent state as it is now, if there is room."""
        size = self._store.snapshot_bytes
        if self._store.needs_snapshots and self.budget.make_room(size):
            claim, held = session.claim, self.snapshot_bytes(session.cache)
            self.set_claim(session, claim + size)
            self._store.snapshot(session.cache)
            self.set_claim(session, claim + self.snapshot_bytes(session.cache) - held)

    def park(self, session: SequenceState) -> None:
        """Shrink an idle session to what it holds."""
        self._store.park(session.cache)
        if session.logits:
            session.logits.detach()
        session.reserved = 0
        logits = session.logits.batch.nbytes if session.logits else 0
        self.set_claim(session, session.cache.nbytes + logits)

    def replace_cache(self, session: SequenceState, cache: Cache) -> None:
        self._store.release(session.cache)
        session.cache, session.logits = cache, None

    def drop(self, session: SequenceState) -> None:
        """Free the session's KV and its claim. Its tokens stay."""
        self.replace_cache(session, self._store.new())
        session.reserved = 0
        self.set_claim(session, 0)

    def discard(self, sessions: Sequence[SequenceState]) -> None:
        """Empty caches that a failed pass may have touched. Their claims stand."""
        self._store.discard([session.cache for session in sessions])
        for session in sessions:
            session.logits = None

    def close(self) -> None:
        self.budget.tenants = tuple(each for each in self.budget.tenants if each is not self)
        self.budget.rebalance()
