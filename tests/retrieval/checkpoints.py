"""Tiny random embedding models and rerankers, with the names and files that their makers use.

tools/retrieval_oracle.py runs the same checkpoints in sentence-transformers, and records what
it gives in REFERENCE.
"""

import json
import zlib
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, processors

from tests import tiny

REFERENCE = Path(__file__).parents[1] / "fixtures/sentence-transformers.json"
KEYS = REFERENCE.with_name("sentence-transformers-keys.json")
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
E5 = "intfloat/e5-small-v2"
MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2"

QUERY = "Why is the sky blue?"
TEXTS = [
    "Air scatters blue light more than red light.",
    "cat",
    "Air scatters red light less.",  # shares a pass with the first, and is padded
    " Der Himmel über Zürich\nist blau. ",
    "one two three four five six seven " * 90,  # beyond every limit but that of Qwen3's reranker
]
WIDTH, INNER, LAYERS, VOCAB = 32, 64, 3, tiny.VOCAB_SIZE
_SIZES = {
    "hidden_size": WIDTH,
    "intermediate_size": INNER,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 2,
    "vocab_size": VOCAB,
    "max_position_embeddings": 96,
    "pad_token_id": 0,
}
_DECODER = {"num_key_value_heads": 1, "head_dim": 16}
_CONFIGS = {
    "bert": {},
    "xlm-roberta": {"type_vocab_size": 1},
    "modernbert": {
        "local_attention": 8,
        "global_attn_every_n_layers": 2,
        "global_rope_theta": 500.0,
        "local_rope_theta": 50.0,
        "classifier_pooling": "mean",
    },
    "qwen3": _DECODER | {"rope_theta": 500.0, "max_position_embeddings": 2048},
    "gemma3_text": _DECODER
    | {
        "use_bidirectional_attention": True,
        "sliding_window": 8,
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
        "rope_theta": 500.0,
        "rope_local_base_freq": 50.0,
        "query_pre_attn_scalar": 16,
    },
}
_CLASSES = {"bert": "Bert", "xlm-roberta": "XLMRoberta", "modernbert": "ModernBert"}
_PREFIXES = {"bert": "bert.", "xlm-roberta": "roberta.", "modernbert": "model.", "qwen3": "model."}
# By name: the family, its pooling's switch, and the modules that follow.
EMBEDDERS = {
    "bert": ("bert", "cls_token", ["Normalize"]),
    "xlm-roberta": ("xlm-roberta", "max_tokens", ["Tanh"]),
    "modernbert": ("modernbert", "mean_tokens", []),
    "qwen3": ("qwen3", "lasttoken", ["Normalize"]),
    "gemma": ("gemma3_text", "mean_tokens", ["Identity", "Identity", "Normalize"]),
}
RERANKERS = ["bert", "xlm-roberta", "modernbert", "qwen3"]


def write_embedder(parent, name):
    family, pooling, following = EMBEDDERS[name]
    folder = _write(parent / f"{name}-embedder", family, _trunk(family), {})
    modules = [("Transformer", ""), ("Pooling", "1_Pooling")]
    switches = {"pooling_mode_mean_tokens": False, f"pooling_mode_{pooling}": True}
    write_json(folder / "1_Pooling/config.json", {"word_embedding_dimension": WIDTH, **switches})
    for index, kind in enumerate(following, 2):
        modules.append((kind, "") if kind == "Normalize" else ("Dense", f"{index}_Dense"))
        if kind != "Normalize":
            inputs, outputs = (WIDTH, INNER) if index == 2 else (INNER, WIDTH)
            has_bias, place = kind == "Tanh", folder / modules[-1][1]
            sizes = {"in_features": inputs, "out_features": outputs, "bias": has_bias}
            write_json(place / "config.json", sizes | {"activation_function": f"torch.nn.{kind}"})
            _save(place, _layer("linear", outputs, inputs, bias=has_bias))
    listed = [
        {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for i, (kind, path) in enumerate(modules)
    ]
    write_json(folder / "modules.json", listed)
    settings = {"max_seq_length": 64, "do_lower_case": name == "bert"}
    write_json(folder / "sentence_bert_config.json", settings)
    prompts = {"prompts": {"query": "the question is ", "document": "text: "}}
    default = {"default_prompt_name": "document" if name == "gemma" else None}
    write_json(folder / "config_sentence_transformers.json", prompts | default)
    return folder


def write_reranker(parent, family):
    shapes = {_PREFIXES[family] + name: shape for name, shape in _trunk(family).items()}
    shapes |= {
        "bert": _layer("bert.pooler.dense", WIDTH, WIDTH) | _layer("classifier", 1, WIDTH),
        "xlm-roberta": _layer("classifier.dense", WIDTH, WIDTH)
        | _layer("classifier.out_proj", 1, WIDTH),
        "modernbert": {"head.dense.weight": (WIDTH, WIDTH), "head.norm.weight": (WIDTH,)}
        | _layer("classifier", 1, WIDTH),
        "qwen3": {"lm_head.weight": (VOCAB, WIDTH)},
    }[family]
    kind = (
        "Qwen3ForCausalLM" if family == "qwen3" else f"{_CLASSES[family]}ForSequenceClassification"
    )
    config = {"architectures": [kind], "id2label": {"0": "relevant"}}
    return _write(parent / f"{family}-reranker", family, shapes, config)


def write_decoder_classifier(parent):
    shapes = {_PREFIXES["qwen3"] + name: shape for name, shape in _trunk("qwen3").items()}
    config = {"architectures": ["Qwen3ForSequenceClassification"], "id2label": {"0": "relevant"}}
    config["pad_token_id"] = tiny.TURN_END  # which also closes each row
    folder = _write(parent / "classifier", "qwen3", shapes | {"score.weight": (1, WIDTH)}, config)
    return change(folder, {"tokenizer_config.json": {"pad_token": tiny.SPECIAL_TOKENS[2]}})


def write_pooled_reranker(parent):
    """A CrossEncoder of Transformer, Pooling and Dense."""
    folder = write_embedder(parent, "modernbert")
    listed = json.loads((folder / "modules.json").read_text())[:2]
    listed.append(
        {"idx": 2, "name": "2", "path": "2_Dense", "type": "sentence_transformers.models.Dense"}
    )
    dense = {"in_features": WIDTH, "out_features": 1, "module_output_name": "scores"}
    dense["activation_function"] = "torch.nn.modules.linear.Identity"
    write_json(folder / "2_Dense" / "config.json", dense)
    _save(folder / "2_Dense", _layer("linear", 1, WIDTH))
    model = {"model_type": "CrossEncoder"}
    return change(folder, {"modules.json": listed, "config_sentence_transformers.json": model})


def write_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))


