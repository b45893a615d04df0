"""Takes the routed experts out of a model whose weights are still unread."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten, tree_unflatten
from mlx_lm.models import switch_layers

from mlxrt.checkpoints.checkpoint import Checkpoint
from mlxrt.errors import LoadError
from mlxrt.experts.pool import ExpertLayer, ExpertPool
from mlxrt.experts.slots import Arrays, Part, Slots
from mlxrt.experts.sources import Finder
from mlxrt.models.layers import Layer

_BLOCKS = (switch_layers.SwitchGLU, switch_layers.SwitchMLP)
_PROJECTIONS = (switch_layers.SwitchLinear, switch_layers.QuantizedSwitchLinear)
_ROUTERS = ("gate", "router")


class StreamedExperts(Layer):
    """Stands for one of mlx-lm's layers of experts. A call waits for the device."""

    def __init__(self, pool: ExpertPool, index: int, inner_width: int) -> None:
        super().__init__()
        self.inner_width = inner_width
        self._pool = pool
        self._index = index

    def __call__(self, x: mx.array, choices: mx.array) -> mx.array:
        if self._pool.is_open:
            return self._pool.run(self._index, x, choices)
        return mx.broadcast_to(x[..., None, :], (*choices.shape, x.shape[-1]))


def stream_experts(model: Any, checkpoint: Checkpoint, cast: Callable[[Any], Any]) -> ExpertPool:
    """`cast` gives parameters the dtypes that they will run in."""
    modules = dict(model.named_modules())
    paths = sorted((path for path in modules if type(modules[path]) in _BLOCKS), key=_in_order)
    if not paths:
        raise _refusal(checkpoint, f"the {checkpoint.architecture} model has its own kind of them")
    finder = Finder(checkpoint)
    formats: dict[str, Slots] = {}
    layers = []
    widths = []
    for path in paths:
        block = modules[path]
        projections = [part for part in block.values() if "weight" in part]
        widths.append(max((part.output_dims for part in projections), default=0))
        parameters = _take_parameters(block, checkpoint, path)
        final = {name: cast({name: array})[name] for name, array in parameters.items()}
        parts = {name: Part(x.shape[1:], x.dtype, x.nbytes // len(x)) for name, x in final.items()}
        per_layer = len(next(iter(final.values())))
        del final  # it would keep what the finder reads
        sources = {}
        for name, part in parts.items():
            source = finder.find(f"{path}.{name}", parameters.pop(name))
            if source is None:
                raise _refusal(checkpoint, f"{path}.{name} is not stored as it is run")
            source.dtype = part.dtype
            sources[name] = source
        slots = formats.setdefault(repr((per_layer, parts)), Slots(parts, per_layer))
        owner = modules[path.rpartition(".")[0]]
        router = next((owner[name] for name in _ROUTERS if callable(owner.get(name))), None)
        layers.append(ExpertLayer(block, sources, slots, router))
    mx.clear_cache()
    pool = ExpertPool(layers, finder.files)
    stand_ins = [(path, StreamedExperts(pool, at, widths[at])) for at, path in enumerate(paths)]
    model.update_modules(tree_unflatten(stand_ins))
    return pool


def _take_parameters(block: Any, checkpoint: Checkpoint, path: str) -> Arrays:
    parameters: Arrays = dict(tree_flatten(block.parameters()))
    for name in parameters:
        projection, _, part = name.partition(".")
        if type(block[projection]) not in _PROJECTIONS:
            raise _refusal(checkpoint, f"{path}.{projection} has an adapter, or weights of its own")
        del block[projection][part]
    return parameters


def _in_order(path: str) -> list[str]:
    return [part.zfill(9) for part in path.split(".")]


def _refusal(checkpoint: Checkpoint, cause: str) -> LoadError:
    return LoadError(
        f"the experts of {checkpoint.name} cannot be read from disk as they are used, since "
        f"{cause}: it needs a memory_limit= (--memory-limit) that holds all its weights"
    )
