"""Compares our logits with those of transformers, on tiny checkpoints that it builds and saves.

    python tools/oracle.py               # every family that both know; rewrites docs/dev/models.md
    python tools/oracle.py llama gpt2    # only these; writes nothing
    python tools/oracle.py --record      # rewrites the logits that the tests compare with

Needs torch (its CPU build will do), which is no dependency of mlxrt. Exits with 1 if a checkpoint
loads and gives other logits, or if transformers could not build a family.
"""

import argparse
import json
import sys
import tempfile
from importlib import metadata
from pathlib import Path

import mlxrt  # binds BLAS, which must happen before MLX is imported

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

import mlx.core as mx  # noqa: E402
import numpy as np  # noqa: E402
import transformers  # noqa: E402
from mlx_lm.models.cache import make_prompt_cache  # noqa: E402
from safetensors.numpy import load_file  # noqa: E402
from transformers.models.auto import modeling_auto  # noqa: E402

from mlxrt.checkpoints.config import is_supported, text_section  # noqa: E402
from mlxrt.checkpoints.finding import locate  # noqa: E402
from mlxrt.loading.weights import load_weights  # noqa: E402
from tests import tiny  # noqa: E402
from tests.loading import recorded  # noqa: E402
from tests.loading.recorded import TOKENS  # noqa: E402
from tools.oracle_configs import VARIANTS, configure  # noqa: E402

TOLERANCE = 1e-3
PAGE = ROOT / "docs" / "dev" / "models.md"
START, END = "<!-- tools/oracle.py writes from here -->", "<!-- to here. -->"

DECODED = 2
# These depend on the length of the pass, so both sides get all the tokens at once.
ONE_PASS = ("dynamic", "longrope")
# transformers builds these only with parts that a tiny config cannot shrink or leave out.
NOT_BUILT = ("gemma3n", "muse_spark")
# Under seed 0 two keys tie, to 3e-7, for the last place that its index picks, so rounding decides.
SEEDS = {"glm_moe_dsa": 1}


def families():
    """The causal model of each, or the vision model that has no other."""
    classes = {
        **modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        **modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    }
    names = sorted(classes.keys() - NOT_BUILT)
    return {name: classes[name] for name in names if is_supported({"model_type": name})}


def randomise(model):
    """Weights of a size at which every layer, bias and position matters."""
    import torch

    torch.manual_seed(SEEDS.get(model.config.model_type, 0))
    for name, tensor in model.state_dict().items():
        if not tensor.is_floating_point() or "A_log" in name:
            continue
        noise = torch.randn(tensor.shape)
        if "bias" in name or tensor.ndim < 2:
            tensor.copy_(tensor.nan_to_num().clamp(-3, 3) + 0.1 * noise)
        else:
            tensor.copy_(noise / (max(tensor.shape[-1], 16) ** 0.5))


def thin_out(folder, config):
    """Removes each key that transformers would fill in with the same value."""
    saved = json.loads((folder / "config.json").read_text())
    inner = getattr(config, "text_config", config)
    default, section = type(inner)().to_dict(), text_section(saved)
    for key in [key for key in section if key != "model_type" and key in default]:
        if section[key] == default[key]:
            del section[key]
    (folder / "config.json").write_text(json.dumps(saved))


def write_case(folder, family, class_name, variant):
    """Saves a checkpoint and, beside it, the logits that transformers gets on loading it."""
    import torch

    if (config := configure(family, variant)) is None:
        return
    model_class = getattr(transformers, class_name)
    torch.manual_seed(0)  # biases start from what building draws
    with torch.no_grad():
        model = model_class._from_config(config, attn_implementation="eager")
        randomise(model)
        model.save_pretrained(folder)
        if variant == "sparse":
            thin_out(folder, config)
        if variant == "two-heads":
            text = (folder / "config.json").read_text()
            tied = text.replace('"tie_word_embeddings": false', '"tie_word_embeddings": true')
            (folder / "config.json").write_text(tied)
    tiny.write_tokenizer(folder)
    np.save(folder / "logits.npy", their_logits(folder, model_class))


def their_logits(folder, model_class):
    import torch

    config = transformers.AutoConfig.from_pretrained(folder)
    model = model_class.from_pretrained(folder, config=config, attn_implementation="eager")
    with torch.no_grad():
        return model(input_ids=torch.tensor([TOKENS]), use_cache=False).logits[0].float().numpy()


def record(root):
    """Writes what the tests that have no torch compare with."""
    known, lines = families(), []
    for case in recorded.CASES:
        family, variant = case.split("/")
        (folder := root / case).mkdir(parents=True)
        write_case(folder, family, known[family], variant)
        config = json.loads((folder / "config.json").read_text())
        tensors = load_file(folder / "model.safetensors")
        shapes = {name: x.shape for name, x in tensors.items()}
        entry = {"case": case, "config": config, "shapes": shapes}
        integers = {name: x.tolist() for name, x in tensors.items() if x.dtype == np.int64}
        if integers:  # constants, which cannot be drawn
            entry["integers"] = integers
        recorded.write_checkpoint(folder, entry)
        logits = their_logits(folder, getattr(transformers, known[family]))[-1, :32]
        entry["logits"] = [round(float(logit), 6) for logit in logits]
        lines.append(json.dumps(entry, separators=(",", ":")))
    recorded.FILE.write_text("\n".join(lines) + "\n")
    recorded.BEAMS.write_text(json.dumps(their_beams(root / "llama/saved")) + "\n")


