"""DSpark: DFlash with a low-rank bias from the token before."""

from collections.abc import Collection
from typing import Any

import mlx.core as mx

from mlxrt.forward.heads.base import UNLIKELY, Mismatch, Target, Tensors
from mlxrt.forward.heads.dflash import DFlash, settings_of
from mlxrt.models.layers import Layer, nn


class _Markov(Layer):
    def __init__(self, vocab_size: int, rank: int, draft_vocab_size: int) -> None:
        super().__init__()
        self.markov_w1 = nn.Embedding(vocab_size, rank)
        self.markov_w2 = nn.Linear(rank, draft_vocab_size, bias=False)


class DSpark(DFlash):
    name = "DSpark"

    def __init__(self, config: dict[str, Any], target: Target, stored: Collection[str]) -> None:
        super().__init__(config, target, stored)
        settings = settings_of(config)
        kind = settings.get("markov_head_type", "vanilla")
        if kind != "vanilla":
            raise Mismatch(f"its markov_head_type is {kind!r}, and only 'vanilla' is run")
        self.follows_previous = True
        self.drafts_from_root = settings.get("sample_from_anchor", True)
        is_speculators = "speculators_model_type" in settings
        counts_root = settings.get("dspark_bonus_anchor") or (
            is_speculators and not self.drafts_from_root
        )
        self.block_size = settings["block_size"] + (0 if counts_root else 1)
        if is_speculators and not settings.get("sliding_window_non_causal"):
            self.causal = self.causal or all(each.window for each in self.attention)
        self.causal = bool(settings.get("dflash_query_causal", self.causal))

        outputs = settings.get("draft_vocab_size") or target.vocab_size
        self.markov_head = _Markov(target.vocab_size, settings.get("markov_rank", 256), outputs)
        if any(name.endswith("lm_head.weight") for name in stored):
            self.lm_head = nn.Linear(target.hidden_size, outputs, bias=False)
        if outputs != target.vocab_size:
            self.d2t = mx.zeros(outputs, mx.int32)  # what to add to a draft's id, for the target's

    def sanitize(self, tensors: Tensors) -> Tensors:
        """Its own estimate of acceptance is not used: `auto` measures that."""
        unused = ("t2d", "confidence_head.", *(() if "d2t" in self else ("d2t",)))
        own = super().sanitize(tensors)
        return {name: array for name, array in own.items() if not name.startswith(unused)}

    def logits(self, hidden: mx.array) -> Any:
        """Over its own vocabulary, until `logits_after`."""
        return self._capped(self.get("lm_head", self.target.logits)(hidden))

    def logits_after(self, previous: mx.array, hidden: mx.array, logits: mx.array) -> mx.array:
        bias: mx.array = self.markov_head.markov_w2(self.markov_head.markov_w1(previous))
        logits = logits + bias
        if "d2t" not in self:
            return logits
        whole = mx.full((len(logits), self.target.vocab_size), UNLIKELY, logits.dtype)
        whole[:, self.d2t + mx.arange(len(self.d2t))] = logits
        return whole
