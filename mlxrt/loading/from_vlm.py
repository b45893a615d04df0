"""mlx-vlm's language models, for the families that mlx-lm lacks, behind mlx-lm's way of calling."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_lm.models.cache import KVCache

from mlxrt.checkpoints.vlm import mlx_vlm
from mlxrt.loading.corrections import Module, Unsupported
from mlxrt.models.layers import Layer

POSITION_AXES = 3
# What mlx-vlm's models note of one prompt on themselves, for its later tokens.
_NOTES = ("_position_ids", "_rope_deltas")
_TRIAL = ((41, 97, 58, 66, 77), (112, 73, 105, 52, 91))


class Language(Layer):
    """Positions come from the cache, so that none stay on a model that serves many sequences."""

    def __init__(self, inner: Module) -> None:
        super().__init__()
        self.language_model = inner
        self.takes_positions = any(hasattr(inner, note) for note in _NOTES)

    @property
    def layers(self) -> Any:
        inner = self.language_model
        return inner.layers if hasattr(inner, "layers") else inner.model.layers

    @property
    def cast_predicate(self) -> Callable[[str], bool]:
        own = None
        with suppress(AttributeError, TypeError):  # GLM-5's is broken
            own = self.language_model.cast_predicate
        return own or (lambda path: True)

    def make_cache(self) -> list[Any]:
        inner = self.language_model
        if hasattr(inner, "make_cache"):
            return list(inner.make_cache())
        return [KVCache() for _ in self.layers]

    def __call__(self, tokens: mx.array, cache: list[Any] | None = None) -> Any:
        cache = cache or self.make_cache()
        inner = self.language_model
        if not self.takes_positions:
            return _logits(inner(tokens, cache=cache))
        # The model's top level would work the positions out again, from its notes.
        hidden = inner.model(tokens, cache=cache, position_ids=_positions(tokens, cache))
        if "lm_head" in inner:
            return inner.lm_head(hidden)
        return inner.model.embed_tokens.as_linear(hidden)

    def check(self) -> None:
        """Raise unless two sequences, fed in turns, get the logits of mlx-vlm's own single pass.

        That rules out a model that reads ahead, as one for diffusion does, or keeps other notes.
        """
        caches = [self.make_cache() for _ in _TRIAL]
        ours: list[list[mx.array]] = [[] for _ in _TRIAL]
        for start, end in ((0, 3), (3, 4), (4, 5)):
            for tokens, cache, rows in zip(_TRIAL, caches, ours, strict=True):
                rows.append(self(mx.array([tokens[start:end]]), cache)[0])
                mx.eval(rows[-1])
        found = np.array(mx.stack([mx.concatenate(rows) for rows in ours]).astype(mx.float32))
        expected = np.stack([self._as_mlx_vlm_runs(tokens) for tokens in _TRIAL])
        error = spread(found, expected)
        if not error <= 0.25 * spread(expected[0], expected[1]):
            raise Unsupported("a way of writing that is not token by token from a cache")

    def _as_mlx_vlm_runs(self, tokens: tuple[int, ...]) -> np.ndarray:
        forget_notes(self.language_model)
        logits = _logits(self.language_model(mx.array([tokens]), cache=self.make_cache()))
        forget_notes(self.language_model)
        return np.array(logits[0].astype(mx.float32))


def load(folder: Path) -> Language:
    """With its weights unread. Those of a vision tower are let go of."""
    with mlx_vlm("utils") as utils:
        model = utils.load_model(folder, lazy=True)
    inner = getattr(model, "language_model", None)
    if not isinstance(inner, Layer):
        raise Unsupported("no language model that writes text")
    if getattr(model.config, "is_encoder_decoder", False) or hasattr(inner, "generate"):
        raise Unsupported("a decoding loop of its own")
    return Language(inner)


def forget_notes(language_model: Module) -> None:
    for note in _NOTES:
        if hasattr(language_model, note):
            setattr(language_model, note, None)


def _positions(tokens: mx.array, cache: list[Any]) -> mx.array:
    """[axes, rows, tokens]. Our stand-in for a cache knows them, an image's included."""
    leaves = [leaf for each in cache for leaf in getattr(each, "caches", [each])]
    first = next(leaf for leaf in leaves if hasattr(leaf, "update_and_fetch"))
    positions = getattr(first, "positions", None)
    if positions is None:
        positions = first.offset + mx.arange(tokens.shape[1])
    return mx.broadcast_to(positions, (POSITION_AXES, *tokens.shape))


def _logits(output: Any) -> Any:
    return getattr(output, "logits", output)


def spread(a: np.ndarray, b: np.ndarray) -> float:
    with np.errstate(invalid="ignore"):  # a token may be ruled out in both
        return float(np.std(np.where(a == b, 0, a - b), axis=-1).mean())
