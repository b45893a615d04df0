"""Builds mlx-vlm's module for a checkpoint, and reads its weights."""

from importlib.util import find_spec
from typing import Any

import mlx.core as mx
from mlx.nn.layers.activations import GELU
from mlx.nn.layers.embedding import Embedding
from mlx.nn.layers.linear import Linear
from mlx.nn.layers.quantized import quantize

from mlxrt.checkpoints import files
from mlxrt.checkpoints.checkpoint import Checkpoint
from mlxrt.checkpoints.config import Config
from mlxrt.checkpoints.recipe import DECODERS, Recipe, lacks_dense
from mlxrt.checkpoints.vlm import mlx_vlm
from mlxrt.errors import LoadError, MlxrtError
from mlxrt.loading import tensors
from mlxrt.loading.normalise import FULL, normalise
from mlxrt.loading.weights import Module
from mlxrt.system.extras import how_to_install

_PACKAGES = {
    "bert": "bert",
    "roberta": "xlm_roberta",
    "xlm-roberta": "xlm_roberta",
    "modernbert": "modernbert",
    "qwen3": "qwen3_embedding",
    "gemma3_text": "gemma3_embedding",
}


def require_extra() -> None:
    if not find_spec("mlx_vlm"):
        raise LoadError(
            f"embedding and reranking need the retrieval extra: {how_to_install('retrieval')}"
        )


def package_for(checkpoint: Checkpoint) -> Any:
    """The import takes seconds, so it is best made before the engine's thread needs it."""
    with mlx_vlm(f"models.{_PACKAGES[checkpoint.architecture]}") as package:
        return package


def config_for(checkpoint: Checkpoint) -> Config:
    """With transformers' defaults, and spelt as mlx-vlm's model files expect it."""
    config: Config = {**normalise(checkpoint.config)[0], "num_labels": 1}
    if checkpoint.architecture == "gemma3_text":
        config["rope_global_base_freq"] = config["rope_theta"]
    if checkpoint.architecture == "modernbert":
        kinds = [*config["layer_types"], FULL]
        config["global_attn_every_n_layers"] = kinds.index(FULL, 1)
        config["global_rope_theta"] = config["rope_theta"]
        config["local_rope_theta"] = config.get("rope_local_base_freq")
        if config.get("rope_scaling") or config["hidden_activation"] != "gelu":
            raise ValueError("its ModernBERT has neither RoPE scaling nor another activation")
    return config


def build(checkpoint: Checkpoint, recipe: Recipe, answers: list[int]) -> Module:
    """Its weights are left unread. `dense` holds the projections that follow the pooling."""
    try:
        return _build(checkpoint, config_for(checkpoint), recipe, answers)
    except MlxrtError:
        raise
    except Exception as error:  # Model files raise whatever a bad config leads them to.
        raise LoadError(
            f"mlx-vlm cannot build {checkpoint.name} ({files.one_line(error)}): its config and "
            "weights may not match"
        ) from error


def _build(checkpoint: Checkpoint, config: Config, recipe: Recipe, answers: list[int]) -> Module:
    if checkpoint.task == "embed" and lacks_dense(checkpoint.path, checkpoint.config):
        raise LoadError(
            f"{checkpoint.name} lacks the Dense layers that follow its pooling: use the original "
            "checkpoint, or copy its modules.json and its Dense folders, as safetensors, here"
        )
    package = package_for(checkpoint)
    stored = tensors.read(checkpoint)
    classifies = recipe.reranks and not recipe.judge and not recipe.pooling
    is_decoder = checkpoint.architecture in DECODERS
    kind = package.SequenceClassificationModel if classifies and not is_decoder else package.Model
    module = kind(package.ModelConfig.from_dict(config))
    score = {name: stored.pop(name) for name in list(stored) if name.startswith("score.")}
    arrays = module.sanitize(stored)
    if "dense.0.weight" in arrays:  # where conversions of EmbeddingGemma keep their two
        outer = config["hidden_size"]
        inner = len(arrays["dense.0.weight"])
        module.dense = [Linear(outer, inner, bias=False), Linear(inner, outer, bias=False)]
    else:
        module.dense = [_projection(arrays, index, recipe) for index in range(len(recipe.dense))]
    if answers and "lm_head.weight" in stored:
        module.lm_head = Embedding(config["vocab_size"], config["hidden_size"])  # to take rows of
        arrays |= {name: array for name, array in stored.items() if name.startswith("lm_head.")}
    if classifies and is_decoder:
        module.score = Linear(config["hidden_size"], 1, bias=False)
        arrays |= score
    settings = config.get("quantization")
    if settings:
        quantize(
            module,
            settings["group_size"],
            settings["bits"],
            mode=settings.get("mode", "affine"),
            class_predicate=lambda path, _: f"{path}.scales" in arrays and settings.get(path, True),
        )
    module.load_weights(list(arrays.items()))
    if answers:  # Of a judge's whole head, only this is ever read.
        head = module.pop("lm_head", module.model.embed_tokens)
        rows = head(mx.array(answers)).astype(mx.float32)
        module.verdict = rows[0] - rows[1] if len(answers) == 2 else rows[0]
    if checkpoint.architecture == "modernbert":
        for part in module.modules():
            if "act" in part:
                part.act = GELU()  # mlx-vlm has the approximation here, and transformers does not
    return module


def _projection(arrays: tensors.Arrays, index: int, recipe: Recipe) -> Linear:
    """An empty layer, whose weights are added to `arrays`."""
    path = recipe.dense[index].weights
    files.read_tensors(path)  # says so if it is missing or damaged
    stored: Any = mx.load(str(path))
    arrays |= {name.replace("linear", f"dense.{index}"): stored[name] for name in stored}
    outputs, inputs = stored["linear.weight"].shape
    return Linear(inputs, outputs, bias="linear.bias" in stored)
