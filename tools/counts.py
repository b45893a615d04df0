"""Count the work in passes of full-size models, for mlxrt and for mlx-lm, without running them.

    python tools/counts.py [MODEL ...] [--quick] [--json]

Graphs are built as they would be for Metal, and never evaluated, so no weights are needed. These
are counts, not Metal timings. The exit status is 1 if a decode step at one row has over 85% of
mlx-lm's dispatches (90% with quantised KV), or more unfused attention calls.
"""

import argparse
import importlib
import json
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple
from unittest.mock import patch

import mlxrt  # noqa: F401 (binds the BLAS, which must come before MLX)

# isort: split
import mlx.core as mx
import mlx.nn as nn
from full_size import MODELS
from metal_graph import Tally, as_on_metal
from mlx.utils import tree_map
from mlx_lm.generate import maybe_quantize_kv_cache
from mlx_lm.models.cache import make_prompt_cache

from mlxrt.checkpoints.config import is_qwen4
from mlxrt.forward.packed import PackedModel
from mlxrt.forward.patching.hooks import Packing
from mlxrt.forward.segment import Segment
from mlxrt.forward.structure import ModelStructure
from mlxrt.models.qwen4.args import Args as Qwen4Args
from mlxrt.models.qwen4.model import Model as Qwen4

Pass = Callable[[], Any]  # builds the next pass, and returns what its runtime would evaluate


