"""Compares our logits with those of transformers, on tiny checkpoints that it builds and saves.

    python scripts/oracle.py               # every family that both know; rewrites docs/models.md
    python scripts/oracle.py llama gpt2    # only these; writes nothing

Needs torch (its CPU build will do), which is no dependency of mlxrt. Exits with 1 if a checkpoint
loads and gives other logits, or if transformers could not build a family.
"""

import argparse
import copy
import dataclasses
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
from transformers import CONFIG_MAPPING  # noqa: E402
from transformers.models.auto import modeling_auto  # noqa: E402

from mlxrt.loading.config import is_supported, text_section  # noqa: E402
from mlxrt.loading.source import locate  # noqa: E402
from mlxrt.loading.weights import load_weights  # noqa: E402
from tests import architectures, tiny  # noqa: E402
from tests.loading import recorded  # noqa: E402
from tests.loading.recorded import TOKENS  # noqa: E402

TOLERANCE = 1e-3
PAGE = ROOT / "docs" / "models.md"
START, END = "<!-- scripts/oracle.py writes from here -->", "<!-- to here. -->"

DECODED = 2
LAYERS = 4
# No family's default, and small enough that every frequency turns within `TOKENS`.
BASE = 300.0
STRETCH = {"factor": 4.0, "original_max_position_embeddings": 64}
SCALINGS = {
    "linear": {"rope_type": "linear", "factor": 4.0},
    "llama3": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **STRETCH},
    "yarn": {"rope_type": "yarn", **STRETCH},
    "yarn-tuned": {"rope_type": "yarn", "truncate": False, "attention_factor": 1.3, **STRETCH},
    "dynamic": {"rope_type": "dynamic", "factor": 4.0},
    "longrope": {"rope_type": "longrope", **STRETCH},
}
# These depend on the length of the pass, so both sides get all the tokens at once.
ONE_PASS = ("dynamic", "longrope")
VARIANTS = ("saved", "sparse", "head", "two-heads", "window", *SCALINGS)

# Only sizes are shrunk: every other setting is transformers' default.
SIZES = {
    **{key: size for key, size in architectures.SHARED.items() if isinstance(size, int)},
    **dict.fromkeys(("num_hidden_layers", "num_layers", "n_layers", "n_layer"), LAYERS),
    **dict.fromkeys(("head_dim", "v_head_dim", "query_pre_attn_scalar"), 16),
    **dict.fromkeys(("qk_nope_head_dim", "qk_rope_head_dim"), 16),
    **dict.fromkeys(("max_position_embeddings", "n_positions"), 256),
    **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), tiny.TURN_END),
    "original_max_position_embeddings": 64,
    "attention_chunk_size": architectures.WINDOW,
    "index_n_heads": 32,  # With few, many keys tie at a score of zero.
    "mamba_d_ssm": 128,
    "mamba_chunk_size": 32,
    "chunk_size": 32,
}
ALTERNATING = {"layer_types": ["sliding_attention", "full_attention"] * 2}
HYBRID = {"layer_types": ["linear_attention", "full_attention"] * 2}
CONVOLVING = {"layer_types": ["conv", "full_attention"] * 2}
LATENT = {"num_key_value_heads": 4}
GEMMA4 = {**ALTERNATING, "global_head_dim": 32, "hidden_size_per_layer_input": 16}
DIFFERENCES = {
    **dict.fromkeys(("gemma3", "gemma3_text", "cohere2", "mellum"), ALTERNATING),
    **dict.fromkeys(("gemma4", "gemma4_text", "gemma4_unified"), GEMMA4),
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen3_next", "granitemoehybrid"), HYBRID),
    **dict.fromkeys(("lfm2", "lfm2_moe"), CONVOLVING),
    **dict.fromkeys(("deepseek_v2", "deepseek_v3", "deepseek_v32", "glm4_moe_lite"), LATENT),
    **dict.fromkeys(("glm_moe_dsa", "kimi_k25", "longcat_flash", "minicpm3", "mistral4"), LATENT),
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "clip_qkv": 8.0, "rope_theta": BASE},
        "ffn_config": {"ffn_hidden_size": 64, "moe_num_experts": 4, "moe_top_k": 2},
    },
    "bailing_hybrid": LATENT,
    "gpt2": {"n_inner": None},
    "gpt_neox": {"intermediate_size": 256},
    "gptj": {"rotary_dim": 8, "n_inner": None},
    "llama4": {"num_experts_per_tok": 1},
    "minimax": {"block_size": 32},
    "minimax_m3_vl": {"rotary_dim": 16},
    "phimoe": {"attention_bias": True, "lm_head_bias": True},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "mamba2": {"head_dim": 32},
    "minimax_m2": {"rotary_dim": 8},
    "recurrent_gemma": {"lru_width": 64, "num_key_value_heads": 1},
}
TOWER = {
    **dict.fromkeys(("depth", "num_hidden_layers"), 1),
    **dict.fromkeys(("num_heads", "num_attention_heads", "num_key_value_heads"), 2),
    **dict.fromkeys(("hidden_size", "embed_dim", "intermediate_size", "out_hidden_size"), 64),
}


