"""Compares the families that mlxrt takes from mlx-vlm with mlx-vlm itself, on text and on images.

    python tools/sweep_vlm.py              # all of them; rewrites the lists in docs/dev/models.md
    python tools/sweep_vlm.py lfm3 llava   # only these; writes nothing

Exits with 1 if any that runs is wrong. DeepSeek-OCR's towers cannot be made tiny, and take minutes.
"""

import logging
import os
import re
import sys
import tempfile
from collections import defaultdict
from importlib import metadata
from pathlib import Path

import mlxrt

# isort: split
import mlx.core as mx
import numpy as np
from scipy.special import log_softmax

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

from tests import borrowed  # noqa: E402
from tests.vision import seeing  # noqa: E402

TOLERANCE = 1e-3
PAGE = ROOT / "docs" / "dev" / "models.md"
PLACE = re.compile(r"(<!-- tools/sweep_vlm.py writes from here -->).*?(<!-- to here. -->)", re.S)
TIERS = ("routed", "hybrid", "split", "serial")
PROMPTS = [np.random.default_rng(n).integers(3, 90, n).tolist() for n in (5, 21, 44)]
MESSAGES = [seeing.asking("look", seeing.picture(2, (64, 24)), "and this one?")]


def on_text(folder: Path) -> tuple[str, float]:
    """The tier, and the largest error of three sessions and a fork in shared passes."""
    from mlx_vlm.models.cache import make_prompt_cache
    from mlx_vlm.utils import load_model

    with mlxrt.load(folder, compile=False) as model:
        sessions = {model.session(): prompt for prompt in PROMPTS}
        model.prefill({session: prompt[:-1] for session, prompt in sessions.items()})
        sessions[[*sessions][-1].fork()] = [*PROMPTS[-1][:-1], 7]
        model.prefill({session: prompt[-1:] for session, prompt in sessions.items()})
        found = [session.pending.logits for session in sessions]
        tier = model.info.tier
    errors = []
    for logits, prompt in zip(found, sessions.values(), strict=True):
        language = load_model(folder).language_model  # anew: some remember their last positions
        cache = make_prompt_cache(language)
        for part in (prompt[:-1], prompt[-1:]):
            output = language(mx.array([part]), cache=cache)
        errors.append(np.abs(logits - np.array(getattr(output, "logits", output)[0, -1])).max())
    return tier, float(np.max(errors))


def on_image(folder: Path) -> float:
    with mlxrt.load(folder, compile=False, prefill_chunk=24) as model:
        reply = model.generate(MESSAGES, max_tokens=4, temperature=0, logprobs=5)
    prompt, logits = seeing.Reference(folder).logits(MESSAGES, reply.tokens)
    expected = log_softmax(logits[len(prompt) - 1 : -1], axis=-1)
    steps = zip(reply.logprobs, expected, strict=True)
    return float(np.max([abs(x.logprob - row[x.token]) for step, row in steps for x in step.top]))


def judge_text(folder: Path, family: str) -> tuple[str, float]:
    try:
        borrowed.write_checkpoint(folder, family)
    except Exception:  # Model files raise whatever a shrunken config leads them to.
        return "no tiny model", 0
    try:
        tier, error = on_text(folder)
    except mlxrt.LoadError:
        return "refused", 0
    return tier if error <= TOLERANCE else "WRONG", error


def judge_image(folder: Path, family: str) -> tuple[str, float]:
    try:
        error = on_image(seeing.write_checkpoint(folder, family))
    except mlxrt.ImageError:
        return "text only", 0
    return "sees" if error <= TOLERANCE else "WRONG", error


def report(outcomes: dict[str, list[str]], error: float) -> str:
    def listed(label: str, outcome: str) -> str:
        names = outcomes[outcome]
        return f"- {label} ({len(names)}): {', '.join(f'`{name}`' for name in names)}."

    running = sum(len(outcomes[tier]) for tier in TIERS)
    lines = [
        f"With mlx-vlm {metadata.version('mlx-vlm')}, {running} families that mlx-lm lacks run, "
        f"and {len(outcomes['sees'])} see images. The largest error is {error:.0e}.",
        "",
        *(listed(tier.capitalize(), tier) for tier in TIERS),
        listed("See images", "sees"),
        listed("Refuse images", "text only"),
        f"- Not compared: {len(outcomes['no tiny model'])} for want of a tiny model, and "
        f"{len(outcomes['refused'])} whose tiny model does not load or writes no text.",
    ]
    return "\n".join(lines)


def main(names: list[str]) -> int:
    logging.disable()
    mx.disable_compile()  # each new kernel would take a run of the C++ compiler
    cases = [(judge_text, family) for family in borrowed.candidates()]
    cases += [(judge_image, family) for family in sorted((*seeing.FAMILIES, *seeing.REFUSED))]
    outcomes = defaultdict(list)
    errors = []
    for judge, family in cases:
        if family in names or not names:
            with tempfile.TemporaryDirectory() as scratch:
                os.environ["MLXRT_HOME"] = scratch  # so that no verdict is remembered
                outcome, error = judge(Path(scratch, family), family)
            print(f"{family}: {outcome}, {error:.0e}", flush=True)
            outcomes[outcome].append(family)
            errors.append(error)
    if not names:
        text = report(outcomes, max(errors))
        PAGE.write_text(PLACE.sub(rf"\1\n\n{text}\n\n\2", PAGE.read_text()))
    return int(bool(outcomes["WRONG"]))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
