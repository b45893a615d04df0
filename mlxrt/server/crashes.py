"""Which requests were under way when the worker crashed. Nothing says which was the cause."""

import asyncio
import time
from collections import defaultdict

from mlxrt.api.backend import BackendLost
from mlxrt.server import limits
from mlxrt.server.refusal import Refusal


class Crashes:
    """A request goes by the digest of its body, so that a client's own retries count too."""

    def __init__(self) -> None:
        # Suspects start one at a time, so that a second crash finds few of them under way.
        self.probation = asyncio.Lock()
        self._requests: defaultdict[int, set[bytes]] = defaultdict(set)  # by worker
        self._latest: dict[int, tuple[float, str]] = {}

    def note(self, digest: bytes, loss: BackendLost) -> None:
        self._requests[loss.worker].add(digest)
        self._latest[loss.worker] = time.monotonic(), str(loss)

    def suspects(self, digest: bytes) -> bool:
        """Whether it has been in a crash. Raises if in two."""
        for worker, (when, _) in list(self._latest.items()):
            if time.monotonic() - when > limits.CRASH_MEMORY_SECONDS:
                del self._latest[worker], self._requests[worker]
        seen = [why for key, (_, why) in self._latest.items() if digest in self._requests[key]]
        if len(seen) > 1:
            raise Refusal(  # not 5xx, which clients retry
                f"this request was under way in two crashes ({seen[-1]}), and is refused for "
                f"{limits.CRASH_MEMORY_SECONDS / 60:.0f} minutes as their likely cause",
                code="request_crashed_worker",
            )
        return bool(seen)

    def clear(self, digest: bytes) -> None:
        """It has been served, so it was not the cause."""
        for requests in self._requests.values():
            requests.discard(digest)
