"""mlx-vlm's tower and projector, run on the thread that owns MLX."""

from functools import cached_property
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.nn.layers.base import Module as Layer

from mlxrt.checkpoints import files
from mlxrt.checkpoints.checkpoint import Checkpoint
from mlxrt.checkpoints.config import text_section
from mlxrt.checkpoints.held import HeldFiles
from mlxrt.errors import ImageError, LoadError
from mlxrt.forward.segment import EmbeddedSpan
from mlxrt.loading.parameters import read_parameters
from mlxrt.loading.weights import Module, Weights, in_dtype
from mlxrt.system import device
from mlxrt.system.tasks import give_way
from mlxrt.vision.families import Family
from mlxrt.vision.processor import Processed, mlx_vlm

# Hidden states that are alive at once in a tower's layer, the wide ones of its MLP included.
_ACTIVATIONS = 32


class Encoder:
    """Reads the tower's weights at its first image."""

    def __init__(
        self, checkpoint: Checkpoint, held: HeldFiles, family: Family, language: Weights
    ) -> None:
        self._held = held
        self._checkpoint = checkpoint
        self._family = family
        self._language = language
        self._dtype: mx.Dtype = getattr(mx, language.dtype)
        self._on_metal = device.is_metal()

    def encode(self, image: Processed) -> EmbeddedSpan:
        """The image as an evaluated span that starts at 0. It gives way after each layer."""
        model = self._model
        # Qwen finds images by the token before them, which the template writes.
        lead = [model.config.vision_start_token_id] if self._axes else []
        rows = slice(len(lead) + image.start, len(lead) + image.end)
        inputs = {name: self._array(value) for name, value in image.inputs.items()}
        try:
            found = model.get_input_embeddings(mx.array([lead + image.tokens]), **inputs)
        except ValueError as error:  # A processor may pass a shape that its tower cannot take.
            raise ImageError(
                f"{self._checkpoint.name} cannot take this image ({files.one_line(error)})"
            ) from error
        embeddings = found.inputs_embeds[0, rows].astype(self._dtype)
        if self._family.prescaled:
            embeddings = embeddings / model.language_model.model.embed_scale
        positions = None
        if self._axes:
            positions = found.position_ids[:, 0, rows]
            positions = (positions - positions.min()).astype(mx.int32)
        layers = found.deepstack_visual_embeds
        additions = {} if layers is None else dict(enumerate(layers))
        mx.eval(embeddings, positions, additions)
        return EmbeddedSpan(
            0,
            image.end - image.start,
            embeddings,
            bidirectional=self._family.bidirectional,
            positions=positions,
            additions=additions,
            axes=self._axes,
            causal_in_full_layers=self._family.causal_in_full_layers,
        )

    def scratch_bytes(self, image: Processed) -> int:
        """An upper bound on the memory that `encode` needs. Safe in any thread."""
        config = self._checkpoint.config["vision_config"]
        width = config.get("embed_dim") or config.get("hidden_size") or 1280
        heads = config.get("num_attention_heads") or config.get("num_heads") or 16
        pixels = np.asarray(image.inputs["pixel_values"])
        if pixels.ndim <= 3:  # Already cut into patches: (tiles,) patches, values.
            patches = pixels.size // pixels.shape[-1]
            tile = pixels.shape[-2]
        else:
            area = config.get("patch_size", 14) ** 2
            patches = pixels.size // (3 * area)
            tile = pixels.shape[-2] * pixels.shape[-1] // area
        per_pair = 3 * heads  # Scores, masked scores and weights.
        if self._on_metal and "image_grid_thw" in image.inputs:
            per_pair = 0  # Qwen's towers all reach the fused kernel, and use no mask.
        elif self._on_metal and width // heads in device.FUSED_HEAD_SIZES:
            per_pair = 2
        values = patches * (per_pair * tile + _ACTIVATIONS * width)
        values += (
            16 * len(image.tokens) * text_section(self._checkpoint.config).get("hidden_size", 8192)
        )
        # Gemma 4 looks up positions by multiplying with one-hot rows.
        lookups = 24 * patches * config.get("position_embedding_size", 0)
        return int(2 * image.nbytes + values * self._dtype.size + lookups)

    def _array(self, value: object) -> object:
        if not isinstance(value, np.ndarray):
            return value
        array = mx.array(value)
        return array.astype(self._dtype) if value.dtype.kind == "f" else array

    @cached_property
    def _axes(self) -> tuple[int, ...]:
        """For each rotary frequency, the axis of a position that turns it."""
        for module in self._model.language_model.modules():
            selector = getattr(module, "position_selector", None)
            if selector is not None:
                return tuple(selector.tolist())
        return ()

    @cached_property
    def _model(self) -> Module:
        try:
            with self._held.folder(weights=True) as folder:
                with mlx_vlm("utils") as utils:
                    model = utils.load_model(folder, lazy=True)
                # Of mlx-vlm's language model only the embedding is called. The rest is never read.
                trunk = getattr(model.language_model, "model", model.language_model)
                trunk.embed_tokens = _embedding(self._language.module)
                tower = {
                    name: part
                    for name, part in model.parameters().items()
                    if name != "language_model" and "audio" not in name
                }
                tower = in_dtype(model, tower, self._language.dtype, self._checkpoint.stored_dtype)
                read_parameters(tower)
        except LoadError as error:
            raise ImageError(str(error)) from error
        except Exception as error:  # Model files raise whatever a bad config leads them to.
            raise ImageError(
                f"mlx-vlm cannot build the vision tower of {self._checkpoint.name} "
                f"({files.one_line(error)}): use another conversion"
            ) from error
        for name in tower.keys() & model.children().keys():
            for layer in _layers(model[name]):
                layer.__class__ = _giving_way(type(layer))
        return model.update(tower)


def _layers(part: Any) -> list[Module]:
    """The modules that stand in lists, as layers do; only the outermost."""
    if isinstance(part, list):
        return [each for each in part if isinstance(each, Layer)]
    children = part.values() if isinstance(part, dict) else ()
    return [layer for child in children for layer in _layers(child)]


def _giving_way(layer_class: Any) -> type:
    def call(layer: Module, *arguments: Any, **keywords: Any) -> Any:
        output = layer_class.__call__(layer, *arguments, **keywords)
        mx.eval(output)
        give_way()
        return output

    return type(layer_class.__name__, (layer_class,), {"__call__": call})


def _embedding(module: Module) -> Any:
    while not hasattr(module, "embed_tokens"):
        module = module["language_model" if "language_model" in module else "model"]
    return module.embed_tokens
