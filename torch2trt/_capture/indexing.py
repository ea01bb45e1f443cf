"""`x[i]` for a computed integer tensor with no axes, as in `x[x.argmax()]`. torch would read its value in Python."""

from __future__ import annotations

from typing import Any, Callable

import torch


def with_computed_scalars_applied(
    x: torch.Tensor, key: Any, is_computed: Callable[[torch.Tensor], bool]
) -> tuple[torch.Tensor, Any]:
    """An equivalent tensor and key, in which each such index has picked its slice and become 0."""
    items = list(key) if isinstance(key, tuple) else [key]
    scalars = [place for place, item in enumerate(items) if _is_integer_scalar(item) and is_computed(item)]
    for place in scalars:
        is_from_the_end = any(item is Ellipsis for item in items[:place])
        axis = x.ndim - _axes_taken(items[place:]) if is_from_the_end else _axes_taken(items[:place])
        x = x[(slice(None),) * axis + (items[place].long().reshape(1),)]
        items[place] = 0
    return x, tuple(items) if scalars else key


def _is_integer_scalar(item: Any) -> bool:
    return isinstance(item, torch.Tensor) and not item.ndim and item.dtype in (torch.int32, torch.int64)


def _axes_taken(items: list[Any]) -> int:
    def count(item: Any) -> int:
        if item is None or isinstance(item, bool):
            return 0
        return item.ndim if isinstance(item, torch.Tensor) and item.dtype in (torch.bool, torch.uint8) else 1

    return sum(map(count, items))
