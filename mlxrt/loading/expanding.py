"""Turns quantised layers into float32 ones, whose products a CPU does five times as fast."""

import mlx.core as mx
from mlx_lm.models import switch_layers

from mlxrt.loading.corrections import Module
from mlxrt.models.layers import nn

_PLAIN = {
    nn.QuantizedLinear: nn.Linear,
    nn.QuantizedEmbedding: nn.Embedding,
    switch_layers.QuantizedSwitchLinear: switch_layers.SwitchLinear,
}


def expand(model: Module) -> None:
    """In place and lazily. The values are those that the quantised products would use."""
    for module in model.modules():
        if type(module) in _PLAIN and module.get("global_scale") is None:
            scales = module.pop("scales")
            biases = module.pop("biases", None)
            if biases is not None:
                scales = scales.astype(mx.float32)
                biases = biases.astype(mx.float32)
            scheme = (module.group_size, module.bits, module.mode)
            module.weight = mx.dequantize(module.weight, scales, biases, *scheme, dtype=mx.float32)
            object.__setattr__(module, "__class__", _PLAIN[type(module)])