def change(folder, changes):
    """For each file: keys to add, a whole text or list, or None to remove the file."""
    for name, content in changes.items():
        path = folder / name
        if content is None:
            path.unlink()
        elif isinstance(content, str):
            path.write_text(content)
        elif isinstance(content, dict) and path.exists():
            write_json(path, json.loads(path.read_text()) | content)
        else:
            write_json(path, content)
    return folder


def _write(folder, family, shapes, config):
    write_json(folder / "config.json", {"model_type": family} | _SIZES | _CONFIGS[family] | config)
    _save(folder, shapes)
    tiny.write_tokenizer(folder)
    (folder / "chat_template.jinja").unlink()
    _, start, end = tiny.SPECIAL_TOKENS
    spec = json.loads((folder / "tokenizer.json").read_text())
    words = spec["model"]["vocab"]
    words |= {w: len(words) + i for i, w in enumerate(w for w in ("yes", "no") if w not in words)}
    spec["model"]["ignore_merges"] = True
    tokenizer = Tokenizer.from_str(json.dumps(spec))
    second = f"$B:1 {end}:1" if family == "bert" else f"{end} $B {end}"
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{start} $A {end}",
        pair=f"{start} $A {end} {second}",
        special_tokens=[(start, tiny.TURN_START), (end, tiny.TURN_END)],
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    settings["model_input_names"] = ["input_ids", "attention_mask"]
    settings["model_input_names"] += ["token_type_ids"] * (family == "bert")
    settings["model_max_length"] = 2048 if family == "qwen3" else 90
    write_json(folder / "tokenizer_config.json", settings)
    return folder


def _save(folder, shapes):
    def draw(name, shape):
        values = np.random.default_rng(zlib.crc32(name.encode())).standard_normal(shape)
        if len(shape) == 2:
            return values * (1 if "embed" in name else 1.5 / shape[1] ** 0.5)
        return 0.2 * values + name.endswith("weight")

    arrays = {name: draw(name, shape).astype(np.float32) for name, shape in shapes.items()}
    save_file(arrays, folder / "model.safetensors", {"format": "pt"})


def _layer(name, *shape, bias=True):
    return {f"{name}.weight": shape} | ({f"{name}.bias": shape[:1]} if bias else {})


def _trunk(family):
    square, norm, up, down = (WIDTH, WIDTH), (WIDTH,), (INNER, WIDTH), (WIDTH, INNER)
    if has_biases := family in ("bert", "xlm-roberta"):
        tables = {"word": VOCAB, "position": 96, "token_type": 2 if family == "bert" else 1}
        shapes = {f"embeddings.{name}_embeddings.weight": (n, WIDTH) for name, n in tables.items()}
        shapes |= _layer("embeddings.LayerNorm", WIDTH)
        parts = {f"attention.self.{name}": square for name in ("query", "key", "value")}
        parts |= {"attention.output.dense": square, "attention.output.LayerNorm": norm}
        parts |= {"intermediate.dense": up, "output.dense": down, "output.LayerNorm": norm}
    elif family == "modernbert":
        shapes = {"embeddings.tok_embeddings.weight": (VOCAB, WIDTH)}
        shapes |= {"embeddings.norm.weight": norm, "final_norm.weight": norm}
        parts = {"attn_norm": norm, "attn.Wqkv": (3 * WIDTH, WIDTH), "attn.Wo": square}
        parts |= {"mlp_norm": norm, "mlp.Wi": (2 * INNER, WIDTH), "mlp.Wo": down}
    else:
        shapes = {"embed_tokens.weight": (VOCAB, WIDTH), "norm.weight": norm}
        attention = {"q_proj": square, "k_proj": (16, WIDTH), "v_proj": (16, WIDTH)}
        attention |= {"o_proj": square, "q_norm": (16,), "k_norm": (16,)}
        parts = {f"self_attn.{name}": shape for name, shape in attention.items()}
        parts |= {"mlp.gate_proj": up, "mlp.up_proj": up, "mlp.down_proj": down}
        parts |= {"input_layernorm": norm, "post_attention_layernorm": norm}
        if family == "gemma3_text":
            parts |= {"pre_feedforward_layernorm": norm, "post_feedforward_layernorm": norm}
    stack = "encoder.layer" if has_biases else "layers"
    for index in range(LAYERS):
        for name, shape in parts.items():
            shapes |= _layer(f"{stack}.{index}.{name}", *shape, bias=has_biases)
    shapes.pop("layers.0.attn_norm.weight", None)
    return shapes
