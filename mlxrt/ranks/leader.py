"""Rank 0: stands in for the model and its store, and tells the other ranks of every call."""

import atexit
import contextlib
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import mlx.core as mx

from mlxrt.errors import InvalidArgument, MlxrtError, ModelClosed
from mlxrt.forward.segment import Output, Segment
from mlxrt.kv.store import Cache
from mlxrt.ranks.link import BEAT, Link
from mlxrt.ranks.shard import STORE_CALLS, Shard, describe, rebuild


class Leader:
    """Passes for a `PackedModel`. The journal's entries are `[call, store.limit, *arguments]`."""

    def __init__(self, link: Link, shard: Shard) -> None:
        self.store = _JournalledStore(self, shard)
        self._link = link
        self._shard = shard
        self._journal: list[list[Any]] = []
        self._built: Output | None = None
        self._closed = threading.Event()
        self._at_exit: Callable[[], None] = lambda: None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._shard, name)

    def run(
        self, segments: Sequence[Segment], tokens: mx.array, taps: Sequence[int] = ()
    ) -> Output:
        self._submit()
        ids: Any = tokens.tolist()
        described = [describe(segment) for segment in segments]
        self.send("run", described, ids, list(taps))
        # From the same data as the others, so that MLX orders the same graph in the same way.
        caches = {segment.cache.id: segment.cache for segment in segments}
        rebuilt = [rebuild(each, caches) for each in described]
        self._built = self._shard.run(rebuilt, mx.array(ids, mx.int32), taps)
        return self._built

    def change(self, call: str, *arguments: Any) -> Any:
        """Call the store, and note the call for the others."""
        self._submit()
        try:
            result = getattr(self._shard.store, call)(*arguments)
        except InvalidArgument:
            raise  # before anything changed
        except Exception as error:
            raise self._link.fail(f"the cache failed on rank 0 ({error!r:.200})") from error
        self._note(call, *map(_plain, arguments))
        return result

    def send(self, call: str, *arguments: Any) -> None:
        """Send the journal, ending with something that every rank is to do now."""
        if self._closed.is_set():
            raise ModelClosed("the model is closed")
        self._submit()
        self._note(call, *arguments)
        journal = self._journal
        self._journal = []
        self._link.pass_on(journal)

    def keep_time(self, call: Callable[[Callable[[], None]], None]) -> None:
        """While there are no passes, have `call` send the others to sleep, a beat at a time."""
        link = self._link

        def rest() -> None:
            if due() <= 0:
                self.send("rest")

        def due() -> float:
            return link.heard + BEAT - time.monotonic()

        def beat() -> None:
            while not self._closed.wait(max(due(), 0)) and not link.failure:
                with contextlib.suppress(MlxrtError):  # the link has failed, or Python is exiting
                    call(rest)

        def at_exit() -> None:
            with contextlib.suppress(MlxrtError):
                call(self.close)
            link.exit_if_failed()

        self.send("rest")
        self._at_exit = atexit.register(at_exit)
        threading.Thread(target=beat, name="mlxrt-beat", daemon=True).start()

    def close(self, refusal: str | None = None) -> None:
        """Let the others go: with an error if there is a `refusal`."""
        if not (self._closed.is_set() or self._link.failure):
            self.send("close", refusal)
            self._closed.set()
            self._link.part()
            atexit.unregister(self._at_exit)  # or it would keep the weights alive

    def _note(self, call: str, *arguments: Any) -> None:
        self._journal.append([call, self._shard.store.limit, *arguments])

    def _submit(self) -> None:
        """The others run every pass that was built, even if the engine then failed to."""
        if self._link.failure:
            raise self._link.failure
        output = self._built
        self._built = None
        if output:
            mx.async_eval(output.logits, output.state, output.taps)


class _JournalledStore:
    """Passes for a `Store`."""

    def __init__(self, leader: Leader, shard: Shard) -> None:
        self._leader = leader
        self._shard = shard

    def __getattr__(self, name: str) -> Any:
        if name in STORE_CALLS:
            return lambda *arguments: self._leader.change(name, *arguments)
        return getattr(self._shard.store, name)

    @property
    def limit(self) -> int:
        return self._shard.store.limit

    @limit.setter
    def limit(self, nbytes: int) -> None:
        self._shard.store.limit = nbytes

    def discard(self, caches: Iterable[Cache]) -> None:
        self._leader.change("discard", list(caches))

    def accept(self, cache: Cache, path: Sequence[int]) -> None:
        self._leader.change("accept", cache, list(path))
        if self._shard.tier == "serial":
            self._leader.send("finish_replay", _plain(cache))
            self._shard.finish_replay(cache)


def _plain(argument: Any) -> Any:
    if isinstance(argument, list):
        return list(map(_plain, argument))
    return {"cache": argument.id} if isinstance(argument, Cache) else argument
