"""Sets up sides, all on the same weights and dtype, and frees them after each workload."""

import gc
import math
import sys
from contextlib import ExitStack
from functools import cached_property, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

import mlx.core as mx

from mlxrt.api.load_options import LoadOptions
from mlxrt.bench import adapters, embedding, llama, remote
from mlxrt.bench.jobs import Side, Skipped
from mlxrt.bench.ours import Ours
from mlxrt.bench.peer import PEER_CHUNK, Limits, Peer
from mlxrt.bench.prompts import Prompts
from mlxrt.checkpoints.checkpoint import Checkpoint
from mlxrt.checkpoints.finding import locate
from mlxrt.checkpoints.fit import fit
from mlxrt.errors import OutOfMemory, format_bytes
from mlxrt.forward.structure import ModelStructure
from mlxrt.loading.tokenizer import load_tokenizer
from mlxrt.loading.weights import Weights, load_weights
from mlxrt.model import Model
from mlxrt.runtime.build import build
from mlxrt.system import device, paths

_LONG_CONTEXTS = (32_000, 16_000, 8_000, 4_000, 2_000, 1_000, 500)
_ROOM_FOR_TURNS = 3_000
# Attention makes the average token of a prompt this long cost about twice what the first did.
_DOUBLING_LENGTH = 16_000


