"""Finding a model's layers, and having them give way as they run."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx

from mlxrt.forward.patching.shadow import hook
from mlxrt.loading.weights import Module
from mlxrt.models.layers import Layer
from mlxrt.system.tasks import give_way


def layers_of(part: Any) -> list[Module]:
    """The modules that stand in lists, as layers do; only the outermost."""
    if isinstance(part, list):
        return [each for each in part if isinstance(each, Layer)]
    children = part.values() if isinstance(part, dict) else ()
    return [layer for child in children for layer in layers_of(child)]


def give_way_after(layer: Module) -> None:
    def call(method: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        output = method(*arguments, **keywords)
        mx.eval(output)
        give_way()
        return output

    hook(layer, call)


def embedding_of(module: Module) -> Any:
    """None if it has none by the usual name."""
    return next((each.embed_tokens for each in module.modules() if "embed_tokens" in each), None)
