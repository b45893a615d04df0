"""Embeddings of hashed n-grams, from a table that stays on disk, and the layer that adds them."""

import math
from collections.abc import Iterator
from itertools import count, islice
from typing import Any

import mlx.core as mx
import numpy as np

from mlxrt.models.layers import Layer, nn
from mlxrt.models.qwen4.args import Args
from mlxrt.models.qwen4.norms import StreamNorm
from mlxrt.models.qwen4.table import Table

_MASK = 2**64 - 1


class NGramLookup(Layer):
    """Its state is the last tokens. It reads them on the host, so it is never compiled."""

    table: Table  # from when the checkpoint's files are known

    def __init__(self, args: Args, index: int) -> None:
        super().__init__()
        heads = (args.ngram_size - 1) * args.heads_per_ngram
        primes = _primes_from(args.ngram_vocab_size_base)
        self.width = args.ple_embed_dim // heads
        # A checkpoint may store these three.
        self.layer_multipliers = _multipliers(args, index)
        self.ngram_heads_vocab_sizes = np.array(
            [*islice(primes, index * heads, (index + 1) * heads)]
        )
        self.ngram_heads_offsets = np.cumsum([0, *self.ngram_heads_vocab_sizes[:-1]])
        self._size = args.ngram_size
        self._end_token = np.ravel(args.eos_token_id or 0)[0]

    def __call__(self, tokens: mx.array, cache: Any) -> mx.array:
        state = cache[0]
        earlier = state[0]
        if earlier is None:
            earlier = np.full((len(tokens), self._size - 1), self._end_token)
        history = np.concatenate([np.array(earlier), np.array(tokens)], axis=1).astype(np.int64)
        state[0] = mx.array(history[:, tokens.shape[1] :].astype(np.int32))
        rows = self._rows(history)
        return self.table.read(rows.ravel()).reshape(*tokens.shape, -1)

    def _rows(self, history: np.ndarray) -> np.ndarray:
        """For each new token, a row for each head of each size of n-gram."""
        first = self._size - 1
        hashed = history[:, first:] * self.layer_multipliers[0]
        has_ended = np.zeros(hashed.shape, bool)  # no n-gram reaches back past an end token
        hashes = []
        for back in range(1, self._size):
            tokens = history[:, first - back : -back]
            has_ended |= tokens == self._end_token
            tokens = np.where(has_ended, self._end_token, tokens)
            hashed = hashed ^ (tokens * self.layer_multipliers[back])
            hashes.append(hashed)
        heads_per_size = len(self.ngram_heads_offsets) // len(hashes)
        by_head = np.stack(hashes, axis=-1).repeat(heads_per_size, axis=-1)
        return np.asarray(by_head % self.ngram_heads_vocab_sizes + self.ngram_heads_offsets)


class NGramLayer(Layer):
    """Gates the embeddings into each stream. Its state is that of a dilated convolution."""

    def __init__(self, args: Args, index: int) -> None:
        super().__init__()
        streams = args.hc_count
        width = streams * args.hidden_size
        self._shape = (streams, args.hidden_size)
        self.ple_embedding = NGramLookup(args, index)
        self.key_proj = nn.Linear(args.ple_embed_dim, width, bias=False)
        self.value_proj = nn.Linear(args.ple_embed_dim, args.hidden_size, bias=False)
        self.norm_key = StreamNorm(*self._shape, args.rms_norm_eps)
        self.norm_query = StreamNorm(*self._shape, args.rms_norm_eps)
        self.norm_conv = StreamNorm(*self._shape, args.rms_norm_eps)
        kernel = args.ple_conv_kernel_size
        self._reach = (kernel - 1) * args.ngram_size
        self.conv1d = nn.Conv1d(
            width, width, kernel, dilation=args.ngram_size, groups=width, bias=False
        )

    def __call__(self, streams: mx.array, embeddings: mx.array, cache: Any) -> Any:
        keys = self.norm_key(self.key_proj(embeddings))
        products = mx.unflatten(keys * self.norm_query(streams), -1, self._shape)
        gate = products.sum(axis=-1, keepdims=True) / math.sqrt(self._shape[1])
        gate = mx.sqrt(mx.maximum(mx.abs(gate), 1e-6)) * mx.sign(gate)
        gated = (mx.sigmoid(gate) * self.value_proj(embeddings)[..., None, :]).flatten(-2)

        earlier = cache[0]
        if earlier is None:
            earlier = mx.zeros((len(gated), self._reach, gated.shape[-1]), gated.dtype)
        recent = mx.concatenate([earlier, self.norm_conv(gated)], axis=1)
        cache[0] = mx.contiguous(recent[:, gated.shape[1] :])
        return gated + nn.silu(self.conv1d(recent))


def _primes_from(start: int) -> Iterator[int]:
    for number in count(max(start, 2)):
        if all(number % divisor for divisor in range(2, math.isqrt(number) + 1)):
            yield number


def _multipliers(args: Args, index: int) -> np.ndarray:
    """Odd numbers from SplitMix64, small enough that a product with a token fits 63 bits."""
    bound = max((2**63 - 1) // args.vocab_size // 2, 1)
    state = args.seed + 10007 * index
    multipliers = []
    for _ in range(args.ngram_size):
        state += 0x9E3779B97F4A7C15
        value = (state + 0x9E3779B97F4A7C15) & _MASK
        value = ((value ^ (value >> 30)) * 0xBF58476D1CE4E5B9) & _MASK
        value = ((value ^ (value >> 27)) * 0x94D049BB133111EB) & _MASK
        multipliers.append(2 * ((value ^ (value >> 31)) % bound) + 1)
    return np.array(multipliers, np.int64)
