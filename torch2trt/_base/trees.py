"""Walks nested arguments. torch's pytree differs between versions on torch.Size, slices and dict subclasses."""

from __future__ import annotations

from typing import Any, Callable, TypeVar

import torch

T = TypeVar("T")
_BRANCHES = (list, tuple, dict, slice)


def map_leaves(kind: type | tuple[type, ...], function: Callable[[Any], Any], tree: Any) -> Any:
    """A copy of `tree` in which `function` has been applied to each leaf of the given kind."""
    # A nested function that called itself would be a cycle, and keep weights alive until the next garbage collection.
    if isinstance(tree, kind):
        return function(tree)
    if not isinstance(tree, _BRANCHES):
        return tree
    if isinstance(tree, dict):
        return {key: map_leaves(kind, function, value) for key, value in tree.items()}
    if isinstance(tree, slice):
        return slice(*map_leaves(kind, function, [tree.start, tree.stop, tree.step]))
    walked = (kind, _BRANCHES)  # most items are plain numbers, and not worth a call
    items = [map_leaves(kind, function, item) if isinstance(item, walked) else item for item in tree]
    if hasattr(tree, "_make"):
        return tree._make(items)
    return tuple(items) if isinstance(tree, torch.Size) else type(tree)(items)


def leaves(kind: type[T], tree: Any) -> list[T]:
    """In the order of `map_leaves`. It copies nothing, since each run of a graph calls it for every op."""
    if isinstance(tree, kind):
        return [tree]
    if isinstance(tree, dict):
        tree = tree.values()
    elif isinstance(tree, slice):
        tree = tree.start, tree.stop, tree.step
    elif not isinstance(tree, _BRANCHES):
        return []
    found: list[T] = []
    for item in tree:
        if isinstance(item, kind):
            found.append(item)
        elif isinstance(item, _BRANCHES):
            found += leaves(kind, item)
    return found


def replace_leaves(kind: type | tuple[type, ...], replacements: Any, tree: Any) -> Any:
    remaining = iter(replacements)
    return map_leaves(kind, lambda _: next(remaining), tree)
