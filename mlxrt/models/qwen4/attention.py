"""Attention over the best blocks of keys, which a small index picks for each query.

Each token has an index key: the pooled key of the block that would end with it. Every fourth is a
real block's. So all is kept in ordinary caches, which can be cut, forked and saved at any length.
"""

from typing import Any

import mlx.core as mx
import numpy as np
from mlx_lm.models.rope_utils import initialize_rope

from mlxrt.models.layers import Layer, nn
from mlxrt.models.qwen4.args import Args
from mlxrt.models.qwen4.norms import Norm

# Up to this many queries each gather their own keys. So do more, once the context is this many
# budgets long: the gathered keys then take less memory than masked scores would.
_FEW_QUERIES = 8
_LONG_CONTEXT = 16


class Attention(Layer):
    """The projections, which are packed. The layer calls `indexer` and `sparse` between them."""

    def __init__(self, args: Args) -> None:
        super().__init__()
        assert args.head_dim
        self._width = args.head_dim
        query_width = args.num_attention_heads * args.head_dim
        key_width = args.num_key_value_heads * args.head_dim
        self.q_proj = nn.Linear(args.hidden_size, 2 * query_width, args.attention_bias)
        self.k_proj = nn.Linear(args.hidden_size, key_width, args.attention_bias)
        self.v_proj = nn.Linear(args.hidden_size, key_width, args.attention_bias)
        self.o_proj = nn.Linear(query_width, args.hidden_size, args.attention_bias)
        self.q_norm = Norm(args.head_dim, args.rms_norm_eps)
        self.k_norm = Norm(args.head_dim, args.rms_norm_eps)
        rotated = int(args.head_dim * args.partial_rotary_factor)
        self.rope = initialize_rope(
            rotated, args.rope_theta, False, args.rope_scaling, args.max_position_embeddings
        )
        self.indexer = Indexer(args)
        self.sparse = SparseAttention(args)
        # RoPE turns this into a position's cosines and sines.
        self._unit = mx.array([1.0] * (rotated // 2) + [0.0] * (rotated // 2))

    def project(self, x: mx.array, offset: Any) -> tuple[mx.array, mx.array, mx.array, mx.array]:
        """Queries, keys, values, and the output's gate."""
        queries, gate = mx.split(_heads(self.q_proj(x), 2 * self._width), 2, axis=-1)
        queries = self.rope(self.q_norm(queries), offset=offset)
        keys = self.rope(self.k_norm(_heads(self.k_proj(x), self._width)), offset=offset)
        return queries, keys, _heads(self.v_proj(x), self._width), gate

    def mix(self, x: mx.array, mask: Any, cache: Any) -> Any:
        """No `__call__`, so that only the parts which need a session's cache are run for each."""
        offset = cache[0].offset
        queries, keys, values, gate = self.project(x, offset)

        index = _heads(self.indexer.index_qk_proj(x), self.indexer.width)
        index_queries = self.rope(self.indexer.q_layernorm(index[:, :-1]), offset=offset)
        unit = mx.broadcast_to(self._unit, (len(x), 1, x.shape[1], len(self._unit)))
        turn = self.rope(unit.astype(x.dtype), offset=offset)
        index_keys = self.indexer(index[:, -1], turn[:, 0], cache=cache[2])

        own_caches = type(cache)(cache[0], cache[1])
        output = self.sparse(queries, keys, values, index_queries, index_keys, mask, own_caches)
        return self.o_proj(output * mx.sigmoid(gate.swapaxes(1, 2).flatten(-2)))


class Indexer(Layer):
    """Makes the index keys. Its state is the raw keys, and the turns, of a block less one token."""

    def __init__(self, args: Args) -> None:
        super().__init__()
        self.width = args.indexer_head_dim
        self._block = args.indexer_compress_ratio
        outputs = (args.indexer_n_heads + 1) * self.width
        self.index_qk_proj = nn.Linear(args.hidden_size, outputs, bias=False)
        self.q_layernorm = Norm(self.width, args.rms_norm_eps)
        self.k_layernorm = Norm(self.width, args.rms_norm_eps)

    def __call__(self, raw: mx.array, turn: mx.array, cache: Any) -> mx.array:
        rows, length, _ = raw.shape
        new = mx.concatenate([raw, turn], axis=-1)
        earlier = cache[0]
        if earlier is None:
            earlier = mx.zeros((rows, self._block - 1, new.shape[-1]), new.dtype)
        recent = mx.concatenate([earlier, new], axis=1)
        cache[0] = mx.contiguous(recent[:, length:])

        members = [recent[:, at : at + length, : self.width] for at in range(self._block)]
        total = sum((member.astype(mx.float32) for member in members), start=mx.array(0.0))
        pooled = self.k_layernorm((total / self._block).astype(raw.dtype))
        # A block has the position of its first token.
        cos, sin = mx.split(recent[:, :length, self.width :], 2, axis=-1)
        half = cos.shape[-1]
        first, second, plain = mx.split(pooled, [half, 2 * half], axis=-1)
        return mx.concatenate([first * cos - second * sin, second * cos + first * sin, plain], -1)


class SparseAttention(Layer):
    is_made_for_packing = True  # it masks its index for padded rows, and expands no keys

    def __init__(self, args: Args) -> None:
        super().__init__()
        assert args.head_dim
        self._scale = args.head_dim**-0.5
        self._block = args.indexer_compress_ratio
        self._budget = args.indexer_budget

    def __call__(
        self,
        queries: mx.array,
        keys: mx.array,
        values: mx.array,
        index_queries: mx.array,
        index_keys: mx.array,
        mask: Any,
        cache: Any,
    ) -> mx.array:
        keys, values = cache[0].update_and_fetch(keys, values)
        index_keys = index_keys[:, None]
        index_keys, _ = cache[1].update_and_fetch(index_keys, index_keys[..., :0])
        length = queries.shape[2]
        context = keys.shape[2]
        if context < self._budget + self._block:
            output = self._attend(queries, keys, values, mask)
        else:
            chosen, is_real = self._choose(index_queries, index_keys, _seen(mask, length, context))
            if length <= _FEW_QUERIES or context >= _LONG_CONTEXT * self._budget:
                output = self._attend_gathered(queries, keys, values, chosen, is_real)
            else:
                output = self._attend(queries, keys, values, _as_mask(chosen, is_real, context))
        return output.swapaxes(1, 2).flatten(-2)

    def _choose(
        self, queries: mx.array, index_keys: mx.array, seen: mx.array
    ) -> tuple[mx.array, mx.array]:
        """For each query, [rows, length, keys]: which keys, and which of those count."""
        block = self._block
        context = index_keys.shape[2]
        blocks = index_keys[:, :, block - 1 :: block].astype(mx.float32)
        rows, heads, length, width = queries.shape
        folded = queries.astype(mx.float32).reshape(rows, 1, heads * length, width)
        scores = (folded @ blocks.swapaxes(-1, -2)).reshape(rows, heads, length, -1)
        scores = mx.maximum(scores, 0).sum(axis=1)
        whole_blocks = seen // block
        scores = mx.where(mx.arange(scores.shape[-1]) < whole_blocks, scores, -mx.inf)
        count = self._budget // block
        best = mx.argpartition(scores, -count, axis=-1)[..., -count:].astype(mx.int32)

        # The block that is not yet whole is always attended to.
        last = mx.broadcast_to(whole_blocks, (rows, length, 1))
        chosen = mx.concatenate([best, last], axis=-1)[..., None] * block + mx.arange(block)
        limits = mx.concatenate(
            [mx.broadcast_to(last * block, best.shape), mx.broadcast_to(seen, last.shape)], axis=-1
        )
        is_real = chosen < limits[..., None]
        return mx.minimum(chosen, context - 1).flatten(-2), is_real.flatten(-2)

    def _attend_gathered(
        self, queries: mx.array, keys: mx.array, values: mx.array, chosen: mx.array, mask: mx.array
    ) -> mx.array:
        """Each query is a row of its own, with a copy of just its keys."""
        rows, heads, length, width = queries.shape
        owners = np.arange(rows, dtype=np.int32)[:, None, None, None]
        kv_heads = np.arange(keys.shape[1], dtype=np.int32)[:, None]
        where = (mx.array(owners), mx.array(kv_heads), chosen[:, :, None])
        output = self._attend(
            queries.swapaxes(1, 2).reshape(rows * length, heads, 1, width),
            keys[where].flatten(0, 1),
            values[where].flatten(0, 1),
            mask.reshape(rows * length, 1, 1, -1),
        )
        return output.reshape(rows, length, heads, -1).swapaxes(1, 2)

    def _attend(self, queries: mx.array, keys: mx.array, values: mx.array, mask: Any) -> mx.array:
        attention = mx.fast.scaled_dot_product_attention
        return attention(queries, keys, values, scale=self._scale, mask=mask)


def _heads(x: mx.array, width: int) -> mx.array:
    return mx.unflatten(x, -1, (-1, width)).swapaxes(1, 2)


def _seen(mask: Any, length: int, context: int) -> mx.array:
    """How many keys each query may see, [rows, length, 1]. Only decoding rows are padded."""
    if isinstance(mask, mx.array) and length == 1:
        return mask.reshape(-1, 1, context).sum(axis=-1, keepdims=True)
    return mx.array(np.arange(context - length + 1, context + 1, dtype=np.int32)[None, :, None])


def _as_mask(chosen: mx.array, is_real: mx.array, context: int) -> mx.array:
    blank = mx.zeros((*chosen.shape[:2], context + 1), mx.bool_)
    places = mx.where(is_real, chosen, context)  # the others go to a column that is cut off
    return mx.put_along_axis(blank, places, mx.array(True), axis=-1)[:, None, :, :context]
