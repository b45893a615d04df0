"""Runs layers of experts on slots, and fills those from the files.

mlx-lm's own module does the arithmetic, with slot numbers for expert numbers, so the logits are
those of a resident model.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np

from mlxrt.checkpoints.stored import Reading, StoredFiles
from mlxrt.errors import GenerationError
from mlxrt.experts import lookahead
from mlxrt.experts.slots import Arrays, Gaps, Slots
from mlxrt.experts.sources import Source

# With this many rows for each expert in an array, Metal takes its kernel for sorted rows.
_ROWS_TO_LINE_UP = 4


@dataclass(eq=False)
class ExpertLayer:
    module: Any  # mlx-lm's, which has arrays only while it is called
    sources: dict[str, Source]  # by the path of the parameter, such as "up_proj.scales"
    slots: Slots
    router: Callable[[mx.array], Any] | None


class ExpertPool:
    """It holds `least_bytes` always, and `extra_bytes` more while the budget can spare them."""

    def __init__(self, layers: Sequence[ExpertLayer], files: StoredFiles) -> None:
        self.is_open = False  # until then, passes are only traced
        self.hits = self.misses = self.bytes_read = 0
        self._layers = layers
        self._files = files
        self._layer_counts = Counter(layer.slots for layer in layers)
        self._lookahead = lookahead.Lookahead()
        self._reading: Reading | None = None
        self._last_output: list[mx.array] = []
        self.least_bytes = sum(each.per_layer * each.slot_bytes for each in self._layer_counts)
        self.stored_bytes = sum(each.slots.per_layer * each.slots.slot_bytes for each in layers)
        self.extra_bytes = 0
        self.wanted_extra_bytes = 0

    def want(self, nbytes: int) -> None:
        self.wanted_extra_bytes = max(min(nbytes, self.stored_bytes) - self.least_bytes, 0)

    def resize(self, extra_bytes: int) -> None:
        """This empties it, and runs no op."""
        with suppress(GenerationError):
            self._finish_reading()
        share = extra_bytes / max(self.stored_bytes - self.least_bytes, 1)
        for slots, layers in self._layer_counts.items():
            slots.resize(slots.per_layer + int(share * slots.per_layer * (layers - 1)))
        self.extra_bytes = extra_bytes

    def run(self, index: int, x: mx.array, choices: mx.array) -> mx.array:
        layer = self._layers[index]
        slots = layer.slots
        lines_up = choices.size >= _ROWS_TO_LINE_UP * slots.per_layer
        if index == 0:
            self._lookahead.begin_pass(choices.size)
        guessed = [] if lines_up else self._guess(index + 1, x, choices)

        # 1. Wait for the routing, and for all that still reads the slots.
        last_output = self._last_output
        self._last_output = []
        mx.eval(choices, x, guessed, last_output)
        chosen = np.array(choices)
        experts = np.unique(chosen).tolist()

        # 2. Read what is missing.
        self._finish_reading()
        if not slots.arrays:
            slots.allocate()
        gaps = slots.line_up(index, experts) if lines_up else slots.claim(index, experts)
        self.misses += len(gaps)
        self.hits += len(experts) - len(gaps)
        self._start_reading(layer, gaps)
        self._finish_reading()

        # 3. Compute, and read ahead meanwhile.
        if lines_up:
            output = _call(layer.module, slots.first_layer, x, choices)
        else:
            places = np.zeros(slots.per_layer, np.uint32)
            places[experts] = [slots.slot_of(index, expert) for expert in experts]
            output = _call(layer.module, slots.arrays, x, mx.array(places[chosen]))
        self._last_output = [output]
        if guessed:
            self._read_ahead(index + 1, guessed[0], in_use=len(experts))
        if index == len(self._layers) - 1:
            self._lookahead.end_pass()
        return output

    def _guess(self, index: int, x: mx.array, choices: mx.array) -> list[mx.array]:
        if index == len(self._layers) or not self._lookahead.is_on:
            return []
        layer = self._layers[index]
        try:
            return [lookahead.guess(layer.router, x, choices)] if layer.router else []
        except (TypeError, ValueError):  # it takes more than the layer's input
            layer.router = None
            return []

    def _read_ahead(self, index: int, guessed: mx.array, in_use: int) -> None:
        layer = self._layers[index]
        slots = layer.slots
        experts = [each for each in np.unique(guessed).tolist() if 0 <= each < slots.per_layer]
        if slots.arrays:
            self._start_reading(layer, slots.claim(index, experts[: max(slots.count - in_use, 0)]))

    def _start_reading(self, layer: ExpertLayer, gaps: Gaps) -> None:
        if gaps:
            reads = [
                partial(source.read, expert, layer.slots.rows[name][slot])
                for name, source in layer.sources.items()
                for expert, slot in gaps
            ]
            self.bytes_read += len(gaps) * layer.slots.slot_bytes
            self._reading = Reading(self._files, reads)

    def _finish_reading(self) -> None:
        reading = self._reading
        self._reading = None
        try:
            if reading:
                reading.wait()
        except BaseException:
            for slots in self._layer_counts:
                slots.forget()
            raise


def _call(module: Any, arrays: Arrays, x: mx.array, choices: mx.array) -> mx.array:
    """Afterwards the module holds no array, so that resizing frees them."""
    places = [name.split(".") for name in arrays]
    for (projection, part), array in zip(places, arrays.values(), strict=True):
        module[projection][part] = array
    try:
        output: mx.array = module(x, choices)
    finally:
        for projection, part in places:
            del module[projection][part]
    return output
