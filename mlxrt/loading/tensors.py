"""A checkpoint's tensors, under the names and in the shapes that mlx-lm's model files take."""

import re

import mlx.core as mx

from mlxrt.checkpoints.checkpoint import Checkpoint
from mlxrt.models.experts import as_switch_layers

Arrays = dict[str, mx.array]

HEAD = re.compile(r"(^|\.)(lm_head|embed_out)\.")
_EMBEDDING = re.compile("embed|wte")
_LANGUAGE_PREFIX = re.compile(r"(model\.)?(text_model|language_model)\.(model\.)?|(?=lm_head\.)")


def read(checkpoint: Checkpoint) -> Arrays:
    """Lazily, and each from the file that `source` found it to belong to."""
    loaded = {file: mx.load(str(file)) for file in checkpoint.weight_files}
    return {name: loaded[tensor.file][name] for name, tensor in checkpoint.tensors.items()}  # type: ignore[misc, call-overload]


def head_copies_embedding(checkpoint: Checkpoint) -> bool:
    arrays = read(checkpoint)
    heads = (arrays[name] for name in arrays if HEAD.search(name) and name.endswith(".weight"))
    embeddings = [array for name, array in without_head(arrays).items() if _EMBEDDING.search(name)]
    return any(mx.array_equal(head, embedding) for head in heads for embedding in embeddings)


def without_head(arrays: Arrays) -> Arrays:
    return {name: array for name, array in arrays.items() if not HEAD.search(name)}


def embedding_as_head(arrays: Arrays) -> Arrays:
    """For a model file that cannot tie its head. The two share their memory."""
    prefix = "model.embed_tokens."
    return {f"lm_head.{n.removeprefix(prefix)}": arrays[n] for n in arrays if n.startswith(prefix)}


def of_language_model(arrays: Arrays) -> Arrays:
    kept = {}
    for name, array in arrays.items():
        prefix = _LANGUAGE_PREFIX.match(name)
        if prefix:
            rest = name[prefix.end() :]
            kept[rest if rest.startswith("lm_head.") else f"model.{rest}"] = array
    return kept


def as_first_published(architecture: str, arrays: Arrays) -> Arrays:
    """mlx-lm knows these families as their makers saved them, and not as transformers does."""
    if architecture == "gpt2":
        return {name.removeprefix("transformer."): array for name, array in arrays.items()}
    if architecture == "gpt_oss":
        arrays = dict(arrays)
        for name in [name for name in arrays if name.endswith((".gate_up_proj", ".down_proj"))]:
            arrays[f"{name}.weight"] = mx.contiguous(arrays.pop(name).swapaxes(1, 2))
    if architecture.removesuffix("_text") == "qwen3_5_moe":
        return as_switch_layers(arrays)
    return arrays
