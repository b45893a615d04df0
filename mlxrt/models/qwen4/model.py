"""The model. Its parameters have the names that mlx-vlm's conversions give them."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx
from mlx_lm.models import qwen3_5
from mlx_lm.models.base import create_attention_mask
from mlx_lm.models.cache import ArraysCache, CacheList, KVCache

from mlxrt.checkpoints.checkpoint import Checkpoint
from mlxrt.models.layers import Layer, nn
from mlxrt.models.qwen4 import weights
from mlxrt.models.qwen4.args import Args
from mlxrt.models.qwen4.attention import Attention
from mlxrt.models.qwen4.ngrams import NGramLayer
from mlxrt.models.qwen4.norms import SigmoidGatedNorm, StreamNorm


class StreamMixer(Layer):
    """Mixes the streams into a block's input, and says how much of its output each gets."""

    def __init__(self, args: Args, *, writes_back: bool = True) -> None:
        super().__init__()
        width = args.hc_count * args.hidden_size
        self._count = args.hc_count
        self.hc_norm = StreamNorm(args.hc_count, args.hidden_size, args.rms_norm_eps)
        self.input_mix_weight_down = nn.Linear(width, args.hc_lowrank, bias=False)
        self.input_mix_weight_up = nn.Linear(args.hc_lowrank, width, bias=False)
        if writes_back:
            self.block_inject_weight = nn.Linear(width, args.hc_count, bias=False)

    def __call__(self, streams: mx.array) -> mx.array:
        return self._mix(self.hc_norm(streams))

    def around(self, block: Callable[[mx.array], mx.array], streams: mx.array) -> mx.array:
        normed = self.hc_norm(streams)
        shares = 2 * mx.sigmoid(self.block_inject_weight(normed)[..., None] / self._count)
        output = block(self._mix(normed))[..., None, :]
        return (self._apart(streams) + output * shares).flatten(-2)

    def _mix(self, normed: mx.array) -> mx.array:
        low_rank = nn.silu(self.input_mix_weight_down(normed) / self._count)
        gates = mx.sigmoid(self.input_mix_weight_up(low_rank))
        return self._apart(gates * normed / self._count).sum(axis=-2)

    def _apart(self, x: mx.array) -> mx.array:
        return mx.unflatten(x, -1, (self._count, -1))


class DecoderLayer(Layer):
    def __init__(self, args: Args, *, is_linear: bool, ngram_index: int | None = None) -> None:
        super().__init__()
        self.is_linear = is_linear
        if is_linear:
            self.linear_attn = qwen3_5.GatedDeltaNet(args)
            if args.output_gate_type == "sigmoid":
                width = args.linear_value_head_dim
                self.linear_attn.norm = SigmoidGatedNorm(width, args.rms_norm_eps)
        else:
            self.self_attn = Attention(args)
        if args.num_experts:
            self.mlp = qwen3_5.SparseMoeBlock(args)
        else:
            self.mlp = qwen3_5.MLP(args.hidden_size, args.intermediate_size)
        if ngram_index is not None:
            self.ple = NGramLayer(args, ngram_index)
        self.attn_hyper_connection = StreamMixer(args)
        self.mlp_hyper_connection = StreamMixer(args)

    def make_cache(self) -> Any:
        if not self.is_linear:
            return CacheList(KVCache(), KVCache(), ArraysCache(1))
        ngrams = [ArraysCache(1), ArraysCache(1)] if "ple" in self else []
        return CacheList(ArraysCache(2), *ngrams)

    def __call__(self, streams: mx.array, tokens: mx.array, mask: Any, cache: Any) -> mx.array:
        if "ple" in self:
            # A mixer that is given a list of caches runs between the compiled stretches.
            embeddings = self.ple.ple_embedding(tokens, CacheList(cache[1]))
            streams = streams + self.ple(streams, embeddings.astype(streams.dtype), cache[2])

        def attend(x: mx.array) -> Any:
            if self.is_linear:
                return self.linear_attn(x, None, cache[0])
            return self.self_attn.mix(x, mask, cache)

        streams = self.attn_hyper_connection.around(attend, streams)
        return self.mlp_hyper_connection.around(self.mlp, streams)


class Trunk(Layer):
    def __init__(self, args: Args) -> None:
        super().__init__()
        self._streams = args.hc_count
        self.embed_tokens = nn.Embedding(args.vocab_size, args.hidden_size)
        ngram_indexes = {number - 1: index for index, number in enumerate(args.ple_layer_ids)}
        self.layers = [
            DecoderLayer(args, is_linear=args.is_linear(at), ngram_index=ngram_indexes.get(at))
            for at in range(args.num_hidden_layers)
        ]
        self.hyper_connection_mixer = StreamMixer(args, writes_back=False)

    def __call__(self, tokens: mx.array, cache: list[Any]) -> mx.array:
        streams = mx.tile(self.embed_tokens(tokens), (1, 1, self._streams))
        pairs = list(zip(self.layers, cache, strict=True))
        first_keys = next((own[0] for layer, own in pairs if not layer.is_linear), None)
        mask = create_attention_mask(streams, first_keys)
        for layer, own in pairs:
            streams = layer(streams, tokens, None if layer.is_linear else mask, own)
        return self.hyper_connection_mixer(streams)


class LanguageModel(Layer):
    def __init__(self, args: Args) -> None:
        super().__init__()
        self.args = args
        self.model = Trunk(args)
        if not args.tie_word_embeddings:
            self.lm_head = nn.Linear(args.hidden_size, args.vocab_size, bias=False)

    def __call__(self, tokens: mx.array, cache: list[Any]) -> Any:
        hidden = self.model(tokens, cache)
        if self.args.tie_word_embeddings:
            return self.model.embed_tokens.as_linear(hidden)
        return self.lm_head(hidden)


class Model(Layer):
    def __init__(self, args: Args) -> None:
        super().__init__()
        self.language_model = LanguageModel(args)

    def __call__(self, tokens: mx.array, cache: list[Any] | None = None) -> Any:
        return self.language_model(tokens, cache or self.make_cache())

    @property
    def layers(self) -> list[DecoderLayer]:
        return self.language_model.model.layers

    def make_cache(self) -> list[Any]:
        return [layer.make_cache() for layer in self.layers]

    def sanitize(self, tensors: dict[str, mx.array]) -> dict[str, mx.array]:
        return weights.renamed(tensors, self.language_model.args)

    def open_tables(self, checkpoint: Checkpoint) -> None:
        for at, layer in enumerate(self.layers):
            if "ple" in layer:
                weights.open_table(layer.ple.ple_embedding, checkpoint, at)

    @property
    def cast_predicate(self) -> Callable[[str], bool]:
        return lambda path: not path.endswith("A_log")
