"""Sets up sides, all on the same weights and dtype, and frees them after each workload."""

import gc
import sys
from contextlib import ExitStack
from functools import partial
from typing import Any, Self

import mlx.core as mx

from mlxrt.bench import remote
from mlxrt.bench.jobs import Side
from mlxrt.bench.ours import Ours
from mlxrt.bench.peer import Peer
from mlxrt.bench.prompts import Prompts
from mlxrt.errors import OutOfMemory
from mlxrt.loading import device
from mlxrt.loading.source import Source, locate
from mlxrt.loading.tokenizer import load_tokenizer
from mlxrt.loading.weights import Module, load_weights
from mlxrt.model import load


class Rig:
    """No workload holds more than two copies of the weights."""

    def __init__(self, model: str, draft_model: str | None = None, peer: str | None = None) -> None:
        budget = device.memory_limit()
        self.source = locate(model, budget=budget)
        self.draft = None if draft_model is None else locate(draft_model, budget=budget)
        self.dtype = self.source.choose_dtype(None, budget // 2)
        needed = 2 * sum(s.weight_bytes(self.dtype) for s in (self.source, self.draft) if s)
        if needed > budget:
            raise OutOfMemory(f"a copy of {model} for each side", needed, budget)
        self.peer_server = None if peer is None else remote.Server(peer)
        if self.peer_server:
            self.peer_server.find_model(model, str(self.source.path.resolve()))
        self.prompts = Prompts(load_tokenizer(self.source, trust_remote_code=False))
        self._cache_limit = mx.set_cache_limit(0)  # MLX's default, until a model is loaded
        mx.set_cache_limit(self._cache_limit)
        self._open = ExitStack()

    def ours(self, speculation: str = "off", **options: Any) -> Ours:
        model = load(self.source.path, dtype=self.dtype, speculation=speculation, **options)
        return Ours(self._open.enter_context(model))

    def peer(self) -> Peer:
        return Peer(self.module(self.source), self._cache_limit)

    def module(self, source: Source) -> Module:
        """A stock mlx-lm model that mlxrt's engine never touches."""
        return load_weights(source, dtype=self.dtype).module

    def our_server(self) -> Side:
        # As a flag, since mlx_lm.server would spend time on a request's penalty of 1.
        command = [*self._our_command("serve"), "--speculation", "off", "--repetition-penalty", "1"]
        return self._open.enter_context(remote.serving(command, str(self.source.path))).streams

    def their_server(self) -> dict[str, Side]:
        if self.peer_server:
            return {self.peer_server.url: self.peer_server.streams}
        server = remote.serving(self._their_command("server"), "default_model")
        return {"mlx_lm.server": self._open.enter_context(server).streams}

    def commands(self) -> dict[str, Side]:
        flags = ["--max-tokens", "1", "--temp", "0"]
        theirs = [*self._their_command("generate"), *flags, "--verbose", "False"]
        return {
            "mlxrt generate": partial(remote.launch, self._our_command("generate") + flags),
            "mlx_lm.generate": partial(remote.launch, theirs),
        }

    def _our_command(self, name: str) -> list[str]:
        flags = ["--model", str(self.source.path), "--dtype", self.dtype]
        return [sys.executable, "-m", "mlxrt", name, *flags]

    def _their_command(self, name: str) -> list[str]:
        dtype = "stored" if self.dtype == self.source.stored_dtype else self.dtype
        flags = ["--model", str(self.source.path)]
        return [sys.executable, "-m", "mlxrt.bench.stock", dtype, name, *flags]

    def tidy(self) -> None:
        """No run inherits another's garbage or free buffers."""
        gc.collect()
        mx.clear_cache()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._open.close()