def their_beams(folder):
    import torch

    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    search = {"num_beams": 4, "num_return_sequences": 4, "length_penalty": 0, "max_new_tokens": 10}
    return model.generate(torch.tensor([TOKENS[:12]]), **search)[:, 12:].tolist()


def error_of(folder, variant):
    """The largest difference in any logit, at any position, in prefill and then in decode."""
    expected = np.load(folder / "logits.npy")
    module = load_weights(locate(folder), dtype="float32").module
    cache, cut = make_prompt_cache(module), len(TOKENS) - DECODED * (variant not in ONE_PASS)
    chunks = [TOKENS[:cut], *([token] for token in TOKENS[cut:])]
    ours = np.concatenate([module(mx.array([chunk]), cache=cache)[0] for chunk in chunks])
    errors = [np.abs(ours - expected).max()]
    if variant in ("saved", "window"):
        with mlxrt.load(folder, dtype="float32", speculation="off") as model:
            session = model.session()
            for chunk in chunks:
                model.prefill({session: chunk})
            errors.append(np.abs(session.pending.logits - expected[-1]).max())
    return float(np.max(errors))


def measure(root, family, class_name, variants):
    """By variant: the error, or why it was refused."""
    results = {}
    for variant in variants:
        folder = root / family / variant
        if not folder.exists():
            folder.mkdir(parents=True)
            try:
                write_case(folder, family, class_name, variant)
            except Exception as error:  # Many families take only some kinds of scaling.
                print(f"  transformers cannot build {family} {variant}: {error!r:.200}")
        if (folder / "logits.npy").exists():
            try:
                results[variant] = error_of(folder, variant)
            except mlxrt.LoadError as error:
                results[variant] = str(error).replace(str(folder), family)
    return results


def refused(results):
    return [variant for variant, result in results.items() if isinstance(result, str)]


def wrong(results):
    errors = {variant: results[variant] for variant in results.keys() - refused(results)}
    return {variant: error for variant, error in errors.items() if not error <= TOLERANCE}


def report(measured):
    def listed(names):
        return ", ".join(f"`{name}`" for name in names)

    sound = {name: results for name, results in measured.items() if not wrong(results)}
    agreeing = [name for name, results in sound.items() if "saved" not in refused(results)]
    outcomes = [result for results in measured.values() for result in results.values()]
    errors = [result for result in outcomes if not isinstance(result, str)]
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in ("mlx-lm", "transformers"))
    lines = [
        f"With {versions}, {len(agreeing)} of {len(measured)} families agree. Of {len(outcomes)} "
        f"checkpoints {len(errors)} load, and their largest error is {max(errors):.0e}.",
        "",
        f"- Agree: {listed(agreeing)}.",
        f"- Refused as transformers saves them: {listed(sorted(sound.keys() - agreeing))}.",
    ]
    for variant in VARIANTS:
        if names := [name for name in agreeing if variant in refused(sound[name])]:
            lines.append(f"- Refused in the variant `{variant}`: {listed(names)}.")
    lines.append(f"- Not compared, for want of a tiny model: {listed(NOT_BUILT)}.")
    if names := sorted(measured.keys() - sound.keys()):
        lines.append(f"- Wrong: {listed(names)}.")
    return "\n".join(lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("families", nargs="*")
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=VARIANTS)
    parser.add_argument("--keep", type=Path, help="keep the checkpoints here, and reuse them")
    parser.add_argument("--record", action="store_true", help="only rewrite the tests' records")
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    known, measured = families(), {}
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.record:
            return record(Path(scratch))
        for family in arguments.families or known:
            root = arguments.keep or Path(scratch)
            results = measured[family] = measure(root, family, known[family], arguments.variants)
            faults = [f"{variant} {error:.0e}" for variant, error in wrong(results).items()]
            print(f"{family}: {len(results)} checkpoints; wrong: {', '.join(faults) or 'none'}")
            for reason in dict.fromkeys(results[variant] for variant in refused(results)):
                alike = [variant for variant in results if results[variant] == reason]
                print(f"  refused {', '.join(alike)}: {reason}")
            sys.stdout.flush()
    if not arguments.families and arguments.variants == VARIANTS:
        before, _, rest = PAGE.read_text().partition(START)
        PAGE.write_text(f"{before}{START}\n\n{report(measured)}\n\n{END}{rest.partition(END)[2]}")
    return any(wrong(results) or "saved" not in results for results in measured.values())


if __name__ == "__main__":
    sys.exit(main())
