"""Every rank but 0: repeats rank 0's calls on its own shard."""

import contextlib
import signal
from typing import Any

import mlx.core as mx

from mlxrt.errors import LoadError
from mlxrt.kv.store import Cache
from mlxrt.ranks.link import BEAT, Link
from mlxrt.ranks.shard import STORE_CALLS, PassRefused, Shard, rebuild


class Follower:
    """`scale` is how much larger this rank's caches are than those of rank 0."""

    def __init__(self, link: Link, shard: Shard, scale: float) -> None:
        self._link = link
        self._shard = shard
        self._scale = scale
        self._caches: dict[int, Cache] = {}

    def follow(self) -> None:
        """Return when rank 0 closes the model."""
        with contextlib.suppress(ValueError):  # not the main thread
            signal.signal(signal.SIGINT, signal.SIG_IGN)  # rank 0 gets Ctrl-C too, and decides
        try:
            refusal = self._until_closed()
        except Exception as error:
            raise self._link.fail(f"this rank has failed ({error!r:.300})") from error
        self._link.part()
        if refusal:
            raise LoadError(f"rank 0: {refusal}")

    def _until_closed(self) -> Any:
        while True:
            for call, limit, *arguments in self._link.pass_on():
                self._shard.store.limit = int(limit * self._scale)
                if call == "close":
                    return arguments[0]
                if call == "run":
                    self._run(*arguments)
                elif call == "rest":
                    self._link.peers.sleep(BEAT)
                elif call == "finish_replay":
                    self._shard.finish_replay(*self._resolve(arguments))
                else:
                    self._change(call, self._resolve(arguments))

    def _run(self, described: list[Any], tokens: list[int], taps: list[int]) -> None:
        segments = [rebuild(each, self._caches) for each in described]
        with contextlib.suppress(PassRefused):  # rank 0 knows, and recovers
            output = self._shard.run(segments, mx.array(tokens, mx.int32), taps)
            mx.eval(output.logits, output.state, output.taps)

    def _change(self, call: str, arguments: list[Any]) -> None:
        if call not in STORE_CALLS:
            raise ValueError(f"rank 0 asked for {call!r}")
        made = getattr(self._shard.store, call)(*arguments)
        if made:
            self._caches[made.id] = made
        elif call == "release":
            self._caches.pop(arguments[0].id, None)

    def _resolve(self, argument: Any) -> Any:
        if isinstance(argument, list):
            return list(map(self._resolve, argument))
        if not isinstance(argument, dict):
            return argument
        # A store lets a released cache be released or discarded again.
        return self._caches.get(key := argument["cache"]) or Cache(key, self._shard.store.layout)
