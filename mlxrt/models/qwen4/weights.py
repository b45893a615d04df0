"""Qwen4's tensors as transformers, mlx-vlm and mlx-lm's forks save them."""

import re

import mlx.core as mx
import numpy as np

from mlxrt.checkpoints.checkpoint import NGRAM_TABLE, Checkpoint
from mlxrt.checkpoints.stored import StoredFiles
from mlxrt.models.experts import as_switch_layers
from mlxrt.models.qwen4.args import Args
from mlxrt.models.qwen4.ngrams import NGramLookup
from mlxrt.models.qwen4.table import Table

Arrays = dict[str, mx.array]

_PREFIX = re.compile(r"(model\.language_model\.|(language_model\.)?model\.)")
_NOT_READ = re.compile(r"(^|\.)(mtp|visual|vision_tower|ple_embedding)\.")
_HASH_CONSTANTS = ("layer_multipliers", "ngram_heads_vocab_sizes", "ngram_heads_offsets")
_STORED_LESS_ONE = re.compile(r"\.([qk]_(layer)?norm|hc_norm|norm_(key|query|conv))\.weight$")


def renamed(tensors: Arrays, args: Args) -> Arrays:
    arrays = {}
    for name, array in tensors.items():
        if _NOT_READ.search(name):
            continue
        if name.endswith("conv1d.weight") and array.shape[-1] != 1:
            array = array.moveaxis(2, 1)
        name = _PREFIX.sub("model.", name, count=1) if _PREFIX.match(name) else name
        arrays["language_model." + name.removeprefix("language_model.")] = array
    if args.tie_word_embeddings:
        arrays = {name: array for name, array in arrays.items() if ".lm_head." not in name}
    is_folded = not any(".block_inject_weight." in name for name in arrays)
    return as_switch_layers(_unfolded(arrays, args) if is_folded else arrays)


def _unfolded(arrays: Arrays, args: Args) -> Arrays:
    """mlx-lm's forks add the one to each norm, and join the two products of a stream mixer."""
    unfolded = {}
    for name, array in arrays.items():
        if _STORED_LESS_ONE.search(name):
            array = array.astype(mx.float32) - 1
        elif "_hyper_connection.input_mix_weight_down." in name:
            array, inject = map(mx.contiguous, mx.split(array, [args.hc_lowrank]))
            unfolded[name.replace("input_mix_weight_down", "block_inject_weight")] = inject
        unfolded[name] = array
    return unfolded


def open_table(lookup: NGramLookup, checkpoint: Checkpoint, layer: int) -> None:
    files = StoredFiles(checkpoint)
    owner = f".layers.{layer}.ple.ple_embedding."
    names = [name for name in checkpoint.tensors if owner in name and "mtp." not in name]
    for name in names:
        constant = name.partition(owner)[2]
        if constant in _HASH_CONSTANTS:
            stored = mx.load(str(checkpoint.tensors[name].file))
            assert isinstance(stored, dict)
            setattr(lookup, constant, np.array(stored[name]).astype(np.int64))
    parts = {name.partition(NGRAM_TABLE)[2]: files[name] for name in names if NGRAM_TABLE in name}
    rows = int(lookup.ngram_heads_offsets[-1] + lookup.ngram_heads_vocab_sizes[-1])
    lookup.table = Table(files, parts, lookup.width, rows)
