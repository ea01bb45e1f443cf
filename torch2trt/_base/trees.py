"""Walks nested arguments. torch's pytree differs between versions on torch.Size, slices and dict subclasses."""

from __future__ import annotations

from typing import Any, Callable, TypeVar

import torch

T = TypeVar("T")


def map_leaves(kind: type | tuple[type, ...], function: Callable[[Any], Any], tree: Any) -> Any:
    """A copy of `tree` in which `function` has been applied to each leaf of the given kind."""
    # A nested function that called itself would be a cycle, and keep weights alive until the next garbage collection.
    if isinstance(tree, kind):
        return function(tree)
    if isinstance(tree, dict):
        return {key: map_leaves(kind, function, value) for key, value in tree.items()}
    if isinstance(tree, slice):
        return slice(*map_leaves(kind, function, [tree.start, tree.stop, tree.step]))
    if isinstance(tree, (list, tuple)):
        items = [map_leaves(kind, function, value) for value in tree]
        if hasattr(tree, "_make"):
            return tree._make(items)
        return tuple(items) if isinstance(tree, torch.Size) else type(tree)(items)
    return tree


def leaves(kind: type[T], tree: Any) -> list[T]:
    found: list[T] = []
    map_leaves(kind, found.append, tree)
    return found


def replace_leaves(kind: type | tuple[type, ...], replacements: Any, tree: Any) -> Any:
    remaining = iter(replacements)
    return map_leaves(kind, lambda _: next(remaining), tree)
