"""Checkpoints as transformers saves them, with its logits, for tests that have no torch.

A record holds a config, the names and shapes of the tensors, and a few logits. The weights are
drawn again from their names. `python tools/oracle.py --record` writes the records.
"""

import json
import zlib
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from tests import tiny

FILE = Path(__file__).parents[1] / "fixtures" / "transformers-logits.jsonl"
BEAMS = FILE.with_name("transformers-beams.json")
TOKENS = np.random.default_rng(0).integers(10, 250, 96).tolist()

# A family and a variant of tools/oracle.py, for each fault that it has found.
CASES = [
    "llama/saved",
    "llama/llama3",
    "llama/two-heads",
    "qwen2/yarn",
    "qwen2/sparse",
    "qwen2/window",
    "mistral/saved",
    "mixtral/yarn",
    "gemma/saved",
    "gemma2/saved",
    "gemma3/linear",
    "gemma4_text/saved",
    "gpt_oss/yarn-tuned",
    "gpt2/saved",
    "gpt_neox/saved",
    "glm/saved",
    "glm4/head",
    "phi3/longrope",
    "smollm3/yarn",
    "exaone4/saved",
    "jamba/saved",
    "ernie4_5_moe/saved",
    "granitemoehybrid/saved",
    "qwen3_5_moe/saved",
    "deepseek_v2/saved",
    "qwen3_5_text/saved",
    "glm_moe_dsa/shared-index",
    "qwen4/saved",
    "qwen4_moe_text/saved",
    "qwen4_exp/yarn",
]


def read():
    return {record["case"]: record for record in map(json.loads, FILE.read_text().splitlines())}


def write_checkpoint(folder, record):
    tensors = {}
    for name, shape in record["shapes"].items():
        noise = np.random.default_rng(zlib.crc32(name.encode())).standard_normal(shape, np.float32)
        if len(shape) < 2 or "bias" in name:
            tensors[name] = np.asarray(0.1 * noise + ("norm" in name or "ln_" in name), np.float32)
        else:
            tensors[name] = noise / max(shape[-1], 16) ** 0.5
    tensors |= {name: np.array(x, np.int64) for name, x in record.get("integers", {}).items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(record["config"]))
    tiny.write_tokenizer(folder)
    return folder
