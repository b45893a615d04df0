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
        size = structure.dtype.size
        plain = [sum(h * w * t.size for h, w, t in leaf.plain) for leaf in layout.leaves]
        widths = [part.width for leaf in layout.leaves for part in leaf.plain]
        logits = 3 * structure.vocab_size * size
        self._per_logit_row = logits if packing.slabs else 0
        self._per_token = (
            (8 * structure.widest + 32 * structure.hidden_size) * size
            + sum(plain[index] for index in layout.rings)  # new keys wait to go into their rings
            + (0 if packing.slabs else logits)
        )
        fused = (
            mx.default_device() == mx.gpu
            and packing.tier in ("routed", "hybrid")
            and len(set(widths)) == 1
            and widths[0] in FUSED_HEAD_SIZES
        )
        # Fused attention builds only masks; otherwise there are scores, masked scores and weights.
        self._per_score = 4 if fused else 4 + 4 * structure.heads * size
        if not (widths or layout.state_bytes_per_token):
            self._per_score = 0
        # Quantised and latent keys are expanded in full, a layer at a time.
        expanded = 0 if packing.tier in ("routed", "hybrid") else structure.heads * 256 * size
        quantised = any(leaf.bits for leaf in layout.leaves)
        self._per_key = 2 * (expanded + quantised * max(plain, default=0))
        # Products keep their scores in float32, and take a layer's shared keys in it.
        self._per_shared_score = 4 * structure.heads * (4 if fused else 4 - size)
        self._per_shared_key = 2 * layout.widest_cell if size < 4 else 0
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
