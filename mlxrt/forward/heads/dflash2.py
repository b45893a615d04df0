"""DFlash2: DFlash with convolutions along the block, and a choice that follows the token before."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np

from mlxrt.forward.heads.base import UNLIKELY, Target, Tensors
from mlxrt.forward.heads.dflash import DFlash, settings_of
from mlxrt.models.layers import Layer, nn


class _Convolution(Layer):
    """Causal, before a block and after it. Each row's kernels depend on the row."""

    def __init__(self, size: int, taps: int, group_size: int) -> None:
        super().__init__()
        self.base_kernel = mx.zeros((2, taps, size))
        self.kernel_projection = nn.Linear(size, 2 * taps * size // group_size, bias=False)
        self._group_size = group_size

    def around(
        self, block: Callable[[mx.array], mx.array], x: mx.array, places: np.ndarray
    ) -> mx.array:
        taps = self.base_kernel.shape[1]
        own = self.kernel_projection(x).reshape(len(x), 2, taps, -1)
        kernels = self.base_kernel + mx.repeat(own, self._group_size, axis=-1)
        back = np.arange(taps)
        earlier = mx.array(np.maximum(np.arange(len(x))[:, None] - back, 0))
        is_own_block = mx.array((places[:, None] >= back).tolist())[..., None]

        def convolve(rows: mx.array, kernel: mx.array) -> mx.array:
            return mx.where(is_own_block, kernel * rows[:, 0][earlier], 0).sum(1, keepdims=True)

        return convolve(block(convolve(x, kernels[:, 0])), kernels[:, 1])


class _Selector(Layer):
    def __init__(self, vocab_size: int, size: int, rank: int) -> None:
        super().__init__()
        self.predecessor_codebook = nn.Embedding(vocab_size, rank)
        self.successor_codebook = nn.Embedding(vocab_size, rank)
        self.hidden_projection = nn.Linear(size, rank, bias=False)


class DFlash2(DFlash):
    name = "DFlash2"

    def __init__(self, config: dict[str, Any], target: Target, stored: Collection[str]) -> None:
        super().__init__(config, target, stored)
        settings = settings_of(config)
        size = target.hidden_size
        shape = (size, settings["conv_kernel_size"], settings["conv_group_size"])
        for index, layer in enumerate(self.layers):
            layer.attention_conv = _Convolution(*shape)
            layer.mlp_conv = _Convolution(*shape)
            if index in settings.get("no_rope_layers", ()):
                layer.self_attn.rope = lambda x, offset: x
        self.candidate_selector = _Selector(target.vocab_size, size, settings["selector_rank"])
        self.follows_previous = True
        self._candidates = settings["selector_top_k"]
        self._input_scale = settings.get("input_embedding_scale", 1.0)
        self._output_scale = settings.get("output_multiplier", 1.0)

    def sanitize(self, tensors: Tensors) -> Tensors:
        return {
            f"{name}.weight" if name.endswith("_codebook") else name: array
            for name, array in super().sanitize(tensors).items()
        }

    def __call__(self, tokens: mx.array, features: Any, caches: Sequence[Any]) -> tuple[Any, Any]:
        x = self.get("embed_tokens", self.target.embed)(tokens) * self._input_scale
        for layer, own, cache in zip(self.layers, self.attention, caches, strict=True):
            mask = cache.make_mask(1, window_size=own.window)
            attend = partial(layer.self_attn, mask=mask, cache=cache)
            x = x + layer.attention_conv.around(attend, layer.input_layernorm(x), features)
            x = x + layer.mlp_conv.around(layer.mlp, layer.post_attention_layernorm(x), features)
        return self.norm(x), None

    def logits(self, hidden: mx.array) -> Any:
        return self._capped(self.target.logits(hidden) * self._output_scale)

    def logits_after(self, previous: mx.array, hidden: mx.array, logits: mx.array) -> mx.array:
        """It scores only the best few. As logits over the vocabulary, they suit any sampler."""
        selector = self.candidate_selector
        best = mx.argpartition(logits, -self._candidates, axis=-1)[:, -self._candidates :]
        query = selector.predecessor_codebook(previous) * selector.hidden_projection(hidden)
        bonus = (selector.successor_codebook(best) @ query[..., None])[..., 0]
        scores = mx.take_along_axis(logits, best, axis=-1) + bonus
        return mx.put_along_axis(mx.full(logits.shape, UNLIKELY, scores.dtype), best, scores, -1)
