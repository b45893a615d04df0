"""mlx-vlm's tower and projector, run on the thread that owns MLX."""

from functools import cached_property
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_map

from mlxrt.checkpoints import files
from mlxrt.checkpoints.checkpoint import Checkpoint
from mlxrt.checkpoints.config import text_section
from mlxrt.checkpoints.held import HeldFiles
from mlxrt.checkpoints.vlm import mlx_vlm
from mlxrt.errors import ImageError, LoadError
from mlxrt.forward.segment import EmbeddedSpan
from mlxrt.loading.from_vlm import POSITION_AXES, Language, forget_notes
from mlxrt.loading.parameters import read_parameters
from mlxrt.loading.weights import Module, Weights, in_dtype
from mlxrt.models.layers import leaves
from mlxrt.system import device
from mlxrt.vision.layers import embedding_of, give_way_after, layers_of
from mlxrt.vision.processor import BY_TOKEN, Processed

# Hidden states that are alive at once in a tower's layer, the wide ones of its MLP included.
_ACTIVATIONS = 32
_LEAD_KEYS = ("vision_start_token_id", "image_start_token_id")


class Encoder:
    """Reads the tower's weights at its first image."""

    def __init__(self, checkpoint: Checkpoint, held: HeldFiles, language: Weights) -> None:
        self._held = held
        self._checkpoint = checkpoint
        self._language = language
        self._dtype: mx.Dtype = getattr(mx, language.dtype)
        self._on_metal = device.is_metal()
        self.tower: dict[str, Any] = {}  # its parameters, once they are read

    @property
    def lead(self) -> list[int]:
        """The token that a template writes before an image, by which some models find it."""
        config = self._model.config
        tokens = [getattr(config, key, None) for key in _LEAD_KEYS]
        return [token for token in tokens if isinstance(token, int)][:1]

    def encode(self, image: Processed) -> EmbeddedSpan:
        """The image as an evaluated span that starts at 0. It gives way after each layer."""
        model = self._model
        lead = self.lead if _keeps_positions(model) else []
        tokens = mx.array([lead + image.tokens])
        rows = slice(len(lead) + image.start, len(lead) + image.end)
        forget_notes(model.language_model)
        try:
            found = model.get_input_embeddings(tokens, **self.inputs(image, before=len(lead)))
        except ValueError as error:  # A processor may pass a shape that its tower cannot take.
            raise ImageError(
                f"{self._checkpoint.name} cannot take this image ({files.one_line(error)})"
            ) from error
        positions = _positions(model, found)
        embeddings = found.inputs_embeds[0, rows].astype(self._dtype)
        if self._scale != 1:
            embeddings = embeddings / self._scale
        if positions is not None:
            positions = positions[:, 0, rows]
            positions = (positions - positions.min()).astype(mx.int32)
        layers = found.deepstack_visual_embeds
        if isinstance(layers, mx.array) and layers.ndim == 4:  # [batch, tokens, layers, hidden]
            layers = layers[0, rows].swapaxes(0, 1)
        additions = {} if layers is None else dict(enumerate(layers))
        mx.eval(embeddings, positions, additions)
        axes = () if positions is None else self._axes
        length = image.end - image.start
        return EmbeddedSpan(
            0, length, embeddings, positions=positions, additions=additions, axes=axes
        )

    def inputs(self, image: Processed, before: int = 0, after: int = 0) -> dict[str, Any]:
        """The keywords for mlx-vlm, for a prompt with that much text around the image."""
        inputs = dict(image.inputs)
        for name in inputs.keys() & BY_TOKEN:
            inputs[name] = np.pad(np.reshape(inputs[name], (1, -1)), [(0, 0), (before, after)])
        return dict(tree_map(self._array, inputs))

    def scratch_bytes(self, image: Processed) -> int:
        """An upper bound on the memory that `encode` needs. Safe in any thread."""
        config = self._checkpoint.config["vision_config"]
        width = config.get("embed_dim") or config.get("hidden_size") or 1280
        heads = config.get("num_attention_heads") or config.get("num_heads") or 16
        parts = leaves(image.inputs["pixel_values"])
        pixels = max(map(np.asarray, parts), key=np.size)
        if pixels.ndim <= 3:  # Already cut into patches: (tiles,) patches, values.
            patches = pixels.size // pixels.shape[-1]
            tile = pixels.shape[-2]
        else:
            area = int(np.ravel(config.get("patch_size", 14))[-1]) ** 2
            patches = pixels.size // (3 * area)
            tile = pixels.shape[-2] * pixels.shape[-1] // area
        per_pair = 3 * heads  # Scores, masked scores and weights.
        if self._on_metal and "image_grid_thw" in image.inputs:
            per_pair = 0  # Qwen's towers all reach the fused kernel, and use no mask.
        elif self._on_metal and width // heads in device.FUSED_HEAD_SIZES:
            per_pair = 2
        patches *= len(parts)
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
        if isinstance(self._language.module, Language):  # it takes all three, and knows
            return tuple(range(POSITION_AXES))
        for module in self._model.language_model.modules():
            selector = getattr(module, "position_selector", None)
            if selector is not None:
                return tuple(selector.tolist())
        return ()

    @cached_property
    def _scale(self) -> float:
        """By which mlx-vlm multiplies embeddings early, where our model will do so again."""
        embedding = embedding_of(self._language.module)
        if embedding is None:
            return 1.0
        tokens = mx.array([[41, 97, 58]])
        given = self._model.get_input_embeddings(tokens, None).inputs_embeds
        sizes = [mx.abs(each.astype(mx.float32)).sum() for each in (given, embedding(tokens))]
        return float(sizes[0] / sizes[1])

    @cached_property
    def _model(self) -> Module:
        try:
            with self._held.folder(weights=True) as folder:
                model = lazy_model(folder, embedding_of(self._language.module))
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
            for layer in layers_of(model[name]):
                give_way_after(layer)
        self.tower = tower
        return model.update(tower)


def lazy_model(folder: Path, embedding: Module | None) -> Module:
    """mlx-vlm's whole model, unread, with an embedding that is in memory already."""
    with mlx_vlm("utils") as utils:
        model = utils.load_model(folder, lazy=True)
    for module in model.language_model.modules():
        if embedding is not None and "embed_tokens" in module:
            module.embed_tokens = embedding
    return model


def _keeps_positions(model: Module) -> bool:
    return hasattr(model.language_model, "get_rope_index")


def _positions(model: Module, found: Any) -> mx.array | None:
    """[axes, 1, tokens], if the image's tokens have their own. Some models only note them."""
    positions = found.position_ids
    if positions is None:
        positions = getattr(model.language_model, "_position_ids", None)
    return positions if positions is not None and positions.ndim == 3 else None
