"""The context that a model really has: its own, or as much of it as the budget's ceiling holds."""

from bisect import bisect_right
from collections.abc import Callable

from mlxrt.api.loader import FittedContext
from mlxrt.engine.footprint import Footprint, least_bytes, longest_sequence
from mlxrt.engine.spec import RequestSpec
from mlxrt.errors import BeyondMemory, ContextOverflow, OutOfMemory
from mlxrt.memory.ledger import Ledger
from mlxrt.system import device


class Context:
    """`room` gives the bytes that the model can have, weights included. Safe on any thread."""

    def __init__(self, own_length: int, ledger: Ledger, room: Callable[[], int]) -> None:
        self._own_length = own_length
        self._ledger: Ledger | None = ledger
        self._room = room
        self._known = (-1, 0)  # the last bytes beside the weights, and the length that they hold
        self._advice = _advice(ledger)

    @property
    def length(self) -> int:
        """It changes only when a model comes or goes that the arbiter may not unload."""
        ledger = self._ledger
        if ledger is not None:
            room = self._room() - ledger.weights
            if room != self._known[0]:
                self._known = (room, longest_sequence(ledger, self._own_length, room))
        return self._known[1]

    @property
    def fitted(self) -> FittedContext:
        length = self.length
        if length == self._own_length:
            return FittedContext(length)
        note = f"memory holds that much of its {self._own_length} tokens; {self._advice}"
        return FittedContext(length, note)

    def overflow(self, tokens: int, limit: int | None = None) -> ContextOverflow:
        """The error for a sequence that is too long."""
        length, note = self.fitted
        limit = length if limit is None else limit
        ledger = self._ledger
        if note is None or ledger is None:
            return ContextOverflow(tokens, limit)
        needed = least_bytes(ledger, Footprint(), tokens + 1)
        return BeyondMemory(tokens, limit, needed, self._room() - ledger.weights, note)

    def check_memory(self, spec: RequestSpec) -> None:
        """Images, prompt logprobs and a drafter that was insisted on take more than text does."""
        ledger = self._ledger
        if ledger is None:
            return
        tokens = len(spec.prompt.tokens)
        job = Footprint.of(spec.mm_items, spec.options.prompt_logprobs is not None)
        room = self._room() - ledger.weights

        def bytes_for(length: int) -> int:
            needed = least_bytes(ledger, job, length + 1)
            if spec.drafting and not spec.drafting.automatic:
                needed += spec.drafting.bytes_for(length + 1)
            return needed

        needed = bytes_for(tokens)
        if needed <= room:
            return
        limit = bisect_right(range(1, tokens), room, key=bytes_for)
        if not limit:  # a shorter history would not help
            raise OutOfMemory(f"beside the weights, a prompt of {tokens} tokens", needed, room)
        note = f"memory holds no more of such a request; {self._advice}"
        raise BeyondMemory(tokens, limit, needed, room, note)

    def close(self) -> None:
        """Let go of the model, and keep the last length."""
        self._known = (-1, self.length)
        self._ledger = None


def _advice(ledger: Ledger) -> str:
    ways = []
    pairs = (layer for layer in ledger.store.layout.layers if len(layer.plain) == 2)
    layers = [layer for layer in pairs if layer.plain[1].width]  # not an index, which has no values
    widths = [part.width for layer in layers for part in layer.plain]
    if layers and all(width and width % 32 == 0 for width in widths):
        fewer_bits = {None: 8, 8: 4}.get(layers[0].bits)
        if fewer_bits:
            ways.append(f"--kv-bits {fewer_bits}")
    ways.append("a larger --memory-limit")
    if device.is_metal():
        ways.append("a higher limit for the GPU (sudo sysctl iogpu.wired_limit_mb=N)")
    return f"more would fit with {' or '.join(ways)}"
