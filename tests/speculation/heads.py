"""Tiny trained drafters in their makers' layouts, and mlx-vlm's modules as their reference."""

import json
import shutil
from types import SimpleNamespace

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten, tree_map_with_path
from mlx_lm.utils import load_model
from mlx_vlm.speculative.drafters import (
    dflash2,
    dspark,
    eagle3,
    gemma4_assistant,
    qwen3_5_mtp,
    qwen3_dflash,
)

import mlxrt
from tests.architectures import VOCAB_SIZE, WINDOW, config_for

LAYER = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "rms_norm_eps": 1e-5}
LAYER |= {"hidden_size": 64, "intermediate_size": 128, "vocab_size": VOCAB_SIZE}
LAYER |= {"num_hidden_layers": 1, "max_position_embeddings": 4096}
ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 5000.0}}
DRAFT_IDS = np.arange(3, VOCAB_SIZE, 2)


def randomised(module):
    random = np.random.default_rng(7)

    def draw(path, parameter):
        if not mx.issubdtype(parameter.dtype, mx.floating):
            return parameter
        noise = random.standard_normal(parameter.shape)
        values = 1 + 0.2 * noise if noise.ndim == 1 else noise / np.sqrt(noise.shape[-1])
        # Gemma does not scale its scores, and a chain of sharp attention magnifies rounding.
        return mx.array(values / 4 if "q_norm" in path else values, mx.float32)

    module.update(tree_map_with_path(draw, module.parameters()))
    return dict(tree_flatten(module.parameters()))


def save(folder, config, tensors, format="pt"):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    mx.save_safetensors(folder / "model.safetensors", tensors, {"format": format})
    return folder


def read(folder):
    tensors = mx.load(folder / "model.safetensors")
    mx.eval(tensors)
    return json.loads((folder / "config.json").read_text()), tensors


class Pair:
    """`target` and `draft_model` are for `mlxrt.load`. `expected` gives the logits of a draft."""

    def __init__(self, target):
        self.target, self.draft_model = target, None
        self.model = load_model(target)[0]
        self.language = getattr(self.model, "language_model", self.model)
        self.trunk = self.language.model
        self._results = []

        def spy(layer, *args, **kwargs):
            self._results.append(super(type(layer), layer).__call__(*args, **kwargs))
            return self._results[-1]

        for layer in self.model.layers:
            layer.__class__ = type("Spied", (type(layer),), {"__call__": spy})

    def outputs(self, tokens):
        """What each of the stock model's layers returns for all but the last token."""
        self._results.clear()
        self.model(mx.array([tokens[:-1]]))
        return list(self._results)

    def chained(self, tokens, draft, hidden, logits_of):
        """Each token goes in with the state before it, and each guess with the last output."""
        self.module._cache, self.module._next_position, logits = self.module.make_cache(), 1, []
        for fed in (tokens[1:], *([token] for token in draft[:-1])):
            hidden = self.module._forward_tokens(mx.array([fed]), hidden, mx.int32)[:, -1:]
            logits.append(logits_of(hidden)[0])
        return np.array(mx.concatenate(logits))


class Eagle(Pair):
    def __init__(self, target, folder, flat=False):
        super().__init__(target)
        inputs = [2, 2, 1] if flat else [1, 2, 1]  # the first is the default for four layers
        config = {"speculators_model_type": "eagle3", "draft_vocab_size": len(DRAFT_IDS)}
        config |= {"transformer_layer_config": LAYER | ROPE, "norm_before_residual": not flat}
        config |= {"eagle_aux_hidden_state_layer_ids": inputs, "norm_before_fc": not flat}
        self.module = eagle3.Model(eagle3.ModelConfig.from_dict(config))
        tensors = randomised(self.module)
        tensors["d2t"] = mx.array(DRAFT_IDS - np.arange(len(DRAFT_IDS)), mx.int64)
        tensors["t2d"] = mx.array(np.isin(np.arange(VOCAB_SIZE), DRAFT_IDS))
        self.module.embed_tokens = self.trunk.embed_tokens
        tensors["embed_tokens.weight"] = self.module.embed_tokens.weight
        if flat:
            config = {"architectures": ["LlamaForCausalLMEagle3"], "model_type": "llama", **LAYER}
            config |= {"rope_theta": 5000.0, "draft_vocab_size": len(DRAFT_IDS)}
            del tensors["embed_tokens.weight"]
            tensors = {name.replace("layers.0", "midlayer"): t for name, t in tensors.items()}
        self.draft_model = save(folder, config, tensors)

    def expected(self, tokens, draft):
        outputs = self.outputs(tokens)
        hidden = mx.concatenate([outputs[i] for i in self.module.config.capture_layer_ids], -1)
        logits = np.full((len(draft), VOCAB_SIZE), -np.inf)
        logits[:, DRAFT_IDS] = self.chained(tokens, draft, hidden, self.module._logits)
        return logits


