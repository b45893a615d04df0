"""What a caller can read of a session's last pass."""

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from mlxrt.api.checks import checked_count
from mlxrt.api.reply import TokenLogprob
from mlxrt.engine.loop import Engine
from mlxrt.engine.sessions import HeldSession
from mlxrt.errors import NoPendingDecode
from mlxrt.runtime.backend import LocalBackend


class Pending:
    """The last token fed, and what feeding it gave."""

    def __init__(self, backend: LocalBackend, state: HeldSession, owner: object) -> None:
        self.token = state.tokens[-1]
        self._owner = owner  # a session closes once nothing refers to it
        self._backend = backend
        self._state = state
        self._tokens = state.tokens  # a rewind replaces the list
        self._length = len(state.tokens)
        self._logits = state.logits

    @property
    def logits(self) -> NDArray[np.float32]:
        """A float32 copy."""

        async def read(engine: Engine) -> NDArray[np.float32]:
            found = self._logits
            if self._is_current:
                await engine.sessions.refresh(self._state)
                found = self._state.logits
            if found is None:
                raise NoPendingDecode("these logits are gone: the session has moved on")
            return np.array(found.batch[found.row].astype(mx.float32))

        return self._backend.call_with([self._state], read)

    def top(self, count: int) -> list[TokenLogprob]:
        """The likeliest tokens that the grammar allows, best first. Only they leave the device."""
        count = checked_count("count", count, 1)

        async def read(engine: Engine) -> list[tuple[int, float]]:
            self._check_current()
            return await engine.sessions.best(self._state, count)

        found = []
        for token, logprob in self._backend.call_with([self._state], read):
            raw = self._backend.codec.token_bytes(token)
            found.append(TokenLogprob(token, raw.decode(errors="replace"), raw, logprob))
        return found

    @property
    def hidden(self) -> dict[int, NDArray[np.float32]]:
        """The output of each layer in the session's `taps`."""

        async def read(engine: Engine) -> dict[int, NDArray[np.float32]]:
            self._check_current()
            await engine.sessions.refresh(self._state)
            return {at: np.array(x.astype(mx.float32)) for at, x in self._state.hidden.items()}

        return self._backend.call_with([self._state], read)

    @property
    def _is_current(self) -> bool:
        state = self._state
        is_same = state.tokens is self._tokens and len(state.tokens) == self._length
        return is_same and not state.closed

    def _check_current(self) -> None:
        if not self._is_current:
            raise NoPendingDecode("the session has moved on: read its pending again")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Pending) and other.token == self.token

    def __hash__(self) -> int:
        return self.token

    def __repr__(self) -> str:
        return f"Pending(token={self.token})"
