"""How much memory a pass may need beyond the weights and the store."""

from collections.abc import Sequence

import mlx.core as mx

from mlxrt.forward.attention.attend import LONGEST_PRODUCT_QUERY
from mlxrt.forward.patching.hooks import Packing
from mlxrt.forward.structure import ModelStructure
from mlxrt.kv.layout import KVLayout
from mlxrt.system.device import FUSED_HEAD_SIZES

# MLX runs this far ahead of a recurrence, so this many of its steps can be alive together.
_LIVE_STATES = 32
# Mamba-2 relates each token to every other in a block of this many, in about 16 float32 arrays.
_SCAN_BLOCK = 256


class Scratch:
    """Coefficients in bytes, worked out once: the bound is asked for often, from any thread."""

    def __init__(self, structure: ModelStructure, packing: Packing, layout: KVLayout) -> None:
        item_bytes = structure.dtype.size
        is_routed = packing.tier in ("routed", "hybrid")
        widths = [part.width for layer in layout.layers for part in layer.plain]
        plain_cell_bytes = [
            sum(part.heads * part.width * part.dtype.size for part in layer.plain)
            for layer in layout.layers
        ]

        activations = (8 * structure.widest + 32 * structure.hidden_size) * item_bytes
        waiting_for_rings = sum(plain_cell_bytes[index] for index in layout.rings)
        logits = 3 * structure.vocab_size * item_bytes
        self._per_token = activations + waiting_for_rings
        self._per_logit_row = 0
        if packing.slabs:
            self._per_logit_row = logits
        else:  # an untouched model makes logits for every token
            self._per_token += logits

        has_fused_size = len(set(widths)) == 1 and widths[0] in FUSED_HEAD_SIZES
        is_fused = mx.default_device() == mx.gpu and is_routed and has_fused_size
        if not (widths or layout.state_bytes_per_token):
            self._per_score = 0
        elif is_fused:  # it builds only masks
            self._per_score = 4
        else:  # scores, masked scores and weights too
            self._per_score = 4 + 4 * structure.heads * item_bytes

        # Latent and quantised keys are expanded in full, a layer at a time.
        self._per_key = 0
        if not (is_routed or structure.is_made_for_packing):
            self._per_key += 2 * structure.heads * 256 * item_bytes
        if any(layer.bits for layer in layout.layers):
            self._per_key += 2 * max(plain_cell_bytes)

        # Products keep their scores in float32, and take a layer's shared keys in it.
        uncounted_bytes = 4 if is_fused else 4 - item_bytes
        self._per_shared_score = 4 * structure.heads * uncounted_bytes
        self._per_shared_key = 2 * layout.widest_cell if item_bytes < 4 else 0
        self._per_joined_key = 2 * layout.widest_cell  # MLX starts on the next layer meanwhile
        self._per_scan_pair = 16 * 4 * structure.scan_heads
        self._layer_state = layout.state_bytes // max(len(layout.blank_state), 1)

    def bytes_for(self, tokens: int, logit_rows: int, context: int) -> int:
        return (
            tokens * (self._per_token + context * self._per_score)
            + tokens * min(tokens, _SCAN_BLOCK) * self._per_scan_pair
            + logit_rows * self._per_logit_row
            + context * self._per_key
            + 4 * min(tokens, _LIVE_STATES) * self._layer_state
        )

    def bytes_for_sharing(self, tokens: int, lengths: Sequence[int]) -> int:
        """More, for sessions on a shared prefix: a short segment's scores, a long one's keys."""
        scores = min(tokens, LONGEST_PRODUCT_QUERY * len(lengths)) * self._per_shared_score
        joins = min(tokens // (LONGEST_PRODUCT_QUERY + 1), len(lengths))
        per_key = scores + joins * self._per_joined_key + self._per_shared_key
        return per_key * max(lengths, default=0)
