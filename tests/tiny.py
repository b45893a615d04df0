"""Tiny random checkpoints that the real loader loads.

Greedy output is varied printable text that depends on the context. It all but never holds an end
token, a lone byte or an id beyond the tokenizer: use `logit_bias` to ask for those.
"""

import functools
import importlib
import json
import zlib
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten, tree_map_with_path
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.architectures import CONTEXT, DIFFERENCES, VOCAB_SIZE, config_for

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOL_360M = "HuggingFaceTB/SmolLM2-360M-Instruct"
SMOL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
GPT2 = "openai-community/gpt2"

ARCHITECTURES = sorted(DIFFERENCES, key=str.lower)
GROUP_SIZE = 32

SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
END_OF_TEXT, TURN_START, TURN_END = range(3)
WORDS = """the and that this with you for not are was have what why how when one two three four red
green blue sky sun rain cat dog bird tree road house water light small large day night name time
hello world user system assistant is it in of to on"""

CHAT_TEMPLATE = """\
{%- if tools -%}
{{ '<|im_start|>system\\n<tools>\\n' }}
{%- for tool in tools %}{{ tool | tojson }}{{ '\\n' }}{% endfor -%}
{{ '</tools>\\nCall one like this:\\n<tool_call>\\n' }}
{{- '{"name": NAME, "arguments": ARGUMENTS}\\n</tool_call><|im_end|>\\n' }}
{%- endif -%}
{%- for message in messages -%}
{{ '<|im_start|>' + message.role + '\\n' + (message.content or '') }}
{%- for tool_call in message.tool_calls or [] -%}
{{ '<tool_call>\\n{"name": "' + tool_call.function.name + '", "arguments": ' }}
{{- tool_call.function.arguments | tojson }}{{ '}\\n</tool_call>' }}
{%- endfor -%}
{{ '<|im_end|>\\n' }}
{%- endfor -%}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif -%}
"""


def build_model(architecture="llama", *, dtype="float32", bits=None, seed=0, **config_overrides):
    """The in-memory mlx-lm model that `write_checkpoint` saves."""
    module = importlib.import_module(f"mlx_lm.models.{architecture}")
    config = json.loads(json.dumps(config_for(architecture, **config_overrides)))
    model = module.Model(module.ModelArgs.from_dict(config))
    may_cast = getattr(model, "cast_predicate", lambda path: True)

    def randomised(path, parameter):
        if not mx.issubdtype(parameter.dtype, mx.floating):
            return parameter
        random = np.random.default_rng([seed, zlib.crc32(path.encode())])
        values = mx.array(_draw(path, parameter.shape, random), mx.float32)
        return values.astype(getattr(mx, dtype)) if may_cast(path) else values

    model.update(tree_map_with_path(randomised, model.parameters()))
    if bits:
        nn.quantize(
            model, GROUP_SIZE, bits, class_predicate=functools.partial(_can_quantise, model)
        )
    model.eval()
    mx.eval(model.parameters())
    return model


def write_checkpoint(
    folder, architecture="llama", *, dtype="float32", bits=None, seed=0, **config_overrides
):
    """Write config, weights, tokenizer and chat template into `folder`, and return it."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    model = build_model(architecture, dtype=dtype, bits=bits, seed=seed, **config_overrides)
    weights = dict(tree_flatten(model.parameters()))
    mx.save_safetensors(str(folder / "model.safetensors"), weights, {"format": "mlx"})
    config = {"eos_token_id": TURN_END, **config_for(architecture, **config_overrides)}
    if bits:
        config["quantization"] = {"group_size": GROUP_SIZE, "bits": bits}
    (folder / "config.json").write_text(json.dumps(config, indent=1))
    write_tokenizer(folder)
    return folder


def write_tokenizer(folder):
    _tokenizer().save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": SPECIAL_TOKENS[TURN_END],
        "pad_token": SPECIAL_TOKENS[END_OF_TEXT],
        "model_max_length": CONTEXT,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE)


@functools.cache
def _tokenizer():
    pieces = [*SPECIAL_TOKENS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    merges = []
    for word in (f"Ġ{word}" for word in WORDS.split()):
        for end in range(2, len(word) + 1):
            if word[:end] not in pieces:
                pieces.append(word[:end])
                merges.append((word[: end - 1], word[end - 1]))
    tokenizer = Tokenizer(models.BPE({piece: id for id, piece in enumerate(pieces)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    return tokenizer


@functools.cache
def _token_scales():
    """Shrinks the rows of tokens that are not printable text, so that they do not win."""
    texts = (_tokenizer().decode([token]) for token in range(VOCAB_SIZE))
    return np.array([[1 if t and t.isascii() and t.isprintable() else 0.25] for t in texts])


def _draw(path, shape, random):
    noise = random.standard_normal(shape)
    parts = path.split(".")
    if "bias" in parts[-1]:
        return 0.1 * noise
    if parts[-1] in ("A_log", "sinks"):
        return noise - (parts[-1] == "A_log")
    if len(shape) < 2:
        if "norm" in path.lower() or "ln_f" in path:
            in_a_layer = any(part.isdigit() for part in parts)
            if not in_a_layer and "per_layer" not in path:
                # Mixed signs in the last norm keep a tied head from echoing its input, and
                # their size spreads the logits, which makes near ties rare.
                return 3 * np.sign(noise)
        return 1 + 0.2 * noise
    is_kernel = "conv" in path and len(shape) == 3 and 1 in shape[1:]
    weights = noise / np.sqrt(np.prod(shape[1:]) if is_kernel else shape[-1])
    if shape[:-1] == (VOCAB_SIZE,) and not any(part.isdigit() for part in parts):
        return weights * _token_scales()
    # Sharper attention makes each position matter, where a flat one averages them away.
    return 2 * weights if "q_proj" in parts else weights


def _can_quantise(model, path, module):
    if not hasattr(module, "to_quantized") or module.weight.shape[-1] % GROUP_SIZE:
        return False
    predicate = getattr(model, "quant_predicate", None)
    return predicate is None or bool(predicate(path, module))
