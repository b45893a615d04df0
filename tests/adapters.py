"""Random adapters in mlx-lm's format, and stock mlx-lm models that run one alone."""

import json

import mlx.core as mx
import mlx_lm
import numpy as np
from mlx.utils import tree_flatten
from mlx_lm.generate import generate_step
from mlx_lm.tuner.utils import linear_to_lora_layers


def train(model, folder, rank, keys=None, layers=0):
    """Give `model` a random adapter, and save that in `folder`. Returns `model`."""
    settings = {"rank": rank, "scale": 2.0, "dropout": 0.0, "keys": keys}
    linear_to_lora_layers(model, layers, settings)
    random = np.random.default_rng(rank)
    trained = {
        name: mx.array(random.normal(0, 0.08, array.shape).astype(np.float32))
        for name, array in tree_flatten(model.parameters())
        if ".lora_" in name
    }
    folder.mkdir(exist_ok=True)
    mx.save_safetensors(str(folder / "adapters.safetensors"), trained)
    config = {"num_layers": layers, "lora_parameters": settings}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return model.load_weights(list(trained.items()), strict=False).eval()


def write_adapters(checkpoint, folder):
    """Two adapters of different ranks, and the stock model for each name and for None."""
    models = {name: mlx_lm.load(str(checkpoint))[0] for name in (None, "sql", "Poet")}
    train(models["sql"], folder / "sql", 8)
    train(models["Poet"], folder / "Poet", 16, ["self_attn.q_proj", "self_attn.v_proj"])
    return {name: folder / name for name in models if name}, models


def greedy(model, prompt, count=8):
    steps = generate_step(mx.array(prompt), model, max_tokens=count)
    return [int(token) for token, _ in steps]