# transformers builds these only with parts that a tiny config cannot shrink or leave out.
NOT_BUILT = ("gemma3n", "muse_spark")


def families():
    """The causal model of each, or the vision model that has no other."""
    classes = {
        **modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        **modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    }
    names = sorted(classes.keys() - NOT_BUILT)
    return {name: classes[name] for name in names if is_supported({"model_type": name})}


def shrunk(default, sizes):
    aliases = {default.attribute_map.get(key, key): size for key, size in sizes.items()}
    declared = {field.name for field in dataclasses.fields(default)}
    return {key: size for key, size in (aliases | sizes).items() if key in declared}


def configure(family, variant):
    """A tiny config, or None if the family has no such variant."""
    default = CONFIG_MAPPING[family]()
    inner = getattr(default, "text_config", default)
    text = shrunk(inner, SIZES) | copy.deepcopy(DIFFERENCES.get(family, {}))
    slides = "sliding_attention" in text.get("layer_types", ())
    if variant == "window":
        if slides or "sliding_window" not in text or inner.sliding_window:
            return None
        text |= shrunk(inner, {"use_sliding_window": True, "max_window_layers": 2})
    elif not slides and not getattr(inner, "sliding_window", None):
        text.pop("sliding_window", None)
    if variant == "two-heads":
        text["tie_word_embeddings"] = False
    if variant == "head":
        text["tie_word_embeddings"] = not getattr(default, "tie_word_embeddings", False)

    ropes = copy.deepcopy(getattr(inner, "rope_parameters", None))
    if variant in SCALINGS and not ropes:
        return None
    if ropes and variant != "sparse":
        by_layer = [rope for rope in ropes.values() if isinstance(rope, dict)]
        for index, rope in enumerate(by_layer or [ropes]):
            rope["rope_theta"] = BASE * (index + 1)
        if variant in SCALINGS:
            rope = ropes.get("full_attention", ropes)
            for key in ("type", "mscale", "mscale_all_dim", "truncate", "beta_fast", "beta_slow"):
                rope.pop(key, None)
            rope |= SCALINGS[variant]
        if variant == "longrope":
            count = int(8 * rope.get("partial_rotary_factor", 1))
            rope["short_factor"], rope["long_factor"] = [1.0] * count, [*range(2, count + 2)]
        if variant == "dynamic":
            text["max_position_embeddings"] = 64
        if family.startswith("qwen") and ("vl" in family or "3_5" in family):
            ropes["mrope_section"] = [1, 1, 0] if "qwen3_5" in family else [4, 2, 2]
        text["rope_parameters"] = ropes
    if inner is default:
        return type(default)(**text)
    towers = {
        name: {"model_type": tower.model_type, **shrunk(tower, TOWER)}
        for name in default.sub_configs
        if (tower := getattr(default, name)) not in (None, inner)
    }
    outer = {key: text[key] for key in ["tie_word_embeddings"] if key in text}
    return type(default)(text_config={"model_type": inner.model_type, **text}, **towers, **outer)


def randomise(model):
    """Weights of a size at which every layer, bias and position matters."""
    import torch

    torch.manual_seed(0)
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
        shapes = {name: x.shape for name, x in load_file(folder / "model.safetensors").items()}
        entry = {"case": case, "config": config, "shapes": shapes}
        recorded.write_checkpoint(folder, entry)
        logits = their_logits(folder, getattr(transformers, known[family]))[-1, :32]
        entry["logits"] = [round(float(logit), 6) for logit in logits]
        lines.append(json.dumps(entry, separators=(",", ":")))
    recorded.FILE.write_text("\n".join(lines) + "\n")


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
