"""Copies of a module tree that share its weights, and hooks that touch only those copies."""

import types
from collections.abc import Callable
from typing import Any

from mlx.nn.layers.base import Module

HELPER = "scaled_dot_product_attention"


def shadow(root: Module) -> dict[int, Any]:
    """A copy of every module under `root`, by the id of its original."""
    copies: dict[int, Any] = {}
    _copy(root, copies)
    return copies


def _copy(node: Any, copies: dict[int, Any]) -> Any:
    if isinstance(node, Module):
        if id(node) not in copies:
            twin = copies[id(node)] = dict.__new__(type(node))
            dict.update(twin, {key: _copy(value, copies) for key, value in dict.items(node)})
            # As plain attributes, children are found without Module.__getattr__, which is slow.
            children = {k: v for k, v in dict.items(twin) if isinstance(v, Module)}
            vars(twin).update(vars(node), **children)
        return copies[id(node)]
    if type(node) in (list, tuple):
        return type(node)(_copy(item, copies) for item in node)
    if type(node) is dict:
        return {key: _copy(value, copies) for key, value in node.items()}
    return node


def hook(module: Any, wrapper: Callable[..., Any], method: str = "__call__") -> None:
    """Send calls of one instance's method to `wrapper(original, module, *args, **kwargs)`."""
    original = getattr(type(module), method)

    def forward(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    _override(module, {method: forward})


class Switch:
    """A hook that starts off, and costs nothing while it is."""

    def __init__(self, module: Any, wrapper: Callable[..., Any]) -> None:
        plain = type(module)
        hook(module, wrapper)
        self._module = module
        self._classes = (plain, type(module))
        self.turn(on=False)

    def turn(self, *, on: bool) -> None:
        object.__setattr__(self._module, "__class__", self._classes[on])


def replace_helper(module: Any, helper: Callable[..., Any], known_as: str = HELPER) -> None:
    """Give the methods that call a helper function their own globals, in which it is ours."""
    methods: dict[str, Any] = {}
    for owner in reversed(type(module).__mro__):
        methods.update(vars(owner))
    changed = {}
    for name, old in methods.items():
        if not isinstance(old, types.FunctionType):
            continue
        if known_as in old.__code__.co_names and known_as in old.__globals__:
            scope = {**old.__globals__, known_as: helper}
            new = types.FunctionType(old.__code__, scope, name, old.__defaults__, old.__closure__)
            new.__kwdefaults__ = old.__kwdefaults__
            changed[name] = new
    if changed:
        _override(module, changed)


def _override(module: Any, methods: dict[str, Any]) -> None:
    base = type(module)
    object.__setattr__(module, "__class__", type(base.__name__, (base,), methods))
