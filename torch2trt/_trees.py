"""Walks nested arguments. torch's pytree differs between versions on torch.Size, slices and dict subclasses."""

from __future__ import annotations

from typing import Any, Callable, TypeVar

import torch

T = TypeVar("T")


def map_leaves(kind: type | tuple[type, ...], function: Callable[[Any], Any], tree: Any) -> Any:
    """A copy of `tree` in which `function` has been applied to each leaf of the given kind."""

    def walk(item: Any) -> Any:
        if isinstance(item, kind):
            return function(item)
        if isinstance(item, dict):
            return {key: walk(value) for key, value in item.items()}
        if isinstance(item, slice):
            return slice(walk(item.start), walk(item.stop), walk(item.step))
        if isinstance(item, (list, tuple)):
            items = [walk(value) for value in item]
            if hasattr(item, "_make"):
                return item._make(items)
            return tuple(items) if isinstance(item, torch.Size) else type(item)(items)
        return item

    return walk(tree)


def leaves(kind: type[T], tree: Any) -> list[T]:
    found: list[T] = []
    map_leaves(kind, found.append, tree)
    return found


def replace_leaves(kind: type | tuple[type, ...], replacements: Any, tree: Any) -> Any:
    remaining = iter(replacements)
    return map_leaves(kind, lambda _: next(remaining), tree)
