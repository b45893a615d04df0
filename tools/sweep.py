"""Compares every architecture in the installed mlx-lm with its own solo logits.

    python tools/sweep.py              # all of them; rewrites the table in docs/dev/models.md
    python tools/sweep.py llama gpt2   # only these; writes nothing

Exits with 1 if any is wrong, or if a comparison could not have failed.
"""

import sys
from collections import Counter
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import mlxrt  # noqa: F401  (binds BLAS, which must happen before MLX is imported)

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

from mlxrt.errors import LoadError  # noqa: E402
from mlxrt.forward.packed import pack  # noqa: E402
from tests import architectures, kernels, tiny  # noqa: E402
from tests.forward.harness import compare  # noqa: E402

TOLERANCE = 1e-4
PAGE = ROOT / "docs" / "dev" / "models.md"
MARK = "<!-- tools/sweep.py writes everything below this line. -->"


class Result(NamedTuple):
    architecture: str
    tier: str
    error: float
    control: float
    compiles: bool
    kv_bits: bool

    @property
    def passed(self) -> bool:
        return self.error <= TOLERANCE and self.control > 100 * TOLERANCE

    def row(self) -> str:
        error = f"{self.error:.0e}" if self.error else "0"
        answers = ("yes" if answer else "no" for answer in (self.compiles, self.kv_bits))
        cells = [f"`{self.architecture}`", self.tier, *answers, error]
        return f"| {' | '.join(cells)} | {self.control:.1f}{'' if self.passed else ' FAILED'} |"


def measure(architecture: str) -> Result:
    model = tiny.build_model(architecture)
    packed = pack(model, fingerprint=None)
    error, control = compare(model, packed)
    try:
        pack(model, fingerprint=None, kv_bits=8)
    except LoadError:
        return Result(architecture, packed.tier, error, control, packed.compiles, kv_bits=False)
    return Result(architecture, packed.tier, error, control, packed.compiles, kv_bits=True)


def report(results: list[Result]) -> str:
    tiers = Counter(result.tier for result in results if result.passed)
    counts = ", ".join(f"{tiers[tier]} {tier}" for tier in ("routed", "hybrid", "split", "serial"))
    versions = " and ".join(f"{name} {metadata.version(name)}" for name in ("mlx", "mlx-lm"))
    lines = [
        f"With {versions}, {tiers.total()} of {len(results)} architectures match: {counts}.",
        "",
        "| Architecture | Tier | Compiled | `kv_bits` | Error | Control |",
        "|---|---|---|---|---|---|",
        *(result.row() for result in results),
        "",
        "Not swept:",
        "",
        *(f"- `{name}`: {why}" for name, why in architectures.CANNOT_RUN.items()),
    ]
    return "\n".join(lines) + "\n"


def main(names: list[str]) -> int:
    kernels.precompile_header()
    results = []
    for name in names or tiny.ARCHITECTURES:
        results.append(measure(name))
        print(results[-1].row(), flush=True)
    if not names:
        PAGE.write_text(f"{PAGE.read_text().partition(MARK)[0]}{MARK}\n\n{report(results)}")
    return 0 if all(result.passed for result in results) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