class MTP(Pair):
    """`place` is "inside" the target's file, "beside" it, or a converted "folder"."""

    def __init__(self, target, folder, place):
        super().__init__(target)
        config, own = read(target)
        args = self.language.args
        rope = {"rope_theta": args.rope_theta, "partial_rotary_factor": args.partial_rotary_factor}
        rope |= {"type": "default", "mrope_section": [args.head_dim // 4, 0, 0]}
        text = {**vars(args), "rope_parameters": rope, "mtp_num_hidden_layers": 1}
        head_config = {"model_type": "qwen3_5_mtp", "text_config": text}
        self.module = qwen3_5_mtp.Model(qwen3_5_mtp.ModelConfig.from_dict(head_config))
        tensors = randomised(self.module)
        if place == "folder":
            nn.quantize(self.module, 32, 4)
            tensors = dict(tree_flatten(self.module.parameters()))
            head_config["quantization"] = {"group_size": 32, "bits": 4}
            self.draft_model = save(folder, head_config, tensors, "mlx")
        else:
            is_next = config["model_type"] == "qwen3_next"
            original = as_published({f"mtp.{n}": t for n, t in tensors.items()}, is_next)
            self.target = shutil.copytree(target, folder)
            if place == "inside":
                config["norm_topk_prob"] = args.norm_topk_prob
                save(folder, config, as_published(own, is_next) | original)
            else:
                mx.save_safetensors(folder / "mtp.safetensors", original, {"format": "pt"})
        self.module.bind(self.language)

    def expected(self, tokens, draft):
        hidden = self.trunk.norm(self.outputs(tokens)[-1])
        return self.chained(tokens, draft, hidden, self.module._lm_head_fn)


def as_published(tensors, is_next):
    """Undo a conversion to MLX, for Qwen3-Next or for Qwen3.5."""
    result = {}
    for name, array in tensors.items():
        mlp, is_expert, projection = name.partition("switch_mlp.")
        if is_expert and is_next:
            result |= {f"{mlp}experts.{i}.{projection}": each for i, each in enumerate(array)}
        elif projection == "down_proj.weight":
            halves = [tensors[f"{mlp}switch_mlp.{half}_proj.weight"] for half in ("gate", "up")]
            result[f"{mlp}experts.gate_up_proj"] = mx.concatenate(halves, -2)
            result[f"{mlp}experts.down_proj"] = array
        elif "conv1d" in name:
            result[name] = array.moveaxis(1, 2)
        elif not is_expert:
            result[name] = array - 1 if "norm" in name and "linear_attn" not in name else array
    return result


class DFlash(Pair):
    def __init__(self, target, folder, sliding=False):
        super().__init__(target)
        config = {"architectures": ["DFlashDraftModel"], "model_type": "qwen3", **LAYER, **ROPE}
        config |= {"num_hidden_layers": 2, "block_size": 6, "num_target_layers": 2}
        config["dflash_config"] = {"mask_token_id": 500, "target_layer_ids": [0, 1]}
        if sliding:
            config |= {"layer_types": ["sliding_attention", "full_attention"]}
            config |= {"sliding_window": WINDOW}
            config["dflash_config"]["causal"] = True
        self.module = qwen3_dflash.Model(qwen3_dflash.ModelConfig.from_dict(config))
        self.draft_model = save(folder, config, randomised(self.module))
        self.module.bind(self.language)

    def expected(self, tokens, draft):
        block = mx.array([[tokens[-1], *[500] * len(draft)]])
        hidden = mx.concatenate(self.outputs(tokens), -1)
        return np.array(self.module(block, hidden, self.module.make_cache())[0, 1:])


class DFlash2(Pair):
    def __init__(self, target, folder):
        super().__init__(target)
        config = {"architectures": ["DFlash2DraftModel"], "model_type": "qwen3", **LAYER, **ROPE}
        config |= {"num_hidden_layers": 2, "no_rope_layers": [1]}
        own = {"block_size": 6, "mask_token_id": 500, "target_layer_ids": [0, 1]}
        own |= {"conv_kernel_size": 2, "conv_group_size": 16, "output_multiplier": 0.7}
        own |= {"selector_rank": 8, "selector_top_k": 16, "input_embedding_scale": 1.5}
        config["dflash_config"] = own
        self.module = dflash2.Model(dflash2.ModelConfig.from_dict(config))
        tensors = randomised(self.module)
        tensors = {name.replace("codebook.weight", "codebook"): x for name, x in tensors.items()}
        self.draft_model = save(folder, config, tensors)
        qwen3_dflash.Model.bind(self.module, self.language)

    def expected(self, tokens, draft):
        """Its own loop, with a sampler that notes the scores and follows the draft."""
        block = mx.array([[tokens[-1], *[500] * len(draft)]])
        context = mx.concatenate(self.outputs(tokens), -1)
        hidden = self.module._hidden(block, context, self.module.make_cache())[:, 1:]
        plain = self.module._logits(hidden)
        best = np.array(mx.argpartition(plain, -16, axis=-1)[0, :, -16:])
        logits = np.full((len(draft), VOCAB_SIZE), -np.inf)
        for at, previous in enumerate((tokens[-1], *draft[:-1])):

            def note(scores, at=at):
                logits[at, best[at]] = scores[0]
                return mx.array([0])

            sampler = SimpleNamespace(sample_proposal=note)
            rows = hidden[:, at : at + 1], plain[:, at : at + 1]
            self.module.candidate_selector.select(*rows, mx.array([previous]), sampler)
        return logits


class DSpark(Pair):
    def __init__(self, target, folder, speculators=False):
        super().__init__(target)
        own = {"block_size": 5, "mask_token_id": 500, "markov_rank": 8}
        if speculators:
            config = {"speculators_model_type": "dspark", "transformer_layer_config": LAYER | ROPE}
            config |= {"aux_hidden_state_layer_ids": [0, 1], "draft_vocab_size": len(DRAFT_IDS)}
            config |= own | {"sample_from_anchor": False}
        else:
            config = {"architectures": ["Qwen3DSparkModel"], "model_type": "qwen3", **LAYER, **ROPE}
            config |= own | {"target_layer_ids": [0, 1], "enable_confidence_head": True}
            config["rope_is_neox_style"] = False
        self.module = dspark.Model(dspark.ModelConfig.from_dict(config))
        self._ids = DRAFT_IDS if speculators else np.arange(VOCAB_SIZE)
        if speculators:
            self.module.d2t = mx.array(DRAFT_IDS - np.arange(len(DRAFT_IDS)), mx.int64)
        self.draft_model = save(folder, config, randomised(self.module))
        self.module.validate_target_compatibility = id  # it wants one of mlx-vlm's models
        self.module.bind(self.language)

    def expected(self, tokens, draft):
        logits = np.full((len(draft), VOCAB_SIZE), -np.inf)
        steps = iter(enumerate(draft))

        def follow(scores):
            at, token = next(steps)
            logits[at, self._ids] = scores[0]
            return mx.array([token])

        context = mx.concatenate(self.outputs(tokens), -1)
        self.module.d2t = None  # the draft has the target's ids already
        cache = self.module.make_cache()
        self.module.draft_block(tokens[-1], context, cache, len(draft) + 1, follow)
        return logits


class Assistant(Pair):
    def __init__(self, target, folder, clustered=False):
        super().__init__(target)
        text = config_for("gemma4_text", hidden_size=32, hidden_size_per_layer_input=0)
        text |= {"num_hidden_layers": 2, "num_kv_shared_layers": 2, "use_double_wide_mlp": False}
        text["layer_types"] = text["layer_types"][:2]
        text["rope_parameters"] = self.language.args.rope_parameters
        config = {"model_type": "gemma4_assistant", "backbone_hidden_size": 64, "text_config": text}
        config |= {"use_ordered_embeddings": clustered, "num_centroids": 16}
        config |= {"centroid_intermediate_top_k": 6}
        self.module = gemma4_assistant.Model(gemma4_assistant.ModelConfig.from_dict(config))
        if clustered:
            order = np.random.default_rng(0).permutation(VOCAB_SIZE)
            self.module.masked_embedding.token_ordering = mx.array(order, mx.int64)
        self.draft_model = save(folder, config, randomised(self.module))
        self.module.bind(self.language)
        self._clustered = clustered

    def expected(self, tokens, draft):
        *_, sliding, full = self.outputs(tokens)
        shared = {"sliding_attention": [part[:, :, -WINDOW:] for part in sliding[1]]}
        shared["full_attention"] = full[1]
        hidden, logits = self.trunk.norm(full[0]), []
        # The position is that of the last token, as in transformers.
        self.module._kv_valid_len, position = None, mx.array([[len(tokens) - 1]])
        self.module.config.text_config.sliding_window = len(tokens) + 1
        for token in (tokens[-1], *draft[:-1]):
            embedded = self.trunk.embed_tokens(mx.array([[token]])) * self.trunk.embed_scale
            both = mx.concatenate([embedded, hidden[:, -1:]], -1)
            hidden, row = self.module(both, shared, position)
            logits.append(mx.where((row == row.min()) & self._clustered, -mx.inf, row)[0])
        return np.array(mx.concatenate(logits))


PAIRS = {
    "mtp inside next": (MTP, "qwen3_next", {"place": "inside"}),
    "mtp beside experts": (MTP, "qwen3_5_moe", {"place": "beside"}),
    "mtp 4-bit folder": (MTP, "qwen3_5", {"place": "folder"}),
    "dflash": (DFlash, "qwen3", {}),
    "dflash sliding on hybrid": (DFlash, "qwen3_5", {"sliding": True}),
    "dflash2": (DFlash2, "qwen3_5", {}),
    "dspark": (DSpark, "qwen3", {}),
    "dspark of speculators": (DSpark, "qwen3", {"speculators": True}),
    "assistant": (Assistant, "gemma4_text", {}),
    "assistant clustered": (Assistant, "gemma4_text", {"clustered": True}),
    "eagle": (Eagle, "llama", {}),
    "eagle flat on split": (Eagle, "gemma2", {"flat": True}),
}
KINDS = ["mtp beside experts", "dflash", "assistant clustered", "eagle"]


def load(pair, **options):
    return mlxrt.load(pair.target, **{"draft_model": pair.draft_model, **options})