class Rig:
    """The sides in this process share one copy of the weights, so any model that runs will fit."""

    def __init__(
        self,
        model: str,
        draft_model: str | None = None,
        peer: str | None = None,
        seconds: float = math.inf,
        gguf: Path | None = None,
    ) -> None:
        if gguf:
            llama.check(gguf)
        self.gguf = gguf
        self.tier: str | None = None  # with its reason, once the model has run in this process
        self.seconds = seconds  # for the whole benchmark
        self._budget = budget = device.memory_limit()
        self.source = locate(model, budget=budget)
        self.draft = (
            None if draft_model is None else locate(draft_model, budget=budget, drafter=True)
        )
        self.dtype = self.source.choose_dtype(None, budget // 2)
        plan = fit(self.source, None, budget)
        self._weight_bytes = self.source.weight_bytes(self.dtype)
        drafts = 2 * self.draft.weight_bytes(self.dtype) if self.draft else 0
        self._streams = plan.streams and plan.nbytes <= budget
        if self._weight_bytes + drafts > budget and not self._streams:
            raise OutOfMemory(model, self._weight_bytes + drafts, budget)
        self.peer_server = None if peer is None else remote.Server(peer)
        if self.peer_server:
            self.peer_server.find_model(model, str(self.source.path.resolve()))
        tokenizer = load_tokenizer(self.source, trust_remote_code=False)
        self.prompts = Prompts(tokenizer, self.source.context_length)
        self._limits = Limits(budget, budget).apply()  # MLX's defaults, until a model is loaded
        self._limits.apply()
        self._open = ExitStack()

    def ours(self, speculation: str = "off", **options: Any) -> Ours:
        # A budget of its own, since a common one would count the shared weights for each model.
        options |= {"dtype": self.dtype, "memory_limit": self._budget}
        checked = LoadOptions(speculation=speculation, **options)
        model = Model(build(self.source.path, checked, loaded=self._weights))
        self.tier = f"{model.info.tier}: {model.info.tier_reason}"
        return Ours(self._open.enter_context(model))

    def streamed(self) -> dict[str, Side]:
        """With a quarter of the weights as the pool, or with no flags if they do not fit."""
        if self._streams:
            model = self._open.enter_context(Model(build(self.source.path, LoadOptions())))
            return {"experts on disk": Ours(model).streams}
        pool = self._weight_bytes // 4
        if not fit(self.source, self.dtype, self._budget, pool).streams:
            raise Skipped("the model has no routed experts")
        if self._weight_bytes + 2 * pool > self._budget:
            raise Skipped("memory does not hold both the model and a pool")
        limit = self._budget - self._weight_bytes
        options = LoadOptions(
            dtype=self.dtype, memory_limit=limit, expert_pool=pool, speculation="off"
        )
        model = self._open.enter_context(Model(build(self.source.path, options)))
        return {"experts on disk": Ours(model).streams, "resident": self.ours().streams}

    def adapted(self) -> Ours:
        with TemporaryDirectory() as folder:
            return self.ours(adapters=adapters.write(self._weights.module, Path(folder)))

    def peer(self, kv_bits: int | None = None) -> Peer:
        module = self._weights.module
        layers = ModelStructure(module).layout(True, kv_bits).layers if kv_bits else ()
        group = min((layer.group_size for layer in layers), default=64)  # quantise as we do
        return Peer(module, self._limits, kv_bits, group)

    def load(self, source: Checkpoint) -> Weights:
        """A stock mlx-lm model that mlxrt's engine never touches."""
        return load_weights(source, dtype=self.dtype)

    def long_context(self, kv_bits: int | None) -> int:
        """The longest that the model, the memory and a tenth of the time allow."""
        context = self.source.context_length
        longest = context - min(_ROOM_FOR_TURNS, context // 2)
        structure = ModelStructure(self._weights.module)
        layout = structure.layout(True, kv_bits)
        head = max((part.width for layer in layout.layers for part in layer.plain), default=0)
        is_fused = not (kv_bits or head > 128 or device.is_cpu())
        # Without a fused kernel, mlx-lm holds the scores of a whole chunk.
        scores = 0 if is_fused else structure.heads * PEER_CHUNK * getattr(mx, self.dtype).size
        for length in _LONG_CONTEXTS:
            # Each side holds the context, and some more while it grows.
            needed = self._weight_bytes + 2.5 * layout.bytes_for(length) + scores * length
            if length <= longest and needed <= self._budget and self._can_prefill(length):
                return length
        raise Skipped(f"a context of {length} tokens is beyond the model, the memory or the time")

    def _can_prefill(self, length: int) -> bool:
        work = length * (1 + length / _DOUBLING_LENGTH)
        return math.isinf(self.seconds) or work / self._prefill_rate <= self.seconds / 10

    @cached_property
    def _prefill_rate(self) -> float:
        return self.peer().prefill_rate(self.prompts.ids(_LONG_CONTEXTS[-1]))

    @cached_property
    def _weights(self) -> Weights:
        if self._streams:
            raise Skipped("the model is larger than memory: only the experts workload runs it")
        return self.load(self.source)

    def make_way(self, copies: int) -> None:
        """Other processes cannot share our weights: drop them, for this many copies in all."""
        needed = copies * self._weight_bytes
        if needed > 0.9 * self._budget:
            raise Skipped(f"it needs {format_bytes(needed)} for the weights of separate processes")
        vars(self).pop("_weights", None)
        self.tidy()

    def our_server(self) -> Side:
        self.make_way((1 if self.peer_server else 2) + bool(self.gguf))
        # As a flag, since mlx_lm.server would spend time on a request's penalty of 1.
        command = [*self._our_command("serve"), "--speculation", "off", "--repetition-penalty", "1"]
        return self._serve(command, str(self.source.path))

    def their_server(self) -> dict[str, Side]:
        sides: dict[str, Side] = {}
        if self.peer_server:
            sides[self.peer_server.url] = self.peer_server.streams
        else:
            sides["mlx_lm.server"] = self._serve(self._their_command("server"), "default_model")
        if self.gguf:
            sides[llama.PROGRAM] = self._serve(llama.command(self.gguf), self.gguf.name)
        return sides

    def _serve(self, command: list[str], model: str) -> Side:
        return self._open.enter_context(remote.serving(command, model)).streams

    def embedders(self) -> dict[str, Side]:
        return self._open.enter_context(embedding.sides())

    def commands(self) -> dict[str, Side]:
        self.make_way(1)
        flags = ["--max-tokens", "1", "--temp", "0"]
        theirs = [*self._their_command("generate"), *flags, "--verbose", "False"]
        return {
            "mlxrt generate": partial(remote.launch, self._our_command("generate") + flags),
            "mlx_lm.generate": partial(remote.launch, theirs),
        }

    def _our_command(self, name: str) -> list[str]:
        # A home of its own, or the user's settings and running servers would change one side.
        home = Path(self._open.enter_context(TemporaryDirectory()))
        if paths.cache_dir().is_dir():
            (home / "cache").symlink_to(paths.cache_dir().resolve())
        flags = ["--model", str(self.source.path), "--dtype", self.dtype]
        return ["/usr/bin/env", f"MLXRT_HOME={home}", sys.executable, "-m", "mlxrt", name, *flags]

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
