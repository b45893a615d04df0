"""Qwen4's norms. Their weights are stored less one."""

import mlx.core as mx

from mlxrt.models.layers import Layer


class Norm(Layer):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight = mx.zeros(width)
        self.eps = eps

    def __call__(self, x: mx.array) -> mx.array:
        return mx.fast.rms_norm(x, 1.0 + self.weight, self.eps)


class StreamNorm(Layer):
    """Each of the streams that lie side by side in the last axis is normalised by itself."""

    def __init__(self, streams: int, width: int, eps: float) -> None:
        super().__init__()
        self.weight = mx.zeros(streams * width)
        self._streams = streams
        self._eps = eps

    def __call__(self, x: mx.array) -> mx.array:
        apart = mx.unflatten(x, -1, (self._streams, -1))
        return mx.fast.rms_norm(apart, None, self._eps).flatten(-2) * (1.0 + self.weight)


class SigmoidGatedNorm(Layer):
    """In place of the linear attention's own, whose gate is SiLU. Its weight is stored whole."""

    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight = mx.ones(width)
        self._eps = eps

    def __call__(self, x: mx.array, gate: mx.array) -> mx.array:
        normed = mx.fast.rms_norm(x, self.weight, self._eps)
        return (normed * mx.sigmoid(gate.astype(mx.float32))).astype(x.dtype)