class Case(NamedTuple):
    rows: int
    context: int
    tokens: int = 1  # a row
    kv_bits: int | None = None
    unlike: bool = False

    @property
    def name(self) -> str:
        if self.tokens > 1:
            return f"prefill {self.tokens}"
        return "decode" + ", 8-bit KV" * bool(self.kv_bits) + ", unlike" * self.unlike

    @property
    def lengths(self) -> list[int]:
        """Real sessions are never of one length. If `unlike`, each is a fifth of the one before."""
        if self.unlike:
            return [self.context // 5**row for row in range(self.rows)]
        return [self.context - row * self.context // 64 for row in range(self.rows)]


CASES = [
    *(Case(rows, context) for rows in (1, 4, 16) for context in (1_000, 100_000)),
    Case(4, 100_000, unlike=True),
    Case(1, 20_000, kv_bits=8),
    Case(1, 20_000, tokens=512),
]
QUICK_CASES = [Case(1, 100_000), Case(1, 20_000, kv_bits=8), Case(2, 20_000)]
QUICK_LAYERS = 6


def build(config: dict[str, Any]) -> Any:
    """A 4-bit bfloat16 model whose every weight is a view of one zero."""
    if is_qwen4(config):
        return _emptied(Qwen4(Qwen4Args.from_dict(config)))
    architecture = importlib.import_module(f"mlx_lm.models.{config['model_type']}")
    return _emptied(architecture.Model(architecture.ModelArgs.from_dict(config)))


def build_in_mlx_vlm(config: dict[str, Any]) -> Any:
    package = importlib.import_module(f"mlx_vlm.models.{config['model_type']}")
    return _emptied(package.Model(package.ModelConfig.from_dict(config)).language_model)


def _emptied(model: Any) -> Any:
    model.set_dtype(mx.bfloat16)
    nn.quantize(model, 64, 4)
    model.update(
        tree_map(lambda w: mx.broadcast_to(mx.zeros((), w.dtype), w.shape), model.parameters())
    )
    mx.eval(model.parameters())
    return model.eval()


def _stacked_zeros(weights: Sequence[mx.array]) -> mx.array:
    shape = sum(map(len, weights)), *weights[0].shape[1:]
    return mx.broadcast_to(mx.zeros((), weights[0].dtype), shape)


def ours(structure: ModelStructure, tier: str, case: Case) -> Pass:
    packed = PackedModel(
        structure, Packing(tier, batches=True, compiles=True), kv_bits=case.kv_bits
    )
    caches = [packed.store.new() for _ in case.lengths]
    for cache, length in zip(caches, case.lengths, strict=True):
        packed.run([Segment(cache, length, logits=0)], mx.zeros(length, mx.int32))
    tokens = mx.array([0] * case.rows * case.tokens)

    def run() -> Any:
        output = packed.run(
            [Segment(c, case.tokens, int(case.tokens == 1)) for c in caches], tokens
        )
        if case.tokens > 1:
            return output.state, [cache.slab.arrays for cache in caches]
        return output.logits, output.state

    return run


def theirs(model: Any, case: Case) -> Pass:
    """As `generate_step` runs one row, and `BatchGenerator` several."""
    rows = [make_prompt_cache(model) for _ in case.lengths]
    for caches, length in zip(rows, case.lengths, strict=True):
        model(mx.zeros((1, length), mx.int32), cache=caches)
        maybe_quantize_kv_cache(caches, 0, 64, case.kv_bits)
    if case.rows > 1:
        caches = [layer[0].merge(layer) for layer in zip(*rows, strict=True)]
    tokens = mx.array([[0] * case.tokens] * case.rows)

    def run() -> Any:
        output = model(tokens, cache=caches)
        logits = getattr(output, "logits", output)
        return [cache.state for cache in caches] if case.tokens > 1 else logits[:, -1]

    return run


def measure(sides: Sequence[Pass]) -> list[dict[str, float]]:
    """Each side's steady pass. Host time is the least of seven, taken in turn."""
    tallies = [Tally() for _ in sides]
    counts = []
    for side, tally in zip(sides, tallies, strict=True):
        side()  # the first pass also gathers the rows and grows their caches
        tally.add(side())
        counts.append(tally.add(side()))
    seconds: list[list[float]] = [[] for _ in sides]
    for _ in range(7):
        for side, samples in zip(sides, seconds, strict=True):
            start = time.process_time()
            side()
            samples.append(time.process_time() - start)
    return [
        count._asdict() | {"host_ms": round(1000 * min(samples), 1)}
        for count, samples in zip(counts, seconds, strict=True)
    ]


def count(name: str, quick: bool) -> Iterator[dict[str, Any]]:
    tier, quantises, config = MODELS[name]
    config = config | ({"num_hidden_layers": QUICK_LAYERS} if quick else {})
    model = build(config)
    peers_model = build_in_mlx_vlm(config) if is_qwen4(config) else model
    with as_on_metal():
        structure = ModelStructure(model)
    with patch.object(mx, "concatenate", _stacked_zeros):
        structure.fuse()
    with as_on_metal():
        for case in QUICK_CASES if quick else CASES:
            is_batch_in_mlx_vlm = case.rows > 1 and is_qwen4(config)  # it pads by values
            if (quantises or not case.kv_bits) and not is_batch_in_mlx_vlm:
                mine, peer = measure([ours(structure, tier, case), theirs(peers_model, case)])
                setting = {"model": name, "pass": case.name, "rows": case.rows}
                yield setting | {"context": case.context, "mlxrt": mine, "mlx-lm": peer}


def misses_target(row: dict[str, Any]) -> bool:
    if row["rows"] > 1 or not row["pass"].startswith("decode"):
        return False
    mine, peer = row["mlxrt"], row["mlx-lm"]
    share = 0.9 if "8-bit" in row["pass"] else 0.85
    return mine["dispatches"] > share * peer["dispatches"] or mine["unfused"] > peer["unfused"]


def _line(row: dict[str, Any]) -> str:
    pairs = (f"{row['mlxrt'][key]:,} / {row['mlx-lm'][key]:,}" for key in row["mlxrt"])
    cells = [row["model"], row["pass"], str(row["rows"]), f"{row['context']:,}", *pairs]
    return f"| {' | '.join(cells)} |"


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(MODELS))
    parser.add_argument("--quick", action="store_true", help="six layers and three cases, as in CI")
    parser.add_argument("--json", action="store_true", help="print a JSON object for each row")
    flags = parser.parse_args()
    if unknown := set(flags.models) - set(MODELS):
        parser.error(f"no model is called {unknown.pop()}: choose from {', '.join(MODELS)}")
    if not flags.json:
        print("Each pair is mlxrt / mlx-lm.\n")
        print("| Model | Pass | Rows | Context | Dispatches | Unfused attention | Host ms |")
        print("|---|---|--:|--:|--:|--:|--:|")
    failed = False
    for name in flags.models or MODELS:
        for row in count(name, flags.quick):
            print(json.dumps(row) if flags.json else _line(row), flush=True)
            failed |= misses_target(row)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
