"""A radix tree that finds the stored sequences sharing the longest prefix with a new one."""

from collections.abc import Iterator
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

Keys = NDArray[np.int64]
T = TypeVar("T")
MAX_CANDIDATES = 64  # thousands may share a header to which none of them can be cut back


def common_length(a: Keys, b: Keys) -> int:
    length = min(len(a), len(b))
    differs = a[:length] != b[:length]
    return int(differs.argmax()) if differs.any() else length


class _Node(Generic[T]):
    def __init__(self, edge: Keys, parent: "_Node[T] | None") -> None:
        self.children: dict[int, _Node[T]] = {}
        self.items: dict[T, None] = {}
        self.attach(edge, parent)

    def attach(self, edge: Keys, parent: "_Node[T] | None") -> None:
        self.edge = edge.copy()  # a view would pin the whole sequence
        self.parent = parent
        if parent:
            parent.children[int(edge[0])] = self


class PrefixIndex(Generic[T]):
    def __init__(self) -> None:
        self._root: _Node[T] = _Node(np.empty(0, np.int64), None)
        self._nodes: dict[T, _Node[T]] = {}

    def __contains__(self, item: object) -> bool:
        return item in self._nodes

    def insert(self, keys: Keys, item: T) -> None:
        """File `item` under `keys`, in place of any keys that it had."""
        self.remove(item)
        node = self._root
        depth = 0
        while depth < len(keys):
            child = node.children.get(int(keys[depth])) or _Node(keys[depth:], node)
            shared = common_length(child.edge, keys[depth:])
            if shared < len(child.edge):
                fork = _Node(child.edge[:shared], node)
                child.attach(child.edge[shared:], fork)
                child = fork
            node = child
            depth = depth + shared
        node.items[item] = None
        self._nodes[item] = node

    def remove(self, item: T) -> None:
        node = self._nodes.pop(item, None)
        if node is None:
            return
        del node.items[item]
        while node.parent and not node.items and len(node.children) < 2:
            del node.parent.children[int(node.edge[0])]
            for child in node.children.values():
                child.attach(np.concatenate([node.edge, child.edge]), node.parent)
            node = node.parent

    def keys_of(self, item: T) -> Keys:
        edges = []
        node = self._nodes[item]
        while node.parent:
            edges.append(node.edge)
            node = node.parent
        return np.concatenate([node.edge, *reversed(edges)])

    def matches(self, keys: Keys) -> Iterator[tuple[int, T]]:
        """Each item that shares a prefix with `keys`, with its length: longest first, lazily."""
        visited = None
        for depth, node, _ in reversed(self._path(keys)):
            for item in _items_under(node, visited):
                yield depth, item
            visited = node

    def prefixes_of(self, keys: Keys) -> list[T]:
        """The items whose keys are all at the start of `keys`."""
        return [item for _, node, whole in self._path(keys) if whole for item in node.items]

    def _path(self, keys: Keys) -> list[tuple[int, _Node[T], bool]]:
        """The nodes that `keys` enters: how far it gets in each, and whether to its end."""
        path: list[tuple[int, _Node[T], bool]] = []
        node = self._root
        depth = 0
        while depth < len(keys) and int(keys[depth]) in node.children:
            node = node.children[int(keys[depth])]
            shared = common_length(node.edge, keys[depth:])
            depth += shared
            is_whole = shared == len(node.edge)
            path.append((depth, node, is_whole))
            if not is_whole:
                break
        return path


def _items_under(top: _Node[T], skipped: _Node[T] | None) -> Iterator[T]:
    levels = [iter([top])]
    while levels:
        node = next(levels[-1], None)
        if node is None:
            levels.pop()
        elif node is not skipped:
            yield from reversed(node.items)  # the newest first
            levels.append(reversed(node.children.values()))
