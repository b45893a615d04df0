"""JSON between the ranks, over `mx.distributed`. All ranks make the same calls in one order."""

import json
import math
import os
import sys
import threading
import time
from collections.abc import Callable
from functools import cache
from typing import Any, NoReturn, TypeVar

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from mlxrt.errors import EngineFailure, LoadError, MlxrtError
from mlxrt.ranks import launch
from mlxrt.ranks.peers import Peers

T = TypeVar("T")

BEAT = 0.2  # seconds between an idle rank 0's messages, and between looks at the peers
SILENCE = 300  # seconds without a message, after which a rank is taken to be stuck
_IDLE_BEATS = 25
_FRAME = 512  # 32-bit words in a message's first collective, which is enough for most


class Link:
    """Used from one thread at a time. `fail` is for any thread."""

    def __init__(self) -> None:
        try:
            self.group = mx.distributed.init(strict=True)
        except (RuntimeError, ValueError) as error:
            raise LoadError(f"cannot reach the other ranks: {error}") from error
        self.rank = self.group.rank()
        self.size = self.group.size()
        self.peers = Peers(launch.ports())
        self.failure: EngineFailure | None = None
        self.on_failure: Callable[[EngineFailure], object] = self._exit
        self.heard = math.inf  # when the last journal passed; loading may take any time
        self._claimed = False
        self._messages = self._rests = 0
        self._failing = threading.Lock()
        self._parting = threading.Event()
        threading.Thread(target=self._watch, name="mlxrt-peers", daemon=True).start()

    def claim(self) -> None:
        if self._claimed:
            raise LoadError("ranks run one model, loaded once: launch them again for another")
        self._claimed = True

    def broadcast(self, message: Any = None, root: int = 0) -> Any:
        """The `message` of rank `root`."""
        self._messages += 1
        words = np.zeros(_FRAME, np.int32)
        if self.rank == root:
            data = json.dumps(message, separators=(",", ":")).encode()
            body = np.frombuffer(data.ljust(max(-(-len(data) // 4), _FRAME - 2) * 4), np.int32)
            words = np.concatenate([np.array([self._messages, len(body)], np.int32), body])
        head = self._sum(words[:_FRAME])
        if head[0] != self._messages:
            raise self.fail("the ranks have fallen out of step")
        parts = [head[2:]]
        extra = head[1] + 2 - _FRAME
        if extra:
            parts.append(self._sum(words[_FRAME:] if self.rank == root else np.zeros(extra, "i4")))
        return message if self.rank == root else json.loads(np.concatenate(parts).tobytes())

    def gather(self, message: Any) -> list[Any]:
        return [self.broadcast(message, root) for root in range(self.size)]

    def unanimous(self, yes: bool) -> bool:
        return not self._sum(np.array([not yes], np.int32))[0]

    def together(self, work: Callable[[], T], kind: type[Exception] = LoadError) -> T:
        """Do `work`, which runs no collective. If it fails on any rank, raise on every one."""
        try:
            result = work()
        except Exception as error:
            self.unanimous(False)
            self.gather(str(error) if isinstance(error, MlxrtError) else repr(error))
            raise
        if not self.unanimous(True):
            rank, reason = next(each for each in enumerate(self.gather(None)) if each[1])
            raise kind(f"rank {rank}: {reason}")
        return result

    def pass_on(self, journal: list[list[Any]] | None = None) -> list[list[Any]]:
        """Rank 0's journal. After a few seconds of rest, MLX's free buffers are given back."""
        received: list[list[Any]] = self.broadcast(journal)
        self.heard = time.monotonic()
        self._rests = self._rests + 1 if received[-1][0] == "rest" else 0
        if self._rests == _IDLE_BEATS:
            mx.clear_cache()
        return received

    def part(self) -> None:
        """Agree to end, so that no rank takes another's exit for a death."""
        self._parting.set()
        if not self.failure:
            self.unanimous(True)

    def fail(self, reason: str) -> EngineFailure:
        with self._failing:
            if self.failure is None:
                self.failure = EngineFailure(f"{reason}; launch the ranks again")
                self.on_failure(self.failure)
        return self.failure

    def exit_if_failed(self) -> None:
        if self.failure:
            self._exit()

    def _sum(self, words: NDArray[np.int32]) -> NDArray[np.int32]:
        if self.failure:
            raise self.failure
        try:
            total = mx.distributed.all_sum(mx.array(words), group=self.group, stream=mx.cpu)
            mx.eval(total)
        except RuntimeError as error:
            raise self.fail(f"a rank has failed ({error})") from error
        return np.array(total)

    def _watch(self) -> None:
        while not self._parting.wait(BEAT) and not self.failure:
            if self.peers.any_gone() and not self._parting.is_set():
                self.fail("a rank has died or lost its connection")
            elif time.monotonic() - self.heard > SILENCE:
                self.fail(f"a rank has not answered for {SILENCE} seconds")

    def _exit(self, failure: EngineFailure | None = None) -> NoReturn:
        """An orderly exit would wait for collectives that can never finish."""
        try:
            if failure:
                print(f"mlxrt rank {self.rank}: {failure}", file=sys.stderr, flush=True)
            sys.stdout.flush()
        finally:
            os._exit(1)


@cache
def join() -> Link:
    """Wait for the other ranks. Call it before anything slow, since they wait only briefly."""
    return Link()
