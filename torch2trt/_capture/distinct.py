"""`unique`, `unique_consecutive` and `bincount`, spelled so that a mask decides the length of each result."""

from __future__ import annotations

import math
from typing import Any, Callable

import torch
from torch import Tensor

from .._ir.counting import BINCOUNT, MOST_BINS

aten = torch.ops.aten
_MOST_COLUMNS = 8  # each costs a sort


def _consecutive(x: Tensor, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None) -> Any:
    rows = x.reshape(-1) if dim is None else x.movedim(dim, 0)
    places = torch.arange(rows.shape[0], device=x.device)
    differs = rows != rows.index_select(0, (places - 1).clamp(min=0))
    is_first = (places == 0) | (differs.flatten(1).any(1) if rows.ndim > 1 else differs)
    values, numbers, nothing = rows[is_first], is_first.cumsum(0) - 1, places.new_empty(0)
    return (
        values if dim is None else values.movedim(0, dim),
        (numbers.reshape(x.shape) if dim is None else numbers) if return_inverse else nothing,
        (torch.searchsorted(numbers, numbers, right=True) - places)[is_first] if return_counts else nothing,
    )


def _unique(x: Tensor, sorted: bool = True, return_inverse: bool = False, return_counts: bool = False) -> Any:
    ordered, order = x.reshape(-1).sort(stable=True)
    values, numbers, counts = _consecutive(ordered, return_inverse, return_counts)
    return values, numbers.scatter(0, order, numbers).reshape(x.shape) if return_inverse else numbers, counts


def _unique_rows(
    x: Tensor, dim: int, sorted: bool = True, return_inverse: bool = False, return_counts: bool = False
) -> Any:
    rows = x.movedim(dim, 0)
    width = math.prod(rows.shape[1:])
    if not isinstance(width, int) or width > _MOST_COLUMNS:
        return None
    order = torch.arange(rows.shape[0], device=x.device)
    for column in reversed(rows.reshape(rows.shape[0], width).unbind(1)):
        order = order.index_select(0, column.index_select(0, order).sort(stable=True).indices)
    values, numbers, counts = _consecutive(x.index_select(dim, order), return_inverse, return_counts, dim)
    return values, numbers.scatter(0, order, numbers) if return_inverse else numbers, counts


def _bincount(x: Tensor, weights: Tensor | None = None, minlength: Any = 0) -> Any:
    if not isinstance(minlength, int) or minlength:
        return BINCOUNT(x, weights, minlength)
    room = 256 if x.dtype == torch.uint8 else MOST_BINS
    greatest = torch.cat([x.new_full((1,), -1, dtype=torch.int64), x.long()]).amax(0)
    return BINCOUNT(x, weights, room)[torch.arange(room, device=x.device) <= greatest]


# Each gives None for a form that it does not cover.
SPELLINGS: dict[Any, Callable[..., Any]] = {
    aten._unique.default: lambda *args: _unique(*args)[:2],
    aten._unique2.default: _unique,
    aten.unique_dim.default: _unique_rows,
    aten.unique_consecutive.default: _consecutive,
    aten.bincount.default: _bincount,
}
